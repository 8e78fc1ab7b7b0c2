/* A step's kernels are made of parts. A part is written for a grid of its own, and is told which block it is in. */
#define MG_PART static __device__ __forceinline__
#define MG_COMMON_PART static __device__ __noinline__ /* called from many places, and compiled once */
#undef MG_THREAD
#define MG_THREAD ((uint64_t)block * blockDim.x + threadIdx.x)
/* One part reads what another wrote in the same kernel, so nothing may come through the read-only cache. */
#undef restrict
#define restrict

/* Memory outside the arena is found through an address that the host has put there. */
#define MG_AT(offset) (*(char *const *)(arena + offset))
#define MG_WORD(offset) (*(int64_t *)(arena + offset))

/* Room for two tiles of a product. Each part that uses it is followed by a barrier. */
__shared__ uint64_t mg_shared[2 * 16 * 17];

/* The whole block reads a flag before any of it goes on, and perhaps changes that. */
template <class T> MG_INLINE bool mg_is_set(const volatile T *flag) {
    const bool is_set = *flag;
    __syncthreads();
    return is_set;
}

/* Keeps the bad value with the lowest position. Each half of it goes with that position, so the two agree. */
template <class T> MG_FUNCTION void mg_report(uint64_t *flag, uint64_t *halves, uint64_t position, T value) {
    union { uint64_t bits; T value; } both = {0};
    both.value = value;
    const uint64_t rank = (uint64_t)(0xFFFFFFFF - mg_min(position, 0xFFFFFFFE)) << 32;
    atomicMax(halves, rank | (both.bits & 0xFFFFFFFF));
    atomicMax(halves + 1, rank | both.bits >> 32);
    atomicMax(flag, (uint64_t)1);
}
