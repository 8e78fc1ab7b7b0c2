/* The matrix product C = A B, where A is m by k and B is k by n. kernels.py writes the calls.

   The naive triple loop loads two numbers for every multiplication, so it spends its time waiting for memory. The
   remedy is to compute a small TILE of C at a time, and to keep all of that tile's sums in vector registers:

       sums[6][2] = 0                           a tile of 6 rows, each 2 vectors wide
       for each of the k terms p:
           load the 2 vectors of B[p][j...]
           for i in 0..5: sums[i] += A[i][p] * those vectors
       store the sums in C

   That loop is the MICRO-KERNEL. With vectors of 8 floats, it does 96 multiplications for every 8 loads. The columns of
   B that a tile reads, two vectors wide, are called a STRIP. One strip stays in the L1 cache while many rows of A
   stream past it. To PACK a strip is to copy it so that its rows are contiguous.

   From the inside out, the functions are mg_add_term, mg_micro_kernel, mg_multiply_strip and mg_matmul. Two special
   cases, mg_inner and mg_narrow, serve shapes for which a strip would be wasteful.

   Conventions, which the headers that build on this one share:
   - The text is included once for each element type, with T defined as float or double, and TYPED(f) as f_float or
     f_double.
   - `a_row` is the stride in elements from one row of A to the next, `a_column` from one column to the next, and so on.
   - `depth` is the length of the axis that is summed over, and LANES is the number of elements in a vector.
   - Every function is inlined into a caller in which the sizes and strides are constants. So most conditions are
     decided at compile time, and cost nothing. */

/* This first section does not depend on T, and is compiled only once. */
#ifndef MG_VECTOR_BYTES

/* A tile has 8 rows on a processor with 32 vector registers, and 6 rows on one with 16. */
#if defined(__AVX512F__)
#define MG_VECTOR_BYTES 64
#define MG_LANES_float 16
#define MG_LANES_double 8
#define MG_TILE_ROWS 8
#elif defined(__AVX__)
#define MG_VECTOR_BYTES 32
#define MG_LANES_float 8
#define MG_LANES_double 4
#define MG_TILE_ROWS 6
#elif defined(__aarch64__)
#define MG_VECTOR_BYTES 16
#define MG_LANES_float 4
#define MG_LANES_double 2
#define MG_TILE_ROWS 8
#else
#define MG_VECTOR_BYTES 16
#define MG_LANES_float 4
#define MG_LANES_double 2
#define MG_TILE_ROWS 6
#endif

#define MG_DEPTH 256      /* the most rows of a strip that are used at a time, so that they stay in the L1 cache */
#define MG_BLOCK_ROWS 192 /* the most rows of A that are used at a time, so that they stay in the L2 cache */
#define MG_NARROW 4       /* the most columns that mg_narrow takes */
#define MG_CACHE_LINE 64  /* in bytes */

/* MG_EVERY_OTHER_4(1) is the list 1, 3, 5, 7. A shuffle uses such a list to pick the even or the odd lanes. */
#define MG_EVERY_OTHER_2(o) o, o + 2
#define MG_EVERY_OTHER_4(o) MG_EVERY_OTHER_2(o), MG_EVERY_OTHER_2(o + 4)
#define MG_EVERY_OTHER_8(o) MG_EVERY_OTHER_4(o), MG_EVERY_OTHER_4(o + 8)
#define MG_EVERY_OTHER_16(o) MG_EVERY_OTHER_8(o), MG_EVERY_OTHER_8(o + 16)
#define MG_PASTE(a, b) a##b
#define MG_EXPAND_AND_PASTE(a, b) MG_PASTE(a, b)

/* Whether the last vector of a row with this many columns is replaced by a vector of half the length. Some processors
   handle 64 bytes in two passes, so it pays to leave out a half that would be only padding. */
#define MG_ENDS_IN_HALF(columns) (MG_VECTOR_BYTES == 64 && ((columns) - 1) % LANES < LANES / 2)

/* Unrolls a loop whose count is a constant after inlining, so that the arrays that it indexes can live in registers.
   Clang is given no limit, or it would unroll before it knew the count, and leave a loop for the remainder. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define MG_UNROLL_UP_TO(most) _Pragma("clang loop unroll(full)")
#else
#define MG_PRAGMA(text) _Pragma(#text)
#define MG_UNROLL_UP_TO(most) MG_PRAGMA(GCC unroll most)
#endif
#define MG_UNROLL MG_UNROLL_UP_TO(8)
#define MG_NO_UNROLL _Pragma("GCC unroll 1")

/* In other kernels a * b + c rounds twice, as it does in eager mode. In a product it may become one fused multiply-add.
   Clang is told so inside a function, by MG_ALLOW_FMA, and gcc by an attribute of the kernel that calls the
   function. */
#ifdef __clang__
#define MG_ALLOW_FMA _Pragma("clang fp contract(fast)")
#define MG_PRODUCT_KERNEL MG_KERNEL
#define MG_SHUFFLE(mask_type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define MG_ALLOW_FMA
/* "thread-jumps" is an optimisation of branches in gcc, and has nothing to do with threads. compilers.py turns it off,
   as fused loops do better without it. It is turned back on here, or a tile that may add to C would spill its sums
   from the registers to memory. */
#define MG_PRODUCT_KERNEL MG_KERNEL __attribute__((optimize("fp-contract=fast", "thread-jumps")))
#define MG_SHUFFLE(mask_type, a, b, ...) __builtin_shuffle(a, b, (mask_type){__VA_ARGS__})
#endif

/* Does sum += x * vector, for a number x. With only 16 registers, gcc would move the sums from one register to another,
   and load the vector again for each row. So in that case it is given the instruction to use. Subtracting a vector of
   zeros from x makes a vector with x in every lane. */
#if MG_VECTOR_BYTES == 32 && defined(__FMA__) && !defined(__clang__)
#define MG_INSTRUCTION_float "vfmadd231ps %2, %1, %0"
#define MG_INSTRUCTION_double "vfmadd231pd %2, %1, %0"
#define MG_MULTIPLY_ADD(sum, x, vector) \
    __asm__(TYPED(MG_INSTRUCTION) : "+x"(sum) : "x"((x) - (VECTOR){0}), "x"(vector))
/* The micro-kernel's loop takes two terms in each iteration. That saves instructions for counting and branching. When
   two threads share a core, its speed is limited by the number of instructions rather than by the arithmetic. */
#define MG_TERMS_AT_ONCE 2
#else
#define MG_MULTIPLY_ADD(sum, x, vector) sum += (x) * (vector)
#define MG_TERMS_AT_ONCE 1
#endif

/* Stores a whole vector at `to`, or with `add` adds it to what is there. */
#define MG_STORE_ALL(type, vector, to, add) \
    do {                                    \
        type sum = (vector);                \
        if (add) sum += *(type *)(to);      \
        *(type *)(to) = sum;                \
    } while (0)

/* Does the same for the first `count` lanes only, so that a tile at the right edge of C writes nothing beyond it. */
#define MG_STORE(type, vector, to, count, add)                                       \
    do {                                                                             \
        type total = (vector);                                                       \
        if ((count) * sizeof(T) >= sizeof(type)) MG_STORE_ALL(type, total, to, add); \
        else { MG_STORE_PART(type, to, count, add); }                                \
    } while (0)

#ifdef __AVX512VL__
/* AVX-512 can load and store under a mask, which here has one bit for every four bytes. */
#define MG_STORE_PART(type, to, count, add)                                                     \
    const uint16_t mask = (1u << (count) * sizeof(T) / 4) - 1;                                  \
    type old;                                                                                   \
    if (add) {                                                                                  \
        __asm__("vmovups %1, %0%{%2%}%{z%}" : "=v"(old) : "m"(*(to)), "Yk"(mask) : "memory");   \
        total += old;                                                                           \
    }                                                                                           \
    __asm__ volatile("vmovups %1, %0%{%2%}" : "+m"(*(to)) : "v"(total), "Yk"(mask) : "memory")
#else
/* Without the empty asm statement, gcc would keep the vector in memory all through the loop that sums it. */
#define MG_STORE_PART(type, to, count, add)                                \
    type copy = total;                                                     \
    __asm__("" : "+m"(copy));                                              \
    if (add) for (int l = 0; l < (count); l++) (to)[l] += ((T *)&copy)[l]; \
    else memcpy(to, &copy, (count) * sizeof(T))
#endif

/* Returns the size of nearly equal blocks that cover `total`. It divides `total` into as few blocks of at most `most`
   as it can, and rounds their size up to a multiple of `unit`. So 300 becomes 150 + 150, rather than 256 + 44. */
MG_INLINE int64_t mg_block_size(int64_t total, int64_t most, int64_t unit) {
    const int64_t blocks = (total + most - 1) / most;
    return ((total + blocks - 1) / blocks + unit - 1) / unit * unit;
}

#endif

#define LANES TYPED(MG_LANES)
#define STRIP_WIDTH(columns) ((columns) > LANES ? 2 * LANES : LANES) /* once it is padded to whole vectors */
#define VECTOR TYPED(mg_vector)
#define HALF TYPED(mg_half)       /* a vector of half the length */
#define FOUR TYPED(mg_four)       /* a vector of four elements */
#define INTEGER TYPED(mg_integer) /* the integer type of the same size as T */
#define MASK TYPED(mg_mask)       /* a vector of such integers */

typedef T VECTOR __attribute__((vector_size(MG_VECTOR_BYTES), aligned(sizeof(T)), may_alias));
typedef T HALF __attribute__((vector_size(MG_VECTOR_BYTES / 2), aligned(sizeof(T)), may_alias));
typedef T FOUR __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T)), may_alias));
typedef __typeof__(_Generic((T)0, float: (int32_t)0, default: (int64_t)0)) INTEGER;
typedef INTEGER MASK __attribute__((vector_size(MG_VECTOR_BYTES)));

/* Transposes a block of four by four elements, in registers. */
MG_INLINE void TYPED(mg_transpose_4x4)(const T *from, int64_t from_row, T *to, int64_t to_row) {
    const FOUR a = *(const FOUR *)from, b = *(const FOUR *)(from + from_row);
    const FOUR c = *(const FOUR *)(from + 2 * from_row), d = *(const FOUR *)(from + 3 * from_row);
    typedef INTEGER mask __attribute__((vector_size(4 * sizeof(T)), unused));
    const FOUR ab_low = MG_SHUFFLE(mask, a, b, 0, 4, 1, 5), ab_high = MG_SHUFFLE(mask, a, b, 2, 6, 3, 7);
    const FOUR cd_low = MG_SHUFFLE(mask, c, d, 0, 4, 1, 5), cd_high = MG_SHUFFLE(mask, c, d, 2, 6, 3, 7);
    *(FOUR *)to = MG_SHUFFLE(mask, ab_low, cd_low, 0, 1, 4, 5);
    *(FOUR *)(to + to_row) = MG_SHUFFLE(mask, ab_low, cd_low, 2, 3, 6, 7);
    *(FOUR *)(to + 2 * to_row) = MG_SHUFFLE(mask, ab_high, cd_high, 0, 1, 4, 5);
    *(FOUR *)(to + 3 * to_row) = MG_SHUFFLE(mask, ab_high, cd_high, 2, 3, 6, 7);
}

/* Sets to[j][i] = from[i][j], where `from` has this many rows and columns. The edges go one element at a time. */
MG_INLINE void TYPED(mg_transpose)(int64_t rows, int64_t columns, const T *from, int64_t from_row,
                                   T *to, int64_t to_row) {
    const int64_t rows_in_blocks = rows / 4 * 4, columns_in_blocks = columns / 4 * 4;
    for (int64_t i = 0; i < rows_in_blocks; i += 4) {
        for (int64_t j = 0; j < columns_in_blocks; j += 4)
            TYPED(mg_transpose_4x4)(from + i * from_row + j, from_row, to + j * to_row + i, to_row);
        for (int64_t j = columns_in_blocks; j < columns; j++)
            for (int p = 0; p < 4; p++) to[j * to_row + i + p] = from[(i + p) * from_row + j];
    }
    for (int64_t i = rows_in_blocks; i < rows; i++)
        for (int64_t j = 0; j < columns; j++) to[j * to_row + i] = from[i * from_row + j];
}

/* Copies some columns of B into a contiguous strip, whose rows are padded with zeros to whole vectors. */
MG_INLINE void TYPED(mg_pack_strip)(int64_t depth, int columns, const T *b, int64_t b_row, int64_t b_column,
                                    T *restrict strip) {
    const int width = STRIP_WIDTH(columns);
    /* If B is stored transposed, most of it can be moved in blocks of four by four. */
    const int columns_in_blocks = b_row == 1 && b_column != 1 ? columns / 4 * 4 : 0;
    if (columns < width) memset(strip, 0, depth * width * sizeof(T));
    if (b_column == 1) {
        for (int64_t k = 0; k < depth; k++) memcpy(strip + k * width, b + k * b_row, columns * sizeof(T));
        return;
    }
    const int64_t rows_in_blocks = columns_in_blocks ? depth / 4 * 4 : 0;
    for (int64_t k = 0; k < rows_in_blocks; k += 4) {
        MG_UNROLL for (int j = 0; j < columns_in_blocks; j += 4)
            TYPED(mg_transpose_4x4)(b + j * b_column + k, b_column, strip + k * width + j, width);
        for (int j = columns_in_blocks; j < columns; j++)
            for (int p = 0; p < 4; p++) strip[(k + p) * width + j] = b[j * b_column + k + p];
    }
    for (int64_t k = rows_in_blocks; k < depth; k++)
        for (int j = 0; j < columns; j++) strip[k * width + j] = b[k * b_row + j * b_column];
}

/* Packs all of B, with its strips one after the other. packing.py decides which matrices are packed in advance. */
MG_INLINE void TYPED(mg_pack)(int64_t k, int64_t n, const T *b, int64_t b_row, int64_t b_column, T *restrict strips) {
    const int64_t full = n - n % (2 * LANES); /* the columns that make up full strips */
    for (int64_t j = 0; j < full; j += 2 * LANES)
        TYPED(mg_pack_strip)(k, 2 * LANES, b + j * b_column, b_row, b_column, strips + j * k);
    if (full < n) TYPED(mg_pack_strip)(k, n - full, b + full * b_column, b_row, b_column, strips + full * k);
}

/* Adds one term to each sum of a tile: sums[i][j] += a[i] * b[j], for a column of A and a row of a strip.
   If the row ends in half a vector, the sums for that half are in `halves`. */
MG_INLINE void TYPED(mg_add_term)(int rows, int columns, const T *a, int64_t a_row, const T *b,
                                  VECTOR (*sums)[2], HALF *halves) {
    MG_ALLOW_FMA
    const int has_half = MG_ENDS_IN_HALF(columns);
    const int vectors = (columns > LANES ? 2 : 1) - has_half;
    MG_UNROLL_UP_TO(16) for (int i = 0; i < rows; i++) {
        const T x = a[i * a_row];
        if (vectors) MG_MULTIPLY_ADD(sums[i][0], x, ((const VECTOR *)b)[0]);
        if (vectors == 2) MG_MULTIPLY_ADD(sums[i][1], x, ((const VECTOR *)b)[1]);
        if (has_half) halves[i] += x * *(const HALF *)(b + vectors * LANES);
    }
}

/* Computes one tile of C from a few rows of A and one strip. With `add`, the tile is added to C instead of replacing
   it.

   The last six arguments are only for prefetching. If `next` is not null, it points at the next strip, which has the
   strides `b_row` and `b_column`. That strip is fetched from memory in `depth` pieces. Before each `chunk` of terms,
   this function asks for `pieces_per_chunk` of them, starting with the piece numbered `piece`. */
MG_INLINE void TYPED(mg_micro_kernel)(int rows, int columns, int64_t depth, const T *a, int64_t a_row, int64_t a_column,
                                      const T *strip, int64_t strip_row, T *c, int64_t c_row, int add,
                                      const T *next, int64_t piece, int pieces_per_chunk, int64_t chunk,
                                      int64_t b_row, int64_t b_column) {
    const int has_half = MG_ENDS_IN_HALF(columns);
    const int vectors = (columns > LANES ? 2 : 1) - has_half;
    /* Whether the loop takes MG_TERMS_AT_ONCE terms in each iteration. It does so only for a full tile of long sums. */
    const int groups_terms = MG_TERMS_AT_ONCE > 1 && rows == MG_TILE_ROWS && vectors == 2 && depth > 32;
    VECTOR sums[MG_TILE_ROWS][2];
    HALF halves[MG_TILE_ROWS];
    MG_UNROLL for (int i = 0; i < rows; i++) {
        sums[i][0] = sums[i][1] = (VECTOR){0};
        halves[i] = (HALF){0};
        if (depth >= 32) __builtin_prefetch(c + i * c_row, 1);
    }

    for (int64_t start = 0; start < depth; start += chunk) {
        for (int n = 0; next && n < pieces_per_chunk && piece < depth; n++, piece++) {
            /* A piece is a row of the strip. If B is stored transposed, it is an equally long run of one column. */
            const T *place =
                next + (b_column == 1 ? piece * b_row : piece % columns * b_column + piece / columns * columns);
            for (int j = MG_CACHE_LINE / sizeof(T) - 1; j < columns; j += MG_CACHE_LINE / sizeof(T))
                __builtin_prefetch(place + j, 0, 2);
        }
/* Adds term k. If A is transposed and has long strides, it also prefetches the rows of A that later tiles will need. */
#define MG_TERM(k)                                                                                           \
    do {                                                                                                     \
        if (a_row == 1 && a_column * sizeof(T) > 256)                                                        \
            __builtin_prefetch(a + (k) * a_column + MG_CACHE_LINE / sizeof(T), 0, 2);                        \
        TYPED(mg_add_term)(rows, columns, a + (k) * a_column, a_row, strip + (k) * strip_row, sums, halves); \
    } while (0)
        const int64_t count = mg_min(chunk, depth - start);
        const int64_t grouped = groups_terms ? count - count % MG_TERMS_AT_ONCE : 0;
        for (int64_t k = start; k < start + grouped; k += MG_TERMS_AT_ONCE)
            MG_UNROLL for (int term = 0; term < MG_TERMS_AT_ONCE; term++) MG_TERM(k + term);
        for (int64_t k = start + grouped; k < start + count; k++) MG_TERM(k);
#undef MG_TERM
    }

    MG_UNROLL for (int i = 0; i < rows; i++) {
        MG_UNROLL for (int v = 0; v < vectors; v++)
            MG_STORE(VECTOR, sums[i][v], c + i * c_row + v * LANES, columns - v * LANES, add);
        if (has_half) MG_STORE(HALF, halves[i], c + i * c_row + vectors * LANES, columns - vectors * LANES, add);
    }
}

/* Multiplies some rows of A by one strip, a tile at a time. `a_tile` is the stride in A from one tile to the next.
   `odd_rows` is the number of rows in the last, partial tile of the whole of A, which only the last block of rows
   includes. The caller passes that number because it is known at compile time, whereas `rows` is not.

   The tiles share the prefetching of the `next` strip, if there is one. With `has_few_tiles`, each tile has too much to
   ask for at once, so it spreads its requests over its terms. */
MG_INLINE void TYPED(mg_multiply_strip)(int64_t rows, int odd_rows, int columns, int64_t depth,
                                        const T *a, int64_t a_tile, int64_t a_row, int64_t a_column,
                                        const T *strip, int64_t strip_row, T *c, int64_t c_row, int add,
                                        const T *next, int has_few_tiles, int64_t b_row, int64_t b_column) {
    const int64_t chunk = has_few_tiles ? 16 : depth;
    const int64_t pieces_per_chunk = (chunk * MG_TILE_ROWS + rows - 1) / rows;
    for (int64_t piece = 0; rows >= MG_TILE_ROWS; rows -= MG_TILE_ROWS, a += a_tile, c += MG_TILE_ROWS * c_row) {
        TYPED(mg_micro_kernel)(MG_TILE_ROWS, columns, depth, a, a_row, a_column, strip, strip_row, c, c_row, add,
                               next, piece, pieces_per_chunk, chunk, b_row, b_column);
        piece += pieces_per_chunk * ((depth + chunk - 1) / chunk);
    }
    if (odd_rows && rows)
        TYPED(mg_micro_kernel)(odd_rows, columns, depth, a, a_row, a_column, strip, strip_row, c, c_row, add,
                               0, 0, 0, depth, 0, 0);
}

/* Takes LANES vectors, and returns a vector whose lane i is the sum of all the lanes of sums[i]. It overwrites `sums`.
   Each round adds the even lanes of two vectors to their odd lanes, which halves the number of vectors. */
MG_INLINE VECTOR TYPED(mg_sum_lanes)(VECTOR *sums) {
#define MG_ALTERNATE_LANES(first) \
    MG_SHUFFLE(MASK, sums[2 * i], sums[2 * i + 1], MG_EXPAND_AND_PASTE(MG_EVERY_OTHER_, LANES)(first))
    MG_UNROLL for (int count = LANES / 2; count; count /= 2)
        MG_UNROLL for (int i = 0; i < count; i++) sums[i] = MG_ALTERNATE_LANES(0) + MG_ALTERNATE_LANES(1);
#undef MG_ALTERNATE_LANES
    return sums[0];
}

/* Computes C = A B as dot products, for a result that is too small to pay for packing B. The rows of A and the columns
   of B must be contiguous, and at least a vector long.

   Here a vector holds several terms of a single sum. A tile of C has at most LANES sums, so that mg_sum_lanes can
   finish them all at once. A tile at the edge of C steps back and overlaps the one before (see MG_CHUNK_START). */
MG_INLINE void TYPED(mg_inner)(int64_t m, int64_t n, int64_t k, const T *a, int64_t a_row,
                               const T *b, int64_t b_column, T *c, int64_t c_row) {
    MG_ALLOW_FMA
    /* Choose the tile's shape. If C has only one or two rows, a tile may be wide enough to fill all LANES sums.
       Otherwise it has at most 4 columns if a vector has 16 lanes, and at most 2 columns if not. */
    const int columns = mg_block_size(n, m < 3 ? LANES / m : LANES > 8 ? 4 : 2, 1);
    const int rows = mg_block_size(m, LANES / columns, 1);
    /* The last vector of a row steps back too. This mask keeps only the lanes that have not been counted yet. */
    MASK is_new;
    for (int l = 0; l < LANES; l++) is_new[l] = l < LANES - k % LANES ? 0 : -1;

/* Sum number l belongs to the row i + l / columns and the column j + l % columns. MG_TERMS(p) are its terms from p
   on. */
#define MG_EACH_SUM MG_UNROLL_UP_TO(16) for (int l = 0; l < rows * columns; l++)
#define MG_TERMS(p) \
    (*(const VECTOR *)(a + (i + l / columns) * a_row + (p)) * *(const VECTOR *)(b + (j + l % columns) * b_column + (p)))
    for (int64_t top = 0; top < m; top += rows)
        MG_NO_UNROLL for (int64_t left = 0; left < n; left += columns) {
            const int64_t i = MG_CHUNK_START(top, rows, m), j = MG_CHUNK_START(left, columns, n);
            VECTOR sums[LANES];
            MG_UNROLL_UP_TO(16) for (int l = 0; l < LANES; l++) sums[l] = (VECTOR){0};
            for (int64_t p = 0; p + LANES <= k; p += LANES) MG_EACH_SUM sums[l] += MG_TERMS(p);
            if (k % LANES) MG_EACH_SUM sums[l] += (VECTOR)((MASK)MG_TERMS(k - LANES) & is_new);
            const VECTOR totals = TYPED(mg_sum_lanes)(sums);
            MG_EACH_SUM c[(i + l / columns) * c_row + j + l % columns] = totals[l];
        }
#undef MG_TERMS
#undef MG_EACH_SUM
}

/* Computes C = A B, or with `add` C += A B, where B has so few columns that a strip would be mostly padding. The
   columns of A must be contiguous, and at least a vector long. Here a vector holds part of a column of C. */
MG_INLINE void TYPED(mg_narrow)(int64_t m, int n, int64_t k, const T *a, int64_t a_column,
                                const T *b, int64_t b_row, int64_t b_column, T *c, int64_t c_row, int add) {
    MG_ALLOW_FMA
    for (int64_t start = 0; start < m; start += LANES) {
        const int64_t i = MG_CHUNK_START(start, LANES, m);
        /* The even and the odd terms are summed separately, or each addition would wait for the one before. */
        VECTOR even[MG_NARROW], odd[MG_NARROW];
        MG_UNROLL for (int j = 0; j < n; j++) even[j] = odd[j] = (VECTOR){0};
        for (int64_t p = 0; p < k; p += 2)
            MG_UNROLL for (int j = 0; j < n; j++) {
                const T *left = a + i + p * a_column, *right = b + p * b_row + j * b_column;
                even[j] += *(const VECTOR *)left * right[0];
                if (k % 2 == 0 || p + 1 < k) odd[j] += *(const VECTOR *)(left + a_column) * right[b_row];
            }
        VECTOR columns[MG_NARROW];
        MG_UNROLL for (int j = 0; j < n; j++) columns[j] = even[j] + odd[j];
        /* The last vector may overlap the one before, and the rows that they share must not be added twice. */
        for (int l = add ? start - i : 0; l < LANES; l++)
            MG_UNROLL for (int j = 0; j < n; j++) {
                T *to = c + (i + l) * c_row + j;
                *to = add ? *to + columns[j][l] : columns[j][l];
            }
    }
}

/* Computes C = A B, or with `add` C += A B, for any strides of A and B. With `is_packed`, `b` comes from mg_pack.
   If A is stored transposed, `panels` must point at scratch memory for one block of A.

   The loops take a block of A's rows, then a block of the summed axis, and then each strip of B in turn. */
MG_INLINE void TYPED(mg_matmul)(int64_t m, int64_t n, int64_t k, const T *a, int64_t a_row, int64_t a_column,
                                const T *b, int64_t b_row, int64_t b_column, int is_packed,
                                T *c, int64_t c_row, int add, T *panels) {
    T strip[MG_DEPTH * 2 * LANES] __attribute__((aligned(64)));
    const int64_t block_depth = mg_block_size(k, MG_DEPTH, 1);
    const int64_t block_rows = mg_block_size(m, MG_BLOCK_ROWS, MG_TILE_ROWS);
    const int64_t full = n - n % (2 * LANES); /* the columns that make up full strips */
    const int64_t bytes = sizeof(T);
    const int odd_rows = m % MG_TILE_ROWS;

    /* Long strides thrash the caches, and multiples of half a page (2048 bytes) do so most of all. So if A is
       transposed, and many strips will meet it, each tile's part of A is first copied into a contiguous panel. */
    const int copies_a = a_row == 1 && a_column * block_depth * bytes > 32 * 1024 &&
                         n > (a_column * bytes % 2048 ? 16 : 4) * LANES;
    /* A strip with contiguous rows is not packed if only one tile reads it, if its rows lie close together, or if few
       tiles read it and its stride is kind to the cache. */
    const int reads_b_in_place = b_column == 1 && (m <= MG_TILE_ROWS || b_row * block_depth * bytes <= 32 * 1024 ||
                                                   (m <= 64 && b_row * bytes % 256 != 0));
    /* A large B is not in the cache, so each strip is prefetched while the strip before it is in use. */
    const int prefetches = is_packed ? k * n * bytes > 512 * 1024
                                     : k * n * bytes > 128 * 1024 && (b_column == 1 || b_row == 1);
    /* The strides of the left operand as the micro-kernel sees it, which is either A itself or the panels. */
    const int64_t left_tile = MG_TILE_ROWS * (copies_a ? block_depth : a_row);
    const int64_t left_row = copies_a ? 1 : a_row;
    const int64_t left_column = copies_a ? MG_TILE_ROWS : a_column;

/* Multiplies the current block of A by the strip that starts at column j, after packing the strip if need be. */
#define MG_STRIP(j, columns, in_place, has_next)                                                                  \
    do {                                                                                                          \
        const T *right = is_packed ? b + (j) * k + p * STRIP_WIDTH(columns) : b + p * b_row + (j) * b_column;     \
        const T *next = (has_next) ? right + (columns) * (is_packed ? k : b_column) : 0;                          \
        const int64_t right_row = !is_packed && (in_place) ? b_row : STRIP_WIDTH(columns);                        \
        if (!is_packed && !(in_place)) {                                                                          \
            TYPED(mg_pack_strip)(depth, columns, right, b_row, b_column, strip);                                  \
            right = strip;                                                                                        \
        }                                                                                                         \
        TYPED(mg_multiply_strip)(rows, odd_rows, columns, depth, left, left_tile, left_row, left_column,          \
                                 right, right_row, c + i * c_row + (j), c_row, add || (k > block_depth && p > 0), \
                                 next, prefetches && m < 128, is_packed ? 2 * LANES : b_row,                      \
                                 is_packed ? 1 : b_column);                                                       \
    } while (0)

    for (int64_t i = 0; i < m; i += block_rows) {
        for (int64_t p = 0; p < k; p += block_depth) {
            const int64_t rows = mg_min(block_rows, m - i);
            /* If all the blocks are equally deep, this way of writing it lets the compiler see a constant. */
            const int64_t depth = k % block_depth ? mg_min(block_depth, k - p) : block_depth;
            const T *left = a + i * a_row + p * a_column;
            if (copies_a) {
                const int64_t tiles = rows / MG_TILE_ROWS;
                for (int64_t q = 0; q < depth; q++) {
                    const T *from = left + q * a_column;
                    T *to = panels + q * MG_TILE_ROWS;
                    for (int64_t r = 0; q + 8 < depth && r < rows; r += MG_CACHE_LINE / bytes)
                        __builtin_prefetch(from + 8 * a_column + r);
                    for (int64_t t = 0; t < tiles; t++)
                        memcpy(to + t * left_tile, from + t * MG_TILE_ROWS, MG_TILE_ROWS * sizeof(T));
                    if (rows % MG_TILE_ROWS)
                        memcpy(to + tiles * left_tile, from + tiles * MG_TILE_ROWS, odd_rows * sizeof(T));
                }
                left = panels;
            }
            for (int64_t j = 0; j < full; j += 2 * LANES)
                MG_STRIP(j, 2 * LANES, reads_b_in_place, prefetches && j + 2 * LANES < full);
            if (full < n) MG_STRIP(full, n - full, 0, 0);
        }
    }
}

#undef MG_STRIP
#undef MASK
#undef INTEGER
#undef FOUR
#undef HALF
#undef VECTOR
#undef STRIP_WIDTH
#undef LANES
#undef TYPED
#undef T
