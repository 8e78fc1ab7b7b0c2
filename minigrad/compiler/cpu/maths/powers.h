/* Powers and logarithms: exp2, log2, log10, pow and hypot. basics.h explains the conventions. */

MG_INLINE T TYPED(mg_vector_exp2)(T x) { return TYPED(mg_exp_of_product)(MG_PART(ln2, 0), MG_PART(ln2, 1), x); }

/* The start of every logarithm, as in mg_logf. With x = 2^n (1 + f) and s = f / (2 + f),

       log(x) = n ln 2 + 2 s + 2 s^3 / 3 + 2 s^5 / 5 + ... */
typedef struct {
    T s, s_low;
    TYPED(mg_parts) leading; /* n ln 2 + 2 s */
} TYPED(mg_log_series);

/* x must be positive and finite. */
MG_INLINE TYPED(mg_log_series) TYPED(mg_start_log)(T x) {
    const T root_half = (T)0.7071067811865476;
    const MG_BITS one = 1, fraction_mask = (one << MG_FRACTION_BITS) - 1;
    const int is_subnormal = x < MG_FROM_BITS(one << MG_FRACTION_BITS);
    const T normal = TYPED(mg_choose)(is_subnormal, x * (T)(one << MG_FRACTION_BITS), x);
    const T bias = TYPED(mg_choose)(is_subnormal, MG_EXPONENT_BIAS + MG_FRACTION_BITS, MG_EXPONENT_BIAS);
    const MG_BITS bits = MG_TO_BITS(normal) + (MG_TO_BITS(1) - MG_TO_BITS(root_half));
    const T n = MG_FROM_BITS(MG_TO_BITS(MG_TYPED_ROUNDER) + (bits >> MG_FRACTION_BITS)) - MG_TYPED_ROUNDER - bias;
    const T f = MG_FROM_BITS((bits & fraction_mask) + MG_TO_BITS(root_half)) - 1;

    const T inverse = 1 / (2 + f), s = f * inverse;
    const T s_low = MG_FMA(-s, f, MG_FMA(s, -2, f)) * inverse; /* f - s (2 + f) is what the division left over */
    TYPED(mg_parts) leading = TYPED(mg_exact_sum)(n * MG_FOR_TYPE(MG_LN2_HIGH, MG_WIDE_LN2_HIGH), 2 * s);
    leading.low = MG_FMA(n, MG_FOR_TYPE(MG_LN2_LOW, MG_WIDE_LN2_LOW), leading.low);
    return (TYPED(mg_log_series)){s, s_low, leading};
}

/* Returns `ordinary` if x is positive and finite, and otherwise what every logarithm gives for x. */
MG_INLINE T TYPED(mg_log_or_special)(T x, T ordinary) {
    const T special = TYPED(mg_choose)(x == 0, -INFINITY, TYPED(mg_choose)(x < 0, NAN, x));
    return TYPED(mg_choose)((x > 0) & (x < INFINITY), ordinary, special);
}

/* Returns log(x) times a factor in two parts. It is rounded only at the end, so that log10(1000) is exactly 3. */
MG_INLINE T TYPED(mg_scaled_log)(T x, T factor, T factor_low) {
    const TYPED(mg_log_series) series = TYPED(mg_start_log)(x);
    const T z = series.s * series.s, high = series.leading.high;
    const T higher_terms = MG_FMA(z, MG_POLYNOMIAL(log, z), MG_PART(two_thirds, 0));
    const T rest = MG_FMA(z * series.s, higher_terms, MG_FMA(series.s_low, 2, series.leading.low));
    return TYPED(mg_log_or_special)(x, MG_FMA(high, factor, MG_FMA(rest, factor, high * factor_low)));
}

MG_INLINE T TYPED(mg_vector_log2)(T x) { return TYPED(mg_scaled_log)(x, MG_PART(log2_e, 0), MG_PART(log2_e, 1)); }
MG_INLINE T TYPED(mg_vector_log10)(T x) { return TYPED(mg_scaled_log)(x, MG_PART(log10_e, 0), MG_PART(log10_e, 1)); }

/* Returns log(x) with about ten more bits than T has. For that, the term 2 s^3 / 3 is computed in two parts too. */
MG_INLINE TYPED(mg_parts) TYPED(mg_log_in_parts)(T x) {
    const TYPED(mg_log_series) series = TYPED(mg_start_log)(x);
    const T s = series.s, z = s * s, two_thirds = MG_PART(two_thirds, 0);
    const T cube = z * s, cube_low = MG_FMA(MG_FMA(s, s, -z), s, MG_FMA(z, s, -cube));
    const T term = cube * two_thirds;
    const TYPED(mg_parts) sum = TYPED(mg_exact_sum)(series.leading.high, term);

    /* Each rounding error counts with the slope that the series has for that number. */
    T low = MG_FMA(cube, two_thirds, -term) + series.leading.low;
    low = MG_FMA(series.s_low, MG_FMA(MG_FMA(z, 2, 2), z, 2), low);
    low = MG_FMA(cube_low, MG_FMA(z, (T)0.4, two_thirds), low);
    const T higher_terms = MG_FMA(z, MG_POLYNOMIAL(log, z), MG_PART(two_thirds, 1));
    return TYPED(mg_exact_sum)(sum.high, MG_FMA(cube, higher_terms, low + sum.low));
}

/* x^y = exp(y log |x|), with the special cases of C's pow. The exponent y log |x| can be in the hundreds, and any
   absolute error in it becomes a relative error of the result. That is why it is kept in two parts. */
MG_INLINE T TYPED(mg_vector_pow)(T x, T y) {
    const T base = fabs(x);
    const TYPED(mg_parts) logarithm = TYPED(mg_log_in_parts)(base);
    const T high = TYPED(mg_log_or_special)(base, logarithm.high);
    const T power = TYPED(mg_exp_of_product)(high, logarithm.low, y);
    /* Anything to the power 0 is 1, and so is 1 to any power, even NaN. */
    const T size = TYPED(mg_choose)(y == 0, 1, TYPED(mg_choose)(base == 1, 1, power));
    /* If y is odd, the result has the sign of x. If y is not whole, a finite negative x gives NaN. */
    const T for_whole_y = TYPED(mg_choose)(y / 2 == rint(y / 2), size, copysign(size, x));
    const T for_other_y = TYPED(mg_choose)((x < 0) & (x > -INFINITY), NAN, size);
    return TYPED(mg_choose)(y == rint(y), for_whole_y, for_other_y);
}

/* Multiplies a number in parts by another, in place. */
MG_INLINE void TYPED(mg_multiply_parts)(T *high, T *low, T factor, T factor_low) {
    const T product = *high * factor;
    *low = MG_FMA(*low, factor, MG_FMA(*high, factor_low, MG_FMA(*high, factor, -product)));
    *high = product;
}

/* x^n by repeated squaring, for a literal n that is not 0 and is below 64 in size. The products are kept in two parts,
   so that their rounding errors do not add up. */
MG_INLINE T TYPED(mg_vector_whole_pow)(T x, int n) {
    const int count = n < 0 ? -n : n;
    const T base = n < 0 ? 1 / x : x, base_low = n < 0 ? MG_FMA(-base, x, 1) * base : 0;
    T high = base, low = base_low;
    /* The leading bit of `count` stands for the base. Each bit after it doubles the exponent, and a 1 then adds 1. */
    MG_UNROLL_FULLY for (int bit = 4; bit >= 0; bit--) {
        if (count >> bit < 2) continue;
        TYPED(mg_multiply_parts)(&high, &low, high, low);
        if (count >> bit & 1) TYPED(mg_multiply_parts)(&high, &low, base, base_low);
    }
    return ((high != 0) & (fabs(high) < INFINITY)) ? high + low : high; /* otherwise `low` may be NaN */
}

/* sqrt(x^2 + y^2). Very large or very small arguments are first scaled by a power of two, so that their squares neither
   overflow nor underflow. */
MG_INLINE T TYPED(mg_vector_hypot)(T x, T y) {
    const T a = fabs(x), b = fabs(y), sum = a + b;
    const T limit = MG_FOR_TYPE(0x1p40, 0x1p400), factor = MG_FOR_TYPE(0x1p88, 0x1p700);
    const T scale = sum > limit ? 1 / factor : sum < 1 / limit ? factor : 1;
    const T inverse_scale = sum > limit ? factor : sum < 1 / limit ? 1 / factor : 1;
    const T length = sqrt(MG_FMA(a * scale, a * scale, (b * scale) * (b * scale))) * inverse_scale;
    /* If either argument is infinite, so is the result, even if the other is NaN. */
    return TYPED(mg_choose)(a == INFINITY, a, TYPED(mg_choose)(b == INFINITY, b, length));
}

#undef TYPED
#undef T
