/* Matrix products C = A B of type ELEMENT, where A is m by k and B is k by n. A parameter such as `a_row` or
   `a_column` is a stride: the number of elements from one row, or column, of that matrix to the next.
   Kernels call mg_product or mg_dots. These are inlined into each caller, where all sizes and strides are constants.
   minigrad copies this text once for each type of element, and fills in the type's name, even inside other names.
   The macros that start with MG_ come from prelude.h. */
typedef ELEMENT mg_vector_ELEMENT MG_VECTOR(ELEMENT);

/* The number of elements in a vector. */
enum { mg_lanes_ELEMENT = sizeof(mg_vector_ELEMENT) / sizeof(ELEMENT) };

/* Computes a tile of C, of up to 4 rows by 8 vectors, in registers. The last vector starts at column `last`. */
MG_INLINE void mg_tile_ELEMENT(int rows, int vectors, long last, long k, const ELEMENT *a, long a_row, long a_column,
                               const ELEMENT *b, long b_row, ELEMENT *c, long c_row) {
    const mg_vector_ELEMENT zero = {0};
    mg_vector_ELEMENT sums[4][8], totals[4][8];
    MG_UNROLL for (int i = 0; i < rows; i++) MG_UNROLL for (int v = 0; v < vectors; v++) totals[i][v] = zero;
    for (long start = 0; start < k; start += 256) { /* summing in blocks keeps the rounding error small */
        const long end = k - start < 256 ? k : start + 256;
        MG_UNROLL for (int i = 0; i < rows; i++) MG_UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = zero;
        for (long p = start; p < end; p++) {
            mg_vector_ELEMENT row[8];
            MG_UNROLL for (int v = 0; v < vectors; v++) {
                mg_vector_ELEMENT y = *(const mg_vector_ELEMENT *)(b + p * b_row + (v + 1 < vectors ? v * mg_lanes_ELEMENT : last));
                MG_IN_REGISTER(y);
                row[v] = y;
            }
            MG_UNROLL for (int i = 0; i < rows; i++)
                MG_UNROLL for (int v = 0; v < vectors; v++) sums[i][v] += a[i * a_row + p * a_column] * row[v];
        }
        MG_UNROLL for (int i = 0; i < rows; i++)
            MG_UNROLL for (int v = 0; v < vectors; v++) {
                if (k > 256) sums[i][v] += totals[i][v];
                totals[i][v] = sums[i][v];
            }
    }
    MG_UNROLL for (int i = 0; i < rows; i++)
        MG_UNROLL for (int v = 0; v < vectors; v++)
            *(mg_vector_ELEMENT *)(c + i * c_row + (v + 1 < vectors ? v * mg_lanes_ELEMENT : last)) = totals[i][v];
}

/* Computes `width` columns of C, in all m rows. If the width is not a multiple of a vector, the last vector starts
   early and overlaps the columns before it, so that no partial vector is needed. */
MG_INLINE void mg_strip_ELEMENT(long m, long width, long k, const ELEMENT *a, long a_row, long a_column,
                                const ELEMENT *b, long b_row, ELEMENT *c, long c_row) {
    const int vectors = (int)((width + mg_lanes_ELEMENT - 1) / mg_lanes_ELEMENT);
    const long last = width - mg_lanes_ELEMENT, whole = m - m % 4;
    for (long i = 0; i < whole; i += 4)
        mg_tile_ELEMENT(4, vectors, last, k, a + i * a_row, a_row, a_column, b, b_row, c + i * c_row, c_row);
    if (whole < m)
        mg_tile_ELEMENT((int)(m % 4), vectors, last, k, a + whole * a_row, a_row, a_column, b, b_row, c + whole * c_row, c_row);
}

/* Computes C = A B in strips of columns. The rows of B must be contiguous, and at least a vector long. */
MG_INLINE void mg_product_ELEMENT(long m, long n, long k, const ELEMENT *a, long a_row, long a_column,
                                  const ELEMENT *b, long b_row, ELEMENT *c) {
    /* A tile's sums must fit in registers. So a strip is 8 vectors wide for one row, 4 for two rows, and 3 for more.
       AVX-512, whose vectors have 64 bytes, has twice as many registers, and takes 4 in place of 3. */
    const long vectors = m == 1 ? 8 : (m == 2 || sizeof(mg_vector_ELEMENT) == 64) ? 4 : 3;
    const long width = vectors * mg_lanes_ELEMENT, whole = n - n % width;
    for (long j = 0; j < whole; j += width) mg_strip_ELEMENT(m, width, k, a, a_row, a_column, b + j, b_row, c + j, n);
    if (whole < n) mg_strip_ELEMENT(m, n - whole, k, a, a_row, a_column, b + whole, b_row, c + whole, n);
}

/* Computes the dot products of the row `a` with up to 8 columns of B. */
MG_INLINE void mg_few_dots_ELEMENT(int columns, long k, const ELEMENT *a, const ELEMENT *b, long b_column, ELEMENT *c) {
    const long whole = k - k % mg_lanes_ELEMENT, block = 256 * mg_lanes_ELEMENT;
    const mg_vector_ELEMENT zero = {0};
    mg_vector_ELEMENT sums[8], totals[8];
    MG_UNROLL for (int j = 0; j < columns; j++) totals[j] = zero;
    for (long start = 0; start < whole; start += block) {
        const long end = whole - start < block ? whole : start + block;
        MG_UNROLL for (int j = 0; j < columns; j++) sums[j] = zero;
        for (long p = start; p < end; p += mg_lanes_ELEMENT)
            MG_UNROLL for (int j = 0; j < columns; j++)
                sums[j] += *(const mg_vector_ELEMENT *)(a + p) * *(const mg_vector_ELEMENT *)(b + j * b_column + p);
        MG_UNROLL for (int j = 0; j < columns; j++) totals[j] += sums[j];
    }
    MG_UNROLL for (int j = 0; j < columns; j++) {
        ELEMENT lanes[mg_lanes_ELEMENT];
        memcpy(lanes, &totals[j], sizeof lanes);
        MG_UNROLL for (int half = mg_lanes_ELEMENT / 2; half; half /= 2)
            for (int l = 0; l < half; l++) lanes[l] += lanes[l + half];
        for (long p = whole; p < k; p++) lanes[0] += a[p] * b[j * b_column + p];
        c[j] = lanes[0];
    }
}

/* Computes C = A B by dot products. The rows of A and the columns of B must be contiguous. */
MG_INLINE void mg_dots_ELEMENT(long m, long n, long k, const ELEMENT *a, long a_row, const ELEMENT *b, long b_column,
                               ELEMENT *c) {
    const long whole = n - n % 8;
    for (long i = 0; i < m; i++) {
        for (long j = 0; j < whole; j += 8) mg_few_dots_ELEMENT(8, k, a + i * a_row, b + j * b_column, b_column, c + i * n + j);
        if (whole < n) mg_few_dots_ELEMENT((int)(n % 8), k, a + i * a_row, b + whole * b_column, b_column, c + i * n + whole);
    }
}
