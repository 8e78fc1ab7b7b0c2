/* Convolution of one image, for element type T, on copies that have the channels last. A vector then holds
   neighbouring channels of one pixel, so strides and dilation cost nothing, and no columns are ever made.
   Channels that fill vectors are padded to a multiple of 64 bytes. It comes after matmul.h. */
#ifndef MG_MOST_ROWS
#define MG_MOST_ROWS(vectors) (MG_TILE_ROWS == 8 ? 20 - 4 * (vectors) : 10 - 2 * (vectors)) /* to fill the registers */
#define MG_UNROLL_ROWS MG_UNROLL_UP_TO(16)
#define MG_FOR_ALL_SIZES static MG_APART __attribute__((unused)) /* compiled once, as little time is spent in it */
#define MG_MOST_TAPS 49  /* in a depthwise filter */
#define MG_SHORT_SUM 256 /* terms in one running total, or a long float32 sum would drift */

typedef struct { int64_t channels, pitch, height, width, top, left, padded_height, padded_width; } mg_image;
typedef struct { int64_t height, width, y_step, x_step, y_gap, x_gap; } mg_window;
typedef struct { int64_t count, a, b; } mg_level; /* one loop of a sum, and its steps through both factors */

/* The blocks of an image's channels, each from `first` on, with its `columns` padded to its `width`: both constants. */
#define MG_EACH_BLOCK(image, call)                                                                                    \
    for (int64_t first = 0, columns = BLOCK, width = BLOCK; first + BLOCK <= (image).channels; first += BLOCK) call;  \
    for (int64_t columns = (image).channels % BLOCK, first = (image).channels - columns, width = (image).pitch - first, \
         is_due = columns; is_due; is_due = 0) call

/* The strips of so many columns, each from `j` on and `count` wide. */
#define MG_EACH_STRIP(columns, call)                                                                           \
    for (int64_t j = 0, count = 2 * LANES; j + 2 * LANES <= (columns); j += 2 * LANES) call;            \
    for (int64_t count = (columns) % (2 * LANES), j = (columns) - count, is_due = count; is_due; is_due = 0) call
#endif
#define LANES TYPED(MG_LANES)
#define VECTOR TYPED(mg_vector)
#define HALF TYPED(mg_half)
#define BLOCK (int64_t)(128 / sizeof(T)) /* channels whose filters are packed together */

MG_INLINE void TYPED(mg_channels_last)(mg_image x, const T *from, T *to) {
    const int64_t size = x.padded_height * x.padded_width * x.pitch;
    if (size > x.height * x.width * x.channels) memset(to, 0, size * sizeof(T));
    for (int64_t y = 0; y < x.height; y++)
        TYPED(mg_transpose)(x.channels, x.width, from + y * x.width, x.height * x.width,
                            to + ((y + x.top) * x.padded_width + x.left) * x.pitch, x.pitch);
}

MG_INLINE void TYPED(mg_channels_first)(mg_image x, const T *from, T *to) {
    for (int64_t y = 0; y < x.height; y++)
        for (int64_t c = 0; c + 4 <= x.channels; c += 4) /* few planes at a time, as they may share a cache set */
            TYPED(mg_transpose)(x.width, 4, from + ((y + x.top) * x.padded_width + x.left) * x.pitch + c, x.pitch,
                                to + (c * x.height + y) * x.width, x.height * x.width);
    for (int64_t y = 0, c = x.channels / 4 * 4; y < x.height; y++)
        TYPED(mg_transpose)(x.width, x.channels % 4, from + ((y + x.top) * x.padded_width + x.left) * x.pitch + c,
                            x.pitch, to + (c * x.height + y) * x.width, x.height * x.width);
}

/* To [block][tap][channel that is summed over][channel within the block]. */
MG_FOR_ALL_SIZES void TYPED(mg_pack_filters)(int64_t taps, int64_t depth, int64_t depth_step, int64_t columns, int64_t column_step,
                                      int64_t pitch, const T *from, T *to) {
    if (columns < pitch) memset(to, 0, taps * depth * pitch * sizeof(T));
    for (int64_t first = 0; first < columns; first += BLOCK) {
        const int64_t width = mg_min(BLOCK, pitch - first);
        for (int64_t k = 0; k < depth; k++)
            TYPED(mg_transpose)(mg_min(BLOCK, columns - first), taps, from + first * column_step + k * depth_step,
                                column_step, to + first * taps * depth + k * width, depth * width);
    }
}

/* From [band of inputs][tap][input within the band][output] to the weight's own order. */
MG_FOR_ALL_SIZES void TYPED(mg_unpack_filters)(int64_t taps, int64_t inputs, int64_t band, int64_t outputs, int64_t pitch, const T *from,
                                        T *to) {
    for (int64_t c = 0; c < inputs; c++)
        TYPED(mg_transpose)(taps, outputs, from + (c / band * taps * band + c % band) * pitch, band * pitch, to + c * taps,
                            inputs * taps);
}

/* So many `columns` of C, which are at most two vectors. It fills the last of those up. */
MG_INLINE void TYPED(mg_sums)(int rows, int columns, mg_level outer, mg_level middle, mg_level inner, const T *a,
                              int64_t a_row, const T *b, T *c, int64_t c_row, int add) {
    const int has_half = MG_ENDS_IN_HALF(columns), vectors = (columns > LANES ? 2 : 1) - has_half;
    VECTOR sums[16][2];
    HALF halves[16];
    MG_UNROLL_ROWS for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = (VECTOR){0}, halves[r] = (HALF){0};
    for (int64_t i = 0; i < outer.count; i++)
        for (int64_t j = 0; j < middle.count; j++) {
            const T *left = a + i * outer.a + j * middle.a, *right = b + i * outer.b + j * middle.b;
            _Pragma("GCC unroll 1") for (int64_t k = 0; k < inner.count; k++, left += inner.a, right += inner.b)
                TYPED(mg_add_term)(rows, columns, left, a_row, right, sums, halves);
        }
    MG_UNROLL_ROWS for (int r = 0; r < rows; r++) {
        T *to = c + r * c_row;
        MG_UNROLL for (int v = 0; v < vectors; v++) MG_PUT_ALL(VECTOR, sums[r][v], to + v * LANES, add);
        if (has_half) MG_PUT_ALL(HALF, halves[r], to + vectors * LANES, add);
        if (has_half && !add) *(HALF *)(to + vectors * LANES + LANES / 2) = (HALF){0};
    }
}

MG_INLINE void TYPED(mg_rows)(int64_t rows, int columns, mg_level outer, mg_level middle, mg_level inner, const T *a,
                              int64_t a_row, const T *b, T *c, int64_t c_row, int add) {
    const int most = (int)mg_block(rows, MG_MOST_ROWS(columns > LANES ? 2 : 1), 1), odd = (int)(rows % most);
    for (int64_t r = 0; r < rows - odd; r += most)
        TYPED(mg_sums)(most, columns, outer, middle, inner, a + r * a_row, a_row, b, c + r * c_row, c_row, add);
    if (odd)
        TYPED(mg_sums)(odd, columns, outer, middle, inner, a + (rows - odd) * a_row, a_row, b, c + (rows - odd) * c_row, c_row, add);
}

/* Row r of C is, or gains, the sum over the three levels of A's row r times so many columns of B. */
MG_INLINE void TYPED(mg_panel)(int64_t rows, int64_t columns, mg_level outer, mg_level middle, mg_level inner,
                               const T *a, int64_t a_row, const T *b, T *c, int64_t c_row, int add) {
    MG_EACH_STRIP(columns, TYPED(mg_rows)(rows, count, outer, middle, inner, a, a_row, b + j, c + j, c_row, add));
}

MG_INLINE void TYPED(mg_convolve_block)(int64_t columns, int64_t width, mg_image x, mg_image y, mg_window w, const T *in, const T *filters,
                                        T *out) {
    const int64_t line = x.padded_width * x.pitch, taps = w.height * w.width;
    const int by_tap = taps * x.channels > 4 * MG_SHORT_SUM;
    const mg_level down = {by_tap ? 1 : w.height, w.y_gap * line, w.width * x.channels * width};
    const mg_level across = {by_tap ? 1 : w.width, w.x_gap * x.pitch, x.channels * width}, deep = {x.channels, 1, width};
    for (int64_t row = 0; row < y.height; row++)
        for (int64_t tap = 0; tap < (by_tap ? taps : 1); tap++)
            TYPED(mg_panel)(y.width, columns, down, across, deep,
                            in + row * w.y_step * line + tap / w.width * down.a + tap % w.width * across.a,
                            w.x_step * x.pitch, filters + tap * across.b, out + row * y.width * y.pitch, y.pitch, tap > 0);
}

MG_INLINE void TYPED(mg_convolve)(mg_image x, mg_image y, mg_window w, const T *in, const T *filters, T *out) {
    MG_EACH_BLOCK(y, TYPED(mg_convolve_block)(columns, width, x, y, w, in, filters + first * w.height * w.width * x.channels,
                                                    out + first));
}

MG_INLINE void TYPED(mg_spread_block)(int64_t columns, int64_t width, mg_image x, mg_image y, mg_window w, const T *grad, const T *filters,
                                      T *out) {
    const mg_level once = {1, 0, 0}, deep = {y.channels, 1, width};
    for (int64_t row = 0; row < y.height; row++)
        for (int64_t i = 0; i < w.height; i++)
            _Pragma("GCC unroll 1") for (int64_t j = 0; j < w.width; j++)
                TYPED(mg_panel)(y.width, columns, once, once, deep, grad + row * y.width * y.pitch, y.pitch,
                                filters + (i * w.width + j) * y.channels * width,
                                out + ((row * w.y_step + i * w.y_gap) * x.padded_width + j * w.x_gap) * x.pitch,
                                w.x_step * x.pitch, 1);
}

/* The gradient of the padded input: each output adds its filters back where its window lay. */
MG_INLINE void TYPED(mg_spread)(mg_image x, mg_image y, mg_window w, const T *grad, const T *filters, T *out) {
    memset(out, 0, x.padded_height * x.padded_width * x.pitch * sizeof(T));
    MG_EACH_BLOCK(x, TYPED(mg_spread_block)(columns, width, x, y, w, grad, filters + first * w.height * w.width * y.channels,
                                                  out + first));
}

MG_INLINE void TYPED(mg_correlate_block)(int64_t columns, int64_t images, mg_image x, mg_image y, mg_window w, const T *in,
                                         const T *grad, T *out) {
    const int64_t line = x.padded_width * x.pitch, stretch = mg_min(y.width, MG_SHORT_SUM), lines = MG_SHORT_SUM / stretch;
    const int64_t joined = w.x_gap == 1 && x.channels == x.pitch ? w.width : 1; /* taps whose channels follow each other */
    const mg_level batch = {images, x.padded_height * line, y.height * y.width * y.pitch};
    for (int64_t row = 0; row < y.height; row += lines)
        for (int64_t column = 0; column < y.width; column += stretch) {
            const mg_level down = {mg_min(lines, y.height - row), w.y_step * line, y.width * y.pitch};
            const mg_level across = {mg_min(stretch, y.width - column), w.x_step * x.pitch, y.pitch};
            _Pragma("GCC unroll 1") for (int64_t tap = 0; tap < w.height * w.width; tap += joined)
                TYPED(mg_panel)(joined * x.channels, columns, batch, down, across,
                                in + row * down.a + column * across.a + tap / w.width * w.y_gap * line +
                                    tap % w.width * w.x_gap * x.pitch,
                                1, grad + row * down.b + column * across.b, out + tap * x.channels * y.pitch, y.pitch, 1);
        }
}

/* The gradient of the filters from a few images, as [tap][input][output]. */
MG_INLINE void TYPED(mg_correlate)(int64_t images, mg_image x, mg_image y, mg_window w, const T *in, const T *grad, T *out) {
    memset(out, 0, w.height * w.width * x.channels * y.pitch * sizeof(T));
    MG_EACH_BLOCK(y, TYPED(mg_correlate_block)(columns, images, x, y, w, in, grad + first, out + first));
}

/* In a depthwise convolution each channel has one filter of its own. Those lie as [tap][channel]. */
#define TAPS (w.height * w.width)
#define UNDER(image, row, column, tap) /* the vector of channels that a tap of that output's window covers */ \
    *(VECTOR *)(image + c + x.pitch * (((row) * w.y_step + (tap) / w.width * w.y_gap) * x.padded_width + \
                                       (column) * w.x_step + (tap) % w.width * w.x_gap))
#define AT(image, place) *(VECTOR *)(image + c + y.pitch * (place))

MG_INLINE void TYPED(mg_convolve_depthwise)(mg_image x, mg_image y, mg_window w, const T *in, const T *filters, T *out) {
    MG_CONTRACT
    for (int64_t row = 0; row < y.height; row++)
        for (int64_t c = 0; c < y.pitch; c += LANES)
            for (int64_t column = 0; column < y.width; column++) {
                VECTOR sum = {0};
                MG_UNROLL_UP_TO(49) for (int tap = 0; tap < TAPS; tap++) sum += UNDER(in, row, column, tap) * AT(filters, tap);
                AT(out, row * y.width + column) = sum;
            }
}

MG_INLINE void TYPED(mg_spread_depthwise)(mg_image x, mg_image y, mg_window w, const T *grad, const T *filters, T *out) {
    MG_CONTRACT
    memset(out, 0, x.padded_height * x.padded_width * x.pitch * sizeof(T));
    for (int64_t row = 0; row < y.height; row++)
        for (int64_t c = 0; c < y.pitch; c += LANES)
            for (int tap = 0; tap < TAPS; tap++) {
                const VECTOR filter = AT(filters, tap);
                for (int64_t column = 0; column < y.width; column++)
                    UNDER(out, row, column, tap) += AT(grad, row * y.width + column) * filter;
            }
}

MG_INLINE void TYPED(mg_correlate_depthwise)(int64_t images, mg_image x, mg_image y, mg_window w, const T *in, const T *grad,
                                             T *out) {
    MG_CONTRACT
    memset(out, 0, TAPS * y.pitch * sizeof(T));
    for (; images--; in += x.padded_height * x.padded_width * x.pitch, grad += y.height * y.width * y.pitch)
        for (int64_t row = 0; row < y.height; row++)
            for (int64_t c = 0; c < y.pitch; c += LANES)
                for (int64_t start = 0; start < y.width; start += MG_SHORT_SUM) {
                    VECTOR sums[MG_MOST_TAPS];
                    MG_UNROLL_UP_TO(49) for (int tap = 0; tap < TAPS; tap++) sums[tap] = (VECTOR){0};
                    for (int64_t column = start; column < mg_min(start + MG_SHORT_SUM, y.width); column++)
                        MG_UNROLL_UP_TO(49) for (int tap = 0; tap < TAPS; tap++)
                            sums[tap] += UNDER(in, row, column, tap) * AT(grad, row * y.width + column);
                    MG_UNROLL_UP_TO(49) for (int tap = 0; tap < TAPS; tap++) AT(out, tap) += sums[tap];
                }
}

MG_INLINE void TYPED(mg_pack_depthwise)(int64_t taps, mg_image y, const T *from, T *to) {
    memset(to, 0, taps * y.pitch * sizeof(T));
    TYPED(mg_transpose)(y.channels, taps, from, taps, to, y.pitch);
}

#undef AT
#undef UNDER
#undef TAPS
#undef BLOCK
#undef HALF
#undef VECTOR
#undef LANES
#undef TYPED
#undef T
