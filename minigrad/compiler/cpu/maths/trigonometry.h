/* The trigonometric functions and their inverses. basics.h explains the conventions. */

/* Three parts of pi / 2 are too few to count the quarter turns in an angle this large. */
MG_INLINE int TYPED(mg_is_huge_angle)(T x) { return fabs(x) > MG_FOR_TYPE(0x1p20, 0x1p44); }

/* An angle, written as a whole number of quarter turns plus a remainder between -pi / 4 and pi / 4. */
typedef struct {
    _Alignas(32) MG_BITS quarters; /* only the two lowest bits count; mg_parts explains the alignment */
    T sine, cosine;                /* of the remainder */
} TYPED(mg_reduced_angle);

MG_INLINE TYPED(mg_reduced_angle) TYPED(mg_reduce_angle)(T x) {
    const T shifted = MG_FMA(x, (T)0.6366197723675814, MG_TYPED_ROUNDER); /* the factor is 2 / pi */
    const T n = shifted - MG_TYPED_ROUNDER;
    const T r = MG_FMA(-n, MG_PART(half_pi, 2), MG_FMA(-n, MG_PART(half_pi, 1), MG_FMA(-n, MG_PART(half_pi, 0), x)));
    const T z = r * r;
    const T sine = x == 0 ? x : MG_FMA(MG_POLYNOMIAL(sin, z), z * r, r); /* which keeps the sign of -0 */
    return (TYPED(mg_reduced_angle)){MG_TO_BITS(shifted), sine, MG_FMA(MG_POLYNOMIAL(cos, z), z, 1)};
}

/* Returns sin(x + extra_quarters * pi / 2). */
MG_INLINE T TYPED(mg_shifted_sine)(T x, int extra_quarters) {
    const TYPED(mg_reduced_angle) angle = TYPED(mg_reduce_angle)(x);
    const MG_BITS quarters = angle.quarters + extra_quarters;
    /* An odd number of quarter turns makes the sine a cosine, and half a turn flips the sign bit. */
    return MG_FROM_BITS(MG_TO_BITS(quarters & 1 ? angle.cosine : angle.sine) ^ (quarters & 2) << (8 * sizeof(T) - 2));
}

MG_INLINE T TYPED(mg_vector_sin)(T x) { return TYPED(mg_shifted_sine)(x, 0); }
MG_INLINE T TYPED(mg_vector_cos)(T x) { return TYPED(mg_shifted_sine)(x, 1); }

/* A quarter turn changes sin / cos into -cos / sin. */
MG_INLINE T TYPED(mg_vector_tan)(T x) {
    const TYPED(mg_reduced_angle) angle = TYPED(mg_reduce_angle)(x);
    const MG_BITS is_odd = angle.quarters & 1;
    return (is_odd ? -angle.cosine : angle.sine) / (is_odd ? angle.sine : angle.cosine);
}

/* Returns quarters * pi / 2 - angle. */
MG_INLINE T TYPED(mg_quarters_minus)(T quarters, T angle) {
    return quarters * MG_PART(half_pi, 0) - (angle - quarters * MG_PART(half_pi, 1));
}

/* Returns atan(t) for t from 0 to 1. */
MG_INLINE T TYPED(mg_small_atan)(T t) { return MG_FMA(MG_POLYNOMIAL(atan, t * t), t * t * t, t); }

/* Above 1, atan(x) = pi / 2 - atan(1 / x). */
MG_INLINE T TYPED(mg_vector_atan)(T x) {
    const T size = fabs(x), angle = TYPED(mg_small_atan)(size > 1 ? 1 / size : size);
    return copysign(size > 1 ? TYPED(mg_quarters_minus)(1, angle) : angle, x);
}

/* The point (x, y) is reflected into the first eighth of the circle, and its angle there is then reflected back. */
MG_INLINE T TYPED(mg_vector_atan2)(T y, T x) {
    const T height = fabs(y), width = fabs(x);
    const int is_steep = height > width;
    const T ratio = (is_steep ? width : height) / (is_steep ? height : width);
    /* Two zeros give an angle of 0, and two infinities give an eighth of a turn, although both ratios are NaN. */
    const T angle = TYPED(mg_small_atan)(height + width == 0 ? 0 : height == width ? 1 : ratio);
    const T on_the_right = is_steep ? TYPED(mg_quarters_minus)(1, angle) : angle;
    const int is_on_the_left = copysign((T)1, x) < 0; /* -0 counts as negative */
    return copysign(TYPED(mg_choose)(is_on_the_left, TYPED(mg_quarters_minus)(2, on_the_right), on_the_right), y);
}

/* Returns asin |x| up to |x| = 1/2. Beyond that it returns acos |x|, which is 2 asin(sqrt((1 - |x|) / 2)). So the
   polynomial is needed only up to 1/2, and never comes near the infinite slope at 1. */
MG_INLINE T TYPED(mg_asin_or_acos)(T x) {
    const T size = fabs(x);
    const T z = size > (T)0.5 ? (1 - size) / 2 : size * size, s = size > (T)0.5 ? sqrt(z) : size;
    const T angle = MG_FMA(MG_POLYNOMIAL(asin, z), z * s, s);
    return size > (T)0.5 ? 2 * angle : angle;
}

/* These two use asin(x) + acos(x) = pi / 2, and acos(-x) = pi - acos(x). */
MG_INLINE T TYPED(mg_vector_asin)(T x) {
    const T angle = TYPED(mg_asin_or_acos)(x);
    return copysign(fabs(x) > (T)0.5 ? TYPED(mg_quarters_minus)(1, angle) : angle, x);
}

MG_INLINE T TYPED(mg_vector_acos)(T x) {
    const T angle = TYPED(mg_asin_or_acos)(x);
    const T near_an_end = x < 0 ? TYPED(mg_quarters_minus)(2, angle) : angle;
    return fabs(x) > (T)0.5 ? near_an_end : TYPED(mg_quarters_minus)(1, copysign(angle, x));
}

#undef TYPED
#undef T
