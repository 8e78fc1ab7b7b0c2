/* The includes and macros with which every generated file starts. With tgmath.h, exp(x) follows the type of x. */
#include <stdint.h>
#include <string.h>
#include <tgmath.h>

#define MG_INLINE static inline __attribute__((always_inline))
#define MG_FUNCTION static inline

/* Keeps a function from being inlined. On gcc it also turns off the analysis across functions, to avoid a bug: GCC 12
   may address an array from a null base inside a loop, conclude that the function writes nothing, and drop the call. */
#if defined(__clang__) || __GNUC__ < 8
#define MG_NO_INLINE __attribute__((noinline))
#else
#define MG_NO_INLINE __attribute__((noipa))
#endif

/* Declares a kernel. A source that is compiled in several pieces has already defined this without `static`. */
#ifndef MG_KERNEL
#define MG_KERNEL static MG_NO_INLINE
#endif

/* Picks the version of a function in functions/division.h that suits the type of `a`. */
#define MG_BY_TYPE(name, a) \
    _Generic((a), float: name##_float, double: name##_double, uint64_t: name##_unsigned, default: name##_signed)
#define mg_remainder(a, b) MG_BY_TYPE(mg_remainder, a)(a, b)
#define mg_floor_divide(a, b) MG_BY_TYPE(mg_floor_divide, a)(a, b)

/* A region is work that is divided into independent parts. Its function runs one part, and `thread` tells it whose
   scratch memory to use. `memory` is the program's array of pointers, whose slots emit.py lists. */
typedef void mg_region(void *const *memory, int part, int thread);

/* Runs all the parts of a region: on several threads if memory[1] points at mg_run_parts in pool.c, and otherwise one
   after another. */
static inline void mg_in_parts(mg_region *region, void *const *memory, int parts, int threads) {
    if (memory[1]) ((void (*)(mg_region *, void *const *, int, int))memory[1])(region, memory, parts, threads);
    else for (int part = 0; part < parts; part++) region(memory, part, 0);
}
