/* The error function, its complement and its inverse. basics.h explains the conventions. */

/* Returns erfc(x) for x >= 0. That is close to exp(-x^2) / (1 + 2 x) everywhere, and a polynomial corrects the rest.
   The polynomial's variable v maps the whole half-line onto the interval from 0 to 1. */
MG_INLINE T TYPED(mg_upper_tail)(T x) {
    const T size = x > 28 ? 28 : x; /* the result has underflowed to 0 by then */
    const T v = size / (size + 3);
    const T gaussian = TYPED(mg_exp_of_product)(-size, 0, size);
    return MG_FMA(gaussian, v * MG_POLYNOMIAL(erfc, v - (T)0.5), gaussian) / MG_FMA(size, 2, 1);
}

MG_INLINE T TYPED(mg_vector_erfc)(T x) {
    const T tail = TYPED(mg_upper_tail)(fabs(x));
    return x < 0 ? 2 - tail : tail;
}

/* Only doubles use this, since floats have the quicker mg_erff. */
MG_INLINE T TYPED(mg_vector_erf)(T x) {
    const T size = fabs(x), near = MG_FMA(MG_POLYNOMIAL(erf, x * x), size, size);
    return copysign(size < 1 ? near : 1 - TYPED(mg_upper_tail)(size > 6 ? 6 : size), x);
}

/* Towards y = 1, erfinv(y) grows like the square root of -log(1 - y^2). So erfinv(y) / (y s), with s as below, changes
   slowly enough for one polynomial to cover every y. */
MG_INLINE T TYPED(mg_vector_erfinv)(T y) {
    const T w = -log(MG_FMA(-y, y, 1)), s = sqrt(4 + w);
    /* This is 1 / s - 11/32, in a form that hardly feels the rounding of s. */
    const T t = (T)0.15625 - w / MG_FMA(s, 4, MG_FMA(w, 2, 8));
    const T ratio = s * MG_POLYNOMIAL(erfinv, t);
    return y * (fabs(y) == 1 ? INFINITY : ratio);
}

#undef TYPED
#undef T
