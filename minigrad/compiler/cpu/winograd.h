/* Convolution with 3 by 3 filters by Winograd's method F(2x2, 3x3) (Lavin and Gray, 2016), in float32. convolution.py
   writes the calls. This header comes after convolution.h, whose types and conventions it shares.

   In one dimension, two outputs of a filter g0 g1 g2 on the inputs d0 d1 d2 d3 take 6 multiplications. But 4 will do:

       m0 = (d0 - d2) * g0
       m1 = (d1 + d2) * (g0 + g1 + g2) / 2          y0 = m0 + m1 + m2 = d0 g0 + d1 g1 + d2 g2
       m2 = (d2 - d1) * (g0 - g1 + g2) / 2          y1 = m1 - m2 - m3 = d1 g0 + d2 g1 + d3 g2
       m3 = (d1 - d3) * g2

   Applied along both axes, this gives a TILE of 2 by 2 outputs from 4 by 4 inputs in 16 multiplications instead of 36.
   The extra additions cost little, since each transformed input serves all the output channels. There are three stages:

   1. Transform each 4 by 4 patch of the input, and each filter, into 16 numbers. The numbers that have the same one of
      those 16 positions make up a PLANE.
   2. For each plane, do one matrix product: [tile][input channel] times [input channel][output channel].
   3. Transform each tile's 16 results into its 2 by 2 outputs.

   The method has two flaws, and this file falls back to direct sums for both. Its differences turn an infinity into
   NaN, and its rounding lets a little of the input through a weight that is exactly zero.

   The argument `x` describes the input image, and `y` the output. The input's gradient is the same convolution with
   flipped filters, applied to the output's gradient, so there `x` describes that gradient.

   The loop macros of convolution.h declare variables: MG_EACH_BLOCK declares `first`, `columns` and `width`, and
   MG_EACH_STRIP declares `j` and `count`.

   Images are padded to whole tiles and whole vectors. `room` is scratch memory, whose size convolution.py works out. */
#define LANES TYPED(MG_LANES)
#define VECTOR TYPED(mg_vector)
#define BLOCK (int64_t)(128 / sizeof(T)) /* the number of output channels that are computed at a time */
#define AT(pointer) (*(VECTOR *)(pointer))
#define EACH(i, count) MG_UNROLL for (int i = 0; i < (count); i++)
/* The stride between planes of this size. It is an odd number of vectors, so that the planes spread over the cache. */
#define PLANE_STRIDE(size) ((size) / (2 * LANES) * 2 * LANES + 3 * LANES)
#define LINE (int64_t)(MG_CACHE_LINE / sizeof(T)) /* the elements in a cache line */
#define MAX_TILES 64                              /* about how many tiles go through the three stages at a time */
#define TILES(y) (((y).height + 1) / 2 * (((y).width + 1) / 2))

/* A vector of counters, with as many lanes as a vector of floats. */
typedef int32_t TYPED(mg_counts) __attribute__((vector_size(MG_VECTOR_BYTES)));

/* Returns the offset of a tile's top left pixel, in a batch of images that are stored as `x` describes. The tiles are
   those of the output `y`, numbered image by image and row by row. The offset counts from the start of the padding. */
MG_INLINE int64_t TYPED(mg_tile_start)(mg_image x, mg_image y, uint32_t tile) {
    const uint32_t per_row = (y.width + 1) / 2, per_image = TILES(y);
    return ((tile / per_image * x.padded_height + tile % per_image / per_row * 2) * x.padded_width +
            tile % per_image % per_row * 2) * x.pitch;
}

/* Stage 1 for the input: transforms one 4 by 4 patch, for all its channels, into 16 planes that lie `plane` apart. */
MG_INLINE void TYPED(mg_input_planes)(mg_image x, const T *from, T *to, int64_t plane) {
    for (int64_t c = 0; c < x.channels; c += LANES) {
        VECTOR v[4][4];
        EACH(i, 4) { /* along each row */
            const T *row = from + i * x.padded_width * x.pitch + c;
            const VECTOR d0 = AT(row), d1 = AT(row + x.pitch), d2 = AT(row + 2 * x.pitch), d3 = AT(row + 3 * x.pitch);
            v[i][0] = d0 - d2;
            v[i][1] = d1 + d2;
            v[i][2] = d2 - d1;
            v[i][3] = d1 - d3;
        }
        EACH(j, 4) { /* and then down each column */
            AT(to + c + j * plane) = v[0][j] - v[2][j];
            AT(to + c + (4 + j) * plane) = v[1][j] + v[2][j];
            AT(to + c + (8 + j) * plane) = v[2][j] - v[1][j];
            AT(to + c + (12 + j) * plane) = v[1][j] - v[3][j];
        }
    }
}

/* Stage 1 for the filters, which come from mg_pack_filters. The result has the same order, with 16 planes in place of
   the 9 taps. It starts one cache line into `to`, and to[0] is a flag that says whether any weight is zero.
   There are `depth` input channels, and `columns` output channels, which are padded to `pitch`. */
MG_FOR_ALL_SIZES void TYPED(mg_filter_planes)(int64_t depth, int64_t columns, int64_t pitch, int is_flipped,
                                              const T *from, T *to) {
    T *const has_zero = to;
    TYPED(mg_counts) zeros = {0};
    to += LINE;
    for (int64_t first = 0; first < pitch;
         first += BLOCK, from += 9 * depth * BLOCK, to += 16 * PLANE_STRIDE(depth * BLOCK)) {
        const int64_t size = depth * mg_min(BLOCK, pitch - first), plane = PLANE_STRIDE(size);
        for (int64_t k = 0; k < size; k += LANES) {
            VECTOR u[3][4];
#define TAP(n) AT(from + k + (is_flipped ? 8 - (n) : (n)) * size)
            EACH(i, 3) { /* along each row */
                const VECTOR g0 = TAP(3 * i), g1 = TAP(3 * i + 1), g2 = TAP(3 * i + 2);
                zeros -= (g0 == 0) + (g1 == 0) + (g2 == 0); /* a comparison of vectors gives -1 where it holds */
                u[i][0] = g0;
                u[i][1] = (g0 + g2 + g1) / 2;
                u[i][2] = (g0 + g2 - g1) / 2;
                u[i][3] = g2;
            }
#undef TAP
            EACH(j, 4) { /* and then down each column */
                AT(to + k + j * plane) = u[0][j];
                AT(to + k + (4 + j) * plane) = (u[0][j] + u[2][j] + u[1][j]) / 2;
                AT(to + k + (8 + j) * plane) = (u[0][j] + u[2][j] - u[1][j]) / 2;
                AT(to + k + (12 + j) * plane) = u[2][j];
            }
        }
    }
    int64_t count = 0;
    for (int l = 0; l < LANES; l++) count += zeros[l];
    *has_zero = count > 9 * depth * (pitch - columns); /* the padded channels account for that many zeros */
}

/* If `*result` is not finite, replaces it by the direct sum of a times b over the three loops. The innermost loop stops
   once the sum is NaN. */
MG_FOR_ALL_SIZES __attribute__((cold))
void TYPED(mg_redo_sum)(T *result, mg_sum_loop outer, mg_sum_loop middle, mg_sum_loop inner, const T *a, const T *b) {
    if (isfinite(*result)) return;
    T sum = 0;
    for (int64_t i = 0; i < outer.count; i++)
        for (int64_t j = 0; j < middle.count; j++)
            for (int64_t k = 0; k < inner.count && sum == sum; k++)
                sum += a[i * outer.a_step + j * middle.a_step + k * inner.a_step] *
                       b[i * outer.b_step + j * middle.b_step + k * inner.b_step];
    *result = sum;
}

/* Zero times a value is 0, unless the value is infinite or NaN. So a sum of such products, which is called a `probe`
   below, has a NaN exactly if some value was not finite. */
MG_INLINE int TYPED(mg_has_nan)(VECTOR v) {
    int found = 0;
    for (int l = 0; l < LANES; l++) found |= v[l] != v[l];
    return found;
}

/* Recomputes every output that is not finite as a direct sum. With flipped filters, the input is a gradient, whose
   padding must take no part, not even as 0 times an infinite weight. So only the taps from `top` to `bottom` and from
   `left` to `right` are summed. */
MG_FOR_ALL_SIZES __attribute__((cold))
void TYPED(mg_redo_non_finite)(int64_t images, int is_flipped, mg_image x, mg_image y,
                               const T *in, const T *filters, T *out) {
    const int64_t in_row = x.padded_width * x.pitch;
    for (int64_t pixel = 0; pixel < images * y.height * y.width; pixel++) {
        const int64_t image = pixel / y.width / y.height, row = pixel / y.width % y.height, column = pixel % y.width;
        const int64_t top = is_flipped && row < x.top ? x.top - row : 0;
        const int64_t left = is_flipped && column < x.left ? x.left - column : 0;
        const int64_t bottom = is_flipped ? mg_min(3, x.top + x.height - row) : 3;
        const int64_t right = is_flipped ? mg_min(3, x.left + x.width - column) : 3;
        for (int64_t c = 0; c < y.channels; c++) {
            const int64_t first = c / BLOCK * BLOCK, width = mg_min(BLOCK, y.pitch - first);
            const int64_t tap = 3 * top + left;
            const int64_t tap_step = (is_flipped ? -width : width) * x.channels;
            TYPED(mg_redo_sum)(out + ((image * y.padded_height + row) * y.padded_width + column) * y.pitch + c,
                               (mg_sum_loop){bottom - top, in_row, 3 * tap_step},
                               (mg_sum_loop){right - left, x.pitch, tap_step},
                               (mg_sum_loop){x.channels, 1, width},
                               in + (image * x.padded_height + row + top) * in_row + (column + left) * x.pitch,
                               filters + (9 * first + (is_flipped ? 8 - tap : tap) * width) * x.channels + c - first);
        }
    }
}

/* Stages 2 and 3, for one block of output channels, and for `tiles` tiles from the tile `start` on. The products take
   `rows` tiles at a time, and leave their results in `sums`, whose planes lie `plane` apart. */
MG_INLINE void TYPED(mg_convolve_planes)(int64_t columns, int64_t width, int rows, int64_t start, int64_t tiles,
                                         mg_image x, mg_image y, const T *inputs, int64_t input_plane,
                                         const T *filters, T *sums, int64_t plane, T *out, VECTOR *probe) {
    const mg_sum_loop once = {1, 0, 0}, channels = {x.channels, 1, width};
    MG_NO_UNROLL for (int p = 0; p < 16; p++) {
        MG_EACH_STRIP(columns, for (int64_t t = 0; t < tiles; t += rows)
            TYPED(mg_nested_tile)(rows, count, once, once, channels, inputs + p * input_plane + t * x.pitch, x.pitch,
                                  filters + p * PLANE_STRIDE(x.channels * width) + j,
                                  sums + p * plane + t * width + j, width, 0));
    }
    for (int64_t t = 0; t < tiles; t++)
        MG_NO_UNROLL for (int64_t c = 0; c < columns; c += LANES) {
            const T *from = sums + t * width + c;
            T *to = out + TYPED(mg_tile_start)(y, y, start + t) + c;
            VECTOR v[2][4], all = {0};
            EACH(j, 4) { /* down each column */
                const VECTOR m1 = AT(from + (4 + j) * plane), m2 = AT(from + (8 + j) * plane);
                v[0][j] = AT(from + j * plane) + m1 + m2;
                v[1][j] = m1 - m2 - AT(from + (12 + j) * plane);
            }
            EACH(i, 2) { /* and then along each row */
                const VECTOR left = v[i][0] + v[i][1] + v[i][2], right = v[i][1] - v[i][2] - v[i][3];
                AT(to + i * y.padded_width * y.pitch) = left;
                AT(to + (i * y.padded_width + 1) * y.pitch) = right;
                all += left + right;
            }
            *probe += all * 0;
        }
}

/* Convolves by direct sums, and returns whether any output is not finite. It serves filters that contain a zero, as
   masked filters do. The transform mixes a filter's taps, so its rounding would let a little through such a weight. */
MG_FOR_ALL_SIZES int TYPED(mg_convolve_directly)(int64_t images, int is_flipped, mg_image x, mg_image y,
                                                 const T *in, const T *filters, T *out) {
    const int64_t in_row = x.padded_width * x.pitch;
    VECTOR probe = {0};
    for (int64_t row = 0; row < images * y.padded_height; row++) {
        const T *from = in + (row / y.padded_height * x.padded_height + row % y.padded_height) * in_row;
        T *to = out + row * y.padded_width * y.pitch;
        for (int64_t c = 0; c < y.pitch;) {
            const int64_t first = c / BLOCK * BLOCK, width = mg_min(BLOCK, y.pitch - first);
            const int64_t tap_size = width * x.channels, tap_step = is_flipped ? -tap_size : tap_size;
            const int64_t has_two_vectors = y.pitch - c >= 2 * LANES;
            const T *taps = filters + 9 * first * x.channels + c - first + (is_flipped ? 8 * tap_size : 0);
            const mg_sum_loop down = {3, in_row, 3 * tap_step}, across = {3, x.pitch, tap_step};
            const mg_sum_loop channels = {x.channels, 1, width};
/* Computes `columns` channels of `count` pixels, from the pixel j on. The padded width is even, so pairs cover it. */
#define PIXELS(count, columns)                                                                       \
    TYPED(mg_nested_tile)(count, columns, down, across, channels, from + j * x.pitch, x.pitch, taps, \
                          to + j * y.pitch + c, y.pitch, 0)
            int64_t j = 0;
            for (; has_two_vectors && j + 4 <= y.padded_width; j += 4) PIXELS(4, 2 * LANES);
            for (; has_two_vectors && j < y.padded_width; j += 2) PIXELS(2, 2 * LANES);
            for (; j < y.padded_width; j += 2) PIXELS(2, LANES);
#undef PIXELS
            c += has_two_vectors ? 2 * LANES : LANES;
        }
        for (int64_t i = 0; i < y.padded_width * y.pitch; i += LANES) probe += AT(to + i) * 0;
    }
    return TYPED(mg_has_nan)(probe);
}

/* Convolves some images. `planes` comes from mg_filter_planes. `filters` comes from mg_pack_filters, and is needed only
   for the two fallbacks. */
MG_INLINE void TYPED(mg_convolve_tiles)(int64_t images, int is_flipped, mg_image x, mg_image y, const T *in,
                                        const T *planes, const T *filters, T *out, T *room) {
    if (planes[0]) { /* some weight is zero */
        if (TYPED(mg_convolve_directly)(images, is_flipped, x, y, in, filters, out))
            TYPED(mg_redo_non_finite)(images, is_flipped, x, y, in, filters, out);
        return;
    }
    planes += LINE;
    const int64_t tiles = images * TILES(y);
    /* The registers hold the sums of `rows` tiles, and `chunk` tiles go through the three stages together. */
    const int64_t rows = mg_block_size(tiles, MG_MAX_ROWS(y.pitch > LANES ? 2 : 1), 1);
    const int64_t chunk = mg_block_size(tiles, MAX_TILES, rows);
    const int64_t input_plane = PLANE_STRIDE(chunk * x.pitch);
    const int64_t plane = PLANE_STRIDE(chunk * mg_min(BLOCK, y.pitch));
    T *const inputs = room, *const sums = inputs + 16 * input_plane;
    VECTOR probe = {0};
    for (int64_t start = 0; start < tiles; start += chunk) {
        const int64_t count = mg_min(chunk, tiles - start);
        /* The last tile is repeated as often as it takes to reach a multiple of `rows`. */
        for (int64_t t = 0; t < (count + rows - 1) / rows * rows; t++)
            TYPED(mg_input_planes)(x, in + TYPED(mg_tile_start)(x, y, mg_min(start + t, tiles - 1)),
                                   inputs + t * x.pitch, input_plane);
        MG_EACH_BLOCK(y, TYPED(mg_convolve_planes)(columns, width, rows, start, count, x, y, inputs, input_plane,
                                                   planes + first / BLOCK * 16 * PLANE_STRIDE(x.channels * BLOCK),
                                                   sums, plane, out + first, &probe));
    }
    if (TYPED(mg_has_nan)(probe)) TYPED(mg_redo_non_finite)(images, is_flipped, x, y, in, filters, out);
}

/* The gradient of the filters

   It is backpropagation through the three stages. Each transform is linear, so going back through it applies its
   transpose. */

/* Goes back through stages 3 and 2, for one block of output channels, and for `count` tiles from the tile `start` on.
   It turns `grad` into the planes `grads`. Their products with the input's planes, summed over the tiles, are added to
   `totals`, which is the gradient of the filters' planes. */
MG_INLINE void TYPED(mg_filter_gradient_planes)(int64_t columns, int64_t width, int64_t start, int64_t count,
                                                mg_image x, mg_image y,
                                                const T *inputs, int64_t input_pitch, int64_t input_plane,
                                                const T *grad, T *grads, int64_t plane, T *totals) {
    for (int64_t t = 0; t < count; t++)
        MG_NO_UNROLL for (int64_t c = 0; c < columns; c += LANES) {
            const T *from = grad + TYPED(mg_tile_start)(y, y, start + t) + c, *below = from + y.padded_width * y.pitch;
            const VECTOR y00 = AT(from), y01 = AT(from + y.pitch), y10 = AT(below), y11 = AT(below + y.pitch);
            /* The gradients of m0 to m3 are y0, y0 + y1, y0 - y1 and -y1. That last minus sign is left out here, and
               mg_filters_from_planes makes up for it. */
            const VECTOR left[4] = {y00, y00 + y10, y00 - y10, y10}, right[4] = {y01, y01 + y11, y01 - y11, y11};
            EACH(i, 4) {
                T *to = grads + t * width + c + 4 * i * plane;
                AT(to) = left[i];
                AT(to + plane) = left[i] + right[i];
                AT(to + 2 * plane) = left[i] - right[i];
                AT(to + 3 * plane) = right[i];
            }
        }
    const mg_sum_loop once = {1, 0, 0}, tiles = {count, input_pitch, width};
    MG_NO_UNROLL for (int p = 0; p < 16; p++)
        TYPED(mg_nested_product)(x.channels, columns, once, once, tiles, inputs + p * input_plane, 1, grads + p * plane,
                                 totals + p * PLANE_STRIDE(x.channels * width), width, start > 0);
}

/* Goes back through stage 1, from the gradient of the filters' planes to [tap][input channel][output channel].
   Returns whether any result is not finite. */
MG_FOR_ALL_SIZES int TYPED(mg_filters_from_planes)(int64_t channels, int64_t outputs, int64_t pitch,
                                                   const T *totals, T *out) {
    if (outputs < pitch) memset(out, 0, 9 * channels * pitch * sizeof(T));
    const int64_t block_size = 16 * PLANE_STRIDE(channels * BLOCK), tap_size = channels * pitch;
    VECTOR probe = {0};
    for (int64_t first = 0; first < pitch; first += BLOCK) {
        const int64_t width = mg_min(BLOCK, pitch - first), plane = PLANE_STRIDE(channels * width);
        for (int64_t c = 0; c < channels; c++)
            MG_NO_UNROLL for (int64_t k = 0; k < mg_min(width, outputs - first); k += LANES) {
                const T *from = totals + first / BLOCK * block_size + c * width + k;
                VECTOR v[3][4];
                EACH(j, 4) { /* down each column */
                    const VECTOR u1 = AT(from + (4 + j) * plane), u2 = AT(from + (8 + j) * plane), half = (u1 + u2) / 2;
                    v[0][j] = half + AT(from + j * plane);
                    v[1][j] = (u1 - u2) / 2;
                    v[2][j] = half - AT(from + (12 + j) * plane);
                }
                EACH(i, 3) { /* and then along each row */
                    T *to = out + 3 * i * tap_size + c * pitch + first + k;
                    const VECTOR half = (v[i][1] + v[i][2]) / 2, left = half + v[i][0], right = half - v[i][3];
                    const VECTOR middle = (v[i][1] - v[i][2]) / 2;
                    AT(to) = left;
                    AT(to + tap_size) = middle;
                    AT(to + 2 * tap_size) = right;
                    probe += (left + middle + right) * 0;
                }
            }
    }
    return TYPED(mg_has_nan)(probe);
}

/* Computes the gradient of the filters, summed over some images, as [tap][input channel][output channel]. */
MG_INLINE void TYPED(mg_filter_gradient_tiles)(int64_t images, mg_image x, mg_image y, const T *in, const T *grad,
                                               T *out, T *room) {
    const int64_t tiles = images * TILES(y), chunk = mg_block_size(tiles, MAX_TILES, 1);
    const int64_t input_pitch = (x.channels + LANES - 1) / LANES * LANES;
    const int64_t input_plane = PLANE_STRIDE(chunk * input_pitch), plane = PLANE_STRIDE(chunk * mg_min(BLOCK, y.pitch));
    const int64_t block_size = 16 * PLANE_STRIDE(x.channels * BLOCK), tap_size = x.channels * y.pitch;
    T *const inputs = room, *const grads = inputs + 16 * input_plane, *const totals = grads + 16 * plane;
    grad += (y.top * y.padded_width + y.left) * y.pitch; /* skip the padding above and to the left */
    for (int64_t start = 0; start < tiles; start += chunk) {
        const int64_t count = mg_min(chunk, tiles - start);
        for (int64_t t = 0; t < count; t++)
            TYPED(mg_input_planes)(x, in + TYPED(mg_tile_start)(x, y, start + t), inputs + t * input_pitch,
                                   input_plane);
        MG_EACH_BLOCK(y, TYPED(mg_filter_gradient_planes)(columns, width, start, count, x, y,
                                                          inputs, input_pitch, input_plane, grad + first,
                                                          grads, plane, totals + first / BLOCK * block_size));
    }
    const int has_nan = TYPED(mg_filters_from_planes)(x.channels, y.channels, y.pitch, totals, out);

    /* Only if some result is not finite does this loop run, and recompute those results as direct sums. */
    const int64_t in_row = x.padded_width * x.pitch, grad_row = y.padded_width * y.pitch;
    const mg_sum_loop batch = {images, x.padded_height * in_row, y.padded_height * grad_row};
    for (int64_t i = has_nan ? 0 : 9 * tap_size; i < 9 * tap_size; i++)
        TYPED(mg_redo_sum)(out + i, batch, (mg_sum_loop){y.height, in_row, grad_row},
                           (mg_sum_loop){y.width, x.pitch, y.pitch},
                           in + i / tap_size / 3 * in_row + i / tap_size % 3 * x.pitch + i % tap_size / y.pitch,
                           grad + i % y.pitch);
}

#undef TILES
#undef MAX_TILES
#undef LINE
#undef PLANE_STRIDE
#undef EACH
#undef AT
#undef BLOCK
#undef VECTOR
#undef LANES
#undef TYPED
#undef T
