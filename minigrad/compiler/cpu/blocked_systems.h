/* The LU and Cholesky factorisations of larger matrices, and the solutions and determinants that follow from them.
   blocks.h explains the terms, and blocked_kernels.py writes the calls.

   Each function named mg_item_... does one item of an mg_job. Like the functions of matrices.h, it gives up and returns
   1 if the matrix is not finite, or is so nearly singular that rounding would decide the result. But a job that
   `gives_nan`, as inside mg.nan_on_failure(), makes the result NaN and goes on if the failure is beyond doubt. */

/* Fills some columns of one result with NaN, and returns 0. */
MG_ROUTINE int mg_give_nan(const mg_job *job, mg_strip strip, double *room) {
    for (int64_t j = 0; j < strip.columns; j++) room[j] = NAN;
    mg_store(job->rows, strip.columns, room, 0, 0, mg_starting_at(job->out, strip.matrix, 0, strip.first));
    return 0;
}

/* What a factorisation leaves in memory for the ops that use it. */
typedef struct {
    double *sign;   /* 0 if the factors cannot be trusted. Otherwise 1, or -1 after an odd number of row swaps. */
    double *order;  /* row i of the factors belongs to row order[i] of the matrix */
    double *matrix; /* U, and below its diagonal L, whose own diagonal of ones is not stored */
} mg_factors;

MG_INLINE mg_factors mg_factors_in(const mg_job *job, double *memory) {
    return (mg_factors){memory, memory + 8, memory + 8 + job->stride};
}

MG_INLINE mg_factors mg_factors_at(const mg_job *job, mg_matrices batch, int64_t matrix) {
    return mg_factors_in(job, mg_doubles_at(batch, matrix));
}

/* Copies one of the job's square matrices. The padding gets ones on its diagonal, so that it can be divided by. */
MG_ROUTINE void mg_load_square(const mg_job *job, int64_t matrix, double *to) {
    mg_load(job->rows, job->rows, mg_starting_at(job->a, matrix, 0, 0), 0, to, job->stride);
    for (int64_t i = job->rows; i < mg_padded(job->rows); i++) to[i * job->stride + i] = 1;
}

/* Returns whether pivot k is more than the rounding error of the terms that were subtracted from it. */
MG_INLINE int mg_is_trusted(int64_t k, const double *a, int64_t a_row) {
    const double pivot = fabs(a[k * a_row + k]);
    double terms = pivot;
    for (int64_t i = 0; i < k; i++) terms += fabs(a[k * a_row + i] * a[i * a_row + k]);
    return pivot > MG_MIN_PIVOT_RATIO * terms && isnormal(pivot) && isnormal(1 / pivot);
}

MG_INLINE void mg_swap_rows(int64_t i, int64_t k, int64_t columns, mg_factors f, int64_t stride) {
    for (int64_t j = 0; j < columns; j += MG_SIDE) {
        const mg_doubles held = MG_VECTOR_AT(f.matrix + i * stride + j);
        MG_VECTOR_AT(f.matrix + i * stride + j) = MG_VECTOR_AT(f.matrix + k * stride + j);
        MG_VECTOR_AT(f.matrix + k * stride + j) = held;
    }
    const double held = f.order[i];
    f.order[i] = f.order[k];
    f.order[k] = held;
    *f.sign = -*f.sign;
}

/* Gaussian elimination with partial pivoting, within the panel that starts at column `first`. Rows are swapped in the
   whole matrix. Returns 1 if a pivot cannot be trusted. */
MG_ROUTINE int mg_eliminate_panel(int64_t n, int64_t first, mg_factors f, int64_t stride) {
    MG_MAY_FUSE
    double *a = f.matrix;
    for (int64_t k = first; k < mg_min(first + MG_SIDE, n); k++) {
        int64_t best = k;
        double largest = 0;
        for (int64_t i = k; i < n; i++) {
            const double size = fabs(a[i * stride + k]);
            best = size > largest ? i : best;
            largest = size > largest ? size : largest;
        }
        if (best != k) mg_swap_rows(best, k, n, f, stride);
        if (!mg_is_trusted(k, a, stride)) return 1;

        /* Each later row loses the multiple of the pivot's row that would make it zero in column k. */
        double *top = a + k * stride + first;
        const int64_t lane = k - first;
        const mg_doubles after_pivot = MG_ONLY(mg_lanes_from(lane + 1), MG_VECTOR_AT(top));
        mg_subtract_multiples(n - k - 1, lane, 1 / top[lane], after_pivot, top + stride, stride);
    }
    return 0;
}

/* Applies the row operations of the finished columns to a strip. Their swaps have been applied already. */
MG_ROUTINE void mg_lu_catch_up(const mg_progress *progress, int64_t first, int64_t end) {
    const int64_t stride = progress->job->stride, from = progress->from, depth = progress->to - from;
    double *top = mg_factors_in(progress->job, progress->memory).matrix + from * stride;
    mg_substitute_forwards(depth, end - first, top + from, stride, 1, 1, top + first, stride);
    for (int64_t i = depth; from + i < progress->job->rows; i += MG_SIDE) {
        double *block = top + i * stride;
        mg_add_product(end - first, depth, -1, block + from, stride, 1, top + first, stride, block + first, stride);
    }
}

/* Eliminates each panel of a strip, and lets the rest of the strip catch up with that panel. */
MG_ROUTINE int mg_lu_finish(const mg_progress *progress, int64_t first, int64_t end) {
    const mg_job *job = progress->job;
    mg_progress panel = *progress;
    for (panel.from = first; panel.from < end; panel.from = panel.to) {
        panel.to = panel.from + MG_SIDE;
        if (mg_eliminate_panel(job->rows, panel.from, mg_factors_in(job, panel.memory), job->stride)) return 1;
        if (panel.to < end) mg_lu_catch_up(&panel, panel.to, end);
    }
    return 0;
}

/* Finds the factors of P A = L U. It never gives up, but leaves that to the ops that use the factors, since NumPy can
   take over for those. */
MG_ROUTINE int mg_item_lu(const void *work, int64_t item, int thread) {
    const mg_job *job = work;
    const mg_factors f = mg_factors_at(job, job->out, item);
    mg_load_square(job, item, f.matrix);
    *f.sign = 1;
    for (int64_t i = 0; i < job->rows; i++) f.order[i] = (double)i;
    const mg_progress progress = {job, job->rows, mg_doubles_at(job->out, item), mg_lu_catch_up, mg_lu_finish};
    if (mg_factorise(progress)) *f.sign = 0;
    return 0;
}

/* A triangular matrix is its own factor, so this only copies it and checks its diagonal. */
MG_ROUTINE int mg_item_triangle(const void *work, int64_t item, int thread) {
    const mg_job *job = work;
    const mg_factors f = mg_factors_at(job, job->out, item);
    mg_load_square(job, item, f.matrix);
    *f.sign = 1;
    for (int64_t i = 0; i < job->rows; i++)
        if (!isnormal(f.matrix[i * job->stride + i])) *f.sign = 0;
    return 0;
}

/* Returns the determinant divided by 2 to the power `*exponent`, a form in which it cannot overflow or underflow. */
MG_ROUTINE double mg_scaled_determinant(const mg_job *job, mg_factors f, int *exponent) {
    double product = *f.sign;
    *exponent = 0;
    for (int64_t k = 0; k < job->rows; k++) {
        const double pivot = f.matrix[k * job->stride + k];
        if (fabs(product * pivot) > 1e-100 && fabs(product * pivot) < 1e100) {
            product *= pivot;
        } else {
            int of_product, of_pivot;
            product = frexp(product, &of_product) * frexp(pivot, &of_pivot);
            *exponent += of_product + of_pivot;
        }
    }
    return product;
}

/* Defines the item of an op whose result is one number, given as a formula in the determinant's two parts. */
#define MG_FROM_DETERMINANT(name, formula)                                      \
    MG_ROUTINE int mg_item_##name(const void *work, int64_t item, int thread) { \
        const mg_job *job = work;                                               \
        const mg_factors f = mg_factors_at(job, job->a, item);                  \
        if (!*f.sign) return 1;                                                 \
        int exponent;                                                           \
        const double scaled = mg_scaled_determinant(job, f, &exponent);         \
        const double result = formula;                                          \
        mg_store(1, 1, &result, 0, 0, mg_starting_at(job->out, item, 0, 0));    \
        return 0;                                                               \
    }
MG_FROM_DETERMINANT(det, ldexp(scaled, exponent))
MG_FROM_DETERMINANT(det_sign, scaled < 0 ? -1 : 1)
MG_FROM_DETERMINANT(log_det, log(fabs(scaled)) + exponent * log(2.0))

/* Solves A X = B for one strip, given the factors of A. With `is_transposed` it solves A' X = B, in which A' = U' L' P.
   Without a B, it takes the identity matrix. X is multiplied by `scale`. Returns 1 if that overflows. */
MG_ROUTINE int mg_solve_strip(const mg_job *job, mg_strip strip, int is_transposed, double scale, double *x) {
    const mg_factors f = mg_factors_at(job, job->a, strip.matrix);
    const int64_t n = job->rows, size = mg_padded(n), width = mg_padded(strip.columns);
    const int64_t row = is_transposed ? 1 : job->stride, column = is_transposed ? job->stride : 1;
    const double *order_in = is_transposed ? 0 : f.order, *order_out = is_transposed ? f.order : 0;

    int64_t top = 0; /* the rows above this one are zeros, and stay so in the first substitution */
    if (job->b.address) {
        mg_load(n, strip.columns, mg_starting_at(job->b, strip.matrix, 0, strip.first), order_in, x, width);
    } else {
        mg_clear(size, width, x, width);
        for (int64_t i = n - 1; i >= 0; i--) {
            const int64_t j = (order_in ? (int64_t)order_in[i] : i) - strip.first;
            if (j < 0 || j >= strip.columns) continue;
            x[i * width + j] = 1;
            top = i / MG_SIDE * MG_SIDE;
        }
    }
    const double *corner = f.matrix + top * (row + column);
    mg_substitute_forwards(size - top, width, corner, row, column, !is_transposed, x + top * width, width);
    mg_clear(size - n, width, x + n * width, width); /* an infinity in B would have left NaN in the padding */
    mg_substitute_backwards(size, width, f.matrix, row, column, is_transposed, x, width);

    mg_doubles nan_if_not_finite = {0};
    for (int64_t i = 0; scale != 1 && i < n * width; i += MG_SIDE) {
        MG_VECTOR_AT(x + i) *= scale;
        nan_if_not_finite += MG_VECTOR_AT(x + i) * 0;
    }
    mg_store(n, strip.columns, x, width, order_out, mg_starting_at(job->out, strip.matrix, 0, strip.first));
    for (int lane = 0; lane < MG_SIDE; lane++)
        if (nan_if_not_finite[lane] != 0) return 1;
    return 0;
}

MG_ROUTINE int mg_item_solve(const void *work, int64_t item, int thread) {
    const mg_job *job = work;
    const mg_strip strip = mg_strip_of(job, item);
    const mg_factors f = mg_factors_at(job, job->a, strip.matrix);
    if (!*f.sign) return job->gives_nan && isnan(f.matrix[0]) ? mg_give_nan(job, strip, mg_room(job, thread)) : 1;
    return mg_solve_strip(job, strip, (int)job->is_transposed, 1, mg_room(job, thread));
}

/* The job of an inverse is that of a solve with no right-hand side. */
#define mg_item_inv mg_item_solve

/* The matrix of cofactors is the determinant times the inverse of the transpose. */
MG_ROUTINE int mg_item_cofactors(const void *work, int64_t item, int thread) {
    const mg_job *job = work;
    const mg_strip strip = mg_strip_of(job, item);
    const mg_factors f = mg_factors_at(job, job->a, strip.matrix);
    if (!*f.sign) return 1;
    int exponent;
    const double scaled = mg_scaled_determinant(job, f, &exponent);
    const double det = ldexp(scaled, exponent);
    return !isnormal(det) || mg_solve_strip(job, strip, !job->is_transposed, det, mg_room(job, thread));
}

/* Solves T X = B for one strip, where T is one triangle of the matrix that mg_item_triangle has copied. */
MG_ROUTINE int mg_solve_triangle(const mg_job *job, int64_t item, int is_lower, double *x) {
    const mg_strip strip = mg_strip_of(job, item);
    const mg_factors f = mg_factors_at(job, job->a, strip.matrix);
    const int64_t n = job->rows, width = mg_padded(strip.columns);
    if (!*f.sign) {
        for (int64_t k = 0; job->gives_nan && k < n; k++)
            if (!(fabs(f.matrix[k * job->stride + k]) > 0)) return mg_give_nan(job, strip, x);
        return 1;
    }
    const int64_t row = job->is_transposed ? 1 : job->stride, column = job->is_transposed ? job->stride : 1;
    mg_load(n, strip.columns, mg_starting_at(job->b, strip.matrix, 0, strip.first), 0, x, width);
    if (is_lower) mg_substitute_forwards(mg_padded(n), width, f.matrix, row, column, 0, x, width);
    else mg_substitute_backwards(mg_padded(n), width, f.matrix, row, column, 0, x, width);
    mg_store(n, strip.columns, x, width, 0, mg_starting_at(job->out, strip.matrix, 0, strip.first));
    return 0;
}

MG_ROUTINE int mg_item_solve_lower(const void *work, int64_t item, int thread) {
    return mg_solve_triangle(work, item, 1, mg_room(work, thread));
}

MG_ROUTINE int mg_item_solve_upper(const void *work, int64_t item, int thread) {
    return mg_solve_triangle(work, item, 0, mg_room(work, thread));
}

/* Replaces a symmetric matrix of MG_SIDE rows by the upper triangular U for which it is U' U. `diagonal` holds the
   elements that the diagonal started with. Returns 1 if too little of one of them is left. */
MG_INLINE int mg_cholesky_block(double *a, int64_t a_row, const double *diagonal) {
    MG_MAY_FUSE
    for (int k = 0; k < MG_SIDE; k++) {
        const double rest = a[k * a_row + k];
        if (!(rest > MG_MIN_PIVOT_RATIO * fabs(diagonal[k]))) return 1;
        const double root = sqrt(rest);
        double *row = a + k * a_row;
        MG_VECTOR_AT(row) = MG_ONLY(mg_lanes_from(k), MG_VECTOR_AT(row) / root);
        for (int i = k + 1; i < MG_SIDE; i++) MG_VECTOR_AT(a + i * a_row) -= row[i] * MG_VECTOR_AT(row);
        row[k] = root;
    }
    return 0;
}

/* The memory of a Cholesky factorisation holds a copy of the matrix's diagonal, and then the matrix, which becomes the
   upper triangular U for which it is U' U. The result is the transpose of U, so here a strip is some rows of U.
   This subtracts the finished rows' share of U' U from a strip. */
MG_ROUTINE void mg_cholesky_catch_up(const mg_progress *progress, int64_t first, int64_t end) {
    const int64_t size = mg_padded(progress->job->rows), stride = progress->job->stride;
    double *a = progress->memory + stride;
    for (int64_t i = first; i < end; i += MG_SIDE) {
        const double *above = a + progress->from * stride + i;
        double *corner = a + i * stride + i;
        mg_add_product(size - i, progress->to - progress->from, -1, above, 1, stride, above, stride, corner, stride);
    }
}

MG_ROUTINE int mg_cholesky_finish(const mg_progress *progress, int64_t first, int64_t end) {
    const int64_t size = mg_padded(progress->job->rows), stride = progress->job->stride;
    mg_progress within = *progress;
    within.from = first;
    for (int64_t k = first; k < end; k += MG_SIDE) {
        within.to = k;
        mg_cholesky_catch_up(&within, k, k + MG_SIDE);
        double *block = progress->memory + stride + k * stride, *corner = block + k;
        if (mg_cholesky_block(corner, stride, progress->memory + k)) return 1;
        mg_substitute_block(size - k - MG_SIDE, corner, 1, stride, 0, corner + MG_SIDE, stride);
        mg_clear(MG_SIDE, k, block, stride);
    }
    return 0;
}

MG_ROUTINE int mg_item_cholesky(const void *work, int64_t item, int thread) {
    const mg_job *job = work;
    const int64_t n = job->rows, stride = job->stride;
    double *diagonal = mg_room(job, thread), *a = diagonal + stride;
    mg_load_square(job, item, a);
    for (int64_t i = 0; i < mg_padded(n); i++) diagonal[i] = a[i * stride + i];
    if (mg_factorise((mg_progress){job, n, diagonal, mg_cholesky_catch_up, mg_cholesky_finish})) {
        /* The rest of the factorisation could only have made the unfinished pivots smaller. */
        for (int64_t k = 0; job->gives_nan && k < n; k++)
            if (MG_IS_HOPELESS(a[k * stride + k], diagonal[k])) return mg_give_nan(job, (mg_strip){item, 0, n}, a);
        return 1;
    }
    /* Transposing a strip at a time keeps the rows that are being written in the cache. */
    for (int64_t first = 0; first < n; first += MG_STRIP_WIDTH) {
        const mg_matrices to = mg_starting_at(mg_transposed(job->out), item, 0, first);
        mg_store(n, mg_min(MG_STRIP_WIDTH, n - first), a + first, stride, 0, to);
    }
    return 0;
}
