/* Arithmetic on indices. A negative index counts from the end, as in Python. */
MG_INLINE int64_t mg_min(int64_t a, int64_t b) { return a < b ? a : b; }
MG_INLINE int64_t mg_wrap(int64_t index, int64_t size) { return index < 0 ? index + size : index; }
