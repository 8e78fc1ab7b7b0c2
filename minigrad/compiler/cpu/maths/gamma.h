/* lgamma and its first two derivatives, digamma and trigamma. basics.h explains the conventions.

   Each function is computed directly only on the right, and is reflected onto the left by the formula

       gamma(x) gamma(1 - x) = pi / sin(pi x)

   or by a derivative of its logarithm. Apart from its sign, sin(pi x) depends only on the distance from x to the
   nearest whole number, which can be found without any rounding. */

/* Returns |sin(pi x)| / pi. */
MG_INLINE T TYPED(mg_sine_over_pi)(T x) {
    const T r = fabs(x - rint(x));
    return r * MG_POLYNOMIAL(sinc, r * r);
}

/* In this range lgamma has two zeros between each pair of whole numbers. Near them the two terms of the reflection
   formula cancel, and leave too few correct digits. */
MG_INLINE int TYPED(mg_is_among_zeros_of_lgamma)(T x) { return (x < -2) & (x > -32); }

/* Up to 8, the zeros at 1 and 2 are factored out, which keeps the result accurate near them. Stirling's series then
   takes over. Its constant here is (log(2 pi) - 1) / 2. */
MG_INLINE T TYPED(mg_vector_lgamma)(T x) {
    const T a = x < (T)0.5 ? 1 - x : x, inverse = 1 / a;
    const T near = (a - 1) * (a - 2) * MG_POLYNOMIAL(lgamma, (a - 2) / (a + 2)) + 0; /* adding 0 turns -0 into 0 */
    const T remainder = MG_FMA(MG_POLYNOMIAL(stirling, inverse * inverse), inverse, (T)0.4189385332046727);
    const T direct = a < 8 ? near : MG_FMA(a - (T)0.5, log(a) - 1, remainder);
    const T sine = TYPED(mg_sine_over_pi)(x);
    const T reflected = sine > 0 ? -log(sine) - direct : INFINITY; /* the sine is 0 at a pole, and NaN at -infinity */
    return x < (T)0.5 ? reflected : direct;
}

/* Up to 8, the pole at 0 and the zero near 1.46 are factored out. An asymptotic series then takes over. */
MG_INLINE T TYPED(mg_vector_digamma)(T x) {
    const T a = x < 0 ? 1 - x : x, inverse = 1 / a;
    const T from_zero = a - MG_PART(digamma_zero, 0) - MG_PART(digamma_zero, 1);
    const T near = from_zero * MG_POLYNOMIAL(digamma, (a - 2) / (a + 4)) / a;
    const T far = MG_FMA(MG_FMA(MG_POLYNOMIAL(digamma_tail, inverse * inverse), inverse, (T)0.5), -inverse, log(a));
    const T direct = a < 8 ? near : far;
    const T r = x - rint(x);
    const T reflected = r == 0 ? NAN : direct - MG_POLYNOMIAL(cot, r * r) / r; /* the last term is pi cot(pi x) */
    return x < 0 ? reflected : direct;
}

/* trigamma(a) = 1 / a^2 + trigamma(a + 1), and the second term has no pole for a >= 0. */
MG_INLINE T TYPED(mg_vector_trigamma)(T x) {
    const T a = x < 0 ? 1 - x : x, v = 1 / (a + 2);
    const T direct = MG_FMA(v, MG_POLYNOMIAL(trigamma, v - (T)0.25), 1 / (a * a));
    const T sine = TYPED(mg_sine_over_pi)(x);
    return x < 0 ? 1 / (sine * sine) - direct : direct;
}

/* `order` is always a literal, so the C compiler keeps only one of these cases. */
MG_INLINE T TYPED(mg_vector_polygamma)(T x, int order) {
    if (order == 0) return TYPED(mg_vector_digamma)(x);
    if (order == 1) return TYPED(mg_vector_trigamma)(x);
    return mg_polygamma(x, order);
}

#undef TYPED
#undef T
