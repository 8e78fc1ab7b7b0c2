/* Convolution with 3 by 3 filters in 16 products for each 2 by 2 outputs, where the plain way takes 36 (Winograd's
   F(2x2, 3x3); Lavin and Gray, 2016). Inputs and filters go into 16 planes by sums and differences, each plane is a
   matrix product over the channels, and sums of the planes give the outputs. It comes after convolution.h.
   Images are padded to whole tiles and whole vectors. convolution.py sets aside the `room` for the planes. */
#define LANES TYPED(MG_LANES)
#define VECTOR TYPED(mg_vector)
#define BLOCK (int64_t)(128 / sizeof(T))
#define AT(place) (*(VECTOR *)(place))
#define EACH(i, count) MG_UNROLL for (int i = 0; i < (count); i++)
#define PLANE(size) ((size) / (2 * LANES) * 2 * LANES + 3 * LANES) /* an odd count of vectors, to spread over the cache */
#define LINE (int64_t)(64 / sizeof(T))
#define MOST_TILES 64 /* that go through the planes at a time */
#define TILES(y) (((y).height + 1) / 2 * (((y).width + 1) / 2))

typedef int32_t TYPED(mg_counts) __attribute__((vector_size(MG_VECTOR_BYTES))); /* T is float */

/* Where a tile of the result y starts in the images x, if their padding counts. */
MG_INLINE int64_t TYPED(mg_tile_start)(mg_image x, mg_image y, uint32_t tile) {
    const uint32_t across = (y.width + 1) / 2, each = TILES(y);
    return ((tile / each * x.padded_height + tile % each / across * 2) * x.padded_width + tile % each % across * 2) * x.pitch;
}

MG_INLINE void TYPED(mg_input_planes)(mg_image x, const T *from, T *to, int64_t plane) {
    for (int64_t c = 0; c < x.channels; c += LANES) {
        VECTOR v[4][4];
        EACH(i, 4) {
            const T *row = from + i * x.padded_width * x.pitch + c;
            const VECTOR a = AT(row), b = AT(row + x.pitch), d = AT(row + 2 * x.pitch), e = AT(row + 3 * x.pitch);
            v[i][0] = a - d, v[i][1] = b + d, v[i][2] = d - b, v[i][3] = b - e;
        }
        EACH(j, 4) {
            AT(to + c + j * plane) = v[0][j] - v[2][j], AT(to + c + (4 + j) * plane) = v[1][j] + v[2][j];
            AT(to + c + (8 + j) * plane) = v[2][j] - v[1][j], AT(to + c + (12 + j) * plane) = v[1][j] - v[3][j];
        }
    }
}

/* From the order of mg_pack_filters to the same with 16 planes for the 9 taps. They start one cache line into `to`,
   whose first element says whether any weight is zero. */
MG_FOR_ALL_SIZES void TYPED(mg_filter_planes)(int64_t depth, int64_t columns, int64_t pitch, int is_flipped, const T *from, T *to) {
    T *const has_zero = to;
    TYPED(mg_counts) zeros = {0}; /* a comparison gives -1 where it holds */
    to += LINE;
    for (int64_t first = 0; first < pitch; first += BLOCK, from += 9 * depth * BLOCK, to += 16 * PLANE(depth * BLOCK)) {
        const int64_t size = depth * mg_min(BLOCK, pitch - first), plane = PLANE(size);
        for (int64_t k = 0; k < size; k += LANES) {
            VECTOR u[3][4];
#define TAP(n) AT(from + k + (is_flipped ? 8 - (n) : (n)) * size)
            EACH(i, 3) {
                const VECTOR a = TAP(3 * i), b = TAP(3 * i + 1), c = TAP(3 * i + 2);
                zeros -= (a == 0) + (b == 0) + (c == 0);
                u[i][0] = a, u[i][1] = (a + c + b) / 2, u[i][2] = (a + c - b) / 2, u[i][3] = c;
            }
#undef TAP
            EACH(j, 4) {
                AT(to + k + j * plane) = u[0][j], AT(to + k + (4 + j) * plane) = (u[0][j] + u[2][j] + u[1][j]) / 2;
                AT(to + k + (8 + j) * plane) = (u[0][j] + u[2][j] - u[1][j]) / 2, AT(to + k + (12 + j) * plane) = u[2][j];
            }
        }
    }
    int64_t count = 0;
    for (int l = 0; l < LANES; l++) count += zeros[l];
    *has_zero = count > 9 * depth * (pitch - columns); /* the padding has that many */
}

/* Differences turn an infinity into NaN. So a result that is not finite is summed again, the plain way. */
MG_FOR_ALL_SIZES __attribute__((cold)) void TYPED(mg_sum_again)(T *result, mg_level outer, mg_level middle,
                                                                       mg_level inner, const T *a, const T *b) {
    if (isfinite(*result)) return;
    T sum = 0;
    for (int64_t i = 0; i < outer.count; i++)
        for (int64_t j = 0; j < middle.count; j++)
            for (int64_t k = 0; k < inner.count && sum == sum; k++)
                sum += a[i * outer.a + j * middle.a + k * inner.a] * b[i * outer.b + j * middle.b + k * inner.b];
    *result = sum;
}

MG_INLINE int TYPED(mg_has_nan)(VECTOR v) {
    int found = 0;
    for (int l = 0; l < LANES; l++) found |= v[l] != v[l];
    return found;
}

/* With flipped filters x is a gradient, whose padding takes no part: not even as 0 times an infinite weight. */
MG_FOR_ALL_SIZES __attribute__((cold)) void TYPED(mg_convolve_again)(int64_t images, int is_flipped, mg_image x, mg_image y,
                                                                            const T *in, const T *filters, T *out) {
    const int64_t line = x.padded_width * x.pitch;
    for (int64_t place = 0; place < images * y.height * y.width; place++) {
        const int64_t image = place / y.width / y.height, row = place / y.width % y.height, column = place % y.width;
        const int64_t top = is_flipped && row < x.top ? x.top - row : 0, left = is_flipped && column < x.left ? x.left - column : 0;
        const int64_t bottom = is_flipped ? mg_min(3, x.top + x.height - row) : 3;
        const int64_t right = is_flipped ? mg_min(3, x.left + x.width - column) : 3;
        for (int64_t c = 0; c < y.channels; c++) {
            const int64_t first = c / BLOCK * BLOCK, width = mg_min(BLOCK, y.pitch - first), tap = 3 * top + left;
            const int64_t step = (is_flipped ? -width : width) * x.channels;
            TYPED(mg_sum_again)(out + ((image * y.padded_height + row) * y.padded_width + column) * y.pitch + c,
                                (mg_level){bottom - top, line, 3 * step}, (mg_level){right - left, x.pitch, step},
                                (mg_level){x.channels, 1, width},
                                in + (image * x.padded_height + row + top) * line + (column + left) * x.pitch,
                                filters + (9 * first + (is_flipped ? 8 - tap : tap) * width) * x.channels + c - first);
        }
    }
}

/* One block of output channels for so many `tiles` from `start` on. `zeros` turns to NaN if an output is not finite. */
MG_INLINE void TYPED(mg_convolve_planes)(int64_t columns, int64_t width, int rows, int64_t start, int64_t tiles, mg_image x, mg_image y,
                                         const T *inputs, int64_t input_plane, const T *filters, T *sums, int64_t plane,
                                         T *out, VECTOR *zeros) {
    const mg_level once = {1, 0, 0}, deep = {x.channels, 1, width};
    _Pragma("GCC unroll 1") for (int p = 0; p < 16; p++) {
        MG_EACH_STRIP(columns, for (int64_t t = 0; t < tiles; t += rows)
            TYPED(mg_sums)(rows, count, once, once, deep, inputs + p * input_plane + t * x.pitch, x.pitch,
                           filters + p * PLANE(x.channels * width) + j, sums + p * plane + t * width + j, width, 0));
    }
    for (int64_t t = 0; t < tiles; t++)
        _Pragma("GCC unroll 1") for (int64_t c = 0; c < columns; c += LANES) {
            const T *from = sums + t * width + c;
            T *to = out + TYPED(mg_tile_start)(y, y, start + t) + c;
            VECTOR v[2][4], all = {0};
            EACH(j, 4) {
                const VECTOR b = AT(from + (4 + j) * plane), d = AT(from + (8 + j) * plane);
                v[0][j] = AT(from + j * plane) + b + d, v[1][j] = b - d - AT(from + (12 + j) * plane);
            }
            EACH(i, 2) {
                const VECTOR left = v[i][0] + v[i][1] + v[i][2], right = v[i][1] - v[i][2] - v[i][3];
                AT(to + i * y.padded_width * y.pitch) = left, AT(to + (i * y.padded_width + 1) * y.pitch) = right;
                all += left + right;
            }
            *zeros += all * 0;
        }
}

/* The planes mix a filter's taps, so rounding would let a little through a weight of zero, as in a masked filter.
   Such filters go the plain way, where a zero stays a zero. Returns whether an output is not finite. */
MG_FOR_ALL_SIZES int TYPED(mg_convolve_by_taps)(int64_t images, int is_flipped, mg_image x, mg_image y, const T *in,
                                                const T *filters, T *out) {
    const int64_t line = x.padded_width * x.pitch;
    VECTOR zeros = {0};
    for (int64_t row = 0; row < images * y.padded_height; row++) {
        const T *from = in + (row / y.padded_height * x.padded_height + row % y.padded_height) * line;
        T *to = out + row * y.padded_width * y.pitch;
        for (int64_t c = 0; c < y.pitch;) {
            const int64_t first = c / BLOCK * BLOCK, width = mg_min(BLOCK, y.pitch - first), tap = width * x.channels;
            const int64_t step = is_flipped ? -tap : tap, is_wide = y.pitch - c >= 2 * LANES;
            const T *taps = filters + 9 * first * x.channels + c - first + (is_flipped ? 8 * tap : 0);
            const mg_level down = {3, line, 3 * step}, across = {3, x.pitch, step}, deep = {x.channels, 1, width};
#define PIXELS(count, columns) \
    TYPED(mg_sums)(count, columns, down, across, deep, from + j * x.pitch, x.pitch, taps, to + j * y.pitch + c, y.pitch, 0)
            int64_t j = 0; /* the width is even */
            for (; is_wide && j + 4 <= y.padded_width; j += 4) PIXELS(4, 2 * LANES);
            for (; is_wide && j < y.padded_width; j += 2) PIXELS(2, 2 * LANES);
            for (; j < y.padded_width; j += 2) PIXELS(2, LANES);
#undef PIXELS
            c += is_wide ? 2 * LANES : LANES;
        }
        for (int64_t i = 0; i < y.padded_width * y.pitch; i += LANES) zeros += AT(to + i) * 0;
    }
    return TYPED(mg_has_nan)(zeros);
}

MG_INLINE void TYPED(mg_convolve_tiles)(int64_t images, int is_flipped, mg_image x, mg_image y, const T *in,
                                        const T *planes, const T *filters, T *out, T *room) {
    if (planes[0]) {
        if (TYPED(mg_convolve_by_taps)(images, is_flipped, x, y, in, filters, out))
            TYPED(mg_convolve_again)(images, is_flipped, x, y, in, filters, out);
        return;
    }
    planes += LINE;
    const int64_t tiles = images * TILES(y), rows = mg_block(tiles, MG_MOST_ROWS(y.pitch > LANES ? 2 : 1), 1);
    const int64_t chunk = mg_block(tiles, MOST_TILES, rows), input_plane = PLANE(chunk * x.pitch);
    const int64_t plane = PLANE(chunk * mg_min(BLOCK, y.pitch));
    T *const inputs = room, *const sums = inputs + 16 * input_plane;
    VECTOR zeros = {0};
    for (int64_t start = 0; start < tiles; start += chunk) {
        const int64_t count = mg_min(chunk, tiles - start);
        for (int64_t t = 0; t < (count + rows - 1) / rows * rows; t++) /* the last tile fills up the registers' rows */
            TYPED(mg_input_planes)(x, in + TYPED(mg_tile_start)(x, y, mg_min(start + t, tiles - 1)), inputs + t * x.pitch, input_plane);
        MG_EACH_BLOCK(y, TYPED(mg_convolve_planes)(columns, width, rows, start, count, x, y, inputs, input_plane,
                                                         planes + first / BLOCK * 16 * PLANE(x.channels * BLOCK), sums, plane,
                                                         out + first, &zeros));
    }
    if (TYPED(mg_has_nan)(zeros)) TYPED(mg_convolve_again)(images, is_flipped, x, y, in, filters, out);
}

/* The way from the planes to the outputs, backwards; then the planes' products, summed over the tiles. */
MG_INLINE void TYPED(mg_correlate_planes)(int64_t columns, int64_t width, int64_t start, int64_t count, mg_image x, mg_image y, const T *inputs,
                                          int64_t input_pitch, int64_t input_plane, const T *grad, T *grads, int64_t plane,
                                          T *totals) {
    for (int64_t t = 0; t < count; t++)
        _Pragma("GCC unroll 1") for (int64_t c = 0; c < columns; c += LANES) {
            const T *from = grad + TYPED(mg_tile_start)(y, y, start + t) + c, *below = from + y.padded_width * y.pitch;
            const VECTOR a = AT(from), b = AT(from + y.pitch), d = AT(below), e = AT(below + y.pitch);
            const VECTOR left[4] = {a, a + d, a - d, d}, right[4] = {b, b + e, b - e, e}; /* the last ones' signs come later */
            EACH(i, 4) {
                T *to = grads + t * width + c + 4 * i * plane;
                AT(to) = left[i], AT(to + plane) = left[i] + right[i];
                AT(to + 2 * plane) = left[i] - right[i], AT(to + 3 * plane) = right[i];
            }
        }
    const mg_level once = {1, 0, 0}, deep = {count, input_pitch, width};
    _Pragma("GCC unroll 1") for (int p = 0; p < 16; p++)
        TYPED(mg_panel)(x.channels, columns, once, once, deep, inputs + p * input_plane, 1, grads + p * plane,
                        totals + p * PLANE(x.channels * width), width, start > 0);
}

/* The way from filters to planes, backwards, to [tap][input][output]. Returns whether any is not finite. */
MG_FOR_ALL_SIZES int TYPED(mg_filters_from_planes)(int64_t channels, int64_t outputs, int64_t pitch, const T *totals, T *out) {
    if (outputs < pitch) memset(out, 0, 9 * channels * pitch * sizeof(T));
    const int64_t block = 16 * PLANE(channels * BLOCK), size = channels * pitch;
    VECTOR zeros = {0};
    for (int64_t first = 0; first < pitch; first += BLOCK) {
        const int64_t width = mg_min(BLOCK, pitch - first), step = PLANE(channels * width);
        for (int64_t c = 0; c < channels; c++)
            _Pragma("GCC unroll 1") for (int64_t k = 0; k < mg_min(width, outputs - first); k += LANES) {
                const T *from = totals + first / BLOCK * block + c * width + k;
                VECTOR v[3][4];
                EACH(j, 4) {
                    const VECTOR b = AT(from + (4 + j) * step), d = AT(from + (8 + j) * step), half = (b + d) / 2;
                    v[0][j] = half + AT(from + j * step), v[1][j] = (b - d) / 2, v[2][j] = half - AT(from + (12 + j) * step);
                }
                EACH(i, 3) {
                    T *to = out + 3 * i * size + c * pitch + first + k;
                    const VECTOR half = (v[i][1] + v[i][2]) / 2, left = half + v[i][0], right = half - v[i][3];
                    const VECTOR middle = (v[i][1] - v[i][2]) / 2;
                    AT(to) = left, AT(to + size) = middle, AT(to + 2 * size) = right;
                    zeros += (left + middle + right) * 0;
                }
            }
    }
    return TYPED(mg_has_nan)(zeros);
}

/* As mg_correlate. */
MG_INLINE void TYPED(mg_correlate_tiles)(int64_t images, mg_image x, mg_image y, const T *in, const T *grad, T *out, T *room) {
    const int64_t tiles = images * TILES(y), chunk = mg_block(tiles, MOST_TILES, 1), input_pitch = (x.channels + LANES - 1) / LANES * LANES;
    const int64_t input_plane = PLANE(chunk * input_pitch), plane = PLANE(chunk * mg_min(BLOCK, y.pitch));
    const int64_t block = 16 * PLANE(x.channels * BLOCK), size = x.channels * y.pitch;
    T *const inputs = room, *const grads = inputs + 16 * input_plane, *const totals = grads + 16 * plane;
    grad += (y.top * y.padded_width + y.left) * y.pitch;
    for (int64_t start = 0; start < tiles; start += chunk) {
        const int64_t count = mg_min(chunk, tiles - start);
        for (int64_t t = 0; t < count; t++)
            TYPED(mg_input_planes)(x, in + TYPED(mg_tile_start)(x, y, start + t), inputs + t * input_pitch, input_plane);
        MG_EACH_BLOCK(y, TYPED(mg_correlate_planes)(columns, width, start, count, x, y, inputs, input_pitch, input_plane, grad + first,
                                                          grads, plane, totals + first / BLOCK * block));
    }
    const int has_nan = TYPED(mg_filters_from_planes)(x.channels, y.channels, y.pitch, totals, out);
    const int64_t line = x.padded_width * x.pitch, grad_line = y.padded_width * y.pitch;
    const mg_level batch = {images, x.padded_height * line, y.padded_height * grad_line};
    for (int64_t i = has_nan ? 0 : 9 * size; i < 9 * size; i++)
        TYPED(mg_sum_again)(out + i, batch, (mg_level){y.height, line, grad_line}, (mg_level){y.width, x.pitch, y.pitch},
                            in + i / size / 3 * line + i / size % 3 * x.pitch + i % size / y.pitch, grad + i % y.pitch);
}

#undef TILES
#undef MOST_TILES
#undef LINE
#undef PLANE
#undef EACH
#undef AT
#undef BLOCK
#undef VECTOR
#undef LANES
#undef TYPED
#undef T
