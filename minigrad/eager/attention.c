/* Runs the compiler's attention kernel, from compiler/cpu/attention.h, for each head of each sequence in a batch.

   attention.py puts these macros in front of this file, compiles the whole, and calls mg_run_heads:

       T                        the element type, float or double
       DEPTH                    the number of features in a query or a key
       WIDTH                    the number of features in a value
       IS_BACKWARD              1 to compute the gradients of q, k and v, or 0 to compute the output
       FIRST_MASK, SECOND_MASK  for each of up to two masks: MG_ADDS if it is added to the scores, MG_HIDES if it
                                hides keys, or MG_ABSENT

   The lengths of the sequences are run-time arguments, so one compiled kernel serves all lengths. The heads are divided
   into parts, which the threads take. A head is never split, so the result is the same with any number of threads. */

/* An array of shape (batch, heads, rows, columns), in which each row is contiguous. The steps are the strides of the
   first three axes, counted in elements. */
typedef struct { int64_t address, batch_step, head_step, row_step; } operand;

/* The arguments of one call. Every field has 64 bits, so that Python can pack the struct with no padding. */
typedef struct {
    int64_t batch, heads, queries, keys, is_causal;
    int64_t pool, threads, parts;  /* `pool` is the address of the thread pool's function, or 0 to use this thread */
    int64_t scratch, scratch_size; /* the address of the working memory, and the number of elements for each thread */
    operand q, k, v, first_mask, second_mask, g; /* `g` is the gradient of the output */
    int64_t results[3]; /* the addresses of contiguous arrays: the output, or else the gradients of q, k and v */
    double scale;       /* the factor by which the dot products of queries and keys are multiplied */
} job;

/* Returns the start of one head's matrix in `x`. `head` counts through the heads of the whole batch. */
static const T *at_head(const job *work, operand x, int64_t head) {
    return (const T *)(intptr_t)x.address + head / work->heads * x.batch_step + head % work->heads * x.head_step;
}

static T *result_at(const job *work, int which, int64_t offset) { return (T *)(intptr_t)work->results[which] + offset; }

MG_PRODUCT_KERNEL void run_head(const job *work, int64_t head, T *scratch) {
    const mg_head h = {work->queries, work->keys, DEPTH, WIDTH, work->is_causal,
                       work->q.row_step, work->k.row_step, work->v.row_step, work->g.row_step};
    const mg_masking first = {FIRST_MASK, work->first_mask.row_step};
    const mg_masking second = {SECOND_MASK, work->second_mask.row_step};
    const T *q = at_head(work, work->q, head), *k = at_head(work, work->k, head), *v = at_head(work, work->v, head);
    const T *first_mask = at_head(work, work->first_mask, head), *second_mask = at_head(work, work->second_mask, head);
#if IS_BACKWARD
    /* The kernel writes the three gradients one after the other, so they go to scratch memory and are copied out.
       Its own working memory, `room`, follows them, at the next multiple of 16 elements. */
    const int64_t sizes[] = {h.queries * DEPTH, h.keys * DEPTH, h.keys * WIDTH};
    T *grads = scratch, *room = scratch + (sizes[0] + sizes[1] + sizes[2] + 15) / 16 * 16;
    TYPED(mg_attend_back)(h, first, second, (T)work->scale, q, k, v, first_mask, second_mask,
                          at_head(work, work->g, head), grads, room);
    for (int i = 0; i < 3; i++) {
        memcpy(result_at(work, i, head * sizes[i]), grads, sizes[i] * sizeof(T));
        grads += sizes[i];
    }
#else
    TYPED(mg_attend)(h, first, second, (T)work->scale, q, k, v, first_mask, second_mask,
                     result_at(work, 0, head * h.queries * WIDTH), scratch);
#endif
}

/* Computes the heads of one part. The thread pool calls this function, and `given` is the job. */
static void run_part(void *given, int part, int thread) {
    const job *work = given;
    const int64_t heads = work->batch * work->heads;
    T *scratch = (T *)(intptr_t)work->scratch + thread * work->scratch_size;
    for (int64_t head = heads * part / work->parts; head < heads * (part + 1) / work->parts; head++)
        run_head(work, head, scratch);
}

/* The entry point, which Python calls. */
void mg_run_heads(job *work) { mg_share_out(run_part, work, work->parts, work->pool, work->threads); }
