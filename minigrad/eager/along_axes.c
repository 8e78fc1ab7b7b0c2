/* Reductions and running totals along the middle axis of a dense array of shape (outer, length, inner). The sizes are
   run-time arguments, so one compiled kernel serves every shape. along_axes.py puts these macros in front of this file:

       T                        the element type
       TOTAL                    the type of a long running result, which is double for a sum of floats
       COMBINE(a, b)            the op's C expression, such as a + b
       IDENTITY                 the value that a reduction starts from
       RUNNING_TOTAL(lanes)     only for a running total: the loops that compiler/cpu/running_totals.py writes

   The work is divided into items, and the items into parts for the threads. Both follow from the shape alone, so the
   result is the same with any number of threads. */
#include <stdlib.h>

enum {
    LANES = 32,     /* the running results that a reduction keeps along a contiguous line, so that it vectorises */
    COLUMNS = 512,  /* the most neighbouring lines that one item takes, if `inner` is more than 1 */
    ROWS = 8,       /* the most lines that one item of a running total takes, if `inner` is 1 */
    SHORT_SUM = 32, /* the most terms that a running result of the type T takes, before it moves into a TOTAL */
    PARTS = 16,
};

typedef struct { int64_t pool, threads, x, out, outer, length, inner; } arguments;

typedef struct {
    const T *x;
    T *out;
    int64_t outer, length, inner;
    int64_t blocks;   /* how many items there are across the inner axis */
    int64_t segments; /* how many items there are along the reduced axis */
    int64_t items;
    TOTAL *partial; /* with several segments, their results, in the shape (outer, segments, inner) */
} job;

#ifdef RUNNING_TOTAL
static void run_item(const job *work, int64_t item) {
    const int64_t length = work->length, inner = work->inner;
    if (inner > 1) {
        const int64_t column = item % work->blocks * COLUMNS, start = item / work->blocks * length * inner + column;
        const int64_t lines = mg_min(COLUMNS, inner - column), line_stride = 1, stride = inner;
        const T *restrict x = work->x + start;
        T *restrict out = work->out + start;
        RUNNING_TOTAL(COLUMNS)
        return;
    }
    const int64_t lines = mg_min(ROWS, work->outer - item * ROWS), line_stride = length, stride = 1;
    const T *restrict x = work->x + item * ROWS * length;
    T *restrict out = work->out + item * ROWS * length;
    if (lines == 1) {
        RUNNING_TOTAL(1)
    } else {
        RUNNING_TOTAL(ROWS)
    }
}

static void divide(job *work) {
    work->items = work->inner > 1 ? work->outer * work->blocks : (work->outer + ROWS - 1) / ROWS;
}
#else
/* Returns the reduction of `count` contiguous elements. */
MG_INLINE TOTAL reduce_line(const T *restrict x, int64_t count) {
    TOTAL total = IDENTITY;
    while (count >= LANES) {
        const int64_t taken = mg_min(count / LANES, SHORT_SUM) * LANES;
        T lanes[LANES];
        MG_LANES for (int k = 0; k < LANES; k++) lanes[k] = x[k];
        for (int64_t i = LANES; i < taken; i += LANES)
            MG_LANES for (int k = 0; k < LANES; k++) lanes[k] = COMBINE(lanes[k], x[i + k]);
        x += taken, count -= taken;
        if (count < LANES) {
            /* The last chunk steps back so that it is full, and skips the elements that have been counted. */
            MG_LANES for (int k = 0; k < LANES; k++) {
                const T element = x[count - LANES + k], term = k >= LANES - (int)count ? element : IDENTITY;
                lanes[k] = COMBINE(lanes[k], term);
            }
            count = 0;
        }
        MG_LANES for (int k = 0; k < LANES / 2; k++) lanes[k] = COMBINE(lanes[k], lanes[k + LANES / 2]);
        MG_LANES for (int k = 0; k < LANES / 4; k++) lanes[k] = COMBINE(lanes[k], lanes[k + LANES / 4]);
        MG_LANES for (int k = 0; k < LANES / 8; k++) lanes[k] = COMBINE(lanes[k], lanes[k + LANES / 8]);
        for (int k = 0; k < LANES / 8; k++) total = COMBINE(total, (TOTAL)lanes[k]);
    }
    for (int64_t i = 0; i < count; i++) total = COMBINE(total, (TOTAL)x[i]);
    return total;
}

/* Reduces each of `width` neighbouring columns over `count` rows, which lie `stride` elements apart. */
static void reduce_columns(const T *restrict x, int64_t count, int64_t stride, int64_t width, TOTAL *restrict totals) {
    for (int64_t k = 0; k < width; k++) totals[k] = IDENTITY;
    for (int64_t first = 0; first < count; first += SHORT_SUM) {
        T lanes[COLUMNS];
        for (int64_t k = 0; k < width; k++) lanes[k] = x[first * stride + k];
        for (int64_t row = first + 1; row < mg_min(first + SHORT_SUM, count); row++)
            for (int64_t k = 0; k < width; k++) lanes[k] = COMBINE(lanes[k], x[row * stride + k]);
        for (int64_t k = 0; k < width; k++) totals[k] = COMBINE(totals[k], (TOTAL)lanes[k]);
    }
}

static void run_item(const job *work, int64_t item) {
    const int64_t length = work->length, inner = work->inner;
    TOTAL totals[COLUMNS];
    if (inner == 1 && work->segments == 1) { /* the item is a run of whole lines */
        for (int64_t line = work->outer * item / work->items; line < work->outer * (item + 1) / work->items; line++)
            work->out[line] = reduce_line(work->x + line * length, length);
        return;
    }
    const int64_t column = item % work->blocks * COLUMNS, width = mg_min(COLUMNS, inner - column);
    const int64_t row = item / work->blocks; /* of the result, or of the partial results */
    const int64_t segment = row % work->segments, first = length * segment / work->segments;
    const int64_t count = length * (segment + 1) / work->segments - first;
    const T *x = work->x + (row / work->segments * length + first) * inner + column;
    if (inner == 1) totals[0] = reduce_line(x, count);
    else reduce_columns(x, count, inner, width, totals);
    if (work->partial) memcpy(work->partial + row * inner + column, totals, width * sizeof(TOTAL));
    else for (int64_t k = 0; k < width; k++) work->out[row * inner + column + k] = totals[k];
}

/* If there are too few lines to share among threads, each line is cut into segments. */
static void divide(job *work) {
    const int64_t wanted = PARTS / (work->outer * work->blocks), most = work->length / SHORT_SUM;
    if (wanted > 1 && most > 1) work->segments = mg_min(wanted, most);
    const int has_whole_lines = work->inner == 1 && work->segments == 1;
    work->items = has_whole_lines ? mg_min(work->outer, PARTS) : work->outer * work->segments * work->blocks;
}
#endif

static void run_part(void *given, int part, int thread) {
    const job *work = given;
    const int64_t parts = mg_min(work->items, PARTS);
    for (int64_t item = work->items * part / parts; item < work->items * (part + 1) / parts; item++) run_item(work, item);
}

static void combine_segments(const job *work) {
    for (int64_t row = 0; row < work->outer; row++) {
        TOTAL *totals = work->partial + row * work->segments * work->inner;
        for (int64_t segment = 1; segment < work->segments; segment++)
            for (int64_t k = 0; k < work->inner; k++) totals[k] = COMBINE(totals[k], totals[segment * work->inner + k]);
        for (int64_t k = 0; k < work->inner; k++) work->out[row * work->inner + k] = totals[k];
    }
}

/* The entry point, which Python calls. Returns 1 if memory has run out, and otherwise 0. */
int mg_along_axis(const arguments *call) {
    job work = {(const T *)(intptr_t)call->x, (T *)(intptr_t)call->out, call->outer, call->length, call->inner};
    work.blocks = (work.inner + COLUMNS - 1) / COLUMNS;
    work.segments = 1;
    divide(&work);
    if (work.segments > 1 && !(work.partial = malloc(work.outer * work.segments * work.inner * sizeof(TOTAL)))) return 1;
    mg_share_out(run_part, &work, mg_min(work.items, PARTS), call->pool, call->threads);
    if (work.partial) combine_segments(&work);
    free(work.partial);
    return 0;
}
