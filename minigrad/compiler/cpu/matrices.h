/* Factorisations in plain loops, for the smallest matrices and for exported C. Like NumPy's, they work in doubles.
   factorisations.py writes the calls, in which the sizes are constants, so that the loops unroll and the matrix stays
   in registers.

   The function for each op takes the n by n matrix `a`, which it may overwrite, and leaves its result in `out`, which
   has m columns. It returns 0 on success. It gives up and returns 1 if the matrix is not finite, or is so nearly
   singular that rounding would decide the result. Under mg.jit, NumPy then runs the op, so the outcome is that of eager
   mode. Some functions return MG_SURE_TO_FAIL instead if there is no doubt, so that inside mg.nan_on_failure() the
   result can be NaN with no call of NumPy. */
#define MG_SURE_TO_FAIL 2
#define MG_EACH(i, start, end) _Pragma("GCC unroll 4") for (int i = start; i < end; i++)

/* A pivot is a sum of terms, and if those nearly cancel, it is mostly rounding error. So a pivot is trusted only if its
   size is more than this fraction of the total size of those terms. */
#define MG_MIN_PIVOT_RATIO 1e-12

/* Whether a pivot of a Cholesky factorisation is NaN, or is negative by more than rounding could explain. */
#define MG_IS_HOPELESS(pivot, diagonal) (!((pivot) > -1e-3 * fabs(diagonal)))

/* Gaussian elimination with partial pivoting. Row operations make `a` upper triangular, and their factors are stored
   below its diagonal. The same operations are applied to `b`, which has m columns.
   Returns the sign of the determinant, or 0 if a pivot cannot be trusted. */
MG_INLINE double mg_eliminate(int n, double *a, int m, double *b) {
    double sign = 1;
    MG_EACH(k, 0, n) {
        /* Swap rows until the largest entry of column k, on or below the diagonal, is the pivot. */
        MG_EACH(i, k + 1, n) {
            if (!(fabs(a[i * n + k]) > fabs(a[k * n + k]))) continue;
            MG_EACH(j, 0, n) { const double x = a[i * n + j]; a[i * n + j] = a[k * n + j], a[k * n + j] = x; }
            MG_EACH(j, 0, m) { const double x = b[i * m + j]; b[i * m + j] = b[k * m + j], b[k * m + j] = x; }
            sign = -sign;
        }
        double terms = fabs(a[k * n + k]);
        MG_EACH(i, 0, k) terms += fabs(a[k * n + i] * a[i * n + k]);
        if (!(fabs(a[k * n + k]) > MG_MIN_PIVOT_RATIO * terms)) return 0;
        sign = a[k * n + k] < 0 ? -sign : sign;
        MG_EACH(i, k + 1, n) {
            const double factor = a[i * n + k] /= a[k * n + k];
            MG_EACH(j, k + 1, n) a[i * n + j] -= factor * a[k * n + j];
            MG_EACH(j, 0, m) b[i * m + j] -= factor * b[k * m + j];
        }
    }
    return sign;
}

/* Solves a x = b for an upper triangular `a`, from the last row upwards, and leaves x in `b`. */
MG_INLINE void mg_back_substitute(int n, double *a, int m, double *b) {
    MG_EACH(step, 0, n) {
        const int k = n - 1 - step;
        MG_EACH(j, 0, m) b[k * m + j] /= a[k * n + k];
        MG_EACH(i, 0, k) MG_EACH(j, 0, m) b[i * m + j] -= a[i * n + k] * b[k * m + j];
    }
}

/* Runs mg_eliminate, and returns the determinant. Returns 0 if a pivot cannot be trusted, or if the product of the
   pivots overflows or underflows on the way. */
MG_INLINE double mg_determinant(int n, double *a, int m, double *b) {
    double det = mg_eliminate(n, a, m, b); /* This is the whole sign, so only the pivots' sizes are multiplied in. */
    MG_EACH(k, 0, n) det = isnormal(det * a[k * n + k]) ? det * fabs(a[k * n + k]) : 0;
    return det;
}

/* Solves a x = b. `out` holds b at the start, and x at the end. */
MG_INLINE int mg_solve(int n, double *a, int m, double *out) {
    if (!mg_eliminate(n, a, m, out)) return isnan(a[0]) ? MG_SURE_TO_FAIL : 1;
    mg_back_substitute(n, a, m, out);
    return 0;
}

MG_INLINE int mg_inv(int n, double *a, int m, double *out) {
    MG_EACH(i, 0, n) MG_EACH(j, 0, n) out[i * n + j] = i == j;
    return mg_solve(n, a, m, out);
}

/* Returns a status that is not 0 if the diagonal holds a number that a triangular solve should not divide by. */
MG_INLINE int mg_has_bad_diagonal(int n, const double *a) {
    MG_EACH(k, 0, n)
        if (a[k * n + k] == 0 || !isfinite(a[k * n + k])) return isinf(a[k * n + k]) ? 1 : MG_SURE_TO_FAIL;
    return 0;
}

/* These two read only one triangle of `a`. `out` holds b at the start, and x at the end. */
MG_INLINE int mg_solve_upper(int n, double *a, int m, double *out) {
    if (mg_has_bad_diagonal(n, a)) return mg_has_bad_diagonal(n, a);
    mg_back_substitute(n, a, m, out);
    return 0;
}

MG_INLINE int mg_solve_lower(int n, double *a, int m, double *out) {
    if (mg_has_bad_diagonal(n, a)) return mg_has_bad_diagonal(n, a);
    MG_EACH(k, 0, n) {
        MG_EACH(j, 0, m) out[k * m + j] /= a[k * n + k];
        MG_EACH(i, k + 1, n) MG_EACH(j, 0, m) out[i * m + j] -= a[i * n + k] * out[k * m + j];
    }
    return 0;
}

MG_INLINE int mg_det(int n, double *a, int m, double *out) {
    (void)m;
    *out = mg_determinant(n, a, 0, 0);
    return !*out;
}

MG_INLINE int mg_det_sign(int n, double *a, int m, double *out) {
    (void)m;
    *out = mg_eliminate(n, a, 0, 0);
    return !*out;
}

MG_INLINE int mg_log_det(int n, double *a, int m, double *out) {
    (void)m;
    const double det = mg_determinant(n, a, 0, 0);
    *out = log(fabs(det));
    return !det;
}

/* The matrix of cofactors, which is the gradient of the determinant, equals the determinant times the transposed
   inverse. So this function transposes `a`, solves for the identity matrix, and scales the solution. */
MG_INLINE int mg_cofactors(int n, double *a, int m, double *out) {
    (void)m;
    MG_EACH(i, 0, n) MG_EACH(j, 0, n) {
        const double x = a[i * n + j];
        if (j > i) a[i * n + j] = a[j * n + i], a[j * n + i] = x;
        out[i * n + j] = i == j;
    }
    const double det = mg_determinant(n, a, n, out);
    if (!det) return 1;
    mg_back_substitute(n, a, n, out);
    MG_EACH(i, 0, n * n) if (!isfinite(out[i] *= det)) return 1;
    return 0;
}

/* Finds the lower triangular L for which L L^T = a, one row after another. */
MG_INLINE int mg_cholesky(int n, double *a, int m, double *out) {
    (void)m;
    MG_EACH(i, 0, n) MG_EACH(j, 0, n) {
        double rest = a[i * n + j];
        for (int k = 0; k < j && j <= i; k++) rest -= out[i * n + k] * out[j * n + k];
        if (i == j && !(rest > MG_MIN_PIVOT_RATIO * fabs(a[i * n + i])))
            return MG_IS_HOPELESS(rest, a[i * n + i]) ? MG_SURE_TO_FAIL : 1;
        out[i * n + j] = j > i ? 0 : j == i ? sqrt(rest) : rest / out[j * n + j];
    }
    return 0;
}
