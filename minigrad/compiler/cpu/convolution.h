/* Direct convolution and its two gradients. convolution.py writes the calls. This header comes after matmul.h, whose
   conventions it shares: T is the element type, TYPED(f) is the name f_float or f_double, LANES is the number of
   elements in a VECTOR, and a HALF is a vector of half that length, which may end a row in place of a whole one.

   The images here have their channels last, as [row][column][channel]. A TAP is one position in a filter. With a stride
   of 1, one row of the output is

       out[row][column][o] = sum over the taps (i, j) and the input channels c of
                             in[row + i][column + j][c] * filters[i][j][c][o]

   That is a matrix product C = A B. A row of C is an output pixel, a column is an output channel, and the summed axis
   runs over (i, j, c). So it is computed as in matmul.h, with a tile of sums in registers, and the only difference is
   that three nested loops run over the summed axis. A is read straight from the image, so no window is ever copied. A
   vector holds neighbouring channels of one pixel, so strides and dilation only change addresses, and cost nothing.

   Both gradients are such products too, and all three go through mg_nested_product. Channels that are loaded as vectors
   are padded to a multiple of 64 bytes. Throughout, `x` describes the input image, `y` the output and `w` the
   filter. */

/* This first section does not depend on T, and is compiled only once. */
#ifndef MG_MAX_ROWS

/* How many rows a tile of one or two vectors' width may have, so that its sums just fit in the registers.
   MG_TILE_ROWS is 8 on a processor with 32 vector registers, and 6 on one with 16. */
#define MG_MAX_ROWS(vectors) (MG_TILE_ROWS == 8 ? 20 - 4 * (vectors) : 10 - 2 * (vectors))
#define MG_UNROLL_ROWS MG_UNROLL_UP_TO(16)
/* Marks a function that takes little of the time. It is compiled once for all sizes, rather than inlined. */
#define MG_FOR_ALL_SIZES static MG_NO_INLINE __attribute__((unused))
#define MG_MAX_TAPS 49   /* the most taps in a depthwise filter */
#define MG_SHORT_SUM 256 /* a longer sum is split into several, or in float32 it would lose accuracy */

/* An image that is stored as [padded_height][padded_width][pitch]. Its real pixels start at the row `top` and the
   column `left`, and the first `channels` elements of each pixel are real. */
typedef struct { int64_t channels, pitch, height, width, top, left, padded_height, padded_width; } mg_image;
/* A filter's size, then its strides (the steps), then its dilations (the gaps). */
typedef struct { int64_t height, width, y_step, x_step, y_gap, x_gap; } mg_window;
/* One of the nested loops of a sum: how often it runs, and how far each iteration moves through A and through B. */
typedef struct { int64_t count, a_step, b_step; } mg_sum_loop;

/* Runs `call` for each block of an image's channels. In `call`, the block starts at the channel `first`, and has
   `columns` channels, which are padded to `width`. A last, smaller block has a loop of its own that runs at most once,
   so that `columns` and `width` are constants in both loops. */
#define MG_EACH_BLOCK(image, call)                                                                              \
    for (int64_t first = 0, columns = BLOCK, width = BLOCK; first + BLOCK <= (image).channels; first += BLOCK)  \
        call;                                                                                                   \
    for (int64_t columns = (image).channels % BLOCK, first = (image).channels - columns,                        \
                 width = (image).pitch - first, is_pending = columns; is_pending; is_pending = 0)               \
        call

/* Likewise, runs `call` for each strip of up to two vectors. In `call`, the strip has `count` columns from `j` on. */
#define MG_EACH_STRIP(columns, call)                                                                            \
    for (int64_t j = 0, count = 2 * LANES; j + 2 * LANES <= (columns); j += 2 * LANES)                          \
        call;                                                                                                   \
    for (int64_t count = (columns) % (2 * LANES), j = (columns) - count, is_pending = count; is_pending;        \
         is_pending = 0)                                                                                        \
        call
#endif

#define LANES TYPED(MG_LANES)
#define VECTOR TYPED(mg_vector)
#define HALF TYPED(mg_half)
#define BLOCK (int64_t)(128 / sizeof(T)) /* the number of channels whose filters are packed together */

/* Changes of layout */

/* Copies an image from [channel][row][column] into the layout that `x` describes, with zeros as the padding. */
MG_INLINE void TYPED(mg_channels_last)(mg_image x, const T *from, T *to) {
    const int64_t size = x.padded_height * x.padded_width * x.pitch;
    if (size > x.height * x.width * x.channels) memset(to, 0, size * sizeof(T));
    for (int64_t y = 0; y < x.height; y++)
        TYPED(mg_transpose)(x.channels, x.width, from + y * x.width, x.height * x.width,
                            to + ((y + x.top) * x.padded_width + x.left) * x.pitch, x.pitch);
}

/* Undoes mg_channels_last. It writes only four channels at a time, since the channels of the result may all fall into
   the same set of the cache. The last loop takes the channels that are left over. */
MG_INLINE void TYPED(mg_channels_first)(mg_image x, const T *from, T *to) {
    for (int64_t y = 0; y < x.height; y++)
        for (int64_t c = 0; c + 4 <= x.channels; c += 4)
            TYPED(mg_transpose)(x.width, 4, from + ((y + x.top) * x.padded_width + x.left) * x.pitch + c, x.pitch,
                                to + (c * x.height + y) * x.width, x.height * x.width);
    for (int64_t y = 0, c = x.channels / 4 * 4; y < x.height; y++)
        TYPED(mg_transpose)(x.width, x.channels % 4, from + ((y + x.top) * x.padded_width + x.left) * x.pitch + c,
                            x.pitch, to + (c * x.height + y) * x.width, x.height * x.width);
}

/* Copies the weights into the order [block of the result's channels][tap][summed channel][channel within the block].
   There are `depth` summed channels, and `columns` channels in the result, which are padded to `pitch`. The two steps
   are the strides of those axes in the weight. */
MG_FOR_ALL_SIZES void TYPED(mg_pack_filters)(int64_t taps, int64_t depth, int64_t depth_step, int64_t columns,
                                             int64_t column_step, int64_t pitch, const T *from, T *to) {
    if (columns < pitch) memset(to, 0, taps * depth * pitch * sizeof(T));
    for (int64_t first = 0; first < columns; first += BLOCK) {
        const int64_t width = mg_min(BLOCK, pitch - first);
        for (int64_t k = 0; k < depth; k++)
            TYPED(mg_transpose)(mg_min(BLOCK, columns - first), taps, from + first * column_step + k * depth_step,
                                column_step, to + first * taps * depth + k * width, depth * width);
    }
}

/* Copies the filters' gradient from [band of input channels][tap][input within the band][output] into the weight's own
   order, which is [output][input][tap]. The gradient of a large filter is computed for a group of `band` consecutive
   input channels at a time. Otherwise one band holds them all. */
MG_FOR_ALL_SIZES void TYPED(mg_unpack_filters)(int64_t taps, int64_t inputs, int64_t band, int64_t outputs,
                                               int64_t pitch, const T *from, T *to) {
    for (int64_t c = 0; c < inputs; c++)
        TYPED(mg_transpose)(taps, outputs, from + (c / band * taps * band + c % band) * pitch, band * pitch,
                            to + c * taps, inputs * taps);
}

/* A matrix product whose summed axis is three nested loops */

/* Computes one tile of C in registers, or with `add` adds it to C. The tile has at most two vectors of columns. It
   writes whole vectors, so the rows of C must be padded. */
MG_INLINE void TYPED(mg_nested_tile)(int rows, int columns, mg_sum_loop outer, mg_sum_loop middle, mg_sum_loop inner,
                                     const T *a, int64_t a_row, const T *b, T *c, int64_t c_row, int add) {
    const int has_half = MG_ENDS_IN_HALF(columns);
    const int vectors = (columns > LANES ? 2 : 1) - has_half;
    VECTOR sums[16][2];
    HALF halves[16];
    MG_UNROLL_ROWS for (int r = 0; r < rows; r++) {
        sums[r][0] = sums[r][1] = (VECTOR){0};
        halves[r] = (HALF){0};
    }
    for (int64_t i = 0; i < outer.count; i++)
        for (int64_t j = 0; j < middle.count; j++) {
            const T *left = a + i * outer.a_step + j * middle.a_step;
            const T *right = b + i * outer.b_step + j * middle.b_step;
            MG_NO_UNROLL for (int64_t k = 0; k < inner.count; k++, left += inner.a_step, right += inner.b_step)
                TYPED(mg_add_term)(rows, columns, left, a_row, right, sums, halves);
        }
    MG_UNROLL_ROWS for (int r = 0; r < rows; r++) {
        T *to = c + r * c_row;
        MG_UNROLL for (int v = 0; v < vectors; v++) MG_STORE_ALL(VECTOR, sums[r][v], to + v * LANES, add);
        if (has_half) MG_STORE_ALL(HALF, halves[r], to + vectors * LANES, add);
        if (has_half && !add) *(HALF *)(to + vectors * LANES + LANES / 2) = (HALF){0};
    }
}

/* Does the same for any number of rows, by dividing them into nearly equal tiles. */
MG_INLINE void TYPED(mg_nested_strip)(int64_t rows, int columns,
                                      mg_sum_loop outer, mg_sum_loop middle, mg_sum_loop inner,
                                      const T *a, int64_t a_row, const T *b, T *c, int64_t c_row, int add) {
    const int tile_rows = (int)mg_block_size(rows, MG_MAX_ROWS(columns > LANES ? 2 : 1), 1);
    const int odd_rows = (int)(rows % tile_rows);
    for (int64_t r = 0; r < rows - odd_rows; r += tile_rows)
        TYPED(mg_nested_tile)(tile_rows, columns, outer, middle, inner, a + r * a_row, a_row, b,
                              c + r * c_row, c_row, add);
    if (odd_rows)
        TYPED(mg_nested_tile)(odd_rows, columns, outer, middle, inner, a + (rows - odd_rows) * a_row, a_row, b,
                              c + (rows - odd_rows) * c_row, c_row, add);
}

/* Sets C[r][j] to the sum of a[r * a_row + p] * b[q + j], or with `add` adds that sum to it. The offsets p and q move
   by the steps of the three loops. */
MG_INLINE void TYPED(mg_nested_product)(int64_t rows, int64_t columns,
                                        mg_sum_loop outer, mg_sum_loop middle, mg_sum_loop inner,
                                        const T *a, int64_t a_row, const T *b, T *c, int64_t c_row, int add) {
    MG_EACH_STRIP(columns,
                  TYPED(mg_nested_strip)(rows, count, outer, middle, inner, a, a_row, b + j, c + j, c_row, add));
}

/* Full convolution, in which every output channel reads every input channel */

/* Computes one block of the output's channels. */
MG_INLINE void TYPED(mg_convolve_block)(int64_t columns, int64_t width, mg_image x, mg_image y, mg_window w,
                                        const T *in, const T *filters, T *out) {
    const int64_t in_row = x.padded_width * x.pitch;
    const int64_t taps = w.height * w.width;
    /* If the whole sum would be too long to stay accurate, each tap is summed by itself and added to the output. */
    const int by_tap = taps * x.channels > 4 * MG_SHORT_SUM;
    const mg_sum_loop down = {by_tap ? 1 : w.height, w.y_gap * in_row, w.width * x.channels * width};
    const mg_sum_loop across = {by_tap ? 1 : w.width, w.x_gap * x.pitch, x.channels * width};
    const mg_sum_loop channels = {x.channels, 1, width};
    for (int64_t row = 0; row < y.height; row++)
        for (int64_t tap = 0; tap < (by_tap ? taps : 1); tap++)
            TYPED(mg_nested_product)(
                y.width, columns, down, across, channels,
                in + row * w.y_step * in_row + tap / w.width * down.a_step + tap % w.width * across.a_step,
                w.x_step * x.pitch, filters + tap * across.b_step, out + row * y.width * y.pitch, y.pitch, tap > 0);
}

/* Convolves one image with filters that come from mg_pack_filters. */
MG_INLINE void TYPED(mg_convolve)(mg_image x, mg_image y, mg_window w, const T *in, const T *filters, T *out) {
    MG_EACH_BLOCK(y, TYPED(mg_convolve_block)(columns, width, x, y, w, in,
                                              filters + first * w.height * w.width * x.channels, out + first));
}

/* Computes one block of the channels of the input's gradient. Each product sums over the output's channels. */
MG_INLINE void TYPED(mg_input_gradient_block)(int64_t columns, int64_t width, mg_image x, mg_image y, mg_window w,
                                              const T *grad, const T *filters, T *out) {
    const mg_sum_loop once = {1, 0, 0}, channels = {y.channels, 1, width};
    for (int64_t row = 0; row < y.height; row++)
        for (int64_t i = 0; i < w.height; i++)
            MG_NO_UNROLL for (int64_t j = 0; j < w.width; j++)
                TYPED(mg_nested_product)(
                    y.width, columns, once, once, channels, grad + row * y.width * y.pitch, y.pitch,
                    filters + (i * w.width + j) * y.channels * width,
                    out + ((row * w.y_step + i * w.y_gap) * x.padded_width + j * w.x_gap) * x.pitch,
                    w.x_step * x.pitch, 1);
}

/* Computes the gradient of one padded input image from `grad`, the gradient of the output. Each output pixel adds its
   gradient, times the filters, to the input pixels that its window covered. */
MG_INLINE void TYPED(mg_input_gradient)(mg_image x, mg_image y, mg_window w, const T *grad, const T *filters, T *out) {
    memset(out, 0, x.padded_height * x.padded_width * x.pitch * sizeof(T));
    MG_EACH_BLOCK(x, TYPED(mg_input_gradient_block)(columns, width, x, y, w, grad,
                                                    filters + first * w.height * w.width * y.channels, out + first));
}

/* Adds up the filters' gradient for one block of output channels. For each tap, that is a product whose rows are the
   input channels, and whose sum runs over the images and the output pixels. The pixels are taken in patches of at most
   MG_SHORT_SUM. */
MG_INLINE void TYPED(mg_filter_gradient_block)(int64_t columns, int64_t images, mg_image x, mg_image y, mg_window w,
                                               const T *in, const T *grad, T *out) {
    const int64_t in_row = x.padded_width * x.pitch;
    const int64_t patch_width = mg_min(y.width, MG_SHORT_SUM), patch_height = MG_SHORT_SUM / patch_width;
    /* With no dilation and no padded channels, the taps in a row of the filter read one contiguous run of the input, so
       they can share a product. */
    const int64_t joined_taps = w.x_gap == 1 && x.channels == x.pitch ? w.width : 1;
    const mg_sum_loop batch = {images, x.padded_height * in_row, y.height * y.width * y.pitch};
    for (int64_t row = 0; row < y.height; row += patch_height)
        for (int64_t column = 0; column < y.width; column += patch_width) {
            const mg_sum_loop down = {mg_min(patch_height, y.height - row), w.y_step * in_row, y.width * y.pitch};
            const mg_sum_loop across = {mg_min(patch_width, y.width - column), w.x_step * x.pitch, y.pitch};
            MG_NO_UNROLL for (int64_t tap = 0; tap < w.height * w.width; tap += joined_taps)
                TYPED(mg_nested_product)(
                    joined_taps * x.channels, columns, batch, down, across,
                    in + row * down.a_step + column * across.a_step + tap / w.width * w.y_gap * in_row +
                        tap % w.width * w.x_gap * x.pitch,
                    1, grad + row * down.b_step + column * across.b_step, out + tap * x.channels * y.pitch, y.pitch, 1);
        }
}

/* Computes the gradient of the filters, summed over some images, as [tap][input channel][output channel]. */
MG_INLINE void TYPED(mg_filter_gradient)(int64_t images, mg_image x, mg_image y, mg_window w,
                                         const T *in, const T *grad, T *out) {
    memset(out, 0, w.height * w.width * x.channels * y.pitch * sizeof(T));
    MG_EACH_BLOCK(y, TYPED(mg_filter_gradient_block)(columns, images, x, y, w, in, grad + first, out + first));
}

/* Depthwise convolution, in which each channel has one filter of its own

   Nothing is summed over the channels, so the same three operations are plain loops over vectors of channels. The
   filters are stored as [tap][channel]. Both macros below refer to the vector that starts at the channel `c`. */

#define TAPS (w.height * w.width)
/* The vector of the input that this tap covers, in the window of the output pixel at (row, column). */
#define UNDER_TAP(image, row, column, tap)                                                               \
    *(VECTOR *)(image + c + x.pitch * (((row) * w.y_step + (tap) / w.width * w.y_gap) * x.padded_width + \
                                       (column) * w.x_step + (tap) % w.width * w.x_gap))
/* The vector at this pixel of the output, or at this tap of the filters. */
#define AT(array, index) *(VECTOR *)(array + c + y.pitch * (index))

MG_INLINE void TYPED(mg_convolve_depthwise)(mg_image x, mg_image y, mg_window w,
                                            const T *in, const T *filters, T *out) {
    MG_ALLOW_FMA
    for (int64_t row = 0; row < y.height; row++)
        for (int64_t c = 0; c < y.pitch; c += LANES)
            for (int64_t column = 0; column < y.width; column++) {
                VECTOR sum = {0};
                MG_UNROLL_UP_TO(49) for (int tap = 0; tap < TAPS; tap++)
                    sum += UNDER_TAP(in, row, column, tap) * AT(filters, tap);
                AT(out, row * y.width + column) = sum;
            }
}

MG_INLINE void TYPED(mg_input_gradient_depthwise)(mg_image x, mg_image y, mg_window w,
                                                  const T *grad, const T *filters, T *out) {
    MG_ALLOW_FMA
    memset(out, 0, x.padded_height * x.padded_width * x.pitch * sizeof(T));
    for (int64_t row = 0; row < y.height; row++)
        for (int64_t c = 0; c < y.pitch; c += LANES)
            for (int tap = 0; tap < TAPS; tap++) {
                const VECTOR filter = AT(filters, tap);
                for (int64_t column = 0; column < y.width; column++)
                    UNDER_TAP(out, row, column, tap) += AT(grad, row * y.width + column) * filter;
            }
}

MG_INLINE void TYPED(mg_filter_gradient_depthwise)(int64_t images, mg_image x, mg_image y, mg_window w,
                                                   const T *in, const T *grad, T *out) {
    MG_ALLOW_FMA
    memset(out, 0, TAPS * y.pitch * sizeof(T));
    for (; images--; in += x.padded_height * x.padded_width * x.pitch, grad += y.height * y.width * y.pitch)
        for (int64_t row = 0; row < y.height; row++)
            for (int64_t c = 0; c < y.pitch; c += LANES)
                for (int64_t start = 0; start < y.width; start += MG_SHORT_SUM) {
                    VECTOR sums[MG_MAX_TAPS];
                    MG_UNROLL_UP_TO(49) for (int tap = 0; tap < TAPS; tap++) sums[tap] = (VECTOR){0};
                    for (int64_t column = start; column < mg_min(start + MG_SHORT_SUM, y.width); column++)
                        MG_UNROLL_UP_TO(49) for (int tap = 0; tap < TAPS; tap++)
                            sums[tap] += UNDER_TAP(in, row, column, tap) * AT(grad, row * y.width + column);
                    MG_UNROLL_UP_TO(49) for (int tap = 0; tap < TAPS; tap++) AT(out, tap) += sums[tap];
                }
}

/* Copies depthwise weights from [channel][tap] to [tap][channel], with zeros for the padded channels. */
MG_INLINE void TYPED(mg_pack_depthwise)(int64_t taps, mg_image y, const T *from, T *to) {
    memset(to, 0, taps * y.pitch * sizeof(T));
    TYPED(mg_transpose)(y.channels, taps, from, taps, to, y.pitch);
}

#undef AT
#undef UNDER_TAP
#undef TAPS
#undef BLOCK
#undef HALF
#undef VECTOR
#undef LANES
#undef TYPED
#undef T
