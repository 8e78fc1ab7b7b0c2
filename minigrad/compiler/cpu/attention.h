/* Attention for one head, and its gradients. cpu/attention.py and eager/attention.c call mg_attend and mg_attend_back.
   This header comes after matmul.h, whose conventions it shares: T is the element type, and TYPED(f) is the
   version of f for that type.

       scores  = scale * q k^T, with the masks applied       [queries][keys]
       weights = the softmax of each row of the scores       [queries][keys]
       out     = weights v                                   [queries][width]

   For a long sequence the scores would take a great deal of memory. But each query's row is independent of the others,
   so this file takes a BLOCK of queries at a time, as many as two vectors have lanes, and only that block's scores ever
   exist. They are stored transposed, in a TABLE of the shape [key][lane], with one query in each lane. The softmax then
   runs down the table with whole vectors, and never has to sum across the lanes of a vector.

   In the functions below, the block holds `count` queries from the query `first` on, and its table has a row for each
   of the first `visible` keys. That is all the keys, unless the attention is causal, and later keys can be skipped.
   `strip` is scratch memory for one operand of a product. */

/* This first section does not depend on T, and is compiled only once. */
#ifndef MG_SAFE_BOUND
#define MG_SAFE_BOUND 1e15f /* sums of products of numbers below this bound stay finite */

/* q is [queries][depth], k is [keys][depth] and v is [keys][width]. The last four fields are the strides between the
   rows of q, k, v and the output's gradient g. */
typedef struct { int64_t queries, keys, depth, width, is_causal, q_row, k_row, v_row, g_row; } mg_head;

/* A mask is either absent, or is added to the scores, or hides the keys at which it is 0. */
enum { MG_ABSENT, MG_ADDS, MG_HIDES };
/* A mask has a row of T for each query. `row` is the stride between them, which is 0 if all queries share one row. */
typedef struct { int64_t kind, row; } mg_masking;
#endif

/* TYPED(MG_LANES) is the number of lanes in a vector. MG_LANES alone, from lanes.h, marks a loop to be vectorised. */
#define BLOCK (2 * TYPED(MG_LANES))
#define EACH_LANE MG_LANES for (int l = 0; l < BLOCK; l++)
#define AT(table) table[j * BLOCK + l] /* the entry for the key j and the lane l */

/* Skipping keys

   A key that causal attention hides has a weight of 0, so it can usually be skipped. But 0 times infinity is NaN, and
   the definition of attention would show that NaN. So keys are skipped only if all the numbers are safely finite. */

/* Returns whether every element of the matrix, times `scale`, is smaller in size than MG_SAFE_BOUND. NaN is not. */
MG_INLINE int TYPED(mg_is_bounded)(int64_t rows, int64_t columns, const T *x, int64_t x_row, T scale) {
    int is_unsafe = 0;
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j++) is_unsafe |= !(fabs(x[i * x_row + j] * scale) < MG_SAFE_BOUND);
    return !is_unsafe;
}

/* Returns whether there may be keys to skip, and q, k and v allow it. */
MG_INLINE int TYPED(mg_may_skip)(mg_head h, T scale, const T *q, const T *k, const T *v) {
    return h.is_causal && h.keys > BLOCK && TYPED(mg_is_bounded)(h.queries, h.depth, q, h.q_row, scale) &&
           TYPED(mg_is_bounded)(h.keys, h.depth, k, h.k_row, 1) && TYPED(mg_is_bounded)(h.keys, h.width, v, h.v_row, 1);
}

/* Returns whether a mask allows it too. A mask that is added may hold minus infinity, but no NaN or huge value. */
MG_INLINE int TYPED(mg_mask_is_bounded)(mg_head h, mg_masking m, const T *mask) {
    int is_unsafe = 0;
    for (int64_t i = 0; m.kind == MG_ADDS && i < (m.row ? h.queries : 1); i++)
        for (int64_t j = 0; j < h.keys; j++) is_unsafe |= !(mask[i * m.row + j] < MG_SAFE_BOUND);
    return !is_unsafe;
}

/* Returns how many keys the block needs. With `skips`, those are the keys up to its last query, rounded up to whole
   tiles of the matrix product. */
MG_INLINE int64_t TYPED(mg_visible_keys)(mg_head h, int64_t first, int skips) {
    return skips ? mg_min(h.keys, (first + BLOCK + MG_TILE_ROWS - 1) / MG_TILE_ROWS * MG_TILE_ROWS) : h.keys;
}

/* Three kinds of product

   Below, `per_key` is a matrix with a row for each key, such as k or v. `per_query` has a row for each query of the
   block, such as the block's part of q or g.

   All three call mg_multiply_strip. Its last five arguments are whether to add to the result, and four that are only
   for prefetching, which are 0 here. MG_DEPTH is the most rows of a strip that are used at a time. */

/* Sets table[key][lane] to `scale` times the dot product of per_key[key] and per_query[lane]. */
MG_INLINE void TYPED(mg_dot_products)(mg_head h, int64_t visible, int64_t count, int64_t depth,
                                      const T *per_key, int64_t key_row, const T *per_query, int64_t query_row,
                                      T scale, T *restrict strip, T *table) {
    if (count < BLOCK) memset(strip, 0, depth * BLOCK * sizeof(T));
    TYPED(mg_transpose)(count, depth, per_query, query_row, strip, BLOCK);
    for (int64_t i = 0; scale != 1 && i < depth * BLOCK; i++) strip[i] *= scale;
    TYPED(mg_multiply_strip)(visible, h.keys % MG_TILE_ROWS, BLOCK, depth, per_key, MG_TILE_ROWS * key_row, key_row, 1,
                             strip, BLOCK, table, BLOCK, 0, 0, 0, 0, 0);
}

/* Sets out[lane] to `scale` times the sum over the keys of table[key][lane] * per_key[key]. */
MG_INLINE void TYPED(mg_sum_over_keys)(int64_t visible, int64_t count, int64_t width, const T *per_key, int64_t key_row,
                                       const T *table, T scale, T *restrict strip, T *out) {
    /* The table already has the layout of a packed strip, so the product gives the result transposed. */
    for (int64_t j = 0; j < visible; j += MG_DEPTH)
        TYPED(mg_multiply_strip)(width, width % MG_TILE_ROWS, BLOCK, mg_min(MG_DEPTH, visible - j),
                                 per_key + j * key_row, MG_TILE_ROWS, 1, key_row,
                                 table + j * BLOCK, BLOCK, strip, BLOCK, j > 0, 0, 0, 0, 0);
    for (int64_t i = 0; scale != 1 && i < width * BLOCK; i++) strip[i] *= scale;
    TYPED(mg_transpose)(width, count, strip, BLOCK, out, width);
}

/* Adds to out[key] `scale` times the sum over the block's queries of table[key][lane] * per_query[lane]. */
MG_INLINE void TYPED(mg_add_sum_over_queries)(mg_head h, int64_t visible, int64_t count, int64_t width,
                                              const T *per_query, int64_t query_row, const T *table,
                                              T scale, T *restrict strip, T *out) {
/* Does so for one strip of columns, from the column j on. `pitch` is the stride between the packed strip's rows. */
#define STRIP(j, columns)                                                                                            \
    do {                                                                                                             \
        const int pitch = (columns) > BLOCK / 2 ? BLOCK : BLOCK / 2;                                                 \
        TYPED(mg_pack_strip)(count, columns, per_query + (j), query_row, 1, strip);                                  \
        for (int64_t i = 0; scale != 1 && i < count * pitch; i++) strip[i] *= scale;                                 \
        TYPED(mg_multiply_strip)(visible, h.keys % MG_TILE_ROWS, columns, count, table, MG_TILE_ROWS * BLOCK, BLOCK, \
                                 1, strip, pitch, out + (j), width, 1, 0, 0, 0, 0);                                  \
    } while (0)
    for (int64_t j = 0; j + BLOCK <= width; j += BLOCK) STRIP(j, BLOCK);
    if (width % BLOCK) STRIP(width / BLOCK * BLOCK, width % BLOCK);
#undef STRIP
}

/* Masks and softmax */

/* If the attention is causal, writes `value` wherever the key comes after the query. */
MG_INLINE void TYPED(mg_hide_future)(mg_head h, int64_t first, int64_t visible, T value, T *table) {
    for (int64_t j = first + 1; h.is_causal && j < visible; j++) {
        const int hidden = (int)mg_min(j - first, BLOCK); /* the lanes whose queries come before the key j */
        EACH_LANE table[j * BLOCK + l] = l < hidden ? value : table[j * BLOCK + l];
    }
}

/* Sets total[l] to the sum of `term` over the keys j. It adds up several short sums, since one long sum would lose
   accuracy in float32. */
#define SUM_DOWN_TABLE(total, term)                                                                      \
    EACH_LANE total[l] = 0;                                                                              \
    for (int64_t start = 0; start < visible; start += MG_DEPTH) {                                        \
        T part[BLOCK] = {0};                                                                             \
        for (int64_t j = start; j < mg_min(start + MG_DEPTH, visible); j++) EACH_LANE part[l] += (term); \
        EACH_LANE total[l] += part[l];                                                                   \
    }

/* Copies the block's rows of a mask into a table, so that they are laid out as the scores are. */
MG_INLINE void TYPED(mg_mask_to_table)(mg_masking m, const T *mask, int64_t first, int64_t count, int64_t visible,
                                       T *table) {
    if (m.kind == MG_ABSENT) return;
    if (m.row && count < BLOCK) memset(table, 0, visible * BLOCK * sizeof(T));
    if (m.row) TYPED(mg_transpose)(count, visible, mask + first * m.row, m.row, table, BLOCK);
    for (int64_t j = 0; !m.row && j < visible; j++) EACH_LANE AT(table) = mask[j];
}

/* Applies a mask's table to the scores, or with `is_backward` to their gradient, which an added mask leaves as it
   is. */
MG_INLINE void TYPED(mg_apply_mask)(mg_masking m, int is_backward, int64_t visible, const T *restrict mask,
                                    T *restrict scores) {
    for (int64_t i = 0; m.kind == MG_ADDS && !is_backward && i < visible * BLOCK; i++) scores[i] += mask[i];
    for (int64_t i = 0; m.kind == MG_HIDES && i < visible * BLOCK; i++)
        scores[i] = mask[i] ? scores[i] : is_backward ? 0 : -INFINITY;
}

/* Turns the scores into weights, in place: exp(score - the largest score), divided by the sum of those terms.

   If all of a query's keys are hidden, its weights become 0 rather than NaN. That is why the largest score starts from
   a finite number, and why a sum below 1, which can only be such a query's 0, is replaced by 1. */
MG_INLINE void TYPED(mg_softmax)(mg_head h, int64_t first, int64_t visible, T *restrict scores) {
    T largest[BLOCK], total[BLOCK];
    TYPED(mg_hide_future)(h, first, visible, -INFINITY, scores);
    EACH_LANE largest[l] = _Generic((T)0, float: -__FLT_MAX__, default: -__DBL_MAX__);
    for (int64_t j = 0; j < visible; j++) EACH_LANE largest[l] = AT(scores) > largest[l] ? AT(scores) : largest[l];
    SUM_DOWN_TABLE(total, AT(scores) = exp(AT(scores) - largest[l]))
    EACH_LANE total[l] = 1 / (total[l] < 1 ? 1 : total[l]);
    for (int64_t j = 0; j < visible; j++) EACH_LANE AT(scores) *= total[l];
}

/* Turns the gradient of the weights into the gradient of the scores, in place: w * grad - w * sum(w * grad). The tests
   for 0 keep a factor of 0 from making NaN with an infinite one. */
MG_INLINE void TYPED(mg_softmax_back)(mg_head h, int64_t first, int64_t visible, const T *restrict weights,
                                      T *restrict grad) {
    T total[BLOCK];
    SUM_DOWN_TABLE(total, AT(grad) = AT(weights) == 0 ? 0 : AT(weights) * AT(grad))
    for (int64_t j = 0; j < visible; j++) EACH_LANE AT(grad) -= total[l] == 0 ? 0 : total[l] * AT(weights);
    TYPED(mg_hide_future)(h, first, visible, 0, grad);
}

/* The forward and the backward pass

   They share the four macros below, which use the functions' own variables. */

/* Divides the scratch memory `room` into the strip, this many tables (the first is `weights`), and a table for each
   mask that is present. `scratch_size_for_head` in attention.py works out its size. */
#define DIVIDE_SCRATCH(tables)                                                                   \
    const int64_t strip_size = (h.depth + h.width + BLOCK) * BLOCK, table_size = h.keys * BLOCK; \
    T *const strip = room;                                                                       \
    T *const weights = strip + strip_size;                                                       \
    T *const first_table = weights + tables * table_size;                                        \
    T *const second_table = first_table + !!first_masking.kind * table_size

#define MAY_SKIP                                                                                         \
    (TYPED(mg_may_skip)(h, scale, q, k, v) && TYPED(mg_mask_is_bounded)(h, first_masking, first_mask) && \
     TYPED(mg_mask_is_bounded)(h, second_masking, second_mask))

/* Loops over the blocks of queries, and sets `first`, `count` and `visible` for each. */
#define EACH_BLOCK                                                                                   \
    for (int64_t first = 0, count, visible;                                                          \
         first < h.queries && (count = h.queries % BLOCK ? mg_min(BLOCK, h.queries - first) : BLOCK, \
                               visible = TYPED(mg_visible_keys)(h, first, skips));                   \
         first += BLOCK)

/* Fills the table `weights` for the current block. */
#define COMPUTE_WEIGHTS                                                                                         \
    TYPED(mg_dot_products)(h, visible, count, h.depth, k, h.k_row, q + first * h.q_row, h.q_row, scale, strip,  \
                           weights);                                                                            \
    TYPED(mg_mask_to_table)(first_masking, first_mask, first, count, visible, first_table);                     \
    TYPED(mg_mask_to_table)(second_masking, second_mask, first, count, visible, second_table);                  \
    TYPED(mg_apply_mask)(first_masking, 0, visible, first_table, weights);                                      \
    TYPED(mg_apply_mask)(second_masking, 0, visible, second_table, weights);                                    \
    TYPED(mg_softmax)(h, first, visible, weights)

/* Writes the output of one head to `out`. */
MG_INLINE void TYPED(mg_attend)(mg_head h, mg_masking first_masking, mg_masking second_masking, T scale,
                                const T *q, const T *k, const T *v, const T *first_mask, const T *second_mask,
                                T *out, T *room) {
    DIVIDE_SCRATCH(1);
    const int skips = MAY_SKIP;
    EACH_BLOCK {
        COMPUTE_WEIGHTS;
        TYPED(mg_sum_over_keys)(visible, count, h.width, v, h.v_row, weights, 1, strip, out + first * h.width);
    }
}

/* Writes the gradients of q, k and v to `out`, one after the other, given the gradient `g` of the head's output. The
   forward pass has kept nothing, so the weights are computed again. */
MG_INLINE void TYPED(mg_attend_back)(mg_head h, mg_masking first_masking, mg_masking second_masking, T scale,
                                     const T *q, const T *k, const T *v, const T *first_mask, const T *second_mask,
                                     const T *g, T *out, T *room) {
    DIVIDE_SCRATCH(2);
    T *const grad = weights + h.keys * BLOCK; /* the second table */
    T *const k_grad = out + h.queries * h.depth;
    T *const v_grad = k_grad + h.keys * h.depth;
    const int skips = MAY_SKIP && TYPED(mg_is_bounded)(h.queries, h.width, g, h.g_row, 1);
    memset(k_grad, 0, h.keys * (h.depth + h.width) * sizeof(T)); /* which clears v_grad too */
    EACH_BLOCK {
        COMPUTE_WEIGHTS;
        /* v_grad += weights^T g */
        TYPED(mg_add_sum_over_queries)(h, visible, count, h.width, g + first * h.g_row, h.g_row, weights, 1, strip,
                                       v_grad);
        /* grad = g v^T is the gradient of the weights. Going back through the softmax and the masks makes it the
           gradient of the scores. */
        TYPED(mg_dot_products)(h, visible, count, h.width, v, h.v_row, g + first * h.g_row, h.g_row, 1, strip, grad);
        TYPED(mg_softmax_back)(h, first, visible, weights, grad);
        TYPED(mg_apply_mask)(first_masking, 1, visible, first_table, grad);
        TYPED(mg_apply_mask)(second_masking, 1, visible, second_table, grad);
        /* k_grad += scale * grad^T q, and the block's rows of q's gradient are scale * grad k. */
        TYPED(mg_add_sum_over_queries)(h, visible, count, h.depth, q + first * h.q_row, h.q_row, grad, scale, strip,
                                       k_grad);
        TYPED(mg_sum_over_keys)(visible, count, h.depth, k, h.k_row, grad, scale, strip, out + first * h.depth);
    }
}

#undef COMPUTE_WEIGHTS
#undef EACH_BLOCK
#undef MAY_SKIP
#undef DIVIDE_SCRATCH
#undef SUM_DOWN_TABLE
#undef AT
#undef EACH_LANE
#undef BLOCK
#undef TYPED
#undef T
