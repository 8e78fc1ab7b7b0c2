/* More functions with no branches, built on exponentials.h. At the end, they take the place of libm's. */
#ifdef MG_HAS_FMA
#define MG_FMA(a, b, c) _Generic((a), float: __builtin_fmaf, default: __builtin_fma)(a, b, c)
#else
#define MG_FMA(a, b, c) ((a) * (b) + (c))
#endif

MG_INLINE float mg_log1pf(float x) {
    const float sum = 1.0f + x, y = mg_logf(sum), lost = (x - (sum - 1.0f)) / sum; /* in rounding the sum */
    return sum == 1.0f ? x : fabsf(y) < INFINITY ? y + lost : y;
}

MG_INLINE float mg_expm1f(float x) {
    const float held = x < -20.0f ? -20.0f : x > 89.0f ? 89.0f : x, shifted = MG_MAD(held, 1.44269504f, MG_ROUNDER);
    const float half = mg_float((mg_bits(shifted) + 126u) << 23); /* of 2^n, which itself may overflow */
    return fabsf(x) < 1e-9f ? x : 2.0f * MG_MAD(half, mg_expm1_of_rest(held, shifted), half - 0.5f);
}

MG_INLINE double mg_less_whole_turns(double quarters) { return quarters - 4 * rint(quarters / 4); }

/* The sine of x plus so many quarter turns. 2 / pi comes in pieces whose products with any float are exact, so a
   huge x is as accurate as a small one. */
MG_INLINE float mg_sine_after(float x, uint32_t quarters) {
    const double a = mg_less_whole_turns(x * 0.6366197690367699), b = mg_less_whole_turns(x * 3.3308114738561656e-09);
    const double c = mg_less_whole_turns(x * 2.276010047810136e-18), d = mg_less_whole_turns(x * 2.5268260189002822e-26);
    const double e = mg_less_whole_turns(x * 1.6682867657019525e-34), f = x * 1.1588713353428143e-43;
    const double whole = rint(a + b + (c + d) + e);
    const float r = (float)((a - whole + b + c + d + e + f) * 1.5707963267948966), z = r * r;
    const float odd = MG_MAD(MG_MAD(MG_MAD(1.0f / 362880, z, -1.0f / 5040), z, 1.0f / 120), z, -1.0f / 6);
    const float even = MG_MAD(MG_MAD(MG_MAD(-1.0f / 3628800, z, 1.0f / 40320), z, -1.0f / 720), z, 1.0f / 24);
    const float sine = MG_MAD(odd, z * r, r), cosine = MG_MAD(MG_MAD(even, z, -0.5f), z, 1.0f);
    quarters += mg_bits((float)whole + MG_ROUNDER);
    return mg_float(mg_bits(quarters & 1 ? cosine : sine) ^ (quarters & 2) << 30);
}
MG_INLINE float mg_sinf(float x) { const float y = mg_sine_after(x, 0); return x == 0 ? x : y; }
MG_INLINE float mg_cosf(float x) { return mg_sine_after(x, 1); }

/* The same ways in float64, with Taylor's series. Odd and even terms are apart, so that fewer wait for each other. */
#define MG_WIDE_LN2_HIGH 0.6931471803691238
#define MG_WIDE_LN2_LOW 1.9082149292705877e-10
#define MG_WIDE_ROUNDER 6755399441055744.0
#define MG_SERIES(z, a, b, c, d, e, f) MG_FMA(MG_FMA(MG_FMA(MG_FMA(MG_FMA(f, z, e), z, d), z, c), z, b), z, a)
MG_INLINE uint64_t mg_wide_bits(double x) { uint64_t bits; memcpy(&bits, &x, 8); return bits; }
MG_INLINE double mg_double(uint64_t bits) { double x; memcpy(&x, &bits, 8); return x; }

MG_INLINE double mg_wide_expm1_of_rest(double x, double shifted) {
    const double n = shifted - MG_WIDE_ROUNDER, r = MG_FMA(n, -MG_WIDE_LN2_LOW, MG_FMA(n, -MG_WIDE_LN2_HIGH, x)), z = r * r;
    const double even = MG_SERIES(z, 1. / 2, 1. / 24, 1. / 720, 1. / 40320, 1. / 3628800, 1. / 479001600);
    const double odd = MG_SERIES(z, 1. / 6, 1. / 120, 1. / 5040, 1. / 362880, 1. / 39916800, 1. / 6227020800);
    return MG_FMA(MG_FMA(odd, r, even), z, r);
}

MG_INLINE double mg_exp(double x) {
    const double held = x < -746 ? 0 : x > 710 ? 710 : x, shifted = MG_FMA(held, 1.4426950408889634, MG_WIDE_ROUNDER);
    const double p = mg_wide_expm1_of_rest(held, shifted) + 1;
    const uint64_t biased = mg_wide_bits(shifted) - mg_wide_bits(MG_WIDE_ROUNDER) + 2046u, half = biased >> 1;
    return (x < -746 ? 0 : p) * mg_double(half << 52) * mg_double((biased - half) << 52);
}

MG_INLINE double mg_log(double x) {
    const double least = 2.2250738585072014e-308, root = 0.7071067811865476;
    const uint64_t bits = mg_wide_bits(x < least ? x * 4503599627370496.0 : x) + (mg_wide_bits(1) - mg_wide_bits(root));
    const double n = mg_double(mg_wide_bits(MG_WIDE_ROUNDER) + (bits >> 52)) - MG_WIDE_ROUNDER - (x < least ? 1075. : 1023.);
    const double f = mg_double((bits << 12 >> 12) + mg_wide_bits(root)) - 1, s = f / (2 + f), z = s * s, w = z * z;
    const double odd = MG_SERIES(w, 2. / 3, 2. / 7, 2. / 11, 2. / 15, 2. / 19, 2. / 23);
    const double tail = z * MG_FMA(MG_SERIES(w, 2. / 5, 2. / 9, 2. / 13, 2. / 17, 2. / 21, 2. / 25), z, odd);
    const double y = MG_FMA(n, MG_WIDE_LN2_HIGH, f + MG_FMA(s, tail - f, n * MG_WIDE_LN2_LOW));
    const double special = x == 0 ? -(double)INFINITY : x < 0 ? (double)NAN : x;
    return ((x > 0) & (x < INFINITY)) ? y : special;
}

MG_INLINE double mg_tanh(double x) {
    const double twice = fabs(x) > 20 ? 40 : 2 * fabs(x), shifted = MG_FMA(twice, 1.4426950408889634, MG_WIDE_ROUNDER);
    const double power = mg_double((mg_wide_bits(shifted) + 1023u) << 52);
    const double e = MG_FMA(power, mg_wide_expm1_of_rest(twice, shifted), power - 1);
    return copysign(e / (e + 2), x);
}

/* What depends on y alone is a mask of bits. As a choice, gcc could not use vectors where y stays the same. */
MG_INLINE float mg_powf(float x, float y) {
    const uint32_t is_zero = -(uint32_t)(y == 0), is_whole = -(uint32_t)(y == rintf(y)), is_even = -(uint32_t)(y / 2 == rintf(y / 2));
    const float base = mg_float((mg_bits(fabsf(x)) & ~is_zero) | (mg_bits(1) & is_zero));
    const float power = (float)mg_exp(y * mg_log(base)), size = base == 1 ? 1.0f : power;
    const uint32_t nan = -(uint32_t)((x < 0) & (x > -INFINITY)) & ~is_whole & 0x7FC00000u;
    return mg_float(mg_bits(size) | nan | (mg_bits(x) & is_whole & ~is_even & 0x80000000u));
}

#undef erf
#undef exp
#undef expm1
#undef log
#undef log1p
#undef tanh
#define erf(x) _Generic((x), float: mg_erff, default: erf)(x)
#define expm1(x) _Generic((x), float: mg_expm1f, default: expm1)(x)
#define log1p(x) _Generic((x), float: mg_log1pf, default: log1p)(x)
#define tanh(x) _Generic((x), float: mg_tanhf, default: mg_tanh)(x)
#ifdef MG_HAS_FMA
#undef cos
#undef pow
#undef sin
#define cos(x) _Generic((x), float: mg_cosf, default: cos)(x)
#define exp(x) _Generic((x), float: mg_expf, default: mg_exp)(x)
#define log(x) _Generic((x), float: mg_logf, default: mg_log)(x)
#define pow(x, y) _Generic((x), float: mg_powf, default: pow)(x, y)
#define sin(x) _Generic((x), float: mg_sinf, default: sin)(x)
#else /* on so old a processor, libm beats what works in doubles */
#define exp(x) _Generic((x), float: mg_expf, default: exp)(x)
#define log(x) _Generic((x), float: mg_logf, default: log)(x)
#endif
