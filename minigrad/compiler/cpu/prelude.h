/* What generated C starts with. */
#include <stdint.h>
#include <string.h>
#include <tgmath.h>

#define MG_INLINE static inline __attribute__((always_inline))
#define MG_FUNCTION static inline
/* GCC 12 may address an array from a null base inside a loop. Its analysis across functions then takes the function for
   one that writes nothing, and drops the call. So that analysis is turned off too. */
#if defined(__clang__) || __GNUC__ < 8
#define MG_APART __attribute__((noinline))
#else
#define MG_APART __attribute__((noipa))
#endif
#ifndef MG_KERNEL
#define MG_KERNEL static MG_APART
#endif

#define MG_BY_TYPE(name, a) \
    _Generic((a), float: name##_float, double: name##_double, uint64_t: name##_unsigned, default: name##_signed)
#define mg_remainder(a, b) MG_BY_TYPE(mg_remainder, a)(a, b)
#define mg_floor_divide(a, b) MG_BY_TYPE(mg_floor_divide, a)(a, b)

/* Runs the parts of a region, on the threads of pool.c if memory[1] points to it. */
typedef void mg_region(void *const *memory, int part, int thread);
static inline void mg_in_parts(mg_region *region, void *const *memory, int parts, int threads) {
    if (memory[1]) ((void (*)(mg_region *, void *const *, int, int))memory[1])(region, memory, parts, threads);
    else for (int part = 0; part < parts; part++) region(memory, part, 0);
}
