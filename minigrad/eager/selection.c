/* Finds the indices of the first `count` ranks of each row of a dense matrix. selection.py puts two macros in front of
   this file: T, the element type, and SELECT_FIRST, the code that compiler/cpu/sorting.py writes for one row. */

enum { PARTS = 16 };

typedef struct { int64_t pool, threads, keys, order, rows, length, count; } job;

static void run_part(void *given, int part, int thread) {
    const job *work = given;
    const int64_t length = work->length, count = work->count;
    for (int64_t row = work->rows * part / PARTS; row < work->rows * (part + 1) / PARTS; row++) {
        const T *keys = (const T *)(intptr_t)work->keys + row * length;
        int64_t *order = (int64_t *)(intptr_t)work->order + row * count;
        SELECT_FIRST
    }
}

/* The entry point, which Python calls. */
void mg_select(job *work) { mg_share_out(run_part, work, PARTS, work->pool, work->threads); }
