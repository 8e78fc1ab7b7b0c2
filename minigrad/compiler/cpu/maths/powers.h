/* Powers and logarithms: exp2, log2, log10, pow and hypot. basics.h explains the conventions. */

MG_INLINE T TYPED(mg_vector_exp2)(T x) {
    return TYPED(mg_exp_of_parts)(TYPED(mg_product_of_parts)(x, 0, MG_PART(ln2, 0), MG_PART(ln2, 1)), 0);
}

/* Returns `ordinary` if x is positive and finite, and otherwise what every logarithm gives for x. */
MG_INLINE T TYPED(mg_log_or_special)(T x, T ordinary) {
    const T special = TYPED(mg_choose)(x == 0, -INFINITY, TYPED(mg_choose)(x < 0, NAN, x));
    return TYPED(mg_choose)((x > 0) & (x < INFINITY), ordinary, special);
}

/* Returns log(x) times a factor in two parts. It is rounded only at the end, so that log10(1000) is exactly 3. */
MG_INLINE T TYPED(mg_scaled_log)(T x, T factor, T factor_low) {
    const TYPED(mg_parts) logarithm = TYPED(mg_log_in_parts)(x);
    const T low = MG_FMA(logarithm.low, factor, logarithm.high * factor_low);
    return TYPED(mg_log_or_special)(x, MG_FMA(logarithm.high, factor, low));
}

MG_INLINE T TYPED(mg_vector_log2)(T x) { return TYPED(mg_scaled_log)(x, MG_PART(log2_e, 0), MG_PART(log2_e, 1)); }
MG_INLINE T TYPED(mg_vector_log10)(T x) { return TYPED(mg_scaled_log)(x, MG_PART(log10_e, 0), MG_PART(log10_e, 1)); }

/* x^y = exp(y log |x|), with the special cases of C's pow. The exponent y log |x| can be in the hundreds, and any
   absolute error in it becomes a relative error of the result. That is why it is kept in two parts. */
MG_INLINE T TYPED(mg_vector_pow)(T x, T y) {
    const T base = fabs(x);
    const TYPED(mg_parts) logarithm = TYPED(mg_log_in_parts)(base);
    const T high = TYPED(mg_log_or_special)(base, logarithm.high);
    const T power = TYPED(mg_exp_of_parts)(TYPED(mg_product_of_parts)(high, logarithm.low, y, 0), 0);
    /* Anything to the power 0 is 1, and so is 1 to any power, even NaN. */
    const T size = TYPED(mg_choose)(y == 0, 1, TYPED(mg_choose)(base == 1, 1, power));
    /* If y is odd, the result has the sign of x. If y is not whole, a finite negative x gives NaN. */
    const T for_whole_y = TYPED(mg_choose)(y / 2 == rint(y / 2), size, copysign(size, x));
    const T for_other_y = TYPED(mg_choose)((x < 0) & (x > -INFINITY), NAN, size);
    return TYPED(mg_choose)(y == rint(y), for_whole_y, for_other_y);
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
