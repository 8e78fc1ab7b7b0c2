/* The kernel form of AdamW and SGD: one pass over dense arrays, in place. The same text is C and CUDA. */
typedef struct {
    float lr, beta1, beta2, eps, weight_decay, t, padding[2];
} AdamParams;

#ifdef MG_THREAD /* on a GPU, the threads take every so-manyth element */
#define UPDATE(name, T, Settings, ...)                                                                        \
    MG_KERNEL void name(T *restrict w, const T *restrict g, T *restrict m, T *restrict v, int64_t size,       \
                        Settings p) {                                                                         \
        const int64_t first = MG_THREAD, end = size, step = (int64_t)gridDim.x * blockDim.x;                  \
        __VA_ARGS__                                                                                           \
    }
#else /* on the CPU, the threads take whole stretches */
#define UPDATE(name, T, Settings, ...)                                                                        \
    MG_KERNEL void name##_over(T *restrict w, const T *restrict g, T *restrict m, T *restrict v,              \
                               int64_t first, int64_t end, Settings p) {                                      \
        const int64_t step = 1;                                                                               \
        __VA_ARGS__                                                                                           \
    }                                                                                                         \
    typedef struct { void *unused, *pool; T *w, *g, *m, *v; int64_t size, parts; Settings p; } name##_job;    \
    static void name##_part(void *const *memory, int part, int thread) {                                      \
        const name##_job *job = (const name##_job *)memory;                                                   \
        name##_over(job->w, job->g, job->m, job->v, job->size * part / job->parts,                            \
                    job->size * (part + 1) / job->parts, job->p);                                             \
    }                                                                                                         \
    void name(T *w, T *g, T *m, T *v, int64_t size, Settings p, void *pool, int threads) {                    \
        const int parts = threads > 1 ? 8 * threads : 1;                                                      \
        const name##_job job = {0, pool, w, g, m, v, size, parts, p};                                         \
        mg_in_parts(name##_part, (void *const *)&job, parts, threads);                                        \
    }
#endif

#define DEFINE_UPDATES(T, SUFFIX)                                                                             \
    UPDATE(adamw_##SUFFIX, T, AdamParams,                                                                     \
        const T beta1 = p.beta1, beta2 = p.beta2, eps = p.eps;                                                \
        const T shrink = 1 - (double)p.lr * p.weight_decay;                                                   \
        const T rate = p.lr / (1 - pow((double)p.beta1, (double)p.t));                                        \
        const T unbias = 1 / sqrt(1 - pow((double)p.beta2, (double)p.t));                                     \
        for (int64_t i = first; i < end; i += step) {                                                         \
            m[i] = beta1 * m[i] + (1 - beta1) * g[i];                                                         \
            v[i] = beta2 * v[i] + (1 - beta2) * g[i] * g[i];                                                  \
            w[i] = w[i] * shrink - m[i] / (sqrt(v[i]) * unbias + eps) * rate;                                 \
        })                                                                                                    \
    UPDATE(sgd_##SUFFIX, T, double, for (int64_t i = first; i < end; i += step) w[i] -= (T)p * g[i];)

DEFINE_UPDATES(float, float32)
DEFINE_UPDATES(double, float64)
