/* The operators % and // for floats. They give exactly the results of functions/division.h, but do not call fmod.
   basics.h explains the conventions. */

/* T cannot hold every whole number up to a quotient this large. */
MG_INLINE int TYPED(mg_is_huge_quotient)(T a, T b) { return fabs(a) > fabs(b) * MG_FOR_TYPE(0x1p23, 0x1p52); }

/* Returns fmod(a, b), which is a - q b for the quotient q rounded towards zero. The quotient is first rounded to the
   nearest whole number, and if that was 1 too large, b is added back. T can hold both results, so both are exact. */
MG_INLINE T TYPED(mg_vector_fmod)(T a, T b) {
    const T dividend = fabs(a), divisor = fabs(b);
    const T r = MG_FMA(-rint(dividend / divisor), divisor, dividend);
    return dividend < divisor ? a : copysign(r < 0 ? r + divisor : r, a);
}

MG_INLINE T TYPED(mg_vector_remainder)(T a, T b) {
    return TYPED(mg_remainder_from_fmod)(b, TYPED(mg_vector_fmod)(a, b));
}

MG_INLINE T TYPED(mg_vector_floor_divide)(T a, T b) {
    return TYPED(mg_quotient_from_fmod)(a, b, TYPED(mg_vector_fmod)(a, b));
}

#undef TYPED
#undef T
