/* The kernel form of AdamW and SGD: one pass over contiguous arrays, in place. */
#include <stdint.h>
#include <tgmath.h>

typedef struct {
    float lr, beta1, beta2, eps, weight_decay, t, padding[2];
} AdamParams;

#define DEFINE_UPDATES(T, SUFFIX)                                                                  \
    void adamw_##SUFFIX(T *restrict w, const T *restrict g, T *restrict m, T *restrict v,          \
                        int64_t size, AdamParams p) {                                              \
        const T beta1 = p.beta1, beta2 = p.beta2, eps = p.eps;                                     \
        const T shrink = 1 - (double)p.lr * p.weight_decay;                                        \
        const T rate = p.lr / (1 - pow((double)p.beta1, (double)p.t));                             \
        const T unbias = 1 / sqrt(1 - pow((double)p.beta2, (double)p.t));                          \
        for (int64_t i = 0; i < size; i++) {                                                       \
            m[i] = beta1 * m[i] + (1 - beta1) * g[i];                                              \
            v[i] = beta2 * v[i] + (1 - beta2) * g[i] * g[i];                                       \
            w[i] = w[i] * shrink - m[i] / (sqrt(v[i]) * unbias + eps) * rate;                      \
        }                                                                                          \
    }                                                                                              \
                                                                                                   \
    void sgd_##SUFFIX(T *restrict w, const T *restrict g, int64_t size, double lr) {               \
        for (int64_t i = 0; i < size; i++) w[i] -= (T)lr * g[i];                                   \
    }

DEFINE_UPDATES(float, float32)
DEFINE_UPDATES(double, float64)
