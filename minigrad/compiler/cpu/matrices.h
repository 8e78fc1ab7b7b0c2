/* Factorisations of small matrices, in place and in doubles, as NumPy's are. Sizes are constants in each caller,
   so that for the smallest the loops unroll and the matrix lives in registers. */
#define MG_EACH(i, start, end) _Pragma("GCC unroll 4") for (int i = start; i < end; i++)

/* Makes `a` upper triangular by steps on rows, and takes the same steps on the m columns of `b`.
   Returns the sign of the determinant. */
MG_INLINE double mg_eliminate(int n, double a[n][n], int m, double *b) {
    double sign = 1;
    MG_EACH(k, 0, n) {
        MG_EACH(i, k + 1, n) {
            if (!(fabs(a[i][k]) > fabs(a[k][k]))) continue;
            MG_EACH(j, k, n) { const double x = a[i][j]; a[i][j] = a[k][j], a[k][j] = x; }
            MG_EACH(j, 0, m) { const double x = b[i * m + j]; b[i * m + j] = b[k * m + j], b[k * m + j] = x; }
            sign = -sign;
        }
        sign = a[k][k] == 0 ? 0 : a[k][k] < 0 ? -sign : sign;
        MG_EACH(i, k + 1, n) {
            const double factor = a[k][k] == 0 ? a[i][k] : a[i][k] / a[k][k];
            MG_EACH(j, k + 1, n) a[i][j] -= factor * a[k][j];
            MG_EACH(j, 0, m) b[i * m + j] -= factor * b[k * m + j];
        }
    }
    return sign;
}

MG_INLINE void mg_substitute(int n, double a[n][n], int m, double *b) {
    MG_EACH(step, 0, n) {
        const int k = n - 1 - step;
        MG_EACH(j, 0, m) b[k * m + j] /= a[k][k];
        MG_EACH(i, 0, k) MG_EACH(j, 0, m) b[i * m + j] -= a[i][k] * b[k * m + j];
    }
}

/* The size of the diagonal's product is the result times exp(*logs), so that no partial product overflows. */
MG_INLINE double mg_diagonal(int n, double a[n][n], double *logs) {
    double size = 1;
    MG_EACH(k, 0, n) {
        const double next = size * fabs(a[k][k]);
        if (next > 1e-290 && next < 1e290) size = next;
        else *logs += log(fabs(a[k][k]));
    }
    return size;
}

MG_INLINE double mg_determinant(int n, double a[n][n], int m, double *b) {
    double logs = 0;
    const double sign = mg_eliminate(n, a, m, b), size = mg_diagonal(n, a, &logs);
    return sign * (logs == 0 ? size : exp(log(size) + logs));
}

/* One function for each op. It leaves the result in `out`, which has m columns, and returns 1 if there is none. */
MG_INLINE int mg_solve(int n, double a[n][n], int m, double *out) {
    if (!mg_eliminate(n, a, m, out)) return 1;
    return mg_substitute(n, a, m, out), 0;
}

MG_INLINE int mg_det(int n, double a[n][n], int m, double *out) { return *out = mg_determinant(n, a, 0, 0), 0; }
MG_INLINE int mg_det_sign(int n, double a[n][n], int m, double *out) { return *out = mg_eliminate(n, a, 0, 0), 0; }

MG_INLINE int mg_log_det(int n, double a[n][n], int m, double *out) {
    double logs = 0;
    mg_eliminate(n, a, 0, 0);
    const double size = mg_diagonal(n, a, &logs);
    return *out = log(size) + logs, 0;
}

MG_INLINE int mg_cholesky(int n, double a[n][n], int m, double *out) {
    MG_EACH(i, 0, n) MG_EACH(j, 0, n) {
        double rest = a[i][j];
        for (int k = 0; k < j && j <= i; k++) rest -= out[i * n + k] * out[j * n + k];
        if (i == j && rest <= 0) return 1;
        out[i * n + j] = j > i ? 0 : j == i ? sqrt(rest) : rest / out[j * n + j];
    }
    return 0;
}

/* The determinant times the transposed inverse; or, where those are out of reach, one minor at a time. */
static inline int mg_cofactors(int n, double a[n][n], int m, double *out) {
    double turned[n][n];
    for (int i = 0; i < n; i++)
        for (int j = 0; j < n; j++) turned[i][j] = a[j][i], out[i * n + j] = i == j;
    const double det = mg_determinant(n, turned, n, out);
    mg_substitute(n, turned, n, out);
    int is_fine = isnormal(det);
    for (int i = 0; i < n * n; i++) is_fine &= isfinite(out[i] *= det);
    for (int left_out = 0; left_out < n * n && !is_fine; left_out++) {
        const int row = left_out / n, column = left_out % n;
        for (int i = 0; i < n; i++)
            for (int j = 0; j < n; j++) turned[i][j] = i == row || j == column ? i == row && j == column : a[i][j];
        out[left_out] = mg_determinant(n, turned, 0, 0);
    }
    return 0;
}
