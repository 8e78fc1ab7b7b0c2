/* What the functions in this folder share: polynomials, and an exp with more than the usual precision.

   Every file here is generic. It is pasted into a program once for each type that the program needs, with T as float or
   double, and with TYPED(f) as f_float or f_double. As in exponentials.h, no function has a branch: it computes each of
   its cases, and then chooses one. All of them need a fused multiply-add, MG_FMA, which rounds a * b + c only once.
   That makes MG_FMA(a, b, -(a * b)) exactly the rounding error of a * b.

   Where one T is not precise enough, a number is held as the sum of two *parts*. The high part is close to the number,
   and the low part is the small rest. */

#ifndef MG_POLYNOMIAL
/* Gives the first number if T is float, and the second if T is double. */
#define MG_FOR_TYPE(in_float, in_double) (sizeof(T) == 4 ? (T)(in_float) : (T)(in_double))
#define MG_FRACTION_BITS (sizeof(T) == 4 ? 23 : 52)
#define MG_EXPONENT_BIAS (sizeof(T) == 4 ? 127 : 1023)
#define MG_TYPED_ROUNDER MG_FOR_TYPE(MG_ROUNDER, MG_WIDE_ROUNDER)
/* These reinterpret a T as its bits, and back. MG_BITS is the unsigned integer type that holds them. */
#define MG_TO_BITS(x) _Generic((T)0, float: mg_bits, default: mg_wide_bits)(x)
#define MG_FROM_BITS(bits) _Generic((T)0, float: mg_float, default: mg_double)(bits)
#define MG_BITS __typeof__(MG_TO_BITS(0))
/* These two use the arrays in coefficients.h: one part of a constant, and a polynomial at x. */
#define MG_PART(name, index) TYPED(mg_##name##_parts)[index]
#define MG_POLYNOMIAL(name, x) \
    TYPED(mg_polynomial)(x, TYPED(mg_##name##_terms), sizeof TYPED(mg_##name##_terms) / sizeof(T))
/* Unrolls a loop whose count is a constant after inlining. Clang gets no limit, or it would unroll too early. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define MG_UNROLL_FULLY _Pragma("clang loop unroll(full)")
#else
#define MG_UNROLL_FULLY _Pragma("GCC unroll 32")
#endif
#endif

/* Clang passes a small struct of floats as a short vector, and then cannot vectorise the loop around it. The alignment
   makes the struct too large for that. It costs nothing, since no struct is left once the functions are inlined. */
typedef struct { _Alignas(32) T high; T low; } TYPED(mg_parts);

/* Evaluates a polynomial by Horner's method. The loops must be unrolled, or the loop around them is not vectorised.

   Each step of that method waits for the step before. So in a long polynomial, the higher terms are summed as two
   independent halves, the even terms and the odd. The lowest terms decide the accuracy, and are summed in turn. */
MG_INLINE T TYPED(mg_polynomial)(T x, const T *terms, int count) {
    int next = count - 2;
    T total = terms[count - 1];
    if (count > 12) {
        T other = terms[next--];
        MG_UNROLL_FULLY for (; next > 4; next -= 2) {
            total = MG_FMA(total, x * x, terms[next]);
            other = MG_FMA(other, x * x, terms[next - 1]);
        }
        total = MG_FMA(total, x, other);
    }
    MG_UNROLL_FULLY for (; next >= 0; next--) total = MG_FMA(total, x, terms[next]);
    return total;
}

/* This is `condition ? a : b`, computed with a mask of bits. A function of two arguments needs it for any condition on
   one argument alone. If that argument were the same throughout a loop, gcc could not vectorise the `?:`. */
MG_INLINE T TYPED(mg_choose)(int condition, T a, T b) {
    const MG_BITS mask = -(MG_BITS)condition;
    return MG_FROM_BITS((MG_TO_BITS(a) & mask) | (MG_TO_BITS(b) & ~mask));
}

/* Returns a + b exactly, in two parts. Either a is 0, or it must be at least as large as b. */
MG_INLINE TYPED(mg_parts) TYPED(mg_exact_sum)(T a, T b) {
    const T sum = a + b;
    return (TYPED(mg_parts)){sum, b - (sum - a)};
}

/* Returns exp(x + x_low) / 2^halvings, by the method of mg_expf. Nearly all of its error comes from the last
   addition, so a result that T can hold exactly, such as 10^3, comes out exactly. */
MG_INLINE T TYPED(mg_exp_of_parts)(T x, T x_low, int halvings) {
    const T least = MG_FOR_TYPE(-104, -746), greatest = MG_FOR_TYPE(90, 711);
    const int vanishes = x < least, overflows = x > greatest;
    const T high = vanishes ? 0 : overflows ? greatest : x, low = (vanishes | overflows) ? 0 : x_low;
    const T shifted = MG_FMA(high, MG_PART(log2_e, 0), MG_TYPED_ROUNDER), n = shifted - MG_TYPED_ROUNDER;
    /* What is left of x is r + r_low, and exp(r + r_low) is very nearly exp(r) + exp(r) r_low. */
    const T r = MG_FMA(-n, MG_PART(ln2, 0), high), r_low = MG_FMA(-n, MG_PART(ln2, 1), low);
    const TYPED(mg_parts) start = TYPED(mg_exact_sum)(1, r);
    const T rest = MG_FMA(r * r, MG_POLYNOMIAL(exp, r), start.low);
    const T p = start.high + MG_FMA(start.high + rest, r_low, rest);
    const MG_BITS biased = MG_TO_BITS(shifted) - MG_TO_BITS(MG_TYPED_ROUNDER) + (2 * MG_EXPONENT_BIAS - halvings);
    const MG_BITS half = biased >> 1;
    const T half_scaled = (vanishes ? 0 : p) * MG_FROM_BITS(half << MG_FRACTION_BITS);
    return half_scaled * MG_FROM_BITS((biased - half) << MG_FRACTION_BITS);
}

/* Returns exp((a + a_low) b), without rounding that product first. */
MG_INLINE T TYPED(mg_exp_of_product)(T a, T a_low, T b) {
    const T product = a * b;
    return TYPED(mg_exp_of_parts)(product, MG_FMA(a_low, b, MG_FMA(a, b, -product)), 0);
}

#undef TYPED
#undef T
