/* Runs a kernel that was compiled for one tile, which is a fixed number of rows, over any number of rows.

   The tiles are dealt out to parts, and the threads take the parts. Which tiles a part gets depends only on the
   sizes, so the result is the same with any number of threads. */
#include <stdint.h>
#include <string.h>

enum { READ = 1, WRITTEN = 2 };

/* One array. Every field has 64 bits, so that Python can fill in the whole job as a table of integers. */
typedef struct {
    int64_t address;
    int64_t slot;      /* where the kernel looks for it */
    int64_t tile_step; /* the bytes from one tile's share to the next; 0 if all tiles share the array */
    int64_t part_step; /* the same for a total, of which each part has its own */
    int64_t access;    /* READ, WRITTEN or both for an array with rows, and 0 for any other */
    int64_t row_bytes, row_step;
    int64_t staging; /* the place in a thread's scratch memory for a copy of one tile */
    int64_t staged_row_bytes; /* the length of a row for the kernel, which may be more than `row_bytes` */
    int64_t element_bytes;
    int64_t sum; /* for a total: the address at which the parts' entries are added up in the end, or 0 */
} operand;

typedef struct {
    int64_t rows, scratch, parts, threads, pool, clears_totals, kernel;
    int64_t tile_rows, scratch_bytes; /* a thread's scratch memory starts with the kernel's arena */
    int64_t pointers, counters;       /* where the kernel's table of pointers and its loop counters lie in that */
    int64_t has_failed, operand_count;
    operand operands[];
} job;

typedef int tile_kernel(void **memory, int resume);
typedef void region(void *job, int part, int thread);
typedef void thread_pool(region *, void *job, int parts, int threads);

/* The kernel needs whole tiles with no gaps. Any other goes through a copy, which zeros fill up. */
static int is_staged(const job *work, const operand *x, int64_t rows) {
    return x->access && (rows < work->tile_rows || x->row_step != x->row_bytes || x->row_bytes != x->staged_row_bytes);
}

static void copy_rows(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t rows, int64_t bytes) {
    if (to_step == bytes && from_step == bytes) memcpy(to, from, rows * bytes);
    else for (int64_t row = 0; row < rows; row++) memcpy(to + row * to_step, from + row * from_step, bytes);
}

static void run_tile(job *work, char *scratch, int64_t tile, int part) {
    void **memory = (void **)(scratch + work->pointers);
    const int64_t left = work->rows - tile * work->tile_rows;
    const int64_t rows = left < work->tile_rows ? left : work->tile_rows;
    const operand *const end = work->operands + work->operand_count;

    for (const operand *x = work->operands; x < end; x++) {
        char *share = (char *)(intptr_t)x->address + tile * x->tile_step + part * x->part_step;
        if (is_staged(work, x, rows)) {
            char *copy = scratch + x->staging;
            if (x->access & READ) {
                const int64_t filled = x->row_bytes == x->staged_row_bytes ? rows : 0;
                memset(copy + filled * x->staged_row_bytes, 0, (work->tile_rows - filled) * x->staged_row_bytes);
                copy_rows(copy, x->staged_row_bytes, share, x->row_step, rows, x->row_bytes);
            }
            share = copy;
        }
        memory[x->slot] = share;
    }

    int status = 0;
    do status = ((tile_kernel *)(intptr_t)work->kernel)(memory, status);
    while (status < 0); /* a long loop pauses now and then, which is of no use here */
    if (status) __atomic_store_n(&work->has_failed, 1, __ATOMIC_RELAXED);

    for (const operand *x = work->operands; x < end; x++) {
        char *share = (char *)(intptr_t)x->address + tile * x->tile_step;
        if (x->access & WRITTEN && is_staged(work, x, rows))
            copy_rows(share, x->row_step, scratch + x->staging, x->staged_row_bytes, rows, x->row_bytes);
    }
}

static void run_part(void *given, int part, int thread) {
    job *work = given;
    char *scratch = (char *)(intptr_t)work->scratch + thread * work->scratch_bytes;
    void **memory = (void **)(scratch + work->pointers);
    memory[0] = scratch, memory[1] = 0, memory[2] = scratch + work->counters;

    for (const operand *x = work->operands; work->clears_totals && x < work->operands + work->operand_count; x++)
        if (x->part_step) memset((char *)(intptr_t)x->address + part * x->part_step, 0, x->part_step);

    const int64_t tiles = (work->rows + work->tile_rows - 1) / work->tile_rows;
    for (int64_t tile = tiles * part / work->parts; tile < tiles * (part + 1) / work->parts; tile++)
        run_tile(work, scratch, tile, part);
}

/* One stretch of the elements of a total. The parts are always added in the same order. */
#define ADD_UP(T)                                                                         \
    do {                                                                                  \
        const T *restrict entries = (const T *)(intptr_t)x->address;                      \
        T *restrict sum = (T *)(intptr_t)x->sum;                                          \
        for (int64_t i = start; i < end; i++) sum[i] = entries[i] + entries[size + i];    \
        for (int64_t other = 2; other < work->parts; other++)                             \
            for (int64_t i = start; i < end; i++) sum[i] += entries[other * size + i];    \
    } while (0)

static void add_up_totals(void *given, int part, int thread) {
    const job *work = given;
    for (const operand *x = work->operands; x < work->operands + work->operand_count; x++) {
        if (!x->sum) continue;
        const int64_t size = x->part_step / x->element_bytes;
        const int64_t start = size * part / work->parts, end = size * (part + 1) / work->parts;
        if (x->element_bytes == sizeof(float)) ADD_UP(float);
        else ADD_UP(double);
    }
}

static void for_each_part(region *function, job *work) {
    if (work->pool) ((thread_pool *)(intptr_t)work->pool)(function, work, (int)work->parts, (int)work->threads);
    else for (int part = 0; part < work->parts; part++) function(work, part, 0);
}

/* Returns 1 if a check in the kernel has failed. */
int mg_run_tiles(job *work) {
    for_each_part(run_part, work);
    int has_sums = 0;
    for (int64_t i = 0; i < work->operand_count; i++) has_sums |= work->operands[i].sum != 0;
    if (has_sums) for_each_part(add_up_totals, work);
    return (int)work->has_failed;
}
