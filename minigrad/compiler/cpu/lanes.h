/* Macros for loops that process a row in chunks of the size of a vector, whose elements are called lanes. */

/* Gives the index at which the chunk for `start` really begins. The last chunk of a row steps back so that it is full
   too: in a row of 13, chunks of 8 begin at 0 and at 5. */
#define MG_CHUNK_START(start, lanes, length) mg_min(start, (length) - (lanes))

/* The number of floats in a chunk of an element-wise loop. */
#ifdef __AVX512F__
#define MG_FLOATS 16
#else
#define MG_FLOATS 8
#endif

/* Marks a loop over the lanes of a chunk, which should be vectorised. Clang would otherwise unroll it into scalars. */
#ifdef __clang__
#define MG_LANES _Pragma("clang loop unroll(disable)")
#else
#define MG_LANES
#endif
