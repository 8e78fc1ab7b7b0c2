/* Factorisations of one small n by n matrix `a`, by one thread, in place and in doubles. The loops are unrolled, so
   that the matrix can live in registers. As in LAPACK, a matrix counts as singular only if a pivot is exactly zero,
   and a NaN is no error: it just spreads to the result. */
#define MG_EACH(i, start, end) _Pragma("unroll") for (int i = start; i < end; i++)

/* Gaussian elimination with partial pivoting: makes `a` upper triangular by row operations, and applies the same
   operations to the column `b`. Returns the sign of the determinant, which is 0 if the matrix is singular. */
template <int n> MG_INLINE double mg_det_sign(double *a, double *b) {
    double sign = 1, held;
    MG_EACH(k, 0, n) {
        MG_EACH(i, k + 1, n) if (fabs(a[i * n + k]) > fabs(a[k * n + k])) {
            MG_EACH(j, k, n) held = a[i * n + j], a[i * n + j] = a[k * n + j], a[k * n + j] = held;
            held = b[i], b[i] = b[k], b[k] = held, sign = -sign;
        }
        if (a[k * n + k] == 0) return 0;
        sign = a[k * n + k] < 0 ? -sign : sign;
        MG_EACH(i, k + 1, n) {
            const double factor = a[i * n + k] / a[k * n + k];
            MG_EACH(j, k + 1, n) a[i * n + j] -= factor * a[k * n + j];
            b[i] -= factor * b[k];
        }
    }
    return sign;
}

/* The logarithm of the absolute value of the diagonal's product. */
template <int n> MG_INLINE double mg_log_of_diagonal(const double *a) {
    double total = 0;
    MG_EACH(k, 0, n) total += log(fabs(a[k * n + k]));
    return total;
}

/* The logarithm of the determinant's absolute value. Here and in mg_det, `b` does not affect the result. It is there
   only because the elimination, which mg_solve shares, needs a column to work on. */
template <int n> MG_INLINE double mg_log_det(double *a, double *b) {
    return mg_det_sign<n>(a, b) ? mg_log_of_diagonal<n>(a) : -INFINITY;
}

/* The determinant. It is computed through logarithms, so that no partial product overflows. */
template <int n> MG_INLINE double mg_det(double *a, double *b) {
    const double sign = mg_det_sign<n>(a, b);
    return sign ? sign * exp(mg_log_of_diagonal<n>(a)) : 0;
}

/* Each of the next three replaces `b` with the solution x of a x = b, and returns false if the matrix is singular. The
   first two read only one triangle of `a`. */
template <int n> MG_INLINE bool mg_solve_lower(const double *a, double *b) {
    MG_EACH(k, 0, n) {
        if (a[k * n + k] == 0) return false;
        b[k] /= a[k * n + k];
        MG_EACH(i, k + 1, n) b[i] -= a[i * n + k] * b[k];
    }
    return true;
}

template <int n> MG_INLINE bool mg_solve_upper(const double *a, double *b) {
    MG_EACH(step, 0, n) {
        const int k = n - 1 - step;
        if (a[k * n + k] == 0) return false;
        b[k] /= a[k * n + k];
        MG_EACH(i, 0, k) b[i] -= a[i * n + k] * b[k];
    }
    return true;
}

template <int n> MG_INLINE bool mg_solve(double *a, double *b) {
    return mg_det_sign<n>(a, b) && mg_solve_upper<n>(a, b);
}

/* Replaces `a` with its lower triangular Cholesky factor. Returns false if the matrix is not positive definite. */
template <int n> MG_INLINE bool mg_cholesky(double *a) {
    MG_EACH(i, 0, n) MG_EACH(j, 0, i + 1) {
        double rest = a[i * n + j];
        MG_EACH(k, 0, j) rest -= a[i * n + k] * a[j * n + k];
        if (i == j && rest <= 0) return false;
        a[j * n + i] = 0, a[i * n + j] = i == j ? sqrt(rest) : rest / a[j * n + j];
    }
    return true;
}
