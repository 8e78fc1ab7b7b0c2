/* The matrix exponential and its derivative, by the method that linalg/powers.py explains. blocks.h explains the terms,
   and blocked_kernels.py writes the calls.

   Each value is a PAIR of padded matrices, one after the other in memory: a matrix, and its derivative in the direction
   of the job's second input. If the job has no second input, a pair has only the first of these. */

#define MG_POWERS 5 /* the powers of the matrix that are kept. The series has four times as many terms. */

typedef struct {
    const mg_job *job;
    int64_t matrix_size, pair_size; /* in elements */
} mg_pairs;

typedef struct { mg_pairs pairs; const double *x, *y; double *sum; } mg_pair_product;

/* Adds one strip of the product of two pairs to `sum`. By the product rule, the derivative of X Y is dX Y + X dY. */
MG_ROUTINE int mg_item_pair_product(const void *work, int64_t item, int thread) {
    const mg_pair_product *p = work;
    const int64_t n = p->pairs.job->rows, stride = p->pairs.job->stride, d = p->pairs.matrix_size;
    const int64_t first = item * MG_STRIP_WIDTH, width = mg_padded(mg_min(MG_STRIP_WIDTH, n - first));
    const double *y = p->y + first;
    for (int64_t i = 0; i < n; i += MG_SIDE) {
        const double *x = p->x + i * stride;
        double *sum = p->sum + i * stride + first;
        mg_add_product(width, n, 1, x, stride, 1, y, stride, sum, stride);
        if (p->pairs.pair_size == d) continue;
        mg_add_product(width, n, 1, x + d, stride, 1, y, stride, sum + d, stride);
        mg_add_product(width, n, 1, x, stride, 1, y + d, stride, sum + d, stride);
    }
    return 0;
}

MG_ROUTINE void mg_add_pair_product(mg_pairs pairs, const double *x, const double *y, double *sum) {
    const mg_pair_product product = {pairs, x, y, sum};
    const int64_t strips = (pairs.job->rows + MG_STRIP_WIDTH - 1) / MG_STRIP_WIDTH;
    mg_share(mg_team_for_one_item(pairs.job), mg_item_pair_product, &product, strips);
}

MG_ROUTINE void mg_scale_pair(mg_pairs pairs, double factor, double *x) {
    for (int64_t i = 0; factor != 1 && i < pairs.pair_size; i += MG_SIDE) MG_VECTOR_AT(x + i) *= factor;
}

/* Returns the largest sum of the absolute values in a column, or NaN if there is a NaN. */
MG_ROUTINE double mg_one_norm(const mg_job *job, const double *x) {
    double largest = 0;
    for (int64_t j = 0; j < job->rows; j += MG_SIDE) {
        mg_doubles sums = {0};
        for (int64_t i = 0; i < job->rows; i++) /* clearing the sign bit gives the absolute value */
            sums += MG_ONLY((mg_lane_mask){0} + INT64_MAX, MG_VECTOR_AT(x + i * job->stride + j));
        for (int lane = 0; lane < MG_SIDE; lane++)
            if (sums[lane] > largest || isnan(sums[lane])) largest = sums[lane];
    }
    return largest;
}

/* Returns how often a matrix must be halved to bring the norm of its k-th power down to 1. */
MG_INLINE int mg_halvings(double norm, int k) { return norm > 1 ? (int)ceil(log2(norm) / k) : 0; }

/* Sets `sum` to the terms of the series from the power `first` on, MG_POWERS of them, divided by that power. */
MG_ROUTINE void mg_taylor_terms(mg_pairs pairs, int first, const double *powers, double *sum) {
    MG_MAY_FUSE
    double factorial = 1, coefficients[MG_POWERS];
    for (int k = 0; k < first + MG_POWERS; factorial *= ++k)
        if (k >= first) coefficients[k - first] = 1 / factorial;
    for (int64_t i = 0; i < pairs.pair_size; i += MG_SIDE) {
        mg_doubles total = {0};
        MG_UNROLLED for (int k = MG_POWERS - 1; k > 0; k--)
            total += coefficients[k] * MG_VECTOR_AT(powers + (k - 1) * pairs.pair_size + i);
        MG_VECTOR_AT(sum + i) = total;
    }
    for (int64_t i = 0; i < pairs.job->rows; i++) sum[i * pairs.job->stride + i] += coefficients[0];
}

/* Gives up on a matrix that is not finite, or whose powers might overflow. */
MG_ROUTINE int mg_item_matrix_exp(const void *work, int64_t item, int thread) {
    const mg_job *job = work;
    const int64_t n = job->rows, matrix_size = mg_padded(n) * job->stride;
    const int64_t pair_size = job->b.address ? 2 * matrix_size : matrix_size;
    const mg_pairs pairs = {job, matrix_size, pair_size};
    double *powers = mg_room(job, thread), *highest = powers + (MG_POWERS - 1) * pair_size;
    double *total = highest + pair_size, *next = total + pair_size;

    memset(powers, 0, MG_POWERS * pair_size * sizeof(double));
    mg_load(n, n, mg_starting_at(job->a, item, 0, 0), 0, powers, job->stride);
    if (job->b.address) mg_load(n, n, mg_starting_at(job->b, item, 0, 0), 0, powers + matrix_size, job->stride);
    if (!(mg_one_norm(job, powers) < 1e50)) return 1;
    for (int k = 1; k < MG_POWERS; k++)
        mg_add_pair_product(pairs, powers + (k - 1) * pair_size, powers, powers + k * pair_size);

    const int for_highest = mg_halvings(mg_one_norm(job, highest), MG_POWERS);
    const int for_one_lower = mg_halvings(mg_one_norm(job, highest - pair_size), MG_POWERS - 1);
    const int halvings = for_highest > for_one_lower ? for_highest : for_one_lower;
    for (int k = 1; halvings && k <= MG_POWERS; k++)
        mg_scale_pair(pairs, ldexp(1.0, -k * halvings), powers + (k - 1) * pair_size);

    /* Three steps of Horner's method are followed by the squarings. */
    mg_taylor_terms(pairs, 3 * MG_POWERS, powers, total);
    for (int step = 0; step < 3 + halvings; step++) {
        if (step < 3) mg_taylor_terms(pairs, (2 - step) * MG_POWERS, powers, next);
        else memset(next, 0, pair_size * sizeof(double));
        mg_add_pair_product(pairs, total, step < 3 ? highest : total, next);
        double *spare = total;
        total = next;
        next = spare;
    }
    mg_store(n, n, total + pair_size - matrix_size, job->stride, 0, mg_starting_at(job->out, item, 0, 0));
    return 0;
}

#define mg_item_matrix_exp_derivative mg_item_matrix_exp
