/* Factorisations of small matrices, in place and in doubles, as NumPy's are. Sizes are constants in each caller,
   so that for the smallest the loops unroll and the matrix lives in registers.

   Each op leaves its result in `out`, which has m columns. It returns 1 instead if the matrix is not finite, or so
   nearly singular that rounding decides. NumPy then has the last word, as in eager mode. */
#define MG_EACH(i, start, end) _Pragma("GCC unroll 4") for (int i = start; i < end; i++)
#define MG_CANCELLED 1e-12 /* what is left of a pivot, as a share of the terms that made it */

/* Makes `a` upper triangular by steps on rows, and takes the same steps on the m columns of `b`.
   Returns the sign of the determinant, or 0 if it is in doubt. */
MG_INLINE double mg_eliminate(int n, double *a, int m, double *b) {
    double sign = 1;
    MG_EACH(k, 0, n) {
        MG_EACH(i, k + 1, n) {
            if (!(fabs(a[i * n + k]) > fabs(a[k * n + k]))) continue;
            MG_EACH(j, 0, n) { const double x = a[i * n + j]; a[i * n + j] = a[k * n + j], a[k * n + j] = x; }
            MG_EACH(j, 0, m) { const double x = b[i * m + j]; b[i * m + j] = b[k * m + j], b[k * m + j] = x; }
            sign = -sign;
        }
        double terms = fabs(a[k * n + k]);
        MG_EACH(i, 0, k) terms += fabs(a[k * n + i] * a[i * n + k]);
        if (!(fabs(a[k * n + k]) > MG_CANCELLED * terms)) return 0;
        sign = a[k * n + k] < 0 ? -sign : sign;
        MG_EACH(i, k + 1, n) {
            const double factor = a[i * n + k] /= a[k * n + k];
            MG_EACH(j, k + 1, n) a[i * n + j] -= factor * a[k * n + j];
            MG_EACH(j, 0, m) b[i * m + j] -= factor * b[k * m + j];
        }
    }
    return sign;
}

MG_INLINE void mg_substitute(int n, double *a, int m, double *b) {
    MG_EACH(step, 0, n) {
        const int k = n - 1 - step;
        MG_EACH(j, 0, m) b[k * m + j] /= a[k * n + k];
        MG_EACH(i, 0, k) MG_EACH(j, 0, m) b[i * m + j] -= a[i * n + k] * b[k * m + j];
    }
}

/* 0 if it is in doubt, or if a partial product leaves the range of doubles. */
MG_INLINE double mg_determinant(int n, double *a, int m, double *b) {
    double det = mg_eliminate(n, a, m, b);
    MG_EACH(k, 0, n) det = isnormal(det * a[k * n + k]) ? det * fabs(a[k * n + k]) : 0;
    return det;
}

MG_INLINE int mg_solve(int n, double *a, int m, double *out) {
    if (!mg_eliminate(n, a, m, out)) return 1;
    return mg_substitute(n, a, m, out), 0;
}

MG_INLINE int mg_det(int n, double *a, int m, double *out) { return (void)m, !(*out = mg_determinant(n, a, 0, 0)); }
MG_INLINE int mg_det_sign(int n, double *a, int m, double *out) { return (void)m, !(*out = mg_eliminate(n, a, 0, 0)); }

MG_INLINE int mg_log_det(int n, double *a, int m, double *out) {
    (void)m;
    const double det = mg_determinant(n, a, 0, 0);
    return *out = log(fabs(det)), !det;
}

/* The determinant times the transposed inverse. */
MG_INLINE int mg_cofactors(int n, double *a, int m, double *out) {
    (void)m;
    MG_EACH(i, 0, n) MG_EACH(j, 0, n) {
        const double x = a[i * n + j];
        if (j > i) a[i * n + j] = a[j * n + i], a[j * n + i] = x;
        out[i * n + j] = i == j;
    }
    const double det = mg_determinant(n, a, n, out);
    if (!det) return 1;
    mg_substitute(n, a, n, out);
    MG_EACH(i, 0, n * n) if (!isfinite(out[i] *= det)) return 1;
    return 0;
}

MG_INLINE int mg_cholesky(int n, double *a, int m, double *out) {
    (void)m;
    MG_EACH(i, 0, n) MG_EACH(j, 0, n) {
        double rest = a[i * n + j];
        for (int k = 0; k < j && j <= i; k++) rest -= out[i * n + k] * out[j * n + k];
        if (i == j && !(rest > MG_CANCELLED * fabs(a[i * n + i]))) return 1;
        out[i * n + j] = j > i ? 0 : j == i ? sqrt(rest) : rest / out[j * n + j];
    }
    return 0;
}
