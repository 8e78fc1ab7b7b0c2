/* The kernel form of AdamW and SGD: one pass over dense arrays, in place. The same text is C and CUDA.
   An update is the statements that `prepare` it, and those for `element` i. */
typedef struct {
    float lr, beta1, beta2, eps, weight_decay, t, padding[2];
} AdamParams;

#define ARRAYS(T) T *restrict w, const T *restrict g, T *restrict m, T *restrict v

#ifdef MG_THREAD /* on a GPU, each thread takes every so-manyth element */
#define UPDATE(name, T, Settings, prepare, element)                                                       \
    MG_KERNEL void name(ARRAYS(T), int64_t size, Settings p) {                                            \
        prepare                                                                                           \
        for (int64_t i = MG_THREAD; i < size; i += (int64_t)gridDim.x * blockDim.x) { element }           \
    }
#else /* on the CPU it waits for memory, so it takes whole cache lines and asks for them early */
#define LINE(T) (int64_t)(64 / sizeof(T))
#define UPDATE(name, T, Settings, prepare, element)                                                       \
    MG_KERNEL void name##_over(ARRAYS(T), int64_t start, int64_t end, Settings p) {                       \
        prepare                                                                                           \
        int64_t line = mg_min(end, start + -(uintptr_t)(w + start) % 64 / sizeof(T));                     \
        for (int64_t i = start; i < line; i++) { element }                                                \
        for (; line + 9 * LINE(T) <= end; line += LINE(T)) {                                              \
            const int64_t ahead = line + 8 * LINE(T);                                                     \
            __builtin_prefetch(w + ahead), __builtin_prefetch(g + ahead);                                 \
            __builtin_prefetch(m + ahead), __builtin_prefetch(v + ahead);                                 \
            MG_LANES for (int k = 0; k < LINE(T); k++) { const int64_t i = line + k; element }            \
        }                                                                                                 \
        for (int64_t i = line; i < end; i++) { element }                                                  \
    }                                                                                                     \
    typedef struct { void *unused, *pool; T *w, *g, *m, *v; int64_t size, parts; Settings p; } name##_job; \
    static void name##_part(void *const *memory, int part, int thread) {                                  \
        const name##_job *job = (const name##_job *)memory;                                               \
        const int64_t start = job->size * part / job->parts, end = job->size * (part + 1) / job->parts;   \
        name##_over(job->w, job->g, job->m, job->v, start, end, job->p);                                  \
    }                                                                                                     \
    void name(T *w, T *g, T *m, T *v, int64_t size, Settings p, void *pool, int threads) {                \
        const name##_job job = {0, pool, w, g, m, v, size, threads > 1 ? 8 * threads : 1, p};             \
        mg_in_parts(name##_part, (void *const *)&job, (int)job.parts, threads);                           \
    }
#endif

#define DEFINE_UPDATES(T, SUFFIX)                                                                         \
    UPDATE(adamw_##SUFFIX, T, AdamParams,                                                                 \
        const T beta1 = p.beta1;                                                                          \
        const T beta2 = p.beta2;                                                                          \
        const T shrink = 1 - (double)p.lr * p.weight_decay;                                               \
        const T rate = p.lr / (1 - pow((double)p.beta1, (double)p.t));                                    \
        const T unbias = 1 / sqrt(1 - pow((double)p.beta2, (double)p.t));,                                \
        m[i] = beta1 * m[i] + (1 - beta1) * g[i];                                                         \
        v[i] = beta2 * v[i] + (1 - beta2) * g[i] * g[i];                                                  \
        w[i] = w[i] * shrink - m[i] / (sqrt(v[i]) * unbias + (T)p.eps) * rate;)                           \
    UPDATE(sgd_##SUFFIX, T, double, const T rate = p;, w[i] -= rate * g[i];)

DEFINE_UPDATES(float, float32)
DEFINE_UPDATES(double, float64)
