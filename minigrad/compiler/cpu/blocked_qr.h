/* The QR factorisation by Householder's reflections, with the same choices of sign as LAPACK's, and from it the
   pseudo-inverse and the rank of a matrix whose columns are clearly independent. blocks.h explains the terms, and
   blocked_kernels.py writes the calls.

   A reflection I - 2 v v' / (v' v) makes one column zero below its diagonal. Let V hold the vectors v of one panel, and
   let S be the upper triangle of V' V with its diagonal halved. The product of the panel's reflections is then
   I - V inv(S) V' (Joffrain and others, 2006), so applying them all takes two products and a triangular solve. */

/* A sum of more terms than this is split in halves, which keeps its rounding error small. */
#define MG_MOST_TERMS 128

/* What the factorisation leaves in memory. The last two have a block of MG_SIDE by MG_SIDE for each panel. */
typedef struct {
    double *norm;     /* the root of the sum of the matrix's squares, or 0 if the factors cannot be trusted */
    double *matrix;   /* above the blocks on its diagonal, R. In those blocks and below them, V. */
    double *r_blocks; /* the blocks on the diagonal of R */
    double *s_blocks; /* S, and below its diagonal the transpose of S */
} mg_reflections;

MG_INLINE mg_reflections mg_reflections_in(const mg_job *job, double *memory) {
    double *blocks = memory + 8;
    return (mg_reflections){memory, blocks + 16 * job->stride, blocks, blocks + 8 * job->stride};
}

MG_INLINE mg_reflections mg_reflections_at(const mg_job *job, mg_matrices batch, int64_t matrix) {
    return mg_reflections_in(job, mg_doubles_at(batch, matrix));
}

MG_INLINE double mg_sum_of_lanes(mg_doubles x) {
    double sum = 0;
    for (int lane = 0; lane < MG_SIDE; lane++) sum += x[lane];
    return sum;
}

/* Sets W = V' X, where V is one panel. */
MG_ROUTINE void mg_project(int64_t rows, int64_t columns, const double *v, int64_t v_row, const double *x,
                           int64_t x_row, double *w) {
    if (rows <= MG_MOST_TERMS) {
        mg_clear(MG_SIDE, columns, w, columns);
        mg_add_product(columns, rows, 1, v, 1, v_row, x, x_row, w, columns);
        return;
    }
    double second[MG_SIDE * MG_STRIP_WIDTH] __attribute__((aligned(64)));
    const int64_t half = rows / 2;
    mg_project(half, columns, v, v_row, x, x_row, w);
    mg_project(rows - half, columns, v + half * v_row, v_row, x + half * x_row, x_row, second);
    for (int64_t i = 0; i < MG_SIDE * columns; i += MG_SIDE) MG_VECTOR_AT(w + i) += MG_VECTOR_AT(second + i);
}

/* Sets `dots` to the dot products of one column of a panel with each of its columns. */
MG_ROUTINE void mg_dot_products(int64_t rows, int64_t lane, const double *panel, int64_t panel_row, mg_doubles *dots) {
    MG_MAY_FUSE
    mg_doubles sum = {0};
    if (rows <= MG_MOST_TERMS / 4) {
        for (int64_t i = 0; i < rows; i++) sum += panel[i * panel_row + lane] * MG_VECTOR_AT(panel + i * panel_row);
        *dots = sum;
        return;
    }
    mg_dot_products(rows / 2, lane, panel, panel_row, &sum);
    mg_dot_products(rows - rows / 2, lane, panel + rows / 2 * panel_row, panel_row, dots);
    *dots += sum;
}

/* Applies the reflections of the panel at column k to the strip X, in their order, or `in_reverse`. */
MG_ROUTINE void mg_reflect(const mg_job *job, mg_reflections f, int64_t k, int in_reverse, int64_t columns, double *x,
                           int64_t x_row) {
    if (!columns) return;
    double w[MG_SIDE * MG_STRIP_WIDTH] __attribute__((aligned(64)));
    const int64_t rows = job->rows - k, stride = job->stride;
    const double *v = f.matrix + k * stride + k, *s = f.s_blocks + k * MG_SIDE;
    x += k * x_row;
    mg_project(rows, columns, v, stride, x, x_row, w);
    if (in_reverse) mg_substitute_backwards(MG_SIDE, columns, s, MG_SIDE, 1, 0, w, columns);
    else mg_substitute_forwards(MG_SIDE, columns, s, MG_SIDE, 1, 0, w, columns);
    for (int64_t i = 0; i < rows; i += MG_SIDE)
        mg_add_product(columns, MG_SIDE, -1, v + i * stride, stride, 1, w, columns, x + i * x_row, x_row);
}

/* Finds the reflection for column k, and applies it to the rest of its panel. The vector v is left below the diagonal,
   scaled so that its first element, which is not stored, is 1. Returns 2 / (v' v), or 0 if the column needs no
   reflection. Returns NaN if the column is too large or too small to square, or depends on those before it. */
MG_ROUTINE double mg_reflect_column(int64_t rows, int64_t k, double *a, int64_t stride) {
    MG_MAY_FUSE
    const int64_t lane = k % MG_SIDE, first = k - lane;
    double *top_row = a + k * stride + first;
    mg_doubles dots;
    mg_dot_products(rows - k - 1, lane, top_row + stride, stride, &dots);
    const double top = a[k * stride + k], length = sqrt(top * top + dots[lane]);
    double above = 0;
    for (int64_t i = 0; i < k; i++) above += fabs(a[i * stride + k]);
    if (!(length > MG_MIN_PIVOT_RATIO * above && length > 1e-100 && length < 1e100)) return NAN;
    int64_t nonzero = k + 1;
    while (nonzero < rows && a[nonzero * stride + k] == 0) nonzero++;
    if (nonzero == rows) return 0;

    /* The column becomes `diagonal`, whose sign is opposite to the top's, so that their difference cannot cancel. */
    const double diagonal = -copysign(length, top), scale = 1 / (top - diagonal);
    const double weight = (diagonal - top) / diagonal;
    const mg_doubles along_v = (MG_VECTOR_AT(top_row) + scale * dots) * weight;
    const mg_doubles change = MG_ONLY(mg_lanes_from(lane + 1), along_v);
    MG_VECTOR_AT(top_row) -= change;
    top_row[lane] = diagonal;
    mg_subtract_multiples(rows - k - 1, lane, scale, change, top_row + stride, stride);
    return weight;
}

/* Finds V, S and the block of R for the panel at column k. Returns 1 if they cannot be trusted. */
MG_ROUTINE int mg_reflect_panel(const mg_job *job, mg_reflections f, int64_t k) {
    const int64_t stride = job->stride;
    double weights[MG_SIDE] = {0};
    for (int64_t j = 0; j < mg_min(MG_SIDE, job->columns - k); j++) {
        weights[j] = mg_reflect_column(job->rows, k + j, f.matrix, stride);
        if (isnan(weights[j])) return 1;
    }
    double *v = f.matrix + k * stride + k, *s = f.s_blocks + k * MG_SIDE;
    for (int i = 0; i < MG_SIDE; i++) {
        const mg_doubles row = MG_VECTOR_AT(v + i * stride);
        MG_VECTOR_AT(f.r_blocks + (k + i) * MG_SIDE) = MG_ONLY(mg_lanes_from(i), row);
        MG_VECTOR_AT(v + i * stride) = MG_ONLY(~mg_lanes_from(i), row);
        v[i * stride + i] = weights[i] != 0;
        if (k + i >= job->columns) f.r_blocks[(k + i) * MG_SIDE + i] = 1; /* so that the padding can be divided by */
    }
    mg_project(job->rows - k, MG_SIDE, v, stride, v, stride, s);
    for (int i = 0; i < MG_SIDE; i++) s[i * MG_SIDE + i] = weights[i] ? 1 / weights[i] : 1;
    return 0;
}

MG_ROUTINE void mg_qr_catch_up(const mg_progress *progress, int64_t first, int64_t end) {
    const mg_reflections f = mg_reflections_in(progress->job, progress->memory);
    for (int64_t k = progress->from; k < progress->to; k += MG_SIDE)
        mg_reflect(progress->job, f, k, 0, end - first, f.matrix + first, progress->job->stride);
}

MG_ROUTINE int mg_qr_finish(const mg_progress *progress, int64_t first, int64_t end) {
    const mg_reflections f = mg_reflections_in(progress->job, progress->memory);
    for (int64_t k = first; k < end; k += MG_SIDE) {
        if (mg_reflect_panel(progress->job, f, k)) return 1;
        mg_reflect(progress->job, f, k, 0, end - k - MG_SIDE, f.matrix + k + MG_SIDE, progress->job->stride);
    }
    return 0;
}

/* Finds all the reflections. Like mg_item_lu, it leaves giving up to the op that uses them. */
MG_ROUTINE int mg_item_householder(const void *work, int64_t item, int thread) {
    const mg_job *job = work;
    const mg_reflections f = mg_reflections_at(job, job->out, item);
    const int64_t size = mg_padded(job->columns), stride = job->stride;
    mg_load(job->rows, job->columns, mg_starting_at(job->a, item, 0, 0), 0, f.matrix, stride);
    mg_doubles squares = {0};
    for (int64_t i = 0; i < job->rows; i++)
        for (const double *x = f.matrix + i * stride; x < f.matrix + i * stride + size; x += MG_SIDE)
            squares += MG_VECTOR_AT(x) * MG_VECTOR_AT(x);
    const mg_progress progress = {job, job->columns, mg_doubles_at(job->out, item), mg_qr_catch_up, mg_qr_finish};
    *f.norm = mg_factorise(progress) ? 0 : sqrt(mg_sum_of_lanes(squares));
    return 0;
}

/* Writes one strip of the result, which has Q on top of R. Q is the reflections applied in reverse to the identity. */
MG_ROUTINE int mg_item_qr(const void *work, int64_t item, int thread) {
    const mg_job *job = work;
    const mg_strip strip = mg_strip_of(job, item);
    const mg_reflections f = mg_reflections_at(job, job->a, strip.matrix);
    if (!*f.norm) return 1;
    const int64_t width = mg_padded(strip.columns);
    double *x = mg_room(job, thread);

    mg_clear(mg_padded(job->rows), width, x, width);
    for (int64_t j = 0; j < strip.columns; j++) x[(strip.first + j) * width + j] = 1;
    /* A panel changes only the rows from its own on, so it leaves the identity's earlier columns as they are. */
    for (int64_t k = strip.first + width - MG_SIDE; k >= 0; k -= MG_SIDE) {
        const int64_t unchanged = k > strip.first ? k - strip.first : 0;
        mg_reflect(job, f, k, 1, width - unchanged, x + unchanged, width);
    }
    mg_store(job->rows, strip.columns, x, width, 0, mg_starting_at(job->out, strip.matrix, 0, strip.first));

    mg_clear(job->columns, width, x, width);
    for (int64_t j = 0; j < width; j += MG_SIDE) {
        const int64_t k = strip.first + j;
        for (int64_t i = 0; i < k + MG_SIDE; i++)
            MG_VECTOR_AT(x + i * width + j) =
                MG_VECTOR_AT(i < k ? f.matrix + i * job->stride + k : f.r_blocks + i * MG_SIDE);
    }
    mg_store(job->columns, strip.columns, x, width, 0, mg_starting_at(job->out, strip.matrix, job->rows, strip.first));
    return 0;
}

/* Sets X to one strip of the transpose of inv(R), with as many rows as Q has. Returns 1 unless that shows all the
   singular values to be above the job's three limits, which linalg/least_squares.py explains.

   No singular value is above the norm of R, and none is below the reciprocal of the norm of inv(R). Each strip checks
   that it has no more than its share of the squared norm which inv(R) may have. */
MG_ROUTINE int mg_invert_r(const mg_job *job, mg_strip strip, mg_reflections f, double *x) {
    if (!*f.norm) return 1;
    const int64_t width = mg_padded(strip.columns), stride = job->stride, first = strip.first;
    mg_clear(mg_padded(job->rows), width, x, width);
    for (int64_t j = 0; j < strip.columns; j++) x[(first + j) * width + j] = 1;
    mg_doubles squares = {0};
    for (int64_t i = first; i < job->columns; i += MG_SIDE) {
        double *block = x + i * width;
        const double *above = f.matrix + first * stride + i;
        mg_add_product(width, i - first, -1, above, 1, stride, x + first * width, width, block, width);
        mg_substitute_block(width, f.r_blocks + i * MG_SIDE, 1, MG_SIDE, 0, block, width);
        for (int64_t j = 0; j < MG_SIDE * width; j += MG_SIDE)
            squares += MG_VECTOR_AT(block + j) * MG_VECTOR_AT(block + j);
    }
    const double smallest = sqrt((double)strip.columns / (double)job->columns / mg_sum_of_lanes(squares));
    const double *limits = mg_doubles_at(job->b, strip.matrix);
    const double relative = limits[0] + limits[2 * job->b.column] + MG_MIN_PIVOT_RATIO;
    /* The margin covers the rounding of these bounds. */
    return !(smallest > 1.01 * (relative * *f.norm + limits[job->b.column]));
}

/* If all the singular values are kept, the pseudo-inverse is inv(R) Q'. This writes one strip of its transpose. */
MG_ROUTINE int mg_item_pinv(const void *work, int64_t item, int thread) {
    const mg_job *job = work;
    const mg_strip strip = mg_strip_of(job, item);
    const mg_reflections f = mg_reflections_at(job, job->a, strip.matrix);
    const int64_t width = mg_padded(strip.columns);
    double *x = mg_room(job, thread);
    if (mg_invert_r(job, strip, f, x)) return 1;
    for (int64_t k = mg_padded(job->columns) - MG_SIDE; k >= 0; k -= MG_SIDE) mg_reflect(job, f, k, 1, width, x, width);
    const mg_matrices to = mg_starting_at(mg_transposed(job->out), strip.matrix, 0, strip.first);
    mg_store(job->rows, strip.columns, x, width, 0, to);
    return 0;
}

/* Every strip checks that all the singular values are kept, and the first strip writes their number. */
MG_ROUTINE int mg_item_rank(const void *work, int64_t item, int thread) {
    const mg_job *job = work;
    const mg_strip strip = mg_strip_of(job, item);
    const double rank = (double)job->columns;
    if (!strip.first) mg_store(1, 1, &rank, 0, 0, mg_starting_at(job->out, strip.matrix, 0, 0));
    return mg_invert_r(job, strip, mg_reflections_at(job, job->a, strip.matrix), mg_room(job, thread));
}
