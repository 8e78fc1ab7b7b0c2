/* Copies between arrays of any strides, and runs element-wise kernels on such arrays. strided.py calls the functions
   whose names start with mg_. This file is compiled together with tiles.c, which comes before it.

   An element-wise kernel is compiled for one tile, a fixed number of contiguous elements. An input that is a transpose
   or a slice, or is broadcast, is staged: the elements that the tile needs are copied into scratch memory, which stays
   in the processor's first cache. So one kernel serves every shape, every layout and every broadcast. */
#include <stdlib.h>

enum {
    MOST_AXES = 64,     /* as in NumPy */
    MOST_ARRAYS = 16,   /* as in strided.py */
    SHORT_ROW = 16,     /* a row of fewer elements is not worth a loop of its own */
    PART_ELEMENTS = 8192,
    MOST_PARTS = 32,
};

/* The first fields of a NumPy array after its object header. They are part of NumPy's binary interface. Reading them
   here saves Python from spelling out each shape and each stride in each call. */
typedef struct { char *data; int ndim; intptr_t *shape, *strides; } array;

/* A copy of all the elements of one array to another. Addresses and strides are in bytes. */
typedef struct {
    int64_t from, to, element_bytes;
    int ndim; /* at least 2 */
    struct { int64_t size, from_stride, to_stride; } axes[MOST_AXES + 2];
} route;

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t size_of(const array *x) {
    int64_t size = 1;
    for (int axis = 0; axis < x->ndim; axis++) size *= x->shape[axis];
    return size;
}

/* Plans a copy of `from`, broadcast to the shape of `to`, with as few axes as possible. The last axis comes first.
   If `is_staging`, the destination is dense memory of that shape, with elements of the source's size. */
static void plan_route(route *r, const array *from, const array *to, int64_t element_bytes, int is_staging) {
    r->from = (intptr_t)from->data, r->to = (intptr_t)to->data, r->element_bytes = element_bytes, r->ndim = 0;
    int64_t dense_stride = element_bytes;
    for (int axis = to->ndim - 1; axis >= 0; axis--) {
        const int64_t size = to->shape[axis];
        if (size == 1) continue;
        const int own_axis = axis - (to->ndim - from->ndim);
        const int64_t from_stride = own_axis >= 0 && from->shape[own_axis] != 1 ? from->strides[own_axis] : 0;
        const int64_t to_stride = is_staging ? dense_stride : to->strides[axis];
        dense_stride *= size;
        const int inner = r->ndim - 1;
        if (inner >= 0 && from_stride == r->axes[inner].from_stride * r->axes[inner].size &&
            to_stride == r->axes[inner].to_stride * r->axes[inner].size) {
            r->axes[inner].size *= size; /* this axis carries on where the one inside it ends */
        } else {
            r->axes[r->ndim].size = size;
            r->axes[r->ndim].from_stride = from_stride;
            r->axes[r->ndim++].to_stride = to_stride;
        }
    }
    for (; r->ndim < 2; r->ndim++) {
        r->axes[r->ndim].size = 1;
        r->axes[r->ndim].from_stride = r->axes[r->ndim].to_stride = 0;
    }
}

/* With a constant `bytes`, each memcpy is one move, and the loops whose strides are constants are vectorised. */
static inline __attribute__((always_inline)) void copy_line_of(
    int bytes, char *restrict to, int64_t to_stride, const char *restrict from, int64_t from_stride, int64_t count) {
    if (to_stride == bytes && from_stride == bytes) memcpy(to, from, count * bytes);
    else if (to_stride == bytes && from_stride == 0)
        for (int64_t i = 0; i < count; i++) memcpy(to + i * bytes, from, bytes);
    else if (to_stride == bytes && from_stride == -bytes)
        for (int64_t i = 0; i < count; i++) memcpy(to + i * bytes, from - i * bytes, bytes);
    else {
        /* The empty assembly keeps this loop from being vectorised, which for single elements only adds work. */
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; i++, to += to_stride, from += from_stride) {
            memcpy(to, from, bytes);
            __asm__("" : "+r"(to));
        }
    }
}

/* Copies `count` elements along one axis of the route. */
static void copy_line(const route *r, int axis, int64_t to_address, int64_t from_address, int64_t count) {
    char *to = (char *)(intptr_t)to_address;
    const char *from = (const char *)(intptr_t)from_address;
    const int64_t to_stride = r->axes[axis].to_stride, from_stride = r->axes[axis].from_stride;
    switch (r->element_bytes) {
        case 1: copy_line_of(1, to, to_stride, from, from_stride, count); break;
        case 2: copy_line_of(2, to, to_stride, from, from_stride, count); break;
        case 4: copy_line_of(4, to, to_stride, from, from_stride, count); break;
        default: copy_line_of(8, to, to_stride, from, from_stride, count);
    }
}

/* Copies the elements from `start` up to `end`, counted in row-major order. `origin` takes the place of `r->to`. */
static void copy_range(const route *r, int64_t origin, int64_t start, int64_t end) {
    const int64_t columns = r->axes[0].size, rows = r->axes[1].size;
    while (start < end) {
        int64_t from = r->from, to = origin, rest = start;
        for (int axis = 0; axis < r->ndim; axis++) {
            const int64_t index = rest % r->axes[axis].size;
            from += index * r->axes[axis].from_stride;
            to += index * r->axes[axis].to_stride;
            rest /= r->axes[axis].size;
        }
        const int64_t column = start % columns, row = start / columns % rows;
        const int64_t whole_rows = column ? 0 : smaller(smaller(rows - row, (end - start) / columns), 512);
        if (!whole_rows) {
            const int64_t count = smaller(columns - column, end - start);
            copy_line(r, 0, to, from, count);
            start += count;
            continue;
        }
        /* A block of whole rows is copied row by row, or column by column if the rows are short. */
        const int along = columns < SHORT_ROW && whole_rows > columns, across = !along;
        for (int64_t line = 0; line < (along ? columns : whole_rows); line++)
            copy_line(r, along, to + line * r->axes[across].to_stride, from + line * r->axes[across].from_stride,
                      along ? whole_rows : columns);
        start += whole_rows * columns;
    }
}

static int count_parts(int64_t elements) { return (int)smaller(elements / PART_ELEMENTS + 1, MOST_PARTS); }

typedef struct { int64_t pool, threads, element_bytes, to, from; } copy_arguments;
typedef struct { route route; int64_t size; int parts; } copy_job;

static void copy_part(void *given, int part, int thread) {
    const copy_job *work = given;
    copy_range(&work->route, work->route.to, work->size * part / work->parts, work->size * (part + 1) / work->parts);
}

/* Does `to[...] = from`. The arrays must have one dtype, and must not overlap. */
void mg_copy(const copy_arguments *call) {
    const array *to = (const array *)(intptr_t)call->to;
    copy_job work;
    plan_route(&work.route, (const array *)(intptr_t)call->from, to, call->element_bytes, 0);
    work.size = size_of(to);
    work.parts = count_parts(work.size);
    mg_share_out(copy_part, &work, work.parts, call->pool, call->threads);
}

typedef struct { int64_t pool, threads, plan, count, arrays[]; } map_arguments;

/* One call of an element-wise kernel. `plan` is as in tiles.c, with an element for a row. Its first operands are the
   inputs and the outputs, and any others are the kernel's constants. */
typedef struct {
    const job *plan;
    int64_t size, count; /* the number of elements in each output, and the number of inputs and outputs */
    int parts, has_failed;
    char *scratch;
    route routes[MOST_ARRAYS];
} map_job;

static int is_dense(const route *r) {
    return r->ndim == 2 && r->axes[1].size == 1 && r->axes[0].from_stride == r->element_bytes &&
           r->from % r->element_bytes == 0;
}

static int is_one_number(const route *r) { return r->ndim == 2 && r->axes[1].size == 1 && !r->axes[0].from_stride; }

/* Returns the memory from which the kernel reads, or to which it writes, the tile of `count` elements at `start`. */
static char *stage(const map_job *work, int i, char *scratch, int64_t start, int64_t count, int is_first_tile) {
    const operand *x = &work->plan->operands[i];
    const route *r = &work->routes[i];
    const int64_t bytes = x->element_bytes, tile_size = work->plan->tile_rows;
    char *staged = scratch + x->staging;
    if (count == tile_size && is_dense(r)) return (char *)(intptr_t)r->from + start * bytes;
    if (x->access == WRITTEN || (is_one_number(r) && !is_first_tile)) return staged;
    copy_range(r, (intptr_t)staged - start * bytes, start, start + count);
    /* The last tile is filled up with copies of real elements, which fail no check that the real ones pass. */
    for (int64_t filled = count; filled < tile_size; filled *= 2)
        memcpy(staged + filled * bytes, staged, smaller(filled, tile_size - filled) * bytes);
    return staged;
}

static void map_part(void *given, int part, int thread) {
    map_job *work = given;
    const job *plan = work->plan;
    char *scratch = work->scratch + thread * plan->scratch_bytes;
    void **memory = (void **)(scratch + plan->pointers);
    memory[0] = scratch, memory[1] = 0, memory[2] = scratch + plan->counters;
    for (int64_t i = work->count; i < plan->operand_count; i++)
        memory[plan->operands[i].slot] = (void *)(intptr_t)plan->operands[i].address;

    const int64_t tiles = (work->size + plan->tile_rows - 1) / plan->tile_rows, first = tiles * part / work->parts;
    for (int64_t tile = first; tile < tiles * (part + 1) / work->parts; tile++) {
        const int64_t start = tile * plan->tile_rows, count = smaller(plan->tile_rows, work->size - start);
        for (int i = 0; i < work->count; i++)
            if (plan->operands[i].slot != plan->unused_slot)
                memory[plan->operands[i].slot] = stage(work, i, scratch, start, count, tile == first);
        if (run_to_the_end(plan, memory)) __atomic_store_n(&work->has_failed, 1, __ATOMIC_RELAXED);
        for (int i = 0; i < work->count && count < plan->tile_rows; i++) {
            const operand *x = &plan->operands[i];
            char *out = (char *)(intptr_t)work->routes[i].from + start * x->element_bytes;
            if (x->access == WRITTEN) memcpy(out, scratch + x->staging, count * x->element_bytes);
        }
    }
}

/* Runs an element-wise kernel. `arrays` are the inputs, and then the outputs, which must be dense and of one shape.
   Returns 1 if a run-time check in the kernel has failed or memory has run out, and otherwise 0. */
int mg_map(const map_arguments *call) {
    map_job work;
    work.plan = (const job *)(intptr_t)call->plan;
    const array *out = (const array *)(intptr_t)call->arrays[call->count - 1];
    work.size = size_of(out), work.count = call->count, work.has_failed = 0;
    work.parts = count_parts(work.size);
    for (int i = 0; i < work.count; i++) {
        const array *x = (const array *)(intptr_t)call->arrays[i];
        plan_route(&work.routes[i], x, out, work.plan->operands[i].element_bytes, 1);
    }

    char *block = malloc(call->threads * work.plan->scratch_bytes + 64);
    if (!block) return 1;
    work.scratch = block + (64 - (uintptr_t)block % 64); /* aligned for the widest vectors */
    mg_share_out(map_part, &work, work.parts, call->pool, call->threads);
    free(block);
    return work.has_failed;
}
