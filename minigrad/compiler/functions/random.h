/* Returns 53 random bits: the top bits of what the generator SplitMix64 gives `position` steps after `state`.
   No draw depends on the draw before it, so the elements of a tensor can be drawn in any order. */
MG_INLINE int64_t mg_random_bits(uint64_t state, uint64_t position) {
    uint64_t z = state + position * 0x9E3779B97F4A7C15u;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    return (int64_t)((z ^ (z >> 31)) >> 11);
}

/* Returns bits / 2^53, a number in [0, 1). The upper and lower halves of the bits are converted separately, since few
   processors can turn a vector of 64-bit integers into doubles. */
MG_INLINE double mg_fraction(int64_t bits) {
    return (int32_t)((uint64_t)bits >> 26) * (1.0 / (1 << 27)) + (int32_t)(bits & 0x3FFFFFF) * (1.0 / (1 << 27) / (1 << 26));
}
