/* These choose the version of a function in division.h by the type of its arguments. The CPU's code does that with
   _Generic, but CUDA is C++, which has overloads instead. */
#define MG_BY_TYPE(name)                                                                 \
    MG_FUNCTION float name(float a, float b) { return name##_float(a, b); }              \
    MG_FUNCTION double name(double a, double b) { return name##_double(a, b); }          \
    MG_FUNCTION uint64_t name(uint64_t a, uint64_t b) { return name##_unsigned(a, b); }  \
    template <class T> MG_FUNCTION int64_t name(T a, T b) { return name##_signed(a, b); }
MG_BY_TYPE(mg_remainder)
MG_BY_TYPE(mg_floor_divide)
