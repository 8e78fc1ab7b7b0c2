/* The matrix product for element type T. It is inlined into each caller, where all sizes and
   strides are constants. A strip of B, two vectors wide, is packed once; then tiles of C are
   summed in registers while the rows of A stream past it. */
#ifndef MG_VECTOR_BYTES
#if defined(__AVX512F__)
#define MG_VECTOR_BYTES 64
#define MG_TILE_ROWS 8
#elif defined(__AVX__)
#define MG_VECTOR_BYTES 32
#define MG_TILE_ROWS 6
#else
#define MG_VECTOR_BYTES 16
#define MG_TILE_ROWS 6
#endif
#define MG_DEPTH 256 /* rows of a packed strip, which then stays in the nearest caches */
#define MG_UNROLL _Pragma("GCC unroll 8")
#endif
#define LANES ((int)(MG_VECTOR_BYTES / sizeof(T)))

typedef T TYPED(mg_vector) __attribute__((vector_size(MG_VECTOR_BYTES), aligned(sizeof(T)), may_alias));

/* Everywhere else a * b + c rounds twice, as in plain mode. Here it may be one instruction. */
#ifdef __clang__
#define MG_CONTRACT _Pragma("clang fp contract(fast)")
#define MG_PRODUCT_KERNEL MG_KERNEL
#else
#define MG_CONTRACT
#define MG_PRODUCT_KERNEL MG_KERNEL __attribute__((optimize("fp-contract=fast")))
#endif

MG_INLINE void TYPED(mg_tile)(int rows, int columns, int64_t depth, const T *a, int64_t a_row, int64_t a_column,
                              const T *strip, T *c, int64_t c_row, int add) {
    MG_CONTRACT
    const int vectors = columns > LANES ? 2 : 1;
    TYPED(mg_vector) sums[MG_TILE_ROWS][2];
    MG_UNROLL for (int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = (TYPED(mg_vector)){0};
    for (int64_t k = 0; k < depth; k++) {
        const TYPED(mg_vector) *b = (const TYPED(mg_vector) *)strip + k * vectors;
        MG_UNROLL for (int i = 0; i < rows; i++) {
            const T x = a[i * a_row + k * a_column];
            sums[i][0] += x * b[0];
            if (vectors == 2) sums[i][1] += x * b[1];
        }
    }
    MG_UNROLL for (int i = 0; i < rows; i++) {
        MG_UNROLL for (int v = 0; v < vectors; v++) {
            const size_t bytes = mg_min(LANES, columns - v * LANES) * sizeof(T);
            TYPED(mg_vector) total = {0};
            if (add) memcpy(&total, c + i * c_row + v * LANES, bytes);
            total += sums[i][v];
            memcpy(c + i * c_row + v * LANES, &total, bytes);
        }
    }
}

MG_INLINE void TYPED(mg_strip)(int64_t m, int columns, int64_t k, const T *a, int64_t a_row, int64_t a_column,
                               const T *b, int64_t b_row, int64_t b_column, T *c, int64_t c_row, T *restrict strip) {
    const int width = columns > LANES ? 2 * LANES : LANES;
    if (columns < width) memset(strip, 0, mg_min(k, MG_DEPTH) * width * sizeof(T));
    for (int64_t start = 0; start < k; start += MG_DEPTH) {
        const int64_t depth = mg_min(MG_DEPTH, k - start), whole = m - m % MG_TILE_ROWS;
        for (int64_t p = 0; p < depth; p++) {
            const T *from = b + (start + p) * b_row;
            if (b_column == 1) {
                memcpy(strip + p * width, from, columns * sizeof(T));
            } else {
                _Pragma("GCC unroll 4") for (int j = 0; j < columns; j++) strip[p * width + j] = from[j * b_column];
            }
        }
        const T *rows = a + start * a_column;
        for (int64_t i = 0; i < whole; i += MG_TILE_ROWS)
            TYPED(mg_tile)(MG_TILE_ROWS, columns, depth, rows + i * a_row, a_row, a_column, strip, c + i * c_row, c_row, start > 0);
        if (whole < m)
            TYPED(mg_tile)(m - whole, columns, depth, rows + whole * a_row, a_row, a_column, strip, c + whole * c_row, c_row, start > 0);
    }
}

/* C = A B, where A is m by k and B is k by n, with any strides, and C is dense. */
MG_INLINE void TYPED(mg_matmul)(int64_t m, int64_t n, int64_t k, const T *a, int64_t a_row, int64_t a_column,
                                const T *b, int64_t b_row, int64_t b_column, T *c) {
    T strip[MG_DEPTH * 2 * LANES] __attribute__((aligned(64)));
    const int64_t whole = n - n % (2 * LANES);
    for (int64_t j = 0; j < whole; j += 2 * LANES)
        TYPED(mg_strip)(m, 2 * LANES, k, a, a_row, a_column, b + j * b_column, b_row, b_column, c + j, n, strip);
    if (whole < n)
        TYPED(mg_strip)(m, n - whole, k, a, a_row, a_column, b + whole * b_column, b_row, b_column, c + whole, n, strip);
}

#undef LANES
#undef TYPED
#undef T
