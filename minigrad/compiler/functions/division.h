/* The operators // and %, and ** for integers. They follow Python where C differs: division rounds down, and a
   remainder has the sign of the divisor. An integer divided by 0 gives 0, as in NumPy.

   For floats, both operators start from r = fmod(a, b), the remainder that has the sign of a. Then (a - r) / b is the
   quotient rounded towards zero. It would be a whole number but for rounding errors, so the last step takes the nearest
   whole number. The steps after fmod are functions with no branches, so that a vectorised loop can use them. */
#define MG_FLOAT_DIVISION(T)                                                                                  \
    MG_INLINE int mg_has_other_sign_##T(T r, T b) { return (r != 0) & ((r < 0) != (b < 0)); }                 \
    MG_INLINE T mg_remainder_from_fmod_##T(T b, T r) {                                                        \
        return r == 0 ? copysign((T)0, b) : mg_has_other_sign_##T(r, b) ? r + b : r;                          \
    }                                                                                                         \
    MG_INLINE T mg_quotient_from_fmod_##T(T a, T b, T r) {                                                    \
        const T q = (a - r) / b - (mg_has_other_sign_##T(r, b) ? (T)1 : (T)0);                                \
        const T whole = floor(q) + (q - floor(q) > (T)0.5 ? (T)1 : (T)0);                                     \
        return b == 0 ? a / b : q == 0 ? copysign((T)0, a / b) : whole;                                       \
    }                                                                                                         \
    MG_FUNCTION T mg_remainder_##T(T a, T b) { return mg_remainder_from_fmod_##T(b, fmod(a, b)); }            \
    MG_FUNCTION T mg_floor_divide_##T(T a, T b) { return mg_quotient_from_fmod_##T(a, b, fmod(a, b)); }
MG_FLOAT_DIVISION(float)
MG_FLOAT_DIVISION(double)

/* A divisor of -1 is a case of its own, since in C the smallest integer divided by -1 overflows. */
MG_FUNCTION int64_t mg_remainder_signed(int64_t a, int64_t b) {
    const int64_t r = b == 0 || b == -1 ? 0 : a % b;
    return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}
MG_FUNCTION int64_t mg_floor_divide_signed(int64_t a, int64_t b) {
    return b == 0 ? 0 : b == -1 ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0));
}
MG_FUNCTION uint64_t mg_remainder_unsigned(uint64_t a, uint64_t b) { return b ? a % b : 0; }
MG_FUNCTION uint64_t mg_floor_divide_unsigned(uint64_t a, uint64_t b) { return b ? a / b : 0; }

/* Raises to a power by repeated squaring. The result wraps around on overflow. */
MG_FUNCTION uint64_t mg_integer_power(uint64_t base, uint64_t exponent) {
    uint64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
    return result;
}
