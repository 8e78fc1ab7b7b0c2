/* An element-wise update of dense arrays of any size, in place and in one pass. The same text is C and CUDA.
   It comes after the type T, the statements that PREPARE the update, and those for ELEMENT i. */
typedef struct { double values[8]; } Numbers;

#ifdef MG_THREAD /* on a GPU, each thread takes every so-manyth element */
MG_KERNEL void update(T *restrict a0, T *restrict a1, T *restrict a2, T *restrict a3, int64_t size, Numbers numbers) {
    PREPARE
    for (int64_t i = MG_THREAD; i < size; i += (int64_t)gridDim.x * blockDim.x) { ELEMENT }
}
#else /* on the CPU it waits for memory, so it takes whole cache lines and asks for them early */
#define LINE (int64_t)(64 / sizeof(T))
static void update_over(T *restrict a0, T *restrict a1, T *restrict a2, T *restrict a3,
                        int64_t start, int64_t end, Numbers numbers) {
    PREPARE
    int64_t line = mg_min(end, start + -(uintptr_t)(a1 + start) % 64 / sizeof(T));
    for (int64_t i = start; i < line; i++) { ELEMENT }
    for (; line + 9 * LINE <= end; line += LINE) {
        const int64_t ahead = line + 8 * LINE;
        __builtin_prefetch(a0 + ahead), __builtin_prefetch(a1 + ahead);
        __builtin_prefetch(a2 + ahead), __builtin_prefetch(a3 + ahead);
        MG_LANES for (int k = 0; k < LINE; k++) { const int64_t i = line + k; ELEMENT }
    }
    for (int64_t i = line; i < end; i++) { ELEMENT }
}
typedef struct { void *unused, *pool; T *a0, *a1, *a2, *a3; int64_t size, parts; Numbers numbers; } Job;
static void update_part(void *const *memory, int part, int thread) {
    const Job *job = (const Job *)memory;
    const int64_t start = job->size * part / job->parts, end = job->size * (part + 1) / job->parts;
    update_over(job->a0, job->a1, job->a2, job->a3, start, end, job->numbers);
}
void update(T *a0, T *a1, T *a2, T *a3, int64_t size, const Numbers *numbers, void *pool, int threads) {
    const Job job = {0, pool, a0, a1, a2, a3, size, threads > 1 ? 8 * threads : 1, *numbers};
    mg_in_parts(update_part, (void *const *)&job, (int)job.parts, threads);
}
#endif
