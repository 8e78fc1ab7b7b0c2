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

/* Returns a Poisson count for a rate below 32, by inversion. random/poisson_counts.py explains this function and the
   next, and must give the same counts. */
MG_FUNCTION double mg_poisson_by_search(double lam, double uniform) {
    double probability = exp(-lam), cumulative = probability;
    int count = 0;
    while (count < 88 && cumulative <= uniform) {
        count++;
        probability *= lam / count;
        cumulative += probability;
    }
    return count;
}

/* Returns a Poisson count for a larger rate, by transformed rejection. */
MG_FUNCTION double mg_poisson_by_rejection(double lam, uint64_t u_state, uint64_t v_state, uint64_t block_size) {
    const double b = 0.931 + 2.53 * sqrt(lam), a = 0.02483 * b - 0.059;
    for (uint64_t attempt = 0; attempt < 14; attempt++) {
        const double u = mg_fraction(mg_random_bits(u_state, attempt * block_size)) - 0.5;
        const double v = mg_fraction(mg_random_bits(v_state, attempt * block_size));
        const double margin = 0.5 - fabs(u), k = floor((2 * a / margin + b) * u + lam + 0.43);
        const double hat = (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b);
        const double leading_terms = (k - lam) - k * log1p((k - lam) / lam) - log(6.283185307179586 * k) / 2;
        if (k >= 1 && log(v * hat) <= leading_terms - (1 - 1 / (30 * k * k)) / (12 * k)) return k;
    }
    return floor(lam);
}

MG_FUNCTION double mg_poisson(double lam, double uniform, uint64_t u_state, uint64_t v_state, uint64_t block_size) {
    return lam < 32 ? mg_poisson_by_search(lam, uniform) : mg_poisson_by_rejection(lam, u_state, v_state, block_size);
}
