/* Scalar functions for both C and CUDA. They follow Python's rules where C's differ. */
MG_INLINE int64_t mg_min(int64_t a, int64_t b) { return a < b ? a : b; }
MG_INLINE int64_t mg_wrap(int64_t index, int64_t size) { return index < 0 ? index + size : index; }

/* Division rounds down, a remainder has the divisor's sign, and an integer divided by 0 is 0. */
#define MG_FLOAT_DIVISION(T)                                                  \
    MG_FUNCTION T mg_remainder_##T(T a, T b) {                                \
        const T r = fmod(a, b);                                               \
        return r == 0 ? copysign((T)0, b) : (r < 0) != (b < 0) ? r + b : r;   \
    }                                                                         \
    MG_FUNCTION T mg_floor_divide_##T(T a, T b) {                             \
        if (b == 0) return a / b;                                             \
        const T r = fmod(a, b), q = (a - r) / b - (r != 0 && (r < 0) != (b < 0)); \
        return q == 0 ? copysign((T)0, a / b) : floor(q) + (q - floor(q) > (T)0.5); \
    }
MG_FLOAT_DIVISION(float)
MG_FLOAT_DIVISION(double)

MG_FUNCTION int64_t mg_remainder_signed(int64_t a, int64_t b) {
    const int64_t r = b == 0 || b == -1 ? 0 : a % b;
    return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}
MG_FUNCTION int64_t mg_floor_divide_signed(int64_t a, int64_t b) {
    return b == 0 ? 0 : b == -1 ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0));
}
MG_FUNCTION uint64_t mg_remainder_unsigned(uint64_t a, uint64_t b) { return b ? a % b : 0; }
MG_FUNCTION uint64_t mg_floor_divide_unsigned(uint64_t a, uint64_t b) { return b ? a / b : 0; }

MG_FUNCTION uint64_t mg_integer_power(uint64_t base, uint64_t exponent) {
    uint64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
    return result;
}

/* The top 53 bits of SplitMix64, `position` steps after `state`. */
MG_INLINE int64_t mg_random_bits(uint64_t state, uint64_t position) {
    uint64_t z = state + position * 0x9E3779B97F4A7C15u;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    return (int64_t)((z ^ (z >> 31)) >> 11);
}

/* Over 2^53. In halves, since few processors turn a vector of 64-bit integers into doubles. */
MG_INLINE double mg_fraction(int64_t bits) {
    return (int32_t)((uint64_t)bits >> 26) * (1.0 / (1 << 27)) + (int32_t)(bits & 0x3FFFFFF) * (1.0 / (1 << 27) / (1 << 26));
}

/* These two take the same steps as their forwards in ops/special.py. */
MG_FUNCTION double mg_erfinv(double y) {
    const double size = fabs(y), logarithm = log1p(-size * size), middle = 4.33 + logarithm / 2;
    double x = sqrt(sqrt(middle * middle - logarithm / 0.147) - middle);
    for (int i = 0; i < 3 && size != 1; i++) {
        const double step = (size < 0.5 ? erf(x) - size : 1 - size - erfc(x)) * 0.886226925452758 * exp(x * x);
        x -= step / (1 + x * step);
    }
    return copysign(x, y);
}

MG_FUNCTION double mg_polygamma(double x, int order) {
    const double bernoulli[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6};
    double total = 0, inverse, power, factor = (order + 1) / 2.;
    for (int k = 0; k <= 10; k++) {
        inverse = 1 / (x + k), power = 1;
        for (int i = 0; i < order; i++) power *= inverse;
        total += k < 10 ? power * inverse : power * inverse / 2;
    }
    total += order ? power / order : -log(x + 10);
    for (int j = 1; j <= 7; j++) {
        power *= inverse * inverse;
        total += bernoulli[j - 1] * factor * power;
        factor *= (order + 2. * j) * (order + 2 * j + 1) / ((2 * j + 1) * (2 * j + 2));
    }
    for (int i = 1; i <= order; i++) total *= -i;
    return -total;
}
