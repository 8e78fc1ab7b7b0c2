/* All generated CUDA starts with these definitions. NVRTC, NVIDIA's run-time compiler, has the maths functions
   built in, but it has no standard headers. */
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;

#define restrict __restrict__
#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FC00000)
#define MG_INLINE static __device__ __forceinline__
#define MG_FUNCTION static __device__ inline
#define MG_KERNEL extern "C" __global__
#define MG_THREAD ((uint64_t)blockIdx.x * blockDim.x + threadIdx.x)
