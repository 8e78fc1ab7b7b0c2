/* sinh, cosh, and the inverse hyperbolic functions. basics.h explains the conventions. */

MG_INLINE T TYPED(mg_log1p)(T x) { return _Generic(x, float: mg_log1pf, default: mg_log1p)(x); }

/* Returns exp(|x|) / 2, which is still finite where exp(|x|) has only just overflowed. */
MG_INLINE T TYPED(mg_half_exp)(T x) { return TYPED(mg_exp_of_parts)(fabs(x), 0, 1); }

/* Near 0 the two exponentials would cancel, so a polynomial takes over. */
MG_INLINE T TYPED(mg_vector_sinh)(T x) {
    const T size = fabs(x), half = TYPED(mg_half_exp)(x);
    const T near = MG_FMA(MG_POLYNOMIAL(sinh, x * x), x * x * size, size);
    return copysign(size < 1 ? near : half - (T)0.25 / half, x);
}

MG_INLINE T TYPED(mg_vector_cosh)(T x) {
    const T half = TYPED(mg_half_exp)(x);
    return half + (T)0.25 / half;
}

/* Returns log(1 + excess), where 1 + excess = x + sqrt(x^2 + 1) or x + sqrt(x^2 - 1). For a huge x the square may have
   overflowed, but both sums are then 2 x, to well within rounding. */
MG_INLINE T TYPED(mg_log_of_x_plus_root)(T x, T excess) {
    const int is_huge = x > (T)1e18;
    return TYPED(mg_log1p)(is_huge ? x : excess) + (is_huge ? MG_PART(ln2, 0) : 0);
}

/* sqrt(x^2 + 1) - 1 is written as x^2 / (1 + sqrt(x^2 + 1)), which loses no digits near 0. */
MG_INLINE T TYPED(mg_vector_asinh)(T x) {
    const T size = fabs(x), excess = MG_FMA(size, size / (1 + sqrt(MG_FMA(x, x, 1))), size);
    return copysign(TYPED(mg_log_of_x_plus_root)(size, excess), x);
}

MG_INLINE T TYPED(mg_vector_acosh)(T x) {
    const T y = TYPED(mg_log_of_x_plus_root)(x, (x - 1) + sqrt(MG_FMA(x, x, -1)));
    return x < 1 ? NAN : y;
}

/* atanh(x) = log((1 + x) / (1 - x)) / 2, and that quotient is 1 + 2 x / (1 - x). */
MG_INLINE T TYPED(mg_vector_atanh)(T x) {
    const T size = fabs(x);
    return copysign(TYPED(mg_log1p)(2 * size / (1 - size)) / 2, x);
}

#undef TYPED
#undef T
