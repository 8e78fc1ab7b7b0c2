/* Attention of one head, for element type T. It takes a block of queries at a time, one in each lane of two vectors,
   so only that block's scores ever exist, and softmax needs no sum across lanes. It comes after matmul.h. */
#ifndef MG_TAME
#define MG_TAME 1e15f /* sums of products of such numbers stay finite */
typedef struct { int64_t queries, keys, depth, width, is_causal, q, k, v, g; } mg_head;
/* A mask has a row of T for each query, so many elements apart. */
enum { MG_ABSENT, MG_ADDS, MG_HIDES };
typedef struct { int64_t kind, row; } mg_masking;
#endif
#define BLOCK (2 * TYPED(MG_LANES))
#define MASKINGS mg_masking first_masking, mg_masking second_masking
#define MASKS const T *first_mask, const T *second_mask
#define EACH_LANE MG_LANES for (int l = 0; l < BLOCK; l++)

MG_INLINE int TYPED(mg_is_tame)(int64_t rows, int64_t columns, const T *x, int64_t x_row, T scale) {
    int is_wild = 0;
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j++) is_wild |= !(fabs(x[i * x_row + j] * scale) < MG_TAME);
    return !is_wild;
}

/* A hidden key has a weight of 0, and can be left out unless that would meet NaN or infinity. */
MG_INLINE int TYPED(mg_may_skip)(mg_head h, T scale, const T *q, const T *k, const T *v) {
    return h.is_causal && h.keys > BLOCK && TYPED(mg_is_tame)(h.queries, h.depth, q, h.q, scale) &&
           TYPED(mg_is_tame)(h.keys, h.depth, k, h.k, 1) && TYPED(mg_is_tame)(h.keys, h.width, v, h.v, 1);
}

MG_INLINE int TYPED(mg_adds_tamely)(mg_head h, mg_masking m, const T *mask) {
    int is_wild = 0;
    for (int64_t i = 0; m.kind == MG_ADDS && i < (m.row ? h.queries : 1); i++)
        for (int64_t j = 0; j < h.keys; j++) is_wild |= !(mask[i * m.row + j] < MG_TAME);
    return !is_wild;
}

MG_INLINE int64_t TYPED(mg_reach)(mg_head h, int64_t first, int skips) {
    return skips ? mg_min(h.keys, (first + BLOCK + MG_TILE_ROWS - 1) / MG_TILE_ROWS * MG_TILE_ROWS) : h.keys;
}

/* out[key][lane] is the dot product of that row of `keys` with that row of `rows`, scaled. */
MG_INLINE void TYPED(mg_dots)(mg_head h, int64_t reach, int64_t count, int64_t depth, const T *keys, int64_t key_row,
                              const T *rows, int64_t row, T scale, T *restrict strip, T *out) {
    if (count < BLOCK) memset(strip, 0, depth * BLOCK * sizeof(T));
    TYPED(mg_transpose)(count, depth, rows, row, strip, BLOCK);
    for (int64_t i = 0; scale != 1 && i < depth * BLOCK; i++) strip[i] *= scale;
    TYPED(mg_strip)(reach, h.keys % MG_TILE_ROWS, BLOCK, depth, keys, MG_TILE_ROWS * key_row, key_row, 1, strip, BLOCK, out,
                    BLOCK, 0, 0, 0, 0, 0);
}

/* Row `lane` of `out` is the sum of the rows of `keys`, each times weights[key][lane]; scaled. */
MG_INLINE void TYPED(mg_mix)(int64_t reach, int64_t count, int64_t width, const T *keys, int64_t key_row, const T *weights,
                             T scale, T *restrict strip, T *out) {
    for (int64_t j = 0; j < reach; j += MG_DEPTH)
        TYPED(mg_strip)(width, width % MG_TILE_ROWS, BLOCK, mg_min(MG_DEPTH, reach - j), keys + j * key_row, MG_TILE_ROWS, 1,
                        key_row, weights + j * BLOCK, BLOCK, strip, BLOCK, j > 0, 0, 0, 0, 0);
    for (int64_t i = 0; scale != 1 && i < width * BLOCK; i++) strip[i] *= scale;
    TYPED(mg_transpose)(width, count, strip, BLOCK, out, width);
}

/* Row `key` of `out` gains the sum of the `rows`, each scaled and times weights[key][lane]. */
MG_INLINE void TYPED(mg_credit)(mg_head h, int64_t reach, int64_t count, int64_t width, const T *rows, int64_t row,
                                const T *weights, T scale, T *restrict strip, T *out) {
#define COLUMNS(j, columns)                                                                                      \
    do {                                                                                                         \
        const int pitch = (columns) > BLOCK / 2 ? BLOCK : BLOCK / 2;                                             \
        TYPED(mg_pack_strip)(count, columns, rows + (j), row, 1, strip);                                         \
        for (int64_t i = 0; scale != 1 && i < count * pitch; i++) strip[i] *= scale;                             \
        TYPED(mg_strip)(reach, h.keys % MG_TILE_ROWS, columns, count, weights, MG_TILE_ROWS * BLOCK, BLOCK, 1,   \
                        strip, pitch, out + (j), width, 1, 0, 0, 0, 0);                                          \
    } while (0)
    for (int64_t j = 0; j + BLOCK <= width; j += BLOCK) COLUMNS(j, BLOCK);
    if (width % BLOCK) COLUMNS(width / BLOCK * BLOCK, width % BLOCK);
#undef COLUMNS
}

/* Sets what the queries from `first` on may not see. */
MG_INLINE void TYPED(mg_hide)(mg_head h, int64_t first, int64_t reach, T value, T *table) {
    for (int64_t j = first + 1; h.is_causal && j < reach; j++) {
        const int hidden = (int)mg_min(j - first, BLOCK);
        EACH_LANE table[j * BLOCK + l] = l < hidden ? value : table[j * BLOCK + l];
    }
}

/* For each lane, the sum of `term` over the keys. It is made of short sums, or in float32 it would drift. */
#define SUM_OVER_KEYS(total, term)                                                              \
    EACH_LANE total[l] = 0;                                                                     \
    for (int64_t start = 0; start < reach; start += MG_DEPTH) {                                 \
        T part[BLOCK] = {0};                                                                    \
        for (int64_t j = start; j < mg_min(start + MG_DEPTH, reach); j++) EACH_LANE part[l] += (term); \
        EACH_LANE total[l] += part[l];                                                          \
    }
#define AT(table) table[j * BLOCK + l]

/* A block of a mask's rows, laid out as the scores are. */
MG_INLINE void TYPED(mg_turn_mask)(mg_masking m, const T *mask, int64_t first, int64_t count, int64_t reach, T *table) {
    if (m.kind == MG_ABSENT) return;
    if (m.row && count < BLOCK) memset(table, 0, reach * BLOCK * sizeof(T));
    if (m.row) TYPED(mg_transpose)(count, reach, mask + first * m.row, m.row, table, BLOCK);
    for (int64_t j = 0; !m.row && j < reach; j++) EACH_LANE AT(table) = mask[j];
}

/* What a mask does to the scores, or on the way back to their gradient. */
MG_INLINE void TYPED(mg_apply_mask)(mg_masking m, int is_back, int64_t reach, const T *restrict mask, T *restrict scores) {
    for (int64_t i = 0; m.kind == MG_ADDS && !is_back && i < reach * BLOCK; i++) scores[i] += mask[i];
    for (int64_t i = 0; m.kind == MG_HIDES && i < reach * BLOCK; i++) scores[i] = mask[i] ? scores[i] : is_back ? 0 : -INFINITY;
}

/* As `softmax`, in place. */
MG_INLINE void TYPED(mg_weigh)(mg_head h, int64_t first, int64_t reach, T *restrict scores) {
    T most[BLOCK], total[BLOCK];
    TYPED(mg_hide)(h, first, reach, -INFINITY, scores);
    EACH_LANE most[l] = _Generic((T)0, float: -__FLT_MAX__, default: -__DBL_MAX__);
    for (int64_t j = 0; j < reach; j++) EACH_LANE most[l] = AT(scores) > most[l] ? AT(scores) : most[l];
    SUM_OVER_KEYS(total, AT(scores) = exp(AT(scores) - most[l]))
    EACH_LANE total[l] = 1 / (total[l] < 1 ? 1 : total[l]);
    for (int64_t j = 0; j < reach; j++) EACH_LANE AT(scores) *= total[l];
}

/* From the gradient of the weights to that of the scores, in place. */
MG_INLINE void TYPED(mg_weigh_back)(mg_head h, int64_t first, int64_t reach, const T *restrict weights, T *restrict grad) {
    T total[BLOCK];
    SUM_OVER_KEYS(total, AT(grad) = AT(weights) == 0 ? 0 : AT(weights) * AT(grad))
    for (int64_t j = 0; j < reach; j++) EACH_LANE AT(grad) -= total[l] == 0 ? 0 : total[l] * AT(weights);
    TYPED(mg_hide)(h, first, reach, 0, grad);
}

/* `room` holds a strip, and then so many tables and one for each mask. attention.py sets it aside. */
#define ROOM(tables)                                                                        \
    const int64_t strip_size = (h.depth + h.width + BLOCK) * BLOCK, table = h.keys * BLOCK; \
    T *const strip = room, *const weights = strip + strip_size;                             \
    T *const first_table = weights + tables * table, *const second_table = first_table + !!first_masking.kind * table
#define MAY_SKIP                                                                                     \
    (TYPED(mg_may_skip)(h, scale, q, k, v) && TYPED(mg_adds_tamely)(h, first_masking, first_mask) && \
     TYPED(mg_adds_tamely)(h, second_masking, second_mask))
#define FIND_WEIGHTS                                                                                \
    TYPED(mg_dots)(h, reach, count, h.depth, k, h.k, q + first * h.q, h.q, scale, strip, weights); \
    TYPED(mg_turn_mask)(first_masking, first_mask, first, count, reach, first_table);               \
    TYPED(mg_turn_mask)(second_masking, second_mask, first, count, reach, second_table);            \
    TYPED(mg_apply_mask)(first_masking, 0, reach, first_table, weights);                            \
    TYPED(mg_apply_mask)(second_masking, 0, reach, second_table, weights);                          \
    TYPED(mg_weigh)(h, first, reach, weights)
#define EACH_BLOCK                                                                     \
    for (int64_t first = 0, count, reach; first < h.queries &&                         \
         (count = h.queries % BLOCK ? mg_min(BLOCK, h.queries - first) : BLOCK, reach = TYPED(mg_reach)(h, first, skips)); \
         first += BLOCK)

MG_INLINE void TYPED(mg_attend)(mg_head h, MASKINGS, T scale, const T *q, const T *k, const T *v, MASKS, T *out, T *room) {
    ROOM(1);
    const int skips = MAY_SKIP;
    EACH_BLOCK {
        FIND_WEIGHTS;
        TYPED(mg_mix)(reach, count, h.width, v, h.v, weights, 1, strip, out + first * h.width);
    }
}

/* `out` gets the gradients of q, k and v, one after the other. The weights are worked out again. */
MG_INLINE void TYPED(mg_attend_back)(mg_head h, MASKINGS, T scale, const T *q, const T *k, const T *v, MASKS, const T *g, T *out,
                                     T *room) {
    ROOM(2);
    T *const grad = weights + h.keys * BLOCK, *const of_k = out + h.queries * h.depth, *const of_v = of_k + h.keys * h.depth;
    const int skips = MAY_SKIP && TYPED(mg_is_tame)(h.queries, h.width, g, h.g, 1);
    memset(of_k, 0, h.keys * (h.depth + h.width) * sizeof(T));
    EACH_BLOCK {
        FIND_WEIGHTS;
        TYPED(mg_credit)(h, reach, count, h.width, g + first * h.g, h.g, weights, 1, strip, of_v);
        TYPED(mg_dots)(h, reach, count, h.width, v, h.v, g + first * h.g, h.g, 1, strip, grad);
        TYPED(mg_weigh_back)(h, first, reach, weights, grad);
        TYPED(mg_apply_mask)(first_masking, 1, reach, first_table, grad);
        TYPED(mg_apply_mask)(second_masking, 1, reach, second_table, grad);
        TYPED(mg_credit)(h, reach, count, h.depth, q + first * h.q, h.q, grad, scale, strip, of_k);
        TYPED(mg_mix)(reach, count, h.depth, k, h.k, grad, scale, strip, out + first * h.depth);
    }
}

#undef EACH_BLOCK
#undef FIND_WEIGHTS
#undef MAY_SKIP
#undef ROOM
#undef MASKS
#undef MASKINGS
#undef AT
#undef SUM_OVER_KEYS
#undef EACH_LANE
#undef BLOCK
#undef TYPED
#undef T
