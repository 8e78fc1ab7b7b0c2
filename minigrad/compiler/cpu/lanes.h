/* Where a stretch of `lanes` elements starts. The last one of a row steps back, so that it is whole too. */
#define MG_STRETCH(start, lanes, length) mg_min(start, (length) - (lanes))
#ifdef __AVX512F__
#define MG_FLOATS 16
#else
#define MG_FLOATS 8
#endif

/* A loop over a reduction's lanes is to become vectors, not to be unrolled into scalars first. */
#ifdef __clang__
#define MG_LANES _Pragma("clang loop unroll(disable)")
#else
#define MG_LANES
#endif
