/* Two functions that Python calls as it does its own built-in ones: testing guards, and starting a step.

   They need no Python.h. All that they use is in the stable ABI, and bridge.py fills in each `mg_Py` pointer. */
typedef __INTPTR_TYPE__ word;
typedef struct object object;

object *(*mg_PyBool_FromLong)(long);
object *(*mg_PyDict_GetItemWithError)(object *, object *);
int (*mg_PyDict_Next)(object *, word *, object **, object **);
object *(*mg_PyErr_Occurred)(void);
void (*mg_PyEval_RestoreThread)(void *);
void *(*mg_PyEval_SaveThread)(void);
int (*mg_PyList_Append)(object *, object *);
object *(*mg_PyLong_FromLong)(long);
object *(*mg_PyObject_CallNoArgs)(object *);
object *(*mg_PyObject_CallObject)(object *, object *);
object *(*mg_PyObject_GetAttr)(object *, object *);
int (*mg_PyObject_SetItem)(object *, object *, object *);
object *(*mg_PyObject_Type)(object *);
object *(*mg_PySequence_GetItem)(object *, word);
object *(*mg_PyTuple_GetItem)(object *, word);
void (*mg_Py_DecRef)(object *);
void (*mg_Py_IncRef)(object *);

word mg_data_at, mg_flags_at; /* within a NumPy array */
#define DATA(array) (*(void **)((char *)(array) + mg_data_at))
#define IS_DENSE_AND_ALIGNED(array) ((*(int *)((char *)(array) + mg_flags_at) & 0x101) == 0x101)

/* A function's `self` is an array of words, and then all that those point at. */
static void *table_of(object *self) { return DATA(mg_PyTuple_GetItem(self, 0)); }

enum { END, KEY, LAST_KEY, ATTRIBUTE, CALL };
struct term { word kind; object *holder, *key, *expected; word position; };

/* The term's position is a hint. If the key is not the last from there on, the dict is walked from its start. */
static int is_last(struct term *term) {
    object *key = 0;
    word at = term->position;
    if (mg_PyDict_Next(term->holder, &at, &key, 0) && key == term->expected && !mg_PyDict_Next(term->holder, &at, 0, 0))
        return 1;
    key = 0;
    for (word before = at = 0; mg_PyDict_Next(term->holder, &at, &key, 0); before = at) term->position = before;
    return key == term->expected;
}

/* Whether each term still gives the very object that it did. */
static object *hold(object *self, object *nothing) {
    for (struct term *term = table_of(self); term->kind != END; term++) {
        object *now;
        if (term->kind == LAST_KEY) {
            now = is_last(term) ? term->expected : 0;
        } else if (term->kind == KEY) { /* a key that has to be missing expects null */
            if (!(now = mg_PyDict_GetItemWithError(term->holder, term->key)) && mg_PyErr_Occurred()) return 0;
        } else {
            now = term->key ? mg_PyObject_GetAttr(term->holder, term->key) : mg_PyObject_CallNoArgs(term->holder);
            if (!now) return 0;
            mg_Py_DecRef(now);
        }
        if (now != term->expected) return mg_PyBool_FromLong(0);
    }
    return mg_PyBool_FromLong(1);
}

struct call {
    int (*step)(void **memory, int resume);
    void **memory;
    object *ndarray, *empty, *zero, *none;
    word numbers, arrays, results;
    struct item { word position, slot; object *with; } items[]; /* the three kinds in turn: see `bridge.starter` */
};

/* From a sequence of inputs and a list for the results, to the step's status. None if it cannot take an input. */
static object *start(object *self, object *const *arguments, word count) {
    const struct call *call = table_of(self);
    const struct item *item = call->items;
    for (word i = 0; i < call->numbers; i++, item++) {
        object *number = mg_PySequence_GetItem(arguments[0], item->position);
        const int failed = !number || mg_PyObject_SetItem(item->with, call->zero, number);
        mg_Py_DecRef(number);
        if (failed) return 0;
    }
    for (word i = 0; i < call->arrays; i++, item++) {
        object *array = mg_PySequence_GetItem(arguments[0], item->position);
        if (!array) return 0;
        object *type = mg_PyObject_Type(array);
        mg_Py_DecRef(type), mg_Py_DecRef(array); /* the sequence holds it */
        if (type != call->ndarray || !IS_DENSE_AND_ALIGNED(array)) return mg_Py_IncRef(call->none), call->none;
        call->memory[item->slot] = DATA(array);
    }
    for (word i = 0; i < call->results; i++, item++) {
        object *array = mg_PyObject_CallObject(call->empty, item->with);
        const int failed = !array || mg_PyList_Append(arguments[1], array);
        mg_Py_DecRef(array);
        if (failed) return 0;
        call->memory[item->slot] = DATA(array);
    }
    void *thread = mg_PyEval_SaveThread();
    const int status = call->step(call->memory, 0);
    mg_PyEval_RestoreThread(thread);
    return mg_PyLong_FromLong(status);
}

enum { METH_NOARGS = 0x4, METH_FASTCALL = 0x80 };
struct method { const char *name; void *function; int flags; const char *doc; };
struct method mg_hold = {"hold", hold, METH_NOARGS, 0}, mg_start = {"start", start, METH_FASTCALL, 0};
