/* The bridge: C versions of the Python that runs around each call of a compiled function. A small step computes for
   only a few microseconds, so that Python would otherwise take most of its time. There are four functions, which Python
   calls just as it calls its own built-in ones:

   - guards_hold and dicts_are_same test the guards, which say whether a trace is still valid;
   - run runs the compiled code, from a list of arrays to a list of arrays;
   - shortcut takes a whole ordinary call, from its arguments to its result.

   This file knows nothing of any one trace. Each function reads what to do from a struct that Python has filled in as a
   `Table` (see bridge.py). So every field of those structs is one word, and a list is a count followed by a pointer.

   The file needs no Python.h. It uses only functions of Python's stable ABI, and bridge.py sets each pointer below to
   the function of that name. As usual with Python's C API, a null result means that an exception has been raised, and
   a new reference has to be released with DecRef. */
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
word (*mg_PyList_Size)(object *);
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
void (*mg_Py_DecRef)(object *); /* this function and the next accept a null pointer */
void (*mg_Py_IncRef)(object *);

/* CALL(f, a, b) is Python's f(a, b). */
#define CALL(...) mg_PyObject_CallFunctionObjArgs(__VA_ARGS__, (object *)0)
enum { PY_EQ = 2 };

/* The fields that follow the object header of a NumPy array. bridge.py checks this layout against real arrays. */
struct array { void *data; int ndim; word *shape, *strides; object *base, *dtype; int flags; };
enum { DENSE_AND_ALIGNED = 0x101 }; /* the flags of an array that is C-contiguous and aligned */

/* bridge.py sets these too: the size of an object's header, the class numpy.ndarray, and None. */
word mg_head;
object *mg_ndarray, *mg_None;
#define ARRAY(x) ((struct array *)((char *)(x) + mg_head))

static object *new_reference(object *x) {
    mg_Py_IncRef(x);
    return x;
}

/* Returns type(x) as a borrowed reference. */
static object *type_of(object *x) {
    object *type = mg_PyObject_Type(x);
    mg_Py_DecRef(type);
    return type;
}

/* Returns a function's table. Its `self` is a pair: an array that holds the table, and the objects that it points
   at. */
static void *table_of(object *self) { return ARRAY(mg_PyTuple_GetItem(self, 0))->data; }

/* Guards */

/* The kinds of guard, each with what it tests. */
enum {
    END,       /* nothing: it ends the table */
    KEY,       /* the dict `holder` has `expected` under `key`; or lacks that key, if `expected` is null */
    LAST_KEY,  /* the last key of the dict `holder` is `expected` */
    NAMES,     /* the keys of the dict `holder` are those in the tuple `key` */
    ATTRIBUTE, /* getattr(holder, key) is `expected` */
    READ       /* holder() is `expected` */
};
struct guard { word kind; object *holder, *key, *expected; word position; };

/* Tests a LAST_KEY guard. A dict can only be walked forwards, so `position` remembers where the last key was found. If
   that hint is wrong, the dict is walked from its start, and the hint is updated. */
static int is_last_key(struct guard *guard) {
    object *key = 0;
    word at = guard->position;
    if (mg_PyDict_Next(guard->holder, &at, &key, 0) && key == guard->expected &&
        !mg_PyDict_Next(guard->holder, &at, 0, 0))
        return 1;
    key = 0;
    for (word before = at = 0; mg_PyDict_Next(guard->holder, &at, &key, 0); before = at) guard->position = before;
    return key == guard->expected;
}

/* Returns whether a dict's keys are the very objects in a tuple, in the same order. */
static int has_names(object *dict, object *names) {
    const word count = mg_PyTuple_Size(names);
    object *key;
    word at = 0, i = 0;
    for (; mg_PyDict_Next(dict, &at, &key, 0); i++)
        if (i == count || key != mg_PyTuple_GetItem(names, i)) return 0;
    return i == count;
}

/* Returns True if every guard in the table still finds the very object that it expects. */
static object *guards_hold(object *self, object *nothing) {
    for (struct guard *guard = table_of(self); guard->kind != END; guard++) {
        object *now;
        if (guard->kind == LAST_KEY) {
            now = is_last_key(guard) ? guard->expected : 0;
        } else if (guard->kind == NAMES) {
            now = has_names(guard->holder, guard->key) ? guard->expected : 0;
        } else if (guard->kind == KEY) {
            now = mg_PyDict_GetItemWithError(guard->holder, guard->key);
            if (!now && mg_PyErr_Occurred()) return 0;
        } else {
            now = guard->key ? mg_PyObject_GetAttr(guard->holder, guard->key) : mg_PyObject_CallNoArgs(guard->holder);
            if (!now) return 0;
            mg_Py_DecRef(now); /* only its address is needed */
        }
        if (now != guard->expected) return mg_PyBool_FromLong(0);
    }
    return mg_PyBool_FromLong(1);
}

/* A snapshot of a dict's keys and values. */
struct items { word count; struct { object *key, *value; } *item; };

/* Returns whether the dict holds the very objects in the snapshot, in the same order. */
static int has_items(object *dict, const struct items *items) {
    object *key, *value;
    word at = 0, i = 0;
    for (; mg_PyDict_Next(dict, &at, &key, &value); i++)
        if (i == items->count || key != items->item[i].key || value != items->item[i].value) return 0;
    return i == items->count;
}

/* Returns True if every dict in the table still matches its snapshot. */
static object *dicts_are_same(object *self, object *nothing) {
    const struct { word dicts; struct { object *dict; struct items items; } *row; } *table = table_of(self);
    word i = 0;
    while (i < table->dicts && has_items(table->row[i].dict, &table->row[i].items)) i++;
    return mg_PyBool_FromLong(i == table->dicts);
}

/* Running the compiled code. This does what `CpuCall.__call__` in program.py does, and leaves rare cases to Python. */

struct step {
    int (*code)(void **memory, int resume); /* the generated mg_step */
    void **memory;                          /* its array of pointers, whose entries are called slots */
    object *in_python;                      /* the CpuCall itself */
    object *resume;                         /* its method that finishes a call after a pause or a failed check */
    object *acquire, *release;              /* the methods of its lock */
    object *empty, *zero;                   /* numpy.empty, and the int 0 */
    /* Each input that is a number: its position among the inputs, and the array of one element that receives it. */
    word numbers; struct { word position; object *place; } *number;
    /* Each input that is an array: its position among the inputs, and its slot. */
    word arrays; struct { word position, slot; } *array;
    /* Each result: the arguments for numpy.empty, and its slot. */
    word results; struct { object *shape_and_dtype; word slot; } *result;
};

/* Points the slots at the inputs and the results, and runs the code without the global interpreter lock. The caller
   holds the CpuCall's lock. Returns 0 if an exception has been raised. */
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
    object *number = mg_PyLong_FromLong(status);
    object *ended = number ? CALL(step->resume, inputs, number) : 0;
    mg_Py_DecRef(number);
    mg_Py_DecRef(ended);
    return ended != 0;
}

/* Takes a list of inputs, and returns a list of results. An input that would have to be copied sends the call to
   Python. */
static object *run(object *self, object *inputs) {
    const struct step *step = table_of(self);
    for (word i = 0; i < step->arrays; i++) {
        object *array = mg_PyList_GetItem(inputs, step->array[i].position);
        if (!array) return 0;
        if (type_of(array) != mg_ndarray || (ARRAY(array)->flags & DENSE_AND_ALIGNED) != DENSE_AND_ALIGNED)
            return CALL(step->in_python, inputs);
    }
    /* Here and below, a null from one call makes the following ones be skipped, down to the code that cleans up. */
    object *results = mg_PyList_New(step->results), *made = results;
    for (word i = 0; made && i < step->results; i++)
        if ((made = mg_PyObject_CallObject(step->empty, step->result[i].shape_and_dtype)))
            mg_PyList_SetItem(results, i, made);
    object *locked = made ? mg_PyObject_CallNoArgs(step->acquire) : 0, *error[3];
    if (!locked) {
        mg_Py_DecRef(results);
        return 0;
    }
    mg_Py_DecRef(locked);
    const int succeeded = run_locked(step, inputs, results);
    /* Any exception is set aside while the lock is released, as in a `finally` block. */
    mg_PyErr_Fetch(&error[0], &error[1], &error[2]);
    mg_Py_DecRef(mg_PyObject_CallNoArgs(step->release));
    mg_PyErr_Restore(error[0], error[1], error[2]);
    return succeeded ? results : (mg_Py_DecRef(results), (object *)0);
}

/* A whole call. capture/fast_dispatch.py fills in these structs, with values from a `CachedTrace`.

   From here on, a slot is an attribute that a Python class lists in its __slots__. The read set is what the function
   reads other than through its arguments, such as a global (see guards/read_set.py). */

/* The pattern that an argument has to match. Except for SAME, its type must be `expected`. */
enum {
    SAME,        /* it is the very object `expected` */
    TUPLE,       /* it has `size` items, whose patterns follow this one */
    LIST,        /* likewise */
    DICT,        /* it has `size` items, and the patterns of each key and of its value follow this one */
    NUMBER,      /* it may have any value */
    NUMPY_ARRAY, /* it has this dtype and shape, which is also given as `size` numbers in `sizes` */
    TENSOR       /* its array matches likewise, and it has this device, `is_weak_scalar` and `requires_grad` */
};
struct argument {
    word kind; object *expected;
    word size, *sizes; object *shape, *dtype;
    object *device, *is_weak_scalar, *requires_grad;
};

/* A class with __slots__, and the offset of each of them in an instance. */
struct class { object *type; word slots, *offset; };

struct shortcut {
    /* Constants: the marker MISSING, False, the class list, the int 1, and the names of four attributes. */
    object *missing, *False, *list, *one, *dict_name, *shape_name, *dtype_name, *calls_name;
    object *history;            /* the object that counts the function's calls */
    object *tick;               /* gives the next number for a tensor's id or the time of a write */
    object *mode;               /* the object that holds the modes, such as whether gradients are on */
    struct items modes;         /* what its __dict__ has to hold */
    object *read_set_ids;       /* ids of what the function reads besides its arguments; null to use values_for */
    object *first_failed_guard; /* returns None if all the guards hold */
    object *values_for;         /* CachedTrace.values_for, for the cases that are left to Python */
    object *replay;             /* CachedTrace.replay if the trace needs it, or null if `replay` below will do */
    object *run;                /* runs the compiled code */
    object *build;              /* builds the result from its tensors, or is null if the result is a single tensor */
    word leaves;                /* how many tensors, arrays and numbers the arguments hold */
    word may_have_duplicates;   /* whether two of those are so alike that one object could be passed for both */
    /* The offsets of some slots of a Tensor, and then of two slots of a Node. */
    struct { word id, data, device, requires_grad, is_weak_scalar, node, base, written_at, node_id, output; } at;
    struct class tensor, node;
    /* The patterns for the tuple of arguments. */
    word arguments; struct argument *argument;
    /* Each input of the compiled code. It is the result of ask(), or else the item at the index `place` in the
       list that `values_for` returns. */
    word inputs; struct { word place, is_tensor; object *ask; } *input;
    /* The tensors that the compiled code writes to. */
    word writes; object **written;
    /* For each tensor in the result, a sample to copy. */
    word outputs; object **sample;
};

/* The slot of the Python object x at this offset. */
#define SLOT(x, offset) (*(object **)((char *)(x) + (offset)))

static void set_slot(object *x, word offset, object *value) {
    object *old = SLOT(x, offset);
    SLOT(x, offset) = new_reference(value);
    mg_Py_DecRef(old);
}

/* Returns whether getattr(x, name) == expected. */
static int has_attribute(object *x, object *name, object *expected) {
    object *value = mg_PyObject_GetAttr(x, name);
    const int is_equal = value && mg_PyObject_RichCompareBool(value, expected, PY_EQ) == 1;
    mg_Py_DecRef(value);
    return is_equal;
}

/* Returns whether the array has the pattern's shape and dtype. */
static int array_matches(const struct shortcut *s, const struct argument *pattern, object *array) {
    if (!array) return 0;
    if (type_of(array) != mg_ndarray) /* it is a CuPy array, on a GPU */
        return has_attribute(array, s->shape_name, pattern->shape) &&
               has_attribute(array, s->dtype_name, pattern->dtype);
    int matches = ARRAY(array)->dtype == pattern->dtype && ARRAY(array)->ndim == pattern->size;
    for (word i = 0; matches && i < pattern->size; i++) matches = ARRAY(array)->shape[i] == pattern->sizes[i];
    return matches;
}

/* Returns whether the function also reads x other than as an argument, for example through a global. */
static int is_in_read_set(const struct shortcut *s, object *x) {
    object *id = mg_PyLong_FromVoidPtr(x);
    const int found = !id || mg_PySet_Contains(s->read_set_ids, id);
    mg_Py_DecRef(id);
    return found;
}

/* The state of a walk through the arguments. `next` is the next pattern, and the list `leaves` holds the `count`
   tensors, arrays and numbers that have been met. `is_unaliased` stays 1 while none is passed twice or is in the read
   set. */
struct walk { const struct argument *next; object *leaves; word count; int is_unaliased; };

/* Returns whether x matches the next pattern, and adds the leaves of x to the walk. */
static int match_argument(const struct shortcut *s, struct walk *walk, object *x) {
    const struct argument *pattern = walk->next++;
    if (pattern->kind == SAME) return x == pattern->expected;
    if (type_of(x) != pattern->expected) return 0;
    if (pattern->kind == TUPLE || pattern->kind == LIST) {
        const int is_tuple = pattern->kind == TUPLE;
        int matches = (is_tuple ? mg_PyTuple_Size : mg_PyList_Size)(x) == pattern->size;
        for (word i = 0; matches && i < pattern->size; i++) {
            object *item = (is_tuple ? mg_PyTuple_GetItem : mg_PyList_GetItem)(x, i);
            matches = item && match_argument(s, walk, item);
        }
        return matches;
    }
    if (pattern->kind == DICT) {
        object *key, *value;
        word at = 0, i = 0;
        for (; mg_PyDict_Next(x, &at, &key, &value); i++)
            if (i == pattern->size || !match_argument(s, walk, key) || !match_argument(s, walk, value)) return 0;
        return i == pattern->size;
    }
    if (pattern->kind == TENSOR) {
        if (SLOT(x, s->at.device) != pattern->device || SLOT(x, s->at.is_weak_scalar) != pattern->is_weak_scalar) return 0;
        if (SLOT(x, s->at.requires_grad) != pattern->requires_grad) return 0;
        /* A tensor that needs a gradient must be a leaf of the tape, as it was when the pattern was made. */
        if (pattern->requires_grad != s->False && SLOT(x, s->at.node) != mg_None) return 0;
        if (!array_matches(s, pattern, SLOT(x, s->at.data))) return 0;
        /* If x is a view, the tensor that it views must not be in the read set either. */
        walk->is_unaliased =
            walk->is_unaliased && (SLOT(x, s->at.base) == mg_None || !is_in_read_set(s, SLOT(x, s->at.base)));
    } else if (pattern->kind == NUMPY_ARRAY && !array_matches(s, pattern, x)) {
        return 0;
    }
    if (pattern->kind != NUMBER) {
        walk->is_unaliased = walk->is_unaliased && !is_in_read_set(s, x);
        for (word i = 0; s->may_have_duplicates && walk->is_unaliased && i < walk->count; i++)
            walk->is_unaliased = mg_PyList_GetItem(walk->leaves, i) != x;
    }
    return !mg_PyList_SetItem(walk->leaves, walk->count++, new_reference(x));
}

/* Checks the modes, the arguments and the guards, and returns the list of values for `replay`, as
   `CachedTrace.values_for` does. Returns null, with no exception, if the trace cannot serve this call. */
static object *values_for(const struct shortcut *s, object *trace, object *args) {
    struct walk walk = {s->argument, mg_PyList_New(s->leaves), 0, s->read_set_ids != 0};
    object *values = 0, *modes = walk.leaves ? mg_PyObject_GetAttr(s->mode, s->dict_name) : 0;
    if (modes && has_items(modes, &s->modes) && match_argument(s, &walk, args)) {
        if (!walk.is_unaliased) {
            values = CALL(s->values_for, trace, walk.leaves);
        } else {
            object *failed_guard = mg_PyObject_CallNoArgs(s->first_failed_guard);
            values = failed_guard == mg_None ? new_reference(walk.leaves) : 0;
            mg_Py_DecRef(failed_guard);
        }
    }
    mg_Py_DecRef(walk.leaves);
    mg_Py_DecRef(modes);
    /* If the trace does not fit, the Python method returns a string with the reason instead of a list. */
    return values && type_of(values) != s->list ? (mg_Py_DecRef(values), (object *)0) : values;
}

/* Does history.calls += 1, and returns whether that succeeded. */
static int count_the_call(const struct shortcut *s) {
    object *calls = mg_PyObject_GetAttr(s->history, s->calls_name);
    object *more = calls ? mg_PyNumber_Add(calls, s->one) : 0;
    const int is_done = more && !mg_PyObject_SetAttr(s->history, s->calls_name, more);
    mg_Py_DecRef(calls);
    mg_Py_DecRef(more);
    return is_done;
}

/* Gathers the inputs of the compiled code, runs it, and returns its list of arrays. */
static object *run_on_values(const struct shortcut *s, object *values) {
    object *inputs = mg_PyList_New(s->inputs), *x = inputs;
    for (word i = 0; x && i < s->inputs; i++) {
        if (s->input[i].ask) x = mg_PyObject_CallNoArgs(s->input[i].ask);
        else if ((x = mg_PyList_GetItem(values, s->input[i].place)))
            x = new_reference(s->input[i].is_tensor ? SLOT(x, s->at.data) : x);
        if (x) mg_PyList_SetItem(inputs, i, x);
    }
    object *arrays = x ? CALL(s->run, inputs) : 0;
    mg_Py_DecRef(inputs);
    return arrays;
}

/* Returns a shallow copy of `sample`, without calling its class's __init__. */
static object *copy_of(const struct class *class, object *sample) {
    object *copy = mg_PyType_GenericAlloc(class->type, 0);
    for (word i = 0; copy && i < class->slots; i++)
        SLOT(copy, class->offset[i]) = new_reference(SLOT(sample, class->offset[i]));
    return copy;
}

/* Returns a copy of the tensor `sample` that has a new id and holds `array`. If the sample has a node, so does the
   copy. */
static object *wrap(const struct shortcut *s, object *sample, object *array) {
    object *id = array ? mg_PyObject_CallNoArgs(s->tick) : 0, *node = SLOT(sample, s->at.node);
    node = !id ? 0 : node == mg_None ? new_reference(node) : copy_of(&s->node, node);
    object *tensor = node ? copy_of(&s->tensor, sample) : 0;
    if (tensor) {
        set_slot(tensor, s->at.id, id);
        set_slot(tensor, s->at.data, array);
        set_slot(tensor, s->at.node, node);
    }
    if (tensor && node != mg_None) {
        set_slot(node, s->at.node_id, id);
        set_slot(node, s->at.output, array);
    }
    mg_Py_DecRef(id);
    mg_Py_DecRef(node);
    return tensor;
}

/* Runs the compiled code, notes the time of its writes, and builds the result, as `CachedTrace.replay` does. */
static object *replay(const struct shortcut *s, object *values) {
    object *arrays = run_on_values(s, values), *now = arrays ? mg_PyObject_CallNoArgs(s->tick) : 0;
    for (word i = 0; now && i < s->writes; i++) set_slot(s->written[i], s->at.written_at, now);
    object *outputs = now ? mg_PyList_New(s->outputs) : 0, *tensor = outputs;
    for (word i = 0; tensor && i < s->outputs; i++)
        if ((tensor = wrap(s, s->sample[i], mg_PyList_GetItem(arrays, i)))) mg_PyList_SetItem(outputs, i, tensor);
    object *result = !tensor ? 0 : s->build ? CALL(s->build, outputs, values) : new_reference(tensor);
    mg_Py_DecRef(arrays);
    mg_Py_DecRef(now);
    mg_Py_DecRef(outputs);
    return result;
}

/* Python calls this as shortcut(trace, args). It returns the function's result. If the trace cannot serve the call, it
   returns MISSING, and nothing has been done. */
static object *shortcut(object *self, object *const *given, word count) {
    const struct shortcut *s = table_of(self);
    object *values = count == 2 ? values_for(s, given[0], given[1]) : 0;
    if (!values) return mg_PyErr_Occurred() ? 0 : new_reference(s->missing);
    object *result = !count_the_call(s) ? 0 : s->replay ? CALL(s->replay, given[0], values) : replay(s, values);
    mg_Py_DecRef(values);
    return result;
}

/* `struct method` is Python's PyMethodDef. bridge.py makes a built-in function from each of these four. */
enum { METH_NOARGS = 0x4, METH_O = 0x8, METH_FASTCALL = 0x80 };
struct method { const char *name; void *function; int flags; const char *doc; };
struct method mg_guards_hold = {"guards_hold", guards_hold, METH_NOARGS, 0};
struct method mg_dicts_are_same = {"dicts_are_same", dicts_are_same, METH_NOARGS, 0};
struct method mg_run = {"run", run, METH_O, 0};
struct method mg_shortcut = {"shortcut", shortcut, METH_FASTCALL, 0};
