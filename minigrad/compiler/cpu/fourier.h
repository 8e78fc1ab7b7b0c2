/* Fast Fourier transforms of many rows at once. fourier_plans.py makes the plans, and fourier.py writes the calls.

   Each lane of a vector holds a different row. So the arithmetic below reads as that of a single transform, yet it
   transforms LANES rows, and no length needs code of its own to fill the vectors. Only mg_load_rows and mg_store_rows
   know about lanes.

   The method is Cooley and Tukey's. To transform n = radix * m elements, transform each of the `radix` sequences that
   take every radix-th element. Then combine them with m BUTTERFLIES. Butterfly k multiplies element k of sequence q by
   the root of unity exp(-2 pi i q k / n), and makes a transform of length `radix` of those products.

   This file builds on matmul.h, and follows its conventions. */

#ifndef MG_FOURIER_PLAN
#define MG_FOURIER_PLAN

#define MG_LARGEST_RADIX 97 /* it equals LARGEST_RADIX in fourier_plans.py */

typedef struct {
    int64_t n;      /* the length of the signal */
    int64_t length; /* the length of the complex transform: n / 2 for a real signal of even length, and otherwise n */
    int64_t padded; /* the product of the radices. It exceeds `length` if Bluestein's method is used. */
    int64_t radices[24];
} mg_fourier_plan;

/* The strides from one row to the next, from the real part to the imaginary part, and from one element to the next. */
typedef struct { int64_t row, part, step; } mg_fourier_strides;

/* These functions take their sizes at run time, so that one copy serves all the transforms of a program. */
#ifdef __clang__
#define MG_FOURIER_FUNCTION static MG_NO_INLINE __attribute__((unused))
#else
#define MG_FOURIER_FUNCTION static MG_NO_INLINE __attribute__((unused, optimize("fp-contract=fast")))
#endif

#endif

#define LANES TYPED(MG_LANES)
#define VECTOR TYPED(mg_vector)
#define PAIR TYPED(mg_pair) /* one complex number from each of LANES rows */
#define ROOT TYPED(mg_root) /* one complex number from a table, which is the same for all the rows */
#define EVERY_OTHER(a, b, first) MG_SHUFFLE(TYPED(mg_mask), a, b, MG_EXPAND_AND_PASTE(MG_EVERY_OTHER_, LANES)(first))

typedef struct { VECTOR re, im; } __attribute__((may_alias)) PAIR;
typedef struct { T re, im; } __attribute__((may_alias)) ROOT;

#define PLUS(a, b) ((PAIR){(a).re + (b).re, (a).im + (b).im})
#define MINUS(a, b) ((PAIR){(a).re - (b).re, (a).im - (b).im})
#define PLUS_I(a, b) ((PAIR){(a).re - (b).im, (a).im + (b).re})  /* a + i b */
#define MINUS_I(a, b) ((PAIR){(a).re + (b).im, (a).im - (b).re}) /* a - i b */
#define TIMES(a, b) ((PAIR){(a).re * (b).re - (a).im * (b).im, (a).re * (b).im + (a).im * (b).re})
#define CONJUGATE(a) ((PAIR){(a).re, -(a).im})

/* Transposes LANES by LANES elements. A round moves the even elements to the first half and the odd ones to the second,
   which rotates the bits of each element's index by one. After log2(LANES) rounds, row and column have swapped. */
MG_INLINE void TYPED(mg_transpose_block)(VECTOR *block) {
    MG_UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        VECTOR next[LANES];
        MG_UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[i] = EVERY_OTHER(block[2 * i], block[2 * i + 1], 0);
            next[LANES / 2 + i] = EVERY_OTHER(block[2 * i], block[2 * i + 1], 1);
        }
        MG_UNROLL_UP_TO(16) for (int i = 0; i < LANES; i++) block[i] = next[i];
    }
}

/* Copies element j of row r into lane r of to[j * to_step], for j < count and r < rows. Spare lanes repeat the last
   row, since memory that was never written might hold subnormal numbers, which are slow. */
MG_FOURIER_FUNCTION void TYPED(mg_load_rows)(VECTOR *to, int64_t to_step, const T *from, mg_fourier_strides strides,
                                             int64_t rows, int64_t count) {
    if (strides.row == 1 && rows == LANES) {
        for (int64_t j = 0; j < count; j++) to[j * to_step] = *(const VECTOR *)(from + j * strides.step);
    } else if (strides.step == 1 && count >= LANES && rows > 1) {
        for (int64_t start = 0; start < count; start += LANES) {
            const int64_t j = MG_CHUNK_START(start, LANES, count);
            VECTOR block[LANES];
            const T *row = from + j;
            MG_UNROLL_UP_TO(16) for (int r = 0; r < LANES; r++) {
                block[r] = *(const VECTOR *)row;
                if (r + 1 < rows) row += strides.row;
            }
            TYPED(mg_transpose_block)(block);
            MG_UNROLL_UP_TO(16) for (int i = 0; i < LANES; i++) to[(j + i) * to_step] = block[i];
        }
    } else {
        const T *last = from + (rows - 1) * strides.row;
        for (int64_t j = 0; j < count; j++) to[j * to_step] = last[j * strides.step] - (VECTOR){0}; /* in every lane */
        for (int64_t r = 0; r < rows - 1; r++) {
            for (int64_t j = 0; j < count; j++) ((T *)(to + j * to_step))[r] = from[r * strides.row + j * strides.step];
        }
    }
}

/* Does the opposite of mg_load_rows, and multiplies by `scale` on the way. */
MG_FOURIER_FUNCTION void TYPED(mg_store_rows)(T *to, mg_fourier_strides strides, const VECTOR *from, int64_t from_step,
                                              int64_t rows, int64_t count, T scale) {
    if (strides.row == 1 && rows == LANES) {
        for (int64_t j = 0; j < count; j++) *(VECTOR *)(to + j * strides.step) = scale * from[j * from_step];
    } else if (strides.step == 1 && count >= LANES && rows > 1) {
        for (int64_t start = 0; start < count; start += LANES) {
            const int64_t j = MG_CHUNK_START(start, LANES, count);
            VECTOR block[LANES];
            MG_UNROLL_UP_TO(16) for (int i = 0; i < LANES; i++) block[i] = scale * from[(j + i) * from_step];
            TYPED(mg_transpose_block)(block);
            MG_UNROLL_UP_TO(16) for (int r = 0; r < LANES; r++) {
                if (r < rows) *(VECTOR *)(to + r * strides.row + j) = block[r];
            }
        }
    } else {
        for (int64_t r = 0; r < rows; r++) {
            for (int64_t j = 0; j < count; j++) {
                to[r * strides.row + j * strides.step] = scale * ((const T *)(from + j * from_step))[r];
            }
        }
    }
}

/* Writes the transform of the `radix` elements of x, which it overwrites, to out[0], out[m], out[2 * m] and so on.
   roots[j * spacing] is exp(-2 pi i j / radix). The radix is 2, 4 or odd. */
MG_INLINE void TYPED(mg_small_transform)(int64_t radix, PAIR *x, PAIR *out, int64_t m, const ROOT *roots,
                                         int64_t spacing) {
    MG_ALLOW_FMA
    if (radix == 2) {
        out[0] = PLUS(x[0], x[1]);
        out[m] = MINUS(x[0], x[1]);
        return;
    }
    if (radix == 4) {
        const PAIR even_sum = PLUS(x[0], x[2]), even_difference = MINUS(x[0], x[2]);
        const PAIR odd_sum = PLUS(x[1], x[3]), odd_difference = MINUS(x[1], x[3]);
        out[0] = PLUS(even_sum, odd_sum);
        out[m] = MINUS_I(even_difference, odd_difference);
        out[2 * m] = MINUS(even_sum, odd_sum);
        out[3 * m] = PLUS_I(even_difference, odd_difference);
        return;
    }
    /* The elements q and radix - q meet conjugate roots. So their sum needs only the cosine, and their difference only
       the sine. The outputs k and radix - k then differ only in the sign of the sines. */
    PAIR total = x[0];
    MG_UNROLL_UP_TO(2) for (int64_t q = 1; q <= radix / 2; q++) {
        const PAIR sum = PLUS(x[q], x[radix - q]);
        x[radix - q] = MINUS(x[q], x[radix - q]);
        x[q] = sum;
        total = PLUS(total, sum);
    }
    out[0] = total;
    MG_UNROLL_UP_TO(2) for (int64_t k = 1; k <= radix / 2; k++) {
        PAIR cosines = x[0], sines = {0};
        int64_t turn = 0; /* q * k, modulo the radix */
        MG_UNROLL_UP_TO(2) for (int64_t q = 1; q <= radix / 2; q++) {
            turn += turn + k < radix ? k : k - radix;
            const ROOT root = roots[turn * spacing];
            cosines = (PAIR){cosines.re + root.re * x[q].re, cosines.im + root.re * x[q].im};
            sines = (PAIR){sines.re + root.im * x[radix - q].re, sines.im + root.im * x[radix - q].im};
        }
        out[k * m] = PLUS_I(cosines, sines);
        out[(radix - k) * m] = MINUS_I(cosines, sines);
    }
}

/* Finishes the `count` transforms of mg_transform, with `radix` as a constant. x has room for `radix` elements. */
MG_INLINE void TYPED(mg_butterflies)(int64_t radix, PAIR *x, PAIR *out, const PAIR *in, int64_t count, int64_t m,
                                     int64_t stride, const ROOT *roots) {
    MG_ALLOW_FMA
    const int64_t spacing = stride * count; /* roots[spacing] is exp(-2 pi i / (radix * m)) */
    if (m == 1) { /* there were no shorter transforms, so the elements still lie in the input */
        for (int64_t i = 0; i < count; i++) {
            MG_UNROLL_UP_TO(5) for (int64_t q = 0; q < radix; q++) x[q] = in[i * stride + q * spacing];
            TYPED(mg_small_transform)(radix, x, out + i * radix, 1, roots, spacing);
        }
        return;
    }
    for (int64_t k = 0; k < m; k++) {
        x[0] = out[k];
        MG_UNROLL_UP_TO(4) for (int64_t q = 1; q < radix; q++) x[q] = TIMES(out[q * m + k], roots[q * k * spacing]);
        TYPED(mg_small_transform)(radix, x, out + k, m, roots, m * spacing);
    }
}

/* The butterflies of any other radix. They are a function apart, so that only they need the large array. */
MG_FOURIER_FUNCTION void TYPED(mg_odd_butterflies)(int64_t radix, PAIR *out, const PAIR *in, int64_t count, int64_t m,
                                                   int64_t stride, const ROOT *roots) {
    PAIR x[MG_LARGEST_RADIX];
    TYPED(mg_butterflies)(radix, x, out, in, count, m, stride, roots);
}

/* Makes `count` transforms of length n, one after another in `out`. Their inputs are interleaved: element j of
   transform i is in[(i + j * count) * stride]. n is the product of the radices. Finishing one transform before starting
   the next keeps the short ones in the fastest cache. */
MG_FOURIER_FUNCTION void TYPED(mg_transform)(PAIR *restrict out, const PAIR *restrict in, int64_t count, int64_t n,
                                             int64_t stride, const int64_t *radices, const ROOT *restrict roots) {
    const int64_t radix = radices[0], m = (uint32_t)n / (uint32_t)radix;
    /* At the last radix, one call of mg_butterflies makes all the transforms. */
    for (int64_t i = 0; i < (m == 1 ? 1 : count); i++, out += n, in += stride) {
        if (m > 1) TYPED(mg_transform)(out, in, radix, m, stride * count, radices + 1, roots);
        PAIR x[5];
        switch (radix) {
        case 2: TYPED(mg_butterflies)(2, x, out, in, count, m, stride, roots); break;
        case 3: TYPED(mg_butterflies)(3, x, out, in, count, m, stride, roots); break;
        case 4: TYPED(mg_butterflies)(4, x, out, in, count, m, stride, roots); break;
        case 5: TYPED(mg_butterflies)(5, x, out, in, count, m, stride, roots); break;
        default: TYPED(mg_odd_butterflies)(radix, out, in, count, m, stride, roots);
        }
    }
}

/* Returns where the tables of the plan's complex transform end. They are the roots, and for Bluestein's method also the
   filter and the chirp. */
MG_INLINE const ROOT *TYPED(mg_after_tables)(const mg_fourier_plan *plan, const ROOT *tables) {
    return tables + (plan->padded == plan->length ? plan->length : 2 * plan->padded + plan->length);
}

/* Writes the forward transform of the plan's `length` elements of a to b, and overwrites a.

   If the length has a large prime factor, this uses Bluestein's method. Since j k = (j j + k k - (k - j)^2) / 2, the
   transform is a convolution between two multiplications by the CHIRP exp(-pi i j j / length). And a convolution can
   be done by transforms of any longer length, for which the plan has chosen one with small factors. */
MG_FOURIER_FUNCTION void TYPED(mg_any_transform)(const mg_fourier_plan *plan, const ROOT *tables, PAIR *a, PAIR *b) {
    MG_ALLOW_FMA
    const int64_t length = plan->length, padded = plan->padded;
    if (padded == length) {
        TYPED(mg_transform)(b, a, 1, length, 1, plan->radices, tables);
        return;
    }
    const ROOT *filter = tables + padded, *chirp = filter + padded;
    for (int64_t j = 0; j < length; j++) a[j] = TIMES(a[j], chirp[j]);
    memset(a + length, 0, (padded - length) * sizeof(PAIR));
    TYPED(mg_transform)(b, a, 1, padded, 1, plan->radices, tables);
    /* The inverse transform is the forward transform of the elements in the order 0, -1, -2 and so on. */
    for (int64_t k = 0; k < padded; k++) a[k ? padded - k : 0] = TIMES(b[k], filter[k]);
    TYPED(mg_transform)(b, a, 1, padded, 1, plan->radices, tables);
    for (int64_t k = 0; k < length; k++) b[k] = TIMES(b[k], chirp[k]);
}

/* A real signal of even length is transformed as half as many complex numbers, whose real parts are the even elements
   and whose imaginary parts are the odd ones. The spectrum of real numbers is symmetric, so a sum and a difference of
   z[k] and z[length - k] separate the two spectra again, and a butterfly joins them. This does that in place, for k
   from 0 to `length`, and gives twice the result. With `inverse` it undoes it, and also reverses the order. */
MG_FOURIER_FUNCTION void TYPED(mg_untangle)(const mg_fourier_plan *plan, const ROOT *tables, PAIR *z, int inverse) {
    MG_ALLOW_FMA
    const int64_t length = plan->length;
    const ROOT *roots = TYPED(mg_after_tables)(plan, tables);
    for (int64_t k = 0; k <= length / 2; k++) {
        const PAIR own = z[inverse ? length - k : k], mirrored = CONJUGATE(z[inverse ? k : length - k]);
        const PAIR even = PLUS(own, mirrored), odd = TIMES(MINUS(own, mirrored), roots[k]);
        z[k] = MINUS_I(even, odd);
        z[length - k] = CONJUGATE(PLUS_I(even, odd));
    }
}

/* Three entry points follow, one for each primitive. `room` has space for 2 * (padded + 1) pairs. An inverse complex
   transform is the forward one with the real and imaginary parts swapped, which the caller does through the strides. */
#define ENTRY_POINT(name)                                                                                            \
    MG_FOURIER_FUNCTION void TYPED(name)(const mg_fourier_plan *plan, const T *tables, int64_t all_rows, const T *x, \
                                         mg_fourier_strides from, T *out, mg_fourier_strides to, T scale, T *room)
#define FOR_EACH_GROUP_OF_ROWS                                          \
    PAIR *a = (PAIR *)room, *b = a + plan->padded + 1;                  \
    const int64_t n = plan->n, length = plan->length;                   \
    for (int64_t rows; (rows = mg_min(all_rows, (int64_t)LANES)) > 0;   \
         all_rows -= rows, x += rows * from.row, out += rows * to.row)

ENTRY_POINT(mg_fft) {
    FOR_EACH_GROUP_OF_ROWS {
        TYPED(mg_load_rows)(&a->re, 2, x, from, rows, n);
        TYPED(mg_load_rows)(&a->im, 2, x + from.part, from, rows, n);
        TYPED(mg_any_transform)(plan, (const ROOT *)tables, a, b);
        TYPED(mg_store_rows)(out, to, &b->re, 2, rows, length, scale);
        TYPED(mg_store_rows)(out + to.part, to, &b->im, 2, rows, length, scale);
    }
}

ENTRY_POINT(mg_rfft) {
    FOR_EACH_GROUP_OF_ROWS {
        const int is_halved = length < n;
        if (!is_halved) memset(a, 0, n * sizeof(PAIR));
        TYPED(mg_load_rows)(&a->re, is_halved ? 1 : 2, x, from, rows, n);
        TYPED(mg_any_transform)(plan, (const ROOT *)tables, a, b);
        if (is_halved) {
            b[length] = b[0];
            TYPED(mg_untangle)(plan, (const ROOT *)tables, b, 0);
            b[length].im = (VECTOR){0};
        }
        b[0].im = (VECTOR){0};
        TYPED(mg_store_rows)(out, to, &b->re, 2, rows, n / 2 + 1, is_halved ? scale / 2 : scale);
        TYPED(mg_store_rows)(out + to.part, to, &b->im, 2, rows, n / 2 + 1, is_halved ? scale / 2 : scale);
    }
}

ENTRY_POINT(mg_irfft) {
    FOR_EACH_GROUP_OF_ROWS {
        const int is_halved = length < n;
        TYPED(mg_load_rows)(&a->re, 2, x, from, rows, n / 2 + 1);
        TYPED(mg_load_rows)(&a->im, 2, x + from.part, from, rows, n / 2 + 1);
        a[0].im = (VECTOR){0};
        if (is_halved) {
            a[length].im = (VECTOR){0};
            TYPED(mg_untangle)(plan, (const ROOT *)tables, a, 1);
        } else { /* fill in the negative frequencies, and reverse the order, which makes the transform an inverse */
            for (int64_t k = 1; k <= n / 2; k++) {
                a[n - k] = a[k];
                a[k].im = -a[k].im;
            }
        }
        TYPED(mg_any_transform)(plan, (const ROOT *)tables, a, b);
        TYPED(mg_store_rows)(out, to, &b->re, is_halved ? 1 : 2, rows, n, scale);
    }
}

/* Multiplies n complex numbers, whose parts lie in separate arrays, by as many others. */
MG_FOURIER_FUNCTION void TYPED(mg_multiply_row)(T *restrict re, T *restrict im, const T *restrict other_re,
                                                const T *restrict other_im, int64_t n) {
    MG_ALLOW_FMA
    for (int64_t j = 0; j < n; j++) {
        const T product_re = re[j] * other_re[j] - im[j] * other_im[j];
        im[j] = re[j] * other_im[j] + im[j] * other_re[j];
        re[j] = product_re;
    }
}

/* With only a few rows, most lanes would be idle, and with very long rows the pairs would not fit in the cache. Such a
   row is SPLIT: it is read as a matrix of n1 by n2 elements, whose columns and then rows fill the lanes. That is Cooley
   and Tukey's step again, with the radix n1. plan[0] and plan[1] are for complex transforms of the lengths n1 and n2.

   This transforms the row in z, which holds n real parts and then n imaginary parts, in place. The next 2 * n elements
   are scratch memory, and after those comes the room for mg_fft. */
MG_FOURIER_FUNCTION void TYPED(mg_split_transform)(const mg_fourier_plan *plan, const T *tables, T *z) {
    const int64_t n1 = plan[0].n, n2 = plan[1].n, n = n1 * n2;
    const T *roots = tables, *column_tables = tables + 2 * n;
    const T *row_tables = (const T *)TYPED(mg_after_tables)(plan, (const ROOT *)column_tables);
    T *matrix = z + 2 * n, *room = z + (4 * n + LANES - 1) / LANES * LANES;
    const mg_fourier_strides columns = {1, n, n2}, rows = {n2, n, 1}, transposed_rows = {1, n, n1};
    TYPED(mg_fft)(plan, column_tables, n2, z, columns, matrix, columns, 1, room);
    TYPED(mg_multiply_row)(matrix, matrix + n, roots, roots + n, n);
    TYPED(mg_fft)(plan + 1, row_tables, n1, matrix, rows, z, transposed_rows, 1, room);
}

/* Does to[j * to_step] = scale * from[j * from_step] for j < count. The usual steps get loops that are vectorised. */
MG_FOURIER_FUNCTION void TYPED(mg_copy_row)(T *restrict to, int64_t to_step, const T *restrict from, int64_t from_step,
                                            int64_t count, T scale) {
    if (to_step == 1 && from_step == 1) for (int64_t j = 0; j < count; j++) to[j] = scale * from[j];
    else if (to_step == -1 && from_step == 1) for (int64_t j = 0; j < count; j++) to[-j] = scale * from[j];
    else for (int64_t j = 0; j < count; j++) to[j * to_step] = scale * from[j * from_step];
}

/* These three entry points split each row. They treat a real signal as a complex one. */
#define FOR_EACH_ROW                         \
    const int64_t n = plan[0].n * plan[1].n; \
    T *re = room, *im = room + n;            \
    for (; all_rows > 0; all_rows--, x += from.row, out += to.row)

ENTRY_POINT(mg_split_fft) {
    FOR_EACH_ROW {
        TYPED(mg_copy_row)(re, 1, x, from.step, n, 1);
        TYPED(mg_copy_row)(im, 1, x + from.part, from.step, n, 1);
        TYPED(mg_split_transform)(plan, tables, room);
        TYPED(mg_copy_row)(out, to.step, re, 1, n, scale);
        TYPED(mg_copy_row)(out + to.part, to.step, im, 1, n, scale);
    }
}

ENTRY_POINT(mg_split_rfft) {
    FOR_EACH_ROW {
        TYPED(mg_copy_row)(re, 1, x, from.step, n, 1);
        memset(im, 0, n * sizeof(T));
        TYPED(mg_split_transform)(plan, tables, room);
        im[0] = im[n % 2 ? 0 : n / 2] = 0;
        TYPED(mg_copy_row)(out, to.step, re, 1, n / 2 + 1, scale);
        TYPED(mg_copy_row)(out + to.part, to.step, im, 1, n / 2 + 1, scale);
    }
}

ENTRY_POINT(mg_split_irfft) {
    FOR_EACH_ROW { /* a real result is its own conjugate, so it is the forward transform of the conjugate spectrum */
        TYPED(mg_copy_row)(re, 1, x, from.step, n / 2 + 1, 1);
        TYPED(mg_copy_row)(im, 1, x + from.part, from.step, n / 2 + 1, -1);
        TYPED(mg_copy_row)(re + n - 1, -1, re + 1, 1, (n - 1) / 2, 1);
        TYPED(mg_copy_row)(im + n - 1, -1, im + 1, 1, (n - 1) / 2, -1);
        im[0] = im[n % 2 ? 0 : n / 2] = 0;
        TYPED(mg_split_transform)(plan, tables, room);
        TYPED(mg_copy_row)(out, to.step, re, 1, n, scale);
    }
}

#undef FOR_EACH_ROW
#undef FOR_EACH_GROUP_OF_ROWS
#undef ENTRY_POINT
#undef CONJUGATE
#undef TIMES
#undef MINUS_I
#undef PLUS_I
#undef MINUS
#undef PLUS
#undef EVERY_OTHER
#undef ROOT
#undef PAIR
#undef VECTOR
#undef LANES
#undef TYPED
#undef T
