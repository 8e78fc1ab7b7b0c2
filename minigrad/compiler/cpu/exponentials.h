/* exp, log, tanh and erf in float32.

   A call into libm stops a loop from vectorising, so these functions are written out with no branches.
   Each is within 3 units in the last place, and right for NaN and infinity. */
MG_INLINE uint32_t mg_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
MG_INLINE float mg_float(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }

#if defined(__FP_FAST_FMA) || defined(__FMA__) || defined(__aarch64__) /* clang does not define the first */
#define MG_HAS_FMA
#define MG_MAD(a, b, c) __builtin_fmaf(a, b, c)
#else
#define MG_MAD(a, b, c) ((a) * (b) + (c))
#endif
#define MG_LN2_HIGH 0.693145751953125f /* few bits, so its product with an exponent is exact */
#define MG_LN2_LOW 1.42860682e-6f
#define MG_ROUNDER 12582912.0f /* 1.5 * 2^23: adding it rounds to a whole number, and leaves that in the low bits */

/* For x = n ln 2 + r, this is exp(r) - 1. `shifted` is n + MG_ROUNDER. */
MG_INLINE float mg_expm1_of_rest(float x, float shifted) {
    const float n = shifted - MG_ROUNDER, r = MG_MAD(n, -MG_LN2_LOW, MG_MAD(n, -MG_LN2_HIGH, x));
    float p = MG_MAD(0.00138982409f, r, 0.00836607907f);
    p = MG_MAD(MG_MAD(MG_MAD(p, r, 0.0416668542f), r, 0.16666548f), r, 0.5f);
    return MG_MAD(p, r * r, r);
}

MG_INLINE float mg_expf(float x) {
    const int vanishes = x < -104.0f; /* as every masked score does. To underflow for real is slow. */
    x = vanishes ? 0.0f : x > 89.0f ? 89.0f : x;
    const float shifted = MG_MAD(x, 1.44269504f, MG_ROUNDER), p = mg_expm1_of_rest(x, shifted) + 1.0f;
    /* 2^n in two halves, so that overflow and subnormal results come out by themselves. */
    const uint32_t biased = mg_bits(shifted) - mg_bits(MG_ROUNDER) + 254u, half = biased >> 1;
    return (vanishes ? 0.0f : p) * mg_float(half << 23) * mg_float((biased - half) << 23);
}

MG_INLINE float mg_logf(float x) {
    const int subnormal = x < 1.17549435e-38f;
    /* x = 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). */
    const uint32_t bits = mg_bits(subnormal ? x * 8388608.0f : x) - 0x3F3504F3u; /* the factor is 2^23 */
    const float n = (float)((int32_t)bits >> 23) - (subnormal ? 23.0f : 0.0f);
    const float f = mg_float((bits & 0x007FFFFFu) + 0x3F3504F3u) - 1.0f;
    const float s = f / (2.0f + f), z = s * s; /* log(1 + f) = 2 atanh(s), and 2s = f - sf */
    const float tail = z * MG_MAD(MG_MAD(MG_MAD(2.0f / 9, z, 2.0f / 7), z, 2.0f / 5), z, 2.0f / 3);
    const float y = MG_MAD(n, MG_LN2_HIGH, f + MG_MAD(s, tail - f, n * MG_LN2_LOW));
    const float special = x == 0 ? -INFINITY : x < 0 ? NAN : x;
    return mg_bits(x) - 1u < 0x7F7FFFFFu ? y : special; /* positive and finite */
}

/* tanh |x| = e / (e + 2), where e = exp(2 |x|) - 1 loses no digits near 0. */
MG_INLINE float mg_tanhf(float x) {
    const float twice = fabsf(x) > 10.0f ? 20.0f : 2.0f * fabsf(x), shifted = MG_MAD(twice, 1.44269504f, MG_ROUNDER);
    const float power = mg_float((mg_bits(shifted) + 127u) << 23);
    const float e = MG_MAD(power, mg_expm1_of_rest(twice, shifted), power - 1.0f);
    return copysignf(e / (e + 2.0f), x);
}

/* Below 1 a polynomial in x * x; above, 1 - exp(a polynomial in x). Both are minimax fits. */
MG_INLINE float mg_erff(float x) {
    const float size = fabsf(x) > 4.0f ? 4.0f : fabsf(x), z = size * size, t = size - 1.0f;
    float p = MG_MAD(MG_MAD(MG_MAD(7.85381126e-05f, z, -0.000801017974f), z, 0.00518832635f), z, -0.026853811f);
    p = MG_MAD(MG_MAD(MG_MAD(p, z, 0.112835854f), z, -0.37612626f), z, 0.128379166f);
    float q = MG_MAD(MG_MAD(MG_MAD(0.000185575744f, t, -0.0018261706f), t, 0.00989090279f), t, -0.041500695f);
    q = MG_MAD(MG_MAD(MG_MAD(q, t, -0.84311831f), t, -2.6389668f), t, -1.84960556f);
    const float near = MG_MAD(p, size, size), far = 1.0f - mg_expf(q);
    return copysignf(size < 1.0f ? near : far, x);
}
