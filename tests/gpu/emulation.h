/* Just enough of CUDA to run a kernel's text on the CPU, the last block first. It includes no
   standard header, as NVRTC has none. */
#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

/* The functions of fibers.c. They are handed over at run time, since each system links libraries in its own way. */
static void (*fiber_wait)(int state);
static int (*run_block)(void (*kernel)(void **), void **arguments, int threads, unsigned *thread_index);
extern "C" void use_fibers(decltype(fiber_wait) wait, decltype(run_block) run) { fiber_wait = wait, run_block = run; }

static void __syncthreads() { fiber_wait(2); }
template <class T> static T __shfl_xor_sync(unsigned, T value, int mask) {
    static T offered[32];
    offered[threadIdx.x % 32] = value, fiber_wait(1);
    value = offered[threadIdx.x % 32 ^ mask], fiber_wait(1);
    return value;
}
template <class T> static void atomicMax(T *place, T value) { *place = value > *place ? value : *place; }
template <class T> static void atomicAnd(T *place, T value) { *place &= value; }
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
    extern "C" int launch_##name(unsigned blocks, unsigned threads, void **given) { \
        gridDim.x = blocks, blockDim.x = threads; \
        for (blockIdx.x = blocks; blockIdx.x--;) \
            if (run_block([](void **arguments) { name(__VA_ARGS__); }, given, threads, &threadIdx.x)) return 1; \
        return 0; \
    }
struct Argument {
    void *bytes;
    template <class T> operator T() const { return *(T *)bytes; }
};
#define ARGUMENT(i) Argument{arguments[i]}
