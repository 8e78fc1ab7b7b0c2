/* The matrix product for element type T. It is inlined into each caller, where all sizes and
   strides are constants. B is read in strips two vectors wide; tiles of C are summed in registers
   while the rows of A stream past a strip. */
#ifndef MG_VECTOR_BYTES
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
#define MG_DEPTH 256      /* at most so many rows of a strip at a time, which then stay in the first cache */
#define MG_BLOCK_ROWS 192 /* at most so many rows of A at a time, which then stay in the second */
#define MG_NARROW 4       /* columns */
#define MG_EVERY_OTHER_2(o) o, o + 2
#define MG_EVERY_OTHER_4(o) MG_EVERY_OTHER_2(o), MG_EVERY_OTHER_2(o + 4)
#define MG_EVERY_OTHER_8(o) MG_EVERY_OTHER_4(o), MG_EVERY_OTHER_4(o + 8)
#define MG_EVERY_OTHER_16(o) MG_EVERY_OTHER_8(o), MG_EVERY_OTHER_8(o + 16)
#define MG_JOINED(a, b) a##b
#define MG_NAMED(a, b) MG_JOINED(a, b)
/* Some processors take two turns over 64 bytes, so a last vector that would be half padding is half as long. */
#define MG_ENDS_IN_HALF(columns) (MG_VECTOR_BYTES == 64 && ((columns) - 1) % LANES < LANES / 2)

/* Writes out a loop whose count is a constant after inlining, so that what it indexes can live in registers.
   Given a number, clang would unroll before it knew the count, and leave a loop for the remainder. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define MG_UNROLL_UP_TO(most) _Pragma("clang loop unroll(full)")
#else
#define MG_PRAGMA(text) _Pragma(#text)
#define MG_UNROLL_UP_TO(most) MG_PRAGMA(GCC unroll most)
#endif
#define MG_UNROLL MG_UNROLL_UP_TO(8)

/* Everywhere else a * b + c rounds twice, as in eager mode. Here it may be one instruction. */
#ifdef __clang__
#define MG_CONTRACT _Pragma("clang fp contract(fast)")
#define MG_PRODUCT_KERNEL MG_KERNEL
#define MG_SHUFFLE(mask_type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define MG_CONTRACT
/* Fused loops do better without jump threading, but a tile that may add to C would then spill its sums. */
#define MG_PRODUCT_KERNEL MG_KERNEL __attribute__((optimize("fp-contract=fast", "thread-jumps")))
#define MG_SHUFFLE(mask_type, a, b, ...) __builtin_shuffle(a, b, (mask_type){__VA_ARGS__})
#endif

/* Adds a number times a vector to a sum. With only 16 registers, gcc would shuffle the sums between them and load
   the vector again for each row, so it is told the instruction. */
#if MG_VECTOR_BYTES == 32 && defined(__FMA__) && !defined(__clang__)
#define MG_INSTRUCTION_float "vfmadd231ps %2, %1, %0"
#define MG_INSTRUCTION_double "vfmadd231pd %2, %1, %0"
#define MG_GAIN(sum, x, vector) __asm__(TYPED(MG_INSTRUCTION) : "+x"(sum) : "x"((x) - (VECTOR){0}), "x"(vector))
#define MG_TERMS_AT_ONCE 2 /* a core that runs two threads is short of instructions before it is short of arithmetic */
#else
#define MG_GAIN(sum, x, vector) sum += (x) * (vector)
#define MG_TERMS_AT_ONCE 1
#endif

/* They store a vector or its first `count` lanes, or add them to what is there. */
#define MG_PUT_ALL(type, vector, to, add) \
    do { type sum = (vector); if (add) sum += *(type *)(to); *(type *)(to) = sum; } while (0)
#define MG_PUT(type, vector, to, count, add)                                         \
    do {                                                                             \
        type total = (vector);                                                       \
        if ((count) * sizeof(T) >= sizeof(type)) MG_PUT_ALL(type, total, to, add);   \
        else { MG_PUT_PART(type, to, count, add); }                                  \
    } while (0)
#ifdef __AVX512VL__
#define MG_PUT_PART(type, to, count, add)                                                       \
    const uint16_t mask = (1u << (count) * sizeof(T) / 4) - 1;                                  \
    type old;                                                                                   \
    if (add) { __asm__("vmovups %1, %0%{%2%}%{z%}" : "=v"(old) : "m"(*(to)), "Yk"(mask) : "memory"); total += old; } \
    __asm__ volatile("vmovups %1, %0%{%2%}" : "+m"(*(to)) : "v"(total), "Yk"(mask) : "memory")
#else /* Without the empty statement, gcc would keep the vector in memory all through the loop that sums it. */
#define MG_PUT_PART(type, to, count, add)                                  \
    type copy = total;                                                     \
    __asm__("" : "+m"(copy));                                              \
    if (add) for (int l = 0; l < (count); l++) (to)[l] += ((T *)&copy)[l]; \
    else memcpy(to, &copy, (count) * sizeof(T))
#endif

/* The size of equal blocks, each a multiple of `unit` and at most `most`, that cover `total`. */
MG_INLINE int64_t mg_block(int64_t total, int64_t most, int64_t unit) {
    const int64_t blocks = (total + most - 1) / most;
    return ((total + blocks - 1) / blocks + unit - 1) / unit * unit;
}

#endif
#define LANES TYPED(MG_LANES)
#define WIDTH(columns) ((columns) > LANES ? 2 * LANES : LANES)
#define VECTOR TYPED(mg_vector)
#define HALF TYPED(mg_half)
#define FOUR TYPED(mg_four)
#define WHOLE TYPED(mg_whole)
#define MASK TYPED(mg_mask)

typedef T VECTOR __attribute__((vector_size(MG_VECTOR_BYTES), aligned(sizeof(T)), may_alias));
typedef T HALF __attribute__((vector_size(MG_VECTOR_BYTES / 2), aligned(sizeof(T)), may_alias));
typedef T FOUR __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T)), may_alias));
typedef __typeof__(_Generic((T)0, float: (int32_t)0, default: (int64_t)0)) WHOLE;
typedef WHOLE MASK __attribute__((vector_size(MG_VECTOR_BYTES)));

/* Transposes a block of four by four. */
MG_INLINE void TYPED(mg_turn)(const T *from, int64_t from_step, T *to, int64_t to_step) {
    const FOUR a = *(const FOUR *)from, b = *(const FOUR *)(from + from_step);
    const FOUR c = *(const FOUR *)(from + 2 * from_step), d = *(const FOUR *)(from + 3 * from_step);
    typedef WHOLE mask __attribute__((vector_size(4 * sizeof(T)), unused));
    const FOUR low = MG_SHUFFLE(mask, a, b, 0, 4, 1, 5), high = MG_SHUFFLE(mask, a, b, 2, 6, 3, 7);
    const FOUR next_low = MG_SHUFFLE(mask, c, d, 0, 4, 1, 5), next_high = MG_SHUFFLE(mask, c, d, 2, 6, 3, 7);
    *(FOUR *)to = MG_SHUFFLE(mask, low, next_low, 0, 1, 4, 5);
    *(FOUR *)(to + to_step) = MG_SHUFFLE(mask, low, next_low, 2, 3, 6, 7);
    *(FOUR *)(to + 2 * to_step) = MG_SHUFFLE(mask, high, next_high, 0, 1, 4, 5);
    *(FOUR *)(to + 3 * to_step) = MG_SHUFFLE(mask, high, next_high, 2, 3, 6, 7);
}

MG_INLINE void TYPED(mg_transpose)(int64_t rows, int64_t columns, const T *from, int64_t from_row, T *to, int64_t to_row) {
    const int64_t whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
    for (int64_t i = 0; i < whole_rows; i += 4) {
        for (int64_t j = 0; j < whole_columns; j += 4)
            TYPED(mg_turn)(from + i * from_row + j, from_row, to + j * to_row + i, to_row);
        for (int64_t j = whole_columns; j < columns; j++)
            for (int p = 0; p < 4; p++) to[j * to_row + i + p] = from[(i + p) * from_row + j];
    }
    for (int64_t i = whole_rows; i < rows; i++)
        for (int64_t j = 0; j < columns; j++) to[j * to_row + i] = from[i * from_row + j];
}

/* Copies `columns` columns of B into a dense strip, filled up with zeros to whole vectors. */
MG_INLINE void TYPED(mg_pack_strip)(int64_t depth, int columns, const T *b, int64_t b_row, int64_t b_column,
                                    T *restrict strip) {
    const int width = WIDTH(columns), turned = b_row == 1 && b_column != 1 ? columns / 4 * 4 : 0;
    if (columns < width) memset(strip, 0, depth * width * sizeof(T));
    if (b_column == 1) {
        for (int64_t k = 0; k < depth; k++) memcpy(strip + k * width, b + k * b_row, columns * sizeof(T));
        return;
    }
    const int64_t whole = turned ? depth / 4 * 4 : 0;
    for (int64_t k = 0; k < whole; k += 4) {
        MG_UNROLL for (int j = 0; j < turned; j += 4)
            TYPED(mg_turn)(b + j * b_column + k, b_column, strip + k * width + j, width);
        for (int j = turned; j < columns; j++)
            for (int p = 0; p < 4; p++) strip[(k + p) * width + j] = b[j * b_column + k + p];
    }
    for (int64_t k = whole; k < depth; k++)
        for (int j = 0; j < columns; j++) strip[k * width + j] = b[k * b_row + j * b_column];
}

/* All of B, which is k by n, as strips one after the other. */
MG_INLINE void TYPED(mg_pack)(int64_t k, int64_t n, const T *b, int64_t b_row, int64_t b_column, T *restrict strips) {
    const int64_t whole = n - n % (2 * LANES);
    for (int64_t j = 0; j < whole; j += 2 * LANES)
        TYPED(mg_pack_strip)(k, 2 * LANES, b + j * b_column, b_row, b_column, strips + j * k);
    if (whole < n) TYPED(mg_pack_strip)(k, n - whole, b + whole * b_column, b_row, b_column, strips + whole * k);
}

/* The sums of a tile gain a column of A times a row of B, which is at most two vectors. */
MG_INLINE void TYPED(mg_add_term)(int rows, int columns, const T *a, int64_t a_row, const T *b, VECTOR (*sums)[2], HALF *halves) {
    MG_CONTRACT
    const int has_half = MG_ENDS_IN_HALF(columns), vectors = (columns > LANES ? 2 : 1) - has_half;
    MG_UNROLL_UP_TO(16) for (int i = 0; i < rows; i++) {
        const T x = a[i * a_row];
        if (vectors) MG_GAIN(sums[i][0], x, ((const VECTOR *)b)[0]);
        if (vectors == 2) MG_GAIN(sums[i][1], x, ((const VECTOR *)b)[1]);
        if (has_half) halves[i] += x * *(const HALF *)(b + vectors * LANES);
    }
}

/* Meanwhile the `next` strip comes from memory, from its `line` on: so many `lines` for each `stretch` of terms. */
MG_INLINE void TYPED(mg_tile)(int rows, int columns, int64_t depth, const T *a, int64_t a_row, int64_t a_column,
                              const T *strip, int64_t strip_row, T *c, int64_t c_row, int add,
                              const T *next, int64_t line, int lines, int64_t stretch, int64_t b_row, int64_t b_column) {
    const int has_half = MG_ENDS_IN_HALF(columns), vectors = (columns > LANES ? 2 : 1) - has_half;
    const int is_hot = MG_TERMS_AT_ONCE > 1 && rows == MG_TILE_ROWS && vectors == 2 && depth > 32;
    VECTOR sums[MG_TILE_ROWS][2];
    HALF halves[MG_TILE_ROWS];
    MG_UNROLL for (int i = 0; i < rows; i++) {
        sums[i][0] = sums[i][1] = (VECTOR){0}, halves[i] = (HALF){0};
        if (depth >= 32) __builtin_prefetch(c + i * c_row, 1);
    }
    for (int64_t start = 0; start < depth; start += stretch) {
        for (int n = 0; next && n < lines && line < depth; n++, line++) {
            const T *place = next + (b_column == 1 ? line * b_row : line % columns * b_column + line / columns * columns);
            for (int j = 64 / sizeof(T) - 1; j < columns; j += 64 / sizeof(T)) __builtin_prefetch(place + j, 0, 2);
        }
#define MG_TERM(k)                                                                                                      \
    do {                                                                                                                \
        if (a_row == 1 && a_column * sizeof(T) > 256) __builtin_prefetch(a + (k) * a_column + 64 / sizeof(T), 0, 2);    \
        TYPED(mg_add_term)(rows, columns, a + (k) * a_column, a_row, strip + (k) * strip_row, sums, halves);            \
    } while (0)
        const int64_t count = mg_min(stretch, depth - start), grouped = is_hot ? count - count % MG_TERMS_AT_ONCE : 0;
        for (int64_t k = start; k < start + grouped; k += MG_TERMS_AT_ONCE)
            MG_UNROLL for (int term = 0; term < MG_TERMS_AT_ONCE; term++) MG_TERM(k + term);
        for (int64_t k = start + grouped; k < start + count; k++) MG_TERM(k);
#undef MG_TERM
    }
    MG_UNROLL for (int i = 0; i < rows; i++) {
        MG_UNROLL for (int v = 0; v < vectors; v++) MG_PUT(VECTOR, sums[i][v], c + i * c_row + v * LANES, columns - v * LANES, add);
        if (has_half) MG_PUT(HALF, halves[i], c + i * c_row + vectors * LANES, columns - vectors * LANES, add);
    }
}

/* Rows of A times one strip. A tile's rows start `a_tile` after those of the one before.
   The tiles share the fetching of the `next` strip, if there is one. If they are few, each has too much to ask for at once. */
MG_INLINE void TYPED(mg_strip)(int64_t rows, int odd_rows, int columns, int64_t depth, const T *a, int64_t a_tile,
                               int64_t a_row, int64_t a_column, const T *strip, int64_t strip_row, T *c, int64_t c_row,
                               int add, const T *next, int are_few, int64_t b_row, int64_t b_column) {
    const int64_t stretch = are_few ? 16 : depth, lines = (stretch * MG_TILE_ROWS + rows - 1) / rows;
    for (int64_t line = 0; rows >= MG_TILE_ROWS; rows -= MG_TILE_ROWS, a += a_tile, c += MG_TILE_ROWS * c_row) {
        TYPED(mg_tile)(MG_TILE_ROWS, columns, depth, a, a_row, a_column, strip, strip_row, c, c_row, add, next, line, lines,
                       stretch, b_row, b_column);
        line += lines * ((depth + stretch - 1) / stretch);
    }
    if (odd_rows && rows)
        TYPED(mg_tile)(odd_rows, columns, depth, a, a_row, a_column, strip, strip_row, c, c_row, add, 0, 0, 0, depth, 0, 0);
}

/* Lane i of the result is the sum of the lanes of sums[i]. */
MG_INLINE VECTOR TYPED(mg_totals)(VECTOR *sums) {
#define MG_PAIRS(o) MG_SHUFFLE(MASK, sums[2 * i], sums[2 * i + 1], MG_NAMED(MG_EVERY_OTHER_, LANES)(o))
    MG_UNROLL for (int count = LANES / 2; count; count /= 2)
        MG_UNROLL for (int i = 0; i < count; i++) sums[i] = MG_PAIRS(0) + MG_PAIRS(1);
#undef MG_PAIRS
    return sums[0];
}

/* C = A B, where A's rows and B's columns are dense and at least a vector long, and there is too little else to pay
   for turning one side. A vector holds terms of one sum, and a tile has as many sums as a vector has lanes. */
MG_INLINE void TYPED(mg_inner)(int64_t m, int64_t n, int64_t k, const T *a, int64_t a_row, const T *b, int64_t b_column, T *c,
                              int64_t c_row) {
    MG_CONTRACT
    const int columns = mg_block(n, m < 3 ? LANES / m : LANES > 8 ? 4 : 2, 1), rows = mg_block(m, LANES / columns, 1);
    MASK is_new; /* the last vector of a row steps back, and so overlaps the one before */
    for (int l = 0; l < LANES; l++) is_new[l] = l < LANES - k % LANES ? 0 : -1;
    for (int64_t top = 0; top < m; top += rows)
        _Pragma("GCC unroll 1") for (int64_t first = 0; first < n; first += columns) {
            const int64_t i = MG_STRETCH(top, rows, m), j = MG_STRETCH(first, columns, n);
            VECTOR sums[LANES];
#define MG_EACH_SUM MG_UNROLL_UP_TO(16) for (int l = 0; l < rows * columns; l++)
#define MG_TERMS(p) (*(const VECTOR *)(a + (i + l / columns) * a_row + (p)) * *(const VECTOR *)(b + (j + l % columns) * b_column + (p)))
            MG_UNROLL_UP_TO(16) for (int l = 0; l < LANES; l++) sums[l] = (VECTOR){0};
            for (int64_t p = 0; p + LANES <= k; p += LANES) MG_EACH_SUM sums[l] += MG_TERMS(p);
            if (k % LANES) MG_EACH_SUM sums[l] += (VECTOR)((MASK)MG_TERMS(k - LANES) & is_new);
            const VECTOR totals = TYPED(mg_totals)(sums);
            MG_EACH_SUM c[(i + l / columns) * c_row + j + l % columns] = totals[l];
#undef MG_TERMS
#undef MG_EACH_SUM
        }
}

/* C = A B for so few columns that a strip would be mostly padding. A's columns are dense and at least a vector long,
   and a vector holds a part of a column of C. */
MG_INLINE void TYPED(mg_narrow)(int64_t m, int n, int64_t k, const T *a, int64_t a_column, const T *b, int64_t b_row,
                                int64_t b_column, T *c, int64_t c_row, int add) {
    MG_CONTRACT
    for (int64_t start = 0; start < m; start += LANES) {
        const int64_t i = MG_STRETCH(start, LANES, m);
        VECTOR even[MG_NARROW], odd[MG_NARROW]; /* terms apart, or each would wait for the one before */
        MG_UNROLL for (int j = 0; j < n; j++) even[j] = odd[j] = (VECTOR){0};
        for (int64_t p = 0; p < k; p += 2)
            MG_UNROLL for (int j = 0; j < n; j++) {
                const T *left = a + i + p * a_column, *right = b + p * b_row + j * b_column;
                even[j] += *(const VECTOR *)left * right[0];
                if (k % 2 == 0 || p + 1 < k) odd[j] += *(const VECTOR *)(left + a_column) * right[b_row];
            }
        VECTOR columns[MG_NARROW];
        MG_UNROLL for (int j = 0; j < n; j++) columns[j] = even[j] + odd[j];
        for (int l = add ? start - i : 0; l < LANES; l++)
            MG_UNROLL for (int j = 0; j < n; j++) {
                T *to = c + (i + l) * c_row + j;
                *to = add ? *to + columns[j][l] : columns[j][l];
            }
    }
}

/* C = A B, where A is m by k and B is k by n, with any strides; or B comes from mg_pack. With `add`, C gains it.
   If A is transposed, `panels` has room for a block of it. */
MG_INLINE void TYPED(mg_matmul)(int64_t m, int64_t n, int64_t k, const T *a, int64_t a_row, int64_t a_column,
                                const T *b, int64_t b_row, int64_t b_column, int is_packed, T *c, int64_t c_row, int add,
                                T *panels) {
    T strip[MG_DEPTH * 2 * LANES] __attribute__((aligned(64)));
    const int64_t most_depth = mg_block(k, MG_DEPTH, 1), most_rows = mg_block(m, MG_BLOCK_ROWS, MG_TILE_ROWS);
    const int64_t whole = n - n % (2 * LANES), bytes = sizeof(T);
    const int odd_rows = m % MG_TILE_ROWS;
    /* Long strides thrash the caches, multiples of half a page most of all. So a transposed A that many strips
       will meet is copied into one panel for each tile. */
    const int copies_a = a_row == 1 && a_column * most_depth * bytes > 32768 && n > (a_column * bytes % 2048 ? 16 : 4) * LANES;
    const int reads_b_in_place = b_column == 1 && (m <= MG_TILE_ROWS || b_row * most_depth * bytes <= 32768 ||
                                                   (m <= 64 && b_row * bytes % 256 != 0));
    const int looks_ahead = is_packed ? k * n * bytes > 524288 : k * n * bytes > 131072 && (b_column == 1 || b_row == 1);
    const int64_t tile_step = MG_TILE_ROWS * (copies_a ? most_depth : a_row);
    const int64_t row_step = copies_a ? 1 : a_row, column_step = copies_a ? MG_TILE_ROWS : a_column;

    for (int64_t i = 0; i < m; i += most_rows) {
        for (int64_t p = 0; p < k; p += most_depth) {
            const int64_t rows = mg_min(most_rows, m - i), depth = k % most_depth ? mg_min(most_depth, k - p) : most_depth;
            const T *left = a + i * a_row + p * a_column;
            if (copies_a) {
                const int64_t tiles = rows / MG_TILE_ROWS;
                for (int64_t q = 0; q < depth; q++) {
                    const T *from = left + q * a_column;
                    T *to = panels + q * MG_TILE_ROWS;
                    for (int64_t r = 0; q + 8 < depth && r < rows; r += 64 / bytes) __builtin_prefetch(from + 8 * a_column + r);
                    for (int64_t t = 0; t < tiles; t++)
                        memcpy(to + t * tile_step, from + t * MG_TILE_ROWS, MG_TILE_ROWS * sizeof(T));
                    if (rows % MG_TILE_ROWS)
                        memcpy(to + tiles * tile_step, from + tiles * MG_TILE_ROWS, odd_rows * sizeof(T));
                }
                left = panels;
            }
#define MG_STRIP(j, columns, in_place, has_next)                                                              \
    do {                                                                                                      \
        const T *right = is_packed ? b + (j) * k + p * WIDTH(columns) : b + p * b_row + (j) * b_column;       \
        const T *next = (has_next) ? right + (columns) * (is_packed ? k : b_column) : 0;                      \
        const int64_t right_row = !is_packed && (in_place) ? b_row : WIDTH(columns);                          \
        if (!is_packed && !(in_place)) {                                                                      \
            TYPED(mg_pack_strip)(depth, columns, right, b_row, b_column, strip);                              \
            right = strip;                                                                                    \
        }                                                                                                     \
        TYPED(mg_strip)(rows, odd_rows, columns, depth, left, tile_step, row_step, column_step, right,        \
                        right_row, c + i * c_row + (j), c_row, add || (k > most_depth && p > 0), next,        \
                        looks_ahead && m < 128, is_packed ? 2 * LANES : b_row, is_packed ? 1 : b_column);     \
    } while (0)
            for (int64_t j = 0; j < whole; j += 2 * LANES)
                MG_STRIP(j, 2 * LANES, reads_b_in_place, looks_ahead && j + 2 * LANES < whole);
            if (whole < n) MG_STRIP(whole, n - whole, 0, 0);
        }
    }
}

#undef MG_STRIP
#undef MASK
#undef WHOLE
#undef FOUR
#undef HALF
#undef VECTOR
#undef WIDTH
#undef LANES
#undef TYPED
#undef T
