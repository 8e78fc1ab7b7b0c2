/* Each kernel that is generated after this header calls one or more functions that are known as parts. A part is
   written as if it had a launch of its own: its parameter `block` tells it which of its own blocks it is running, in
   place of blockIdx.x. */
#define MG_PART static __device__ __forceinline__
#define MG_COMMON_PART static __device__ __noinline__ /* for a part with many callers, so that it is compiled once */
#undef MG_THREAD
#define MG_THREAD ((uint64_t)block * blockDim.x + threadIdx.x)
/* A part may read what another part wrote in the same kernel. With `restrict`, the compiler could load that through
   the read-only cache, which would miss the write. */
#undef restrict
#define restrict

/* The arena is this program's own memory on the GPU. MG_AT reads an address that the host has put there, of a tensor
   that lies elsewhere. MG_WORD reads a loop's counter. */
#define MG_AT(offset) (*(char *const *)(arena + offset))
#define MG_WORD(offset) (*(int64_t *)(arena + offset))

/* The memory that a block's threads share, which is enough for two tiles of a matrix product. Each part that uses it is
   followed by a barrier. */
__shared__ uint64_t mg_shared[2 * 16 * 17];

/* Reads a flag. The barrier ensures that all the block's threads have read it before any of them changes it. */
template <class T> MG_INLINE bool mg_is_set(const volatile T *flag) {
    const bool is_set = *flag;
    __syncthreads();
    return is_set;
}

/* Reports a value that has failed a check, and sets the flag. If several threads report, the lowest position wins.
   An atomic operation takes only 64 bits, so each 32-bit half of the value goes into the low bits of a word of its
   own. The high bits hold a rank, which is larger for a lower position. So atomicMax picks the same winner in both
   words, and they end up with halves of the same value. */
template <class T> MG_FUNCTION void mg_report(uint64_t *flag, uint64_t *halves, uint64_t position, T value) {
    union { uint64_t bits; T value; } both = {0};
    both.value = value;
    const uint64_t rank = (uint64_t)(0xFFFFFFFF - mg_min(position, 0xFFFFFFFE)) << 32;
    atomicMax(halves, rank | (both.bits & 0xFFFFFFFF));
    atomicMax(halves + 1, rank | both.bits >> 32);
    atomicMax(flag, (uint64_t)1);
}
