/* An exported model's C file starts with these macros, and the code after them is written in them. They use the
   extensions of GCC and Clang where those exist, and otherwise fall back to standard C. */
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || defined(_M_FP_FAST)
#error "This file relies on NaN, infinity and the order of additions. Compile it without fast math."
#endif
#if defined(__cplusplus) || defined(_MSC_VER)
#define restrict __restrict
#endif

#ifdef __GNUC__
#define MG_INLINE static inline __attribute__((always_inline, unused))
#define MG_FUNCTION static inline __attribute__((unused))
#if defined(__clang__) || __GNUC__ < 8
#define MG_KERNEL static __attribute__((noinline))
#else /* GCC 12's analysis across functions can wrongly decide that a kernel writes nothing, and drop its call */
#define MG_KERNEL static __attribute__((noipa))
#endif
/* Some comparisons are always true, since they come from the model itself or are written once for all types. */
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"
/* A kernel may name a value that its result turns out not to need. The compiler drops it. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#else
#define MG_INLINE static inline
#define MG_FUNCTION static inline
#define MG_KERNEL static
#endif

/* Only matrix products may use fused multiply-add, which rounds a * b + c once instead of twice. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off", "no-trapping-math", "tree-vectorize")
#define MG_PRODUCT_KERNEL MG_KERNEL __attribute__((optimize("fp-contract=fast")))
#else
#define MG_PRODUCT_KERNEL MG_KERNEL
#endif
#define MG_FMA(a, b, c) ((a) * (b) + (c)) /* this is fused only where the compiler is allowed to fuse it */

/* The width of the processor's vector registers, if this compiler can use them. */
#if defined(__GNUC__) && defined(__AVX512F__)
#define MG_VECTOR_BYTES 64
#elif defined(__GNUC__) && defined(__AVX__)
#define MG_VECTOR_BYTES 32
#elif defined(__GNUC__) && (defined(__SSE2__) || defined(__aarch64__) || defined(__wasm_simd128__))
#define MG_VECTOR_BYTES 16
#endif
#ifdef MG_VECTOR_BYTES
#define MG_ALIGNED __attribute__((aligned(MG_VECTOR_BYTES)))
#define MG_VECTOR(T) __attribute__((vector_size(MG_VECTOR_BYTES), aligned(sizeof(T)), may_alias))
#else /* with no vector registers, a "vector" is a single number */
#define MG_ALIGNED
#define MG_VECTOR(T)
#endif

#if defined(MG_VECTOR_BYTES) && defined(__clang__)
#define MG_UNROLL _Pragma("clang loop unroll(full)")
#elif defined(MG_VECTOR_BYTES) && __GNUC__ >= 8
#define MG_UNROLL _Pragma("GCC unroll 8")
#else
#define MG_UNROLL
#endif
#if defined(MG_VECTOR_BYTES) && defined(__AVX__) && !defined(__clang__)
#define MG_IN_REGISTER(x) __asm__("" : "+v"(x)) /* without this, GCC may load x again for each use */
#else
#define MG_IN_REGISTER(x)
#endif
