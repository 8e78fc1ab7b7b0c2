/* exp, log, tanh and erf in float32, written so that a loop that calls them can be vectorised.

   A call into the C maths library stops a loop from vectorising, and so does a branch. These functions use only
   arithmetic, operations on bits, and `?:` between values that are both cheap to compute. Each is accurate to 3 units
   in the last place, and gives the right answer for NaN and infinity.

   The common idea is to reduce the argument to a small range, in which a short polynomial is accurate. For exp, write
   x = n ln 2 + r, with a whole number n and |r| <= (ln 2) / 2. Then exp(x) = 2^n exp(r). For example, 5 is
   7 ln 2 + 0.148, so exp(5) = 128 exp(0.148). The power of two needs no arithmetic: a float32 has a sign bit, 8 bits of
   exponent and 23 bits of fraction, so the bits of 2^n are (n + 127) << 23. */

/* These two reinterpret a float as its bits, and back. */
MG_INLINE uint32_t mg_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
MG_INLINE float mg_float(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }

/* MG_MAD(a, b, c) is a * b + c. It is one fused multiply-add if the processor has that instruction. */
#if defined(__FP_FAST_FMA) || defined(__FMA__) || defined(__aarch64__) /* clang does not define the first */
#define MG_HAS_FMA
#define MG_MAD(a, b, c) __builtin_fmaf(a, b, c)
#else
#define MG_MAD(a, b, c) ((a) * (b) + (c))
#endif

/* ln 2 is the sum of these two. The first has so few bits that its product with any exponent n is exact. */
#define MG_LN2_HIGH 0.693145751953125f
#define MG_LN2_LOW 1.42860682e-6f
#define MG_LOG2_E 1.44269504f /* 1 / ln 2 */
/* This is 1.5 * 2^23. Floats of that size are 1 apart, so adding it rounds a number to a whole number, which can then
   be read from the low bits of the sum. */
#define MG_ROUNDER 12582912.0f

/* Returns exp(r) - 1, where x = n ln 2 + r. The caller has found n, and passes `shifted` = n + MG_ROUNDER. */
MG_INLINE float mg_expm1_of_remainder(float x, float shifted) {
    const float n = shifted - MG_ROUNDER;
    const float r = MG_MAD(n, -MG_LN2_LOW, MG_MAD(n, -MG_LN2_HIGH, x));
    float p = MG_MAD(0.00138982409f, r, 0.00836607907f);
    p = MG_MAD(MG_MAD(MG_MAD(p, r, 0.0416668542f), r, 0.16666548f), r, 0.5f);
    return MG_MAD(p, r * r, r);
}

MG_INLINE float mg_expf(float x) {
    /* Below -104 the result is 0. Such an x is common: every masked score in attention is one. Arithmetic that
       underflows is slow, so the steps below run on 0 instead, and the last line replaces their result with 0. */
    const int vanishes = x < -104.0f;
    x = vanishes ? 0.0f : x > 89.0f ? 89.0f : x; /* exp(89) already overflows */
    const float shifted = MG_MAD(x, MG_LOG2_E, MG_ROUNDER);
    const float p = mg_expm1_of_remainder(x, shifted) + 1.0f;
    /* 2^n is applied as two factors, each with half of the exponent, so that an overflow or a subnormal result comes
       out of the multiplications by itself. 254 is the bias of 127 for each factor. */
    const uint32_t biased = mg_bits(shifted) - mg_bits(MG_ROUNDER) + 254u, half = biased >> 1;
    return (vanishes ? 0.0f : p) * mg_float(half << 23) * mg_float((biased - half) << 23);
}

/* Writes x as 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2), so that log(x) = n ln 2 + log(1 + f). */
MG_INLINE float mg_logf(float x) {
    const int subnormal = x < 1.17549435e-38f;
    /* A subnormal x is first scaled by 2^23. Subtracting the bits of sqrt(1/2) then leaves n in the exponent's
       place. */
    const uint32_t bits = mg_bits(subnormal ? x * 8388608.0f : x) - 0x3F3504F3u;
    const float n = (float)((int32_t)bits >> 23) - (subnormal ? 23.0f : 0.0f);
    const float f = mg_float((bits & 0x007FFFFFu) + 0x3F3504F3u) - 1.0f;
    /* With s = f / (2 + f), log(1 + f) = 2 atanh(s) = 2s + s (2 s^2 / 3 + 2 s^4 / 5 + ...). The first term, 2s, equals
       f - s f. */
    const float s = f / (2.0f + f), z = s * s;
    const float tail = z * MG_MAD(MG_MAD(MG_MAD(2.0f / 9, z, 2.0f / 7), z, 2.0f / 5), z, 2.0f / 3);
    const float y = MG_MAD(n, MG_LN2_HIGH, f + MG_MAD(s, tail - f, n * MG_LN2_LOW));
    const float special = x == 0 ? -INFINITY : x < 0 ? NAN : x;
    return mg_bits(x) - 1u < 0x7F7FFFFFu ? y : special; /* the test is whether x is positive and finite */
}

/* tanh |x| = e / (e + 2), where e = exp(2 |x|) - 1 is computed in a way that loses no digits near 0. Beyond |x| = 10
   the result rounds to 1. */
MG_INLINE float mg_tanhf(float x) {
    const float twice = fabsf(x) > 10.0f ? 20.0f : 2.0f * fabsf(x);
    const float shifted = MG_MAD(twice, MG_LOG2_E, MG_ROUNDER);
    const float power = mg_float((mg_bits(shifted) + 127u) << 23); /* 2^n */
    const float e = MG_MAD(power, mg_expm1_of_remainder(twice, shifted), power - 1.0f);
    return copysignf(e / (e + 2.0f), x);
}

/* For |x| < 1, erf is x times a polynomial in x^2. Beyond that, it is 1 - exp(a polynomial in |x| - 1). Both
   polynomials are minimax fits. Both results are always computed, and one of them is then chosen. */
MG_INLINE float mg_erff(float x) {
    const float size = fabsf(x) > 4.0f ? 4.0f : fabsf(x), z = size * size, t = size - 1.0f;
    float p = MG_MAD(MG_MAD(MG_MAD(7.85381126e-05f, z, -0.000801017974f), z, 0.00518832635f), z, -0.026853811f);
    p = MG_MAD(MG_MAD(MG_MAD(p, z, 0.112835854f), z, -0.37612626f), z, 0.128379166f);
    float q = MG_MAD(MG_MAD(MG_MAD(0.000185575744f, t, -0.0018261706f), t, 0.00989090279f), t, -0.041500695f);
    q = MG_MAD(MG_MAD(MG_MAD(q, t, -0.84311831f), t, -2.6389668f), t, -1.84960556f);
    const float near = MG_MAD(p, size, size), far = 1.0f - mg_expf(q);
    return copysignf(size < 1.0f ? near : far, x);
}
