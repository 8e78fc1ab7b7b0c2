/* Scalar functions for the kernels. They follow Python's rules where C's differ. */
#include <stdint.h>
#include <string.h>
#include <tgmath.h>

#define MG_INLINE static inline __attribute__((always_inline))
#define MG_KERNEL static __attribute__((noinline))

MG_INLINE int64_t mg_min(int64_t a, int64_t b) { return a < b ? a : b; }
MG_INLINE int64_t mg_wrap(int64_t index, int64_t size) { return index < 0 ? index + size : index; }
MG_INLINE uint32_t mg_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
MG_INLINE float mg_float(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }

/* A call into libm stops a loop from vectorising, so float32 exp, log and tanh are written out
   with no branches. Each is within 3 units in the last place, and right for NaN and infinity. */
#ifdef __FP_FAST_FMAF
#define MG_MAD(a, b, c) __builtin_fmaf(a, b, c)
#else
#define MG_MAD(a, b, c) ((a) * (b) + (c))
#endif
#define MG_LN2_HIGH 0.693145751953125f /* few bits, so its product with an exponent is exact */
#define MG_LN2_LOW 1.42860682e-6f

MG_INLINE float mg_expf(float x) {
    x = x > 89.0f ? 89.0f : x;
    x = x < -104.0f ? -104.0f : x;
    /* x = n ln 2 + r. Adding 1.5 * 2^23 rounds n, and leaves it in the low bits. */
    const float shifted = MG_MAD(x, 1.44269504f, 12582912.0f), n = shifted - 12582912.0f;
    const float r = MG_MAD(n, -MG_LN2_LOW, MG_MAD(n, -MG_LN2_HIGH, x));
    float p = MG_MAD(0.00139464554f, r, 0.00836915716f);
    p = MG_MAD(MG_MAD(MG_MAD(p, r, 0.041666263f), r, 0.166665159f), r, 0.5f);
    p = MG_MAD(p, r * r, r) + 1.0f;
    /* 2^n in two halves, so that overflow and subnormal results come out by themselves. */
    const uint32_t biased = mg_bits(shifted) - 0x4B400000u + 254u, half = biased >> 1;
    return p * mg_float(half << 23) * mg_float((biased - half) << 23);
}

MG_INLINE float mg_logf(float x) {
    const int subnormal = x < 0x1p-126f;
    /* x = 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). */
    const uint32_t bits = mg_bits(subnormal ? x * 0x1p23f : x) - 0x3F3504F3u;
    const float n = (float)((int32_t)bits >> 23) - (subnormal ? 23.0f : 0.0f);
    const float f = mg_float((bits & 0x007FFFFFu) + 0x3F3504F3u) - 1.0f;
    const float s = f / (2.0f + f), z = s * s; /* log(1 + f) = 2 atanh(s), and 2s = f - sf */
    const float tail = z * MG_MAD(MG_MAD(MG_MAD(2.0f / 9, z, 2.0f / 7), z, 2.0f / 5), z, 2.0f / 3);
    const float y = MG_MAD(n, MG_LN2_HIGH, f + MG_MAD(s, tail - f, n * MG_LN2_LOW));
    const float special = x == 0 ? -INFINITY : x < 0 ? NAN : x;
    return mg_bits(x) - 1u < 0x7F7FFFFFu ? y : special; /* positive and finite */
}

MG_INLINE float mg_tanhf(float x) {
    const float size = fabsf(x), z = x * x;
    float p = MG_MAD(-0.00570404252f, z, 0.0206378615f);
    p = MG_MAD(MG_MAD(MG_MAD(p, z, -0.0537391565f), z, 0.133314318f), z, -0.333332813f);
    const float near = MG_MAD(p * z, size, size), far = 1.0f - 2.0f / (mg_expf(2.0f * size) + 1.0f);
    return copysignf(size < 0.625f ? near : far, x);
}

#undef exp
#undef log
#undef tanh
#define exp(x) _Generic((x), float: mg_expf, default: exp)(x)
#define log(x) _Generic((x), float: mg_logf, default: log)(x)
#define tanh(x) _Generic((x), float: mg_tanhf, default: tanh)(x)

/* Division rounds down, a remainder has the divisor's sign, and an integer divided by 0 is 0. */
#define MG_FLOAT_DIVISION(T)                                                  \
    static inline T mg_remainder_##T(T a, T b) {                              \
        const T r = fmod(a, b);                                               \
        return r == 0 ? copysign((T)0, b) : (r < 0) != (b < 0) ? r + b : r;   \
    }                                                                         \
    static inline T mg_floor_divide_##T(T a, T b) {                           \
        if (b == 0) return a / b;                                             \
        const T r = fmod(a, b), q = (a - r) / b - (r != 0 && (r < 0) != (b < 0)); \
        return q == 0 ? copysign((T)0, a / b) : floor(q) + (q - floor(q) > (T)0.5); \
    }
MG_FLOAT_DIVISION(float)
MG_FLOAT_DIVISION(double)

static inline int64_t mg_remainder_signed(int64_t a, int64_t b) {
    const int64_t r = b == 0 || b == -1 ? 0 : a % b;
    return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}
static inline int64_t mg_floor_divide_signed(int64_t a, int64_t b) {
    return b == 0 ? 0 : b == -1 ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0));
}
static inline uint64_t mg_remainder_unsigned(uint64_t a, uint64_t b) { return b ? a % b : 0; }
static inline uint64_t mg_floor_divide_unsigned(uint64_t a, uint64_t b) { return b ? a / b : 0; }

#define MG_BY_TYPE(name, a) \
    _Generic((a), float: name##_float, double: name##_double, uint64_t: name##_unsigned, default: name##_signed)
#define mg_remainder(a, b) MG_BY_TYPE(mg_remainder, a)(a, b)
#define mg_floor_divide(a, b) MG_BY_TYPE(mg_floor_divide, a)(a, b)

static inline uint64_t mg_integer_power(uint64_t base, uint64_t exponent) {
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
