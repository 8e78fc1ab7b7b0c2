/* Just enough of CUDA to run a kernel's text on the CPU, one thread after the other. It includes no
   standard header, as NVRTC has none. */
#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
static int barriers;

/* Threads run from the last to the first. That stands in for a barrier as long as a thread reads only
   what later ones wrote; the launcher makes sure that all of a block's threads met the same barriers. */
static void __syncthreads() { barriers++; }
template <class T> static void atomicAdd(T *place, T value) { *place += value; }
static float __int_as_float(int bits) { float x; __builtin_memcpy(&x, &bits, 4); return x; }

#define ONE(name) \
    static inline float name(float x) { return __builtin_##name##f(x); } \
    static inline double name(double x) { return __builtin_##name(x); }
#define TWO(name) \
    static inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    static inline double name(double x, double y) { return __builtin_##name(x, y); }
ONE(exp) ONE(exp2) ONE(expm1) ONE(log) ONE(log1p) ONE(log2) ONE(log10) ONE(sqrt) ONE(fabs)
ONE(erf) ONE(erfc) ONE(lgamma)
ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos) ONE(atan) ONE(floor) ONE(ceil) ONE(rint)
ONE(sinh) ONE(cosh) ONE(tanh) ONE(asinh) ONE(acosh) ONE(atanh)
TWO(pow) TWO(fmod) TWO(copysign) TWO(hypot) TWO(atan2)
static inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
static inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }

/* As cuLaunchKernel takes them: `arguments` points to each argument's bytes. */
#define LAUNCHER(name, ...) \
    extern "C" int launch_##name(unsigned blocks, unsigned threads, void **arguments) { \
        gridDim.x = blocks, blockDim.x = threads; \
        for (blockIdx.x = blocks; blockIdx.x--;) { \
            int expected = -1; \
            for (threadIdx.x = threads; threadIdx.x--;) { \
                barriers = 0; \
                name(__VA_ARGS__); \
                if (expected >= 0 && barriers != expected) return 1; \
                expected = barriers; \
            } \
        } \
        return 0; \
    }
struct Argument {
    void *bytes;
    template <class T> operator T() const { return *(T *)bytes; }
};
#define ARGUMENT(i) Argument{arguments[i]}
