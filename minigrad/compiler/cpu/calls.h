/* Calls `step` until `*done` reaches `count`, or a call does not end. After each, for every pair in `moves`, the
   pointer in that slot goes so many bytes further. */
int step_many(void **memory, int resume, int64_t *done, int64_t count, const int64_t *moves, int pairs) {
    for (; *done < count; ++*done, resume = 0) {
        const int status = step(memory, resume);
        if (status) return status;
        for (int i = 0; i < pairs; i++) memory[moves[2 * i]] = (char *)memory[moves[2 * i]] + moves[2 * i + 1];
    }
    return 0;
}
