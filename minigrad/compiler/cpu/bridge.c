/* Functions that Python calls as it does its own built-in ones: `hold` and `are_same` test guards, `run` runs a step,
   and `shortcut` takes a whole usual call. Each works from a `Table` of bridge.py.

   They need no Python.h. All that they use is in the stable ABI, and bridge.py sets each `mg_Py` pointer. */
typedef __INTPTR_TYPE__ word;
typedef struct object object;

object *(*mg_PyBool_FromLong)(long);
object *(*mg_PyDict_GetItemWithError)(object *, object *);
int (*mg_PyDict_Next)(object *, word *, object **, object **);
void (*mg_PyErr_Fetch)(object **, object **, object **);
object *(*mg_PyErr_Occurred)(void);
void (*mg_PyErr_Restore)(object *, object *, object *);
void (*mg_PyEval_RestoreThread)(void *);
void *(*mg_PyEval_SaveThread)(void);
object *(*mg_PyList_GetItem)(object *, word);
object *(*mg_PyList_New)(word);
int (*mg_PyList_SetItem)(object *, word, object *);
object *(*mg_PyLong_FromLong)(long);
object *(*mg_PyLong_FromVoidPtr)(void *);
object *(*mg_PyNumber_Add)(object *, object *);
object *(*mg_PyObject_CallFunctionObjArgs)(object *, ...);
object *(*mg_PyObject_CallNoArgs)(object *);
object *(*mg_PyObject_CallObject)(object *, object *);
object *(*mg_PyObject_GetAttr)(object *, object *);
int (*mg_PyObject_RichCompareBool)(object *, object *, int);
int (*mg_PyObject_SetAttr)(object *, object *, object *);
int (*mg_PyObject_SetItem)(object *, object *, object *);
object *(*mg_PyObject_Type)(object *);
int (*mg_PySet_Contains)(object *, object *);
object *(*mg_PyTuple_GetItem)(object *, word);
word (*mg_PyTuple_Size)(object *);
object *(*mg_PyType_GenericAlloc)(object *, word);
void (*mg_Py_DecRef)(object *); /* this and the next let a null pass */
void (*mg_Py_IncRef)(object *);

#define CALL(...) mg_PyObject_CallFunctionObjArgs(__VA_ARGS__, (object *)0)
enum { PY_EQ = 2 };

/* What follows the head of a NumPy array. bridge.py checks this against real ones. */
struct array { void *data; int ndim; word *shape, *strides; object *base, *dtype; int flags; };
enum { DENSE_AND_ALIGNED = 0x101 };
word mg_head;
object *mg_ndarray, *mg_None;
#define ARRAY(x) ((struct array *)((char *)(x) + mg_head))

static object *held(object *x) { return mg_Py_IncRef(x), x; }

static object *type_of(object *x) {
    object *type = mg_PyObject_Type(x);
    return mg_Py_DecRef(type), type;
}

/* A function's `self` is an array with its table, and then all that the table points at. */
static void *table_of(object *self) { return ARRAY(mg_PyTuple_GetItem(self, 0))->data; }

/* Guards */

enum { END, KEY, LAST_KEY, NAMES, ATTRIBUTE, READ };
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

/* Whether a dict's keys are the very objects in a tuple, in that order. */
static int has_names(object *dict, object *names) {
    const word count = mg_PyTuple_Size(names);
    object *key;
    word at = 0, i = 0;
    for (; mg_PyDict_Next(dict, &at, &key, 0); i++)
        if (i == count || key != mg_PyTuple_GetItem(names, i)) return 0;
    return i == count;
}

/* Whether each term still gives the very object that it did. */
static object *hold(object *self, object *nothing) {
    for (struct term *term = table_of(self); term->kind != END; term++) {
        object *now;
        if (term->kind == LAST_KEY) {
            now = is_last(term) ? term->expected : 0;
        } else if (term->kind == NAMES) {
            now = has_names(term->holder, term->key) ? term->expected : 0;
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

struct items { word count; struct { object *key, *value; } *item; };

static int has_items(object *dict, const struct items *items) {
    object *key, *value;
    word at = 0, i = 0;
    for (; mg_PyDict_Next(dict, &at, &key, &value); i++)
        if (i == items->count || key != items->item[i].key || value != items->item[i].value) return 0;
    return i == items->count;
}

/* Whether each dict still holds the very objects that it did. */
static object *are_same(object *self, object *nothing) {
    const struct { word dicts; struct { object *dict; struct items items; } *row; } *table = table_of(self);
    word i = 0;
    while (i < table->dicts && has_items(table->row[i].dict, &table->row[i].items)) i++;
    return mg_PyBool_FromLong(i == table->dicts);
}

/* A step. This does what `CpuCall.__call__` does, and leaves the rare cases to that. */

struct step {
    int (*code)(void **memory, int resume);
    void **memory;
    object *in_python, *go_on, *acquire, *release, *empty, *zero;
    word numbers; struct { word position; object *place; } *number;
    word arrays; struct { word position, slot; } *array;
    word results; struct { object *shape_and_dtype; word slot; } *result;
};

static int run_locked(const struct step *step, object *inputs, object *results) {
    for (word i = 0; i < step->numbers; i++) {
        object *number = mg_PyList_GetItem(inputs, step->number[i].position);
        if (!number || mg_PyObject_SetItem(step->number[i].place, step->zero, number)) return 0;
    }
    for (word i = 0; i < step->arrays; i++)
        step->memory[step->array[i].slot] = ARRAY(mg_PyList_GetItem(inputs, step->array[i].position))->data;
    for (word i = 0; i < step->results; i++)
        step->memory[step->result[i].slot] = ARRAY(mg_PyList_GetItem(results, i))->data;
    void *thread = mg_PyEval_SaveThread();
    const int status = step->code(step->memory, 0);
    mg_PyEval_RestoreThread(thread);
    if (!status) return 1;
    object *number = mg_PyLong_FromLong(status), *ended = number ? CALL(step->go_on, inputs, number) : 0;
    return mg_Py_DecRef(number), mg_Py_DecRef(ended), ended != 0;
}

/* From a list of inputs to a list of results. */
static object *run(object *self, object *inputs) {
    const struct step *step = table_of(self);
    for (word i = 0; i < step->arrays; i++) {
        object *array = mg_PyList_GetItem(inputs, step->array[i].position);
        if (!array) return 0;
        if (type_of(array) != mg_ndarray || (ARRAY(array)->flags & DENSE_AND_ALIGNED) != DENSE_AND_ALIGNED)
            return CALL(step->in_python, inputs);
    }
    object *results = mg_PyList_New(step->results), *made = results;
    for (word i = 0; made && i < step->results; i++)
        if ((made = mg_PyObject_CallObject(step->empty, step->result[i].shape_and_dtype)))
            mg_PyList_SetItem(results, i, made);
    object *locked = made ? mg_PyObject_CallNoArgs(step->acquire) : 0, *error[3];
    if (!locked) return mg_Py_DecRef(results), (object *)0;
    mg_Py_DecRef(locked);
    const int has_ended = run_locked(step, inputs, results);
    mg_PyErr_Fetch(&error[0], &error[1], &error[2]);
    mg_Py_DecRef(mg_PyObject_CallNoArgs(step->release));
    mg_PyErr_Restore(error[0], error[1], error[2]);
    return has_ended ? results : (mg_Py_DecRef(results), (object *)0);
}

/* A whole call. See capture/fast_dispatch.py for what the fields hold. */

enum { SAME, TUPLE, NUMBER, NUMPY_ARRAY, TENSOR };
struct argument { word kind; object *expected; word size, *sizes; object *shape, *dtype, *device, *is_scalar; };
struct class { object *type; word slots, *offset; };

struct shortcut {
    object *missing, *False, *list, *one, *dict_name, *shape_name, *dtype_name, *calls_name;
    object *history, *tick, *mode; struct items modes;
    object *reached, *changed, *values_for, *replay, *run, *build;
    word leaves, has_alike;
    struct { word id, data, device, requires_grad, is_scalar, node, base, written_at, node_id, output; } at;
    struct class tensor, node;
    word arguments; struct argument *argument; /* a tuple's items follow it */
    word inputs; struct { word place, is_tensor; object *ask; } *input;
    word writes; object **written;
    word outputs; object **sample;
};

#define SLOT(x, offset) (*(object **)((char *)(x) + (offset)))

static void put(object *x, word offset, object *value) {
    object *old = SLOT(x, offset);
    SLOT(x, offset) = held(value);
    mg_Py_DecRef(old);
}

static int has_attribute(object *x, object *name, object *expected) {
    object *value = mg_PyObject_GetAttr(x, name);
    const int is_equal = value && mg_PyObject_RichCompareBool(value, expected, PY_EQ) == 1;
    return mg_Py_DecRef(value), is_equal;
}

static int is_like(const struct shortcut *s, const struct argument *like, object *array) {
    if (!array) return 0;
    if (type_of(array) != mg_ndarray) /* it is on a GPU */
        return has_attribute(array, s->shape_name, like->shape) && has_attribute(array, s->dtype_name, like->dtype);
    int is_alike = ARRAY(array)->dtype == like->dtype && ARRAY(array)->ndim == like->size;
    for (word i = 0; is_alike && i < like->size; i++) is_alike = ARRAY(array)->shape[i] == like->sizes[i];
    return is_alike;
}

static int is_reached(const struct shortcut *s, object *x) {
    object *id = mg_PyLong_FromVoidPtr(x);
    const int found = !id || mg_PySet_Contains(s->reached, id);
    return mg_Py_DecRef(id), found;
}

struct walk { const struct argument *next; object *leaves; word count; int are_apart; };

/* Whether `x` is like the next argument. Its leaves are gathered. */
static int take_apart(const struct shortcut *s, struct walk *walk, object *x) {
    const struct argument *like = walk->next++;
    if (like->kind == SAME) return x == like->expected;
    if (type_of(x) != like->expected) return 0;
    if (like->kind == TUPLE) {
        int is_alike = mg_PyTuple_Size(x) == like->size;
        for (word i = 0; is_alike && i < like->size; i++) is_alike = take_apart(s, walk, mg_PyTuple_GetItem(x, i));
        return is_alike;
    }
    if (like->kind == TENSOR) {
        if (SLOT(x, s->at.device) != like->device || SLOT(x, s->at.is_scalar) != like->is_scalar) return 0;
        if (SLOT(x, s->at.requires_grad) != s->False || !is_like(s, like, SLOT(x, s->at.data))) return 0;
        walk->are_apart = walk->are_apart && (SLOT(x, s->at.base) == mg_None || !is_reached(s, SLOT(x, s->at.base)));
    } else if (like->kind == NUMPY_ARRAY && !is_like(s, like, x)) {
        return 0;
    }
    if (like->kind != NUMBER) {
        walk->are_apart = walk->are_apart && !is_reached(s, x);
        for (word i = 0; s->has_alike && walk->are_apart && i < walk->count; i++)
            walk->are_apart = mg_PyList_GetItem(walk->leaves, i) != x;
    }
    return !mg_PyList_SetItem(walk->leaves, walk->count++, held(x));
}

/* As `CachedTrace.values_for`, from the arguments. Null, with no error, if the trace does not fit them. */
static object *values_for(const struct shortcut *s, object *recording, object *args) {
    struct walk walk = {s->argument, mg_PyList_New(s->leaves), 0, s->reached != 0};
    object *values = 0, *modes = walk.leaves ? mg_PyObject_GetAttr(s->mode, s->dict_name) : 0;
    if (modes && has_items(modes, &s->modes) && take_apart(s, &walk, args)) {
        if (!walk.are_apart) {
            values = CALL(s->values_for, recording, walk.leaves);
        } else {
            object *watch = mg_PyObject_CallNoArgs(s->changed);
            values = watch == mg_None ? held(walk.leaves) : 0;
            mg_Py_DecRef(watch);
        }
    }
    mg_Py_DecRef(walk.leaves), mg_Py_DecRef(modes);
    return values && type_of(values) != s->list ? (mg_Py_DecRef(values), (object *)0) : values;
}

static int count_the_call(const struct shortcut *s) {
    object *calls = mg_PyObject_GetAttr(s->history, s->calls_name), *more = calls ? mg_PyNumber_Add(calls, s->one) : 0;
    const int is_done = more && !mg_PyObject_SetAttr(s->history, s->calls_name, more);
    return mg_Py_DecRef(calls), mg_Py_DecRef(more), is_done;
}

static object *arrays_from(const struct shortcut *s, object *values) {
    object *inputs = mg_PyList_New(s->inputs), *x = inputs;
    for (word i = 0; x && i < s->inputs; i++) {
        if (s->input[i].ask) x = mg_PyObject_CallNoArgs(s->input[i].ask);
        else if ((x = mg_PyList_GetItem(values, s->input[i].place)))
            x = held(s->input[i].is_tensor ? SLOT(x, s->at.data) : x);
        if (x) mg_PyList_SetItem(inputs, i, x);
    }
    object *arrays = x ? CALL(s->run, inputs) : 0;
    return mg_Py_DecRef(inputs), arrays;
}

static object *copy_of(const struct class *class, object *sample) {
    object *copy = mg_PyType_GenericAlloc(class->type, 0);
    for (word i = 0; copy && i < class->slots; i++) SLOT(copy, class->offset[i]) = held(SLOT(sample, class->offset[i]));
    return copy;
}

/* A new tensor like `sample`, around `array`. */
static object *wrap(const struct shortcut *s, object *sample, object *array) {
    object *id = array ? mg_PyObject_CallNoArgs(s->tick) : 0, *node = SLOT(sample, s->at.node);
    node = !id ? 0 : node == mg_None ? held(node) : copy_of(&s->node, node);
    object *tensor = node ? copy_of(&s->tensor, sample) : 0;
    if (tensor) put(tensor, s->at.id, id), put(tensor, s->at.data, array), put(tensor, s->at.node, node);
    if (tensor && node != mg_None) put(node, s->at.node_id, id), put(node, s->at.output, array);
    return mg_Py_DecRef(id), mg_Py_DecRef(node), tensor;
}

/* As `CachedTrace.replay`. */
static object *replay(const struct shortcut *s, object *values) {
    object *arrays = arrays_from(s, values), *now = arrays ? mg_PyObject_CallNoArgs(s->tick) : 0;
    for (word i = 0; now && i < s->writes; i++) put(s->written[i], s->at.written_at, now);
    object *outputs = now ? mg_PyList_New(s->outputs) : 0, *tensor = outputs;
    for (word i = 0; tensor && i < s->outputs; i++)
        if ((tensor = wrap(s, s->sample[i], mg_PyList_GetItem(arrays, i)))) mg_PyList_SetItem(outputs, i, tensor);
    object *result = !tensor ? 0 : s->build ? CALL(s->build, outputs, values) : held(tensor);
    return mg_Py_DecRef(arrays), mg_Py_DecRef(now), mg_Py_DecRef(outputs), result;
}

/* From the trace and a tuple of arguments to the result, or to `missing` if nothing has been done. */
static object *shortcut(object *self, object *const *given, word count) {
    const struct shortcut *s = table_of(self);
    object *values = count == 2 ? values_for(s, given[0], given[1]) : 0;
    if (!values) return mg_PyErr_Occurred() ? 0 : held(s->missing);
    object *result = !count_the_call(s) ? 0 : s->replay ? CALL(s->replay, given[0], values) : replay(s, values);
    return mg_Py_DecRef(values), result;
}

enum { METH_NOARGS = 0x4, METH_O = 0x8, METH_FASTCALL = 0x80 };
struct method { const char *name; void *function; int flags; const char *doc; };
struct method mg_hold = {"hold", hold, METH_NOARGS, 0};
struct method mg_are_same = {"are_same", are_same, METH_NOARGS, 0};
struct method mg_run = {"run", run, METH_O, 0};
struct method mg_shortcut = {"shortcut", shortcut, METH_FASTCALL, 0};
