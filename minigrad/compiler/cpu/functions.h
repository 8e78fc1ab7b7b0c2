/* More maths functions that can be vectorised: log1p and expm1 in float32, and those two with exp, log and tanh in
   float64. They build on exponentials.h, which explains the method and defines MG_ROUNDER and MG_MAD, a multiply-add
   for floats. The macros at the end of this file make the generated kernels call these functions in place of the C
   maths library. The less common functions are in the folder maths/, and a program includes only those it uses. */

/* MG_FMA(a, b, c) is a * b + c, like MG_MAD, but it takes doubles as well as floats. MG_IF_FMA gives its first argument
   if that is one fused instruction, and otherwise its second. */
#ifdef MG_HAS_FMA
#define MG_FMA(a, b, c) _Generic((a), float: __builtin_fmaf, default: __builtin_fma)(a, b, c)
#define MG_IF_FMA(with, without) with
#else
#define MG_FMA(a, b, c) ((a) * (b) + (c))
#define MG_IF_FMA(with, without) without
#endif

/* log(1 + x). Rounding the sum 1 + x loses some of x, and the slope of log, 1 / sum, turns that into a correction. */
MG_INLINE float mg_log1pf(float x) {
    const float sum = 1.0f + x, y = mg_logf(sum);
    const float correction = (x - (sum - 1.0f)) / sum;
    return sum == 1.0f ? x : fabsf(y) < INFINITY ? y + correction : y;
}

/* For x = n ln 2 + r, exp(x) - 1 = 2^n (exp(r) - 1) + (2^n - 1), which loses no digits near 0. */
MG_INLINE float mg_expm1f(float x) {
    const float clamped = x < -20.0f ? -20.0f : x > 89.0f ? 89.0f : x;
    const float shifted = MG_MAD(clamped, MG_LOG2_E, MG_ROUNDER);
    const float half = mg_float((mg_bits(shifted) + 126u) << 23); /* 2^n / 2, since 2^n itself may overflow */
    return fabsf(x) < 1e-9f ? x : 2.0f * MG_MAD(half, mg_expm1_of_remainder(clamped, shifted), half - 0.5f);
}

/* Float64, which the names below call "wide". The methods are those of exponentials.h, for 11 bits of exponent with a
   bias of 1023, and 52 bits of fraction. The polynomials are Taylor series. Their odd and even terms are summed
   separately, so that fewer operations have to wait for each other. */
#define MG_WIDE_LN2_HIGH 0.6931471803691238
#define MG_WIDE_LN2_LOW 1.9082149292705877e-10
#define MG_WIDE_LOG2_E 1.4426950408889634
#define MG_WIDE_ROUNDER 6755399441055744.0 /* 1.5 * 2^52 */
/* The polynomial a + b z + c z^2 + d z^3 + e z^4 + f z^5. */
#define MG_SERIES(z, a, b, c, d, e, f) MG_FMA(MG_FMA(MG_FMA(MG_FMA(MG_FMA(f, z, e), z, d), z, c), z, b), z, a)
MG_INLINE uint64_t mg_wide_bits(double x) { uint64_t bits; memcpy(&bits, &x, 8); return bits; }
MG_INLINE double mg_double(uint64_t bits) { double x; memcpy(&x, &bits, 8); return x; }

/* Returns exp(r) - 1, where x = n ln 2 + r. The caller has found n, and passes `shifted` = n + MG_WIDE_ROUNDER. */
MG_INLINE double mg_wide_expm1_of_remainder(double x, double shifted) {
    const double n = shifted - MG_WIDE_ROUNDER;
    const double r = MG_FMA(n, -MG_WIDE_LN2_LOW, MG_FMA(n, -MG_WIDE_LN2_HIGH, x)), z = r * r;
    const double even = MG_SERIES(z, 1. / 2, 1. / 24, 1. / 720, 1. / 40320, 1. / 3628800, 1. / 479001600);
    const double odd = MG_SERIES(z, 1. / 6, 1. / 120, 1. / 5040, 1. / 362880, 1. / 39916800, 1. / 6227020800);
    return MG_FMA(MG_FMA(odd, r, even), z, r);
}

MG_INLINE double mg_exp(double x) {
    const double clamped = x < -746 ? 0 : x > 710 ? 710 : x; /* beyond these, the result is 0 or infinite */
    const double shifted = MG_FMA(clamped, MG_WIDE_LOG2_E, MG_WIDE_ROUNDER);
    const double p = mg_wide_expm1_of_remainder(clamped, shifted) + 1;
    /* As in mg_expf, 2^n is applied as two factors. 2046 is the bias of 1023 for each factor. */
    const uint64_t biased = mg_wide_bits(shifted) - mg_wide_bits(MG_WIDE_ROUNDER) + 2046u, half = biased >> 1;
    return (x < -746 ? 0 : p) * mg_double(half << 52) * mg_double((biased - half) << 52);
}

MG_INLINE double mg_log(double x) {
    const double smallest_normal = 2.2250738585072014e-308, root_half = 0.7071067811865476;
    /* x = 2^n (1 + f), as in mg_logf. A subnormal x is first scaled by 2^52, which n then makes up for. */
    const uint64_t bits =
        mg_wide_bits(x < smallest_normal ? x * 4503599627370496.0 : x) + (mg_wide_bits(1) - mg_wide_bits(root_half));
    const double n = mg_double(mg_wide_bits(MG_WIDE_ROUNDER) + (bits >> 52)) - MG_WIDE_ROUNDER -
                     (x < smallest_normal ? 1075. : 1023.);
    const double f = mg_double((bits << 12 >> 12) + mg_wide_bits(root_half)) - 1;
    const double s = f / (2 + f), z = s * s, w = z * z;
    const double odd = MG_SERIES(w, 2. / 3, 2. / 7, 2. / 11, 2. / 15, 2. / 19, 2. / 23);
    const double tail = z * MG_FMA(MG_SERIES(w, 2. / 5, 2. / 9, 2. / 13, 2. / 17, 2. / 21, 2. / 25), z, odd);
    const double y = MG_FMA(n, MG_WIDE_LN2_HIGH, f + MG_FMA(s, tail - f, n * MG_WIDE_LN2_LOW));
    const double special = x == 0 ? -(double)INFINITY : x < 0 ? (double)NAN : x;
    return ((x > 0) & (x < INFINITY)) ? y : special;
}

/* tanh |x| = e / (e + 2), where e = exp(2 |x|) - 1. */
MG_INLINE double mg_tanh(double x) {
    const double twice = fabs(x) > 20 ? 40 : 2 * fabs(x);
    const double shifted = MG_FMA(twice, MG_WIDE_LOG2_E, MG_WIDE_ROUNDER);
    const double power = mg_double((mg_wide_bits(shifted) + 1023u) << 52);
    const double e = MG_FMA(power, mg_wide_expm1_of_remainder(twice, shifted), power - 1);
    return copysign(e / (e + 2), x);
}

MG_INLINE double mg_log1p(double x) {
    const double sum = 1 + x, y = mg_log(sum);
    const double correction = (x - (sum - 1)) / sum;
    return sum == 1 ? x : fabs(y) < INFINITY ? y + correction : y;
}

MG_INLINE double mg_expm1(double x) {
    const double clamped = x < -40 ? -40 : x > 710 ? 710 : x;
    const double shifted = MG_FMA(clamped, MG_WIDE_LOG2_E, MG_WIDE_ROUNDER);
    const double half = mg_double((mg_wide_bits(shifted) + 1022u) << 52);
    return fabs(x) < 1e-18 ? x : 2 * MG_FMA(half, mg_wide_expm1_of_remainder(clamped, shifted), half - 0.5);
}

/* From here on, these names pick a function by the type of their argument. Inside its own macro, a name such as `erf`
   still means the C maths library's function for doubles. Without a fused multiply-add, the library is faster than most
   of the functions above that work in doubles. For a single number it is also faster than mg_log1p and mg_expm1, so
   vector_maths.py calls those by name, in fused loops only. */
#undef erf
#undef exp
#undef expm1
#undef log
#undef log1p
#undef tanh
#define erf(x) _Generic((x), float: mg_erff, default: erf)(x)
#define exp(x) _Generic((x), float: mg_expf, default: MG_IF_FMA(mg_exp, exp))(x)
#define expm1(x) _Generic((x), float: mg_expm1f, default: expm1)(x)
#define log(x) _Generic((x), float: mg_logf, default: MG_IF_FMA(mg_log, log))(x)
#define log1p(x) _Generic((x), float: mg_log1pf, default: log1p)(x)
#define tanh(x) _Generic((x), float: mg_tanhf, default: mg_tanh)(x)
