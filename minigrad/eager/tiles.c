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
} operand;

typedef struct {
    int64_t rows, scratch, parts, threads, pool, kernel;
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
    return x->access && (rows < work->tile_rows || x->row_step != x->row_bytes);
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
                copy_rows(copy, x->row_bytes, share, x->row_step, rows, x->row_bytes);
                memset(copy + rows * x->row_bytes, 0, (work->tile_rows - rows) * x->row_bytes);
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
            copy_rows(share, x->row_step, scratch + x->staging, x->row_bytes, rows, x->row_bytes);
    }
}

static void run_part(void *given, int part, int thread) {
    job *work = given;
    char *scratch = (char *)(intptr_t)work->scratch + thread * work->scratch_bytes;
    void **memory = (void **)(scratch + work->pointers);
    memory[0] = scratch, memory[1] = 0, memory[2] = scratch + work->counters;

    const int64_t tiles = (work->rows + work->tile_rows - 1) / work->tile_rows;
    for (int64_t tile = tiles * part / work->parts; tile < tiles * (part + 1) / work->parts; tile++)
        run_tile(work, scratch, tile, part);
}

/* Returns 1 if a check in the kernel has failed. */
int mg_run_tiles(job *work) {
    if (work->pool) ((thread_pool *)(intptr_t)work->pool)(run_part, work, (int)work->parts, (int)work->threads);
    else for (int part = 0; part < work->parts; part++) run_part(work, part, 0);
    return (int)work->has_failed;
}
