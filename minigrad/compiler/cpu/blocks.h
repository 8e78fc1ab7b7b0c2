/* The building blocks of the factorisations: a product, a triangular solve, copies in and out, and sharing the work.

   Nearly all the arithmetic of a factorisation can be written as matrix products, which keep their sums in vector
   registers (matmul.h explains that idea). These terms describe how a matrix is divided for that purpose:

   - A BLOCK is MG_SIDE rows, where MG_SIDE is the number of doubles in a vector.
   - A PANEL is MG_SIDE columns, so each of its rows is one vector.
   - A STRIP is up to MG_STRIP_WIDTH columns. It stays in the cache while the rest of a matrix streams past it.

   Every function works on a copy of its matrix, in doubles, that is PADDED with zeros to whole blocks and panels. So no
   loop has a ragged edge. `a_row` is the stride in elements from one row of `a` to the next, and `a_column` from one
   column to the next. Unlike those of matmul.h, the sizes are run-time arguments, so each function is compiled once. */

#if defined(__AVX512F__)
#define MG_SIDE 8
#elif defined(__AVX__)
#define MG_SIDE 4
#else
#define MG_SIDE 2
#endif
/* A product keeps the sums for a block of this many panels in registers. */
#define MG_PANELS_AT_ONCE (MG_SIDE == 2 ? 4 : 3)
#define MG_STRIP_WIDTH 24 /* blocked_kernels.py has the same number */

/* MG_ROUTINE declares a function that is compiled once, and only if it is used. As in matmul.h, a * b + c may become
   one fused multiply-add there. gcc is told so by an attribute, and clang by MG_MAY_FUSE inside the function. */
#ifdef __clang__
#define MG_ROUTINE static __attribute__((noinline, unused))
#define MG_MAY_FUSE _Pragma("clang fp contract(fast)")
#define MG_UNROLLED _Pragma("clang loop unroll(full)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
/* These functions use vectors explicitly, so gcc's search for more loops to vectorise would only take time. */
#define MG_ROUTINE static MG_NO_INLINE __attribute__((unused, optimize("fp-contract=fast", "no-tree-vectorize")))
#define MG_MAY_FUSE
#define MG_UNROLLED _Pragma("GCC unroll 8")
#endif

typedef double mg_doubles __attribute__((vector_size(8 * MG_SIDE), aligned(8), may_alias));
typedef float mg_singles __attribute__((vector_size(4 * MG_SIDE), aligned(4), may_alias));
typedef int64_t mg_lane_mask __attribute__((vector_size(8 * MG_SIDE), aligned(8), may_alias));

#define MG_VECTOR_AT(address) (*(mg_doubles *)(address))

/* Rounds a number of rows or columns up to whole blocks or panels. */
MG_INLINE int64_t mg_padded(int64_t size) { return (size + MG_SIDE - 1) / MG_SIDE * MG_SIDE; }

/* Returns a mask that selects the lanes from `first` on. It is read from a table, since gcc 12 crashes on some
   comparisons of vectors when it compiles for the oldest x86-64. */
MG_INLINE mg_lane_mask mg_lanes_from(int64_t first) {
    static const int64_t bits[] = {0, 0, 0, 0, 0, 0, 0, 0, -1, -1, -1, -1, -1, -1, -1, -1};
    return *(const mg_lane_mask *)(bits + 8 - first);
}

/* Returns the lanes of `x` that the mask selects, and zeros in the others. */
#define MG_ONLY(mask, x) ((mg_doubles)((mg_lane_mask)(mask) & (mg_lane_mask)(x)))

/* Sets all the elements of a padded matrix to zero. */
MG_ROUTINE void mg_clear(int64_t rows, int64_t columns, double *x, int64_t x_row) {
    for (int64_t j = 0; j < columns; j += MG_SIDE)
        for (int64_t i = 0; i < rows; i++) MG_VECTOR_AT(x + i * x_row + j) = (mg_doubles){0};
}

/* Does the work of mg_add_product for a constant number of panels, so that the sums can live in registers. */
MG_INLINE void mg_add_to_panels(int panels, int64_t depth, double sign, const double *a, int64_t a_row,
                                int64_t a_column, const double *b, int64_t b_row, double *c, int64_t c_row) {
    MG_MAY_FUSE
    mg_doubles sums[MG_SIDE][MG_PANELS_AT_ONCE];
    MG_UNROLLED for (int i = 0; i < MG_SIDE; i++)
        MG_UNROLLED for (int p = 0; p < panels; p++) sums[i][p] = (mg_doubles){0};
    for (int64_t k = 0; k < depth; k++) {
        mg_doubles right[MG_PANELS_AT_ONCE];
        MG_UNROLLED for (int p = 0; p < panels; p++) right[p] = MG_VECTOR_AT(b + k * b_row + p * MG_SIDE);
        MG_UNROLLED for (int i = 0; i < MG_SIDE; i++)
            MG_UNROLLED for (int p = 0; p < panels; p++) sums[i][p] += a[i * a_row + k * a_column] * right[p];
    }
    MG_UNROLLED for (int i = 0; i < MG_SIDE; i++)
        MG_UNROLLED for (int p = 0; p < panels; p++) MG_VECTOR_AT(c + i * c_row + p * MG_SIDE) += sign * sums[i][p];
}

/* Computes C += sign A B for one block of rows of A and C. `depth` is the number of rows in B. */
MG_ROUTINE void mg_add_product(int64_t columns, int64_t depth, double sign, const double *a, int64_t a_row,
                               int64_t a_column, const double *b, int64_t b_row, double *c, int64_t c_row) {
    if (!depth) return;
    int64_t j = 0;
    for (; j + MG_PANELS_AT_ONCE * MG_SIDE <= columns; j += MG_PANELS_AT_ONCE * MG_SIDE)
        mg_add_to_panels(MG_PANELS_AT_ONCE, depth, sign, a, a_row, a_column, b + j, b_row, c + j, c_row);
    for (; j < columns; j += MG_SIDE) mg_add_to_panels(1, depth, sign, a, a_row, a_column, b + j, b_row, c + j, c_row);
}

/* Solves T Y = X for one block of rows, and leaves Y in X. It reads only the lower triangle of T, which is MG_SIDE by
   MG_SIDE. With `has_unit_diagonal`, it takes the diagonal to be ones. */
MG_ROUTINE void mg_substitute_block(int64_t columns, const double *t, int64_t t_row, int64_t t_column,
                                    int has_unit_diagonal, double *x, int64_t x_row) {
    MG_MAY_FUSE
    for (int64_t j = 0; j < columns; j += MG_SIDE) {
        mg_doubles solved[MG_SIDE];
        const double *row = t;
        MG_UNROLLED for (int i = 0; i < MG_SIDE; i++, row += t_row) {
            mg_doubles rest = MG_VECTOR_AT(x + i * x_row + j);
            MG_UNROLLED for (int k = 0; k < i; k++) rest -= row[k * t_column] * solved[k];
            if (!has_unit_diagonal) rest /= row[i * t_column];
            MG_VECTOR_AT(x + i * x_row + j) = solved[i] = rest;
        }
    }
}

/* Solves T Y = X for a lower triangular T of any number of blocks, from the first row down, and leaves Y in X. */
MG_ROUTINE void mg_substitute_forwards(int64_t rows, int64_t columns, const double *t, int64_t t_row, int64_t t_column,
                                       int has_unit_diagonal, double *x, int64_t x_row) {
    for (int64_t i = 0; i < rows; i += MG_SIDE) {
        const double *block = t + i * t_row;
        mg_add_product(columns, i, -1, block, t_row, t_column, x, x_row, x + i * x_row, x_row);
        mg_substitute_block(columns, block + i * t_column, t_row, t_column, has_unit_diagonal, x + i * x_row, x_row);
    }
}

/* Does the same for an upper triangular T. Read from its last element backwards, that matrix is lower triangular. */
MG_INLINE void mg_substitute_backwards(int64_t rows, int64_t columns, const double *t, int64_t t_row, int64_t t_column,
                                       int has_unit_diagonal, double *x, int64_t x_row) {
    const double *last = t + (rows - 1) * (t_row + t_column);
    mg_substitute_forwards(rows, columns, last, -t_row, -t_column, has_unit_diagonal, x + (rows - 1) * x_row, -x_row);
}

/* Subtracts a multiple of `change` from each of these rows of a panel. The multiple is `scale` times the row's element
   in one lane, and replaces that element. `change` must be zero in that lane. */
MG_INLINE void mg_subtract_multiples(int64_t rows, int64_t lane, double scale, mg_doubles change,
                                     double *panel, int64_t panel_row) {
    MG_MAY_FUSE
    /* The lane is cleared, and then loses -1 times the multiple. */
    const mg_lane_mask is_lane = mg_lanes_from(lane) ^ mg_lanes_from(lane + 1);
    change -= MG_ONLY(is_lane, (mg_doubles){0} + 1);
    for (int64_t i = 0; i < rows; i++) {
        double *row = panel + i * panel_row;
        MG_VECTOR_AT(row) = MG_ONLY(~is_lane, MG_VECTOR_AT(row)) - row[lane] * scale * change;
    }
}

/* A batch of the program's own matrices, which are not padded, and may hold floats or doubles. The three strides are in
   elements, and `step` leads from one matrix to the next. Every field has 64 bits, so that Python can pack them. */
typedef struct { int64_t address, element_bytes, step, row, column; } mg_matrices;

/* Returns the part of the batch that starts at this matrix, row and column. */
MG_INLINE mg_matrices mg_starting_at(mg_matrices x, int64_t matrix, int64_t row, int64_t column) {
    x.address += (matrix * x.step + row * x.row + column * x.column) * x.element_bytes;
    return x;
}

MG_INLINE mg_matrices mg_transposed(mg_matrices x) {
    return (mg_matrices){x.address, x.element_bytes, x.step, x.column, x.row};
}

/* Copies the first matrix of `from` into `to`, and pads it. If `order` is not null, row i comes from row order[i]. */
MG_ROUTINE void mg_load(int64_t rows, int64_t columns, mg_matrices from, const double *order,
                        double *to, int64_t to_row) {
    const int64_t in_vectors = from.column == 1 ? columns / MG_SIDE * MG_SIDE : 0;
    for (int64_t i = 0; i < rows; i++, to += to_row) {
        const intptr_t address = mg_starting_at(from, 0, order ? (int64_t)order[i] : i, 0).address;
        MG_VECTOR_AT(to + mg_padded(columns) - MG_SIDE) = (mg_doubles){0};
        if (from.element_bytes == sizeof(double)) {
            const double *row = (const double *)address;
            for (int64_t j = 0; j < in_vectors; j += MG_SIDE) MG_VECTOR_AT(to + j) = MG_VECTOR_AT(row + j);
            for (int64_t j = in_vectors; j < columns; j++) to[j] = row[j * from.column];
        } else {
            const float *row = (const float *)address;
            for (int64_t j = 0; j < in_vectors; j += MG_SIDE)
                MG_VECTOR_AT(to + j) = __builtin_convertvector(*(const mg_singles *)(row + j), mg_doubles);
            for (int64_t j = in_vectors; j < columns; j++) to[j] = row[j * from.column];
        }
    }
    mg_clear(mg_padded(rows) - rows, columns, to, to_row);
}

/* Copies `from` into the first matrix of `to`, without its padding. If `order` is not null, row i goes to order[i]. */
MG_ROUTINE void mg_store(int64_t rows, int64_t columns, const double *from, int64_t from_row, const double *order,
                         mg_matrices to) {
    const int64_t in_vectors = to.column == 1 ? columns / MG_SIDE * MG_SIDE : 0;
    for (int64_t i = 0; i < rows; i++, from += from_row) {
        const intptr_t address = mg_starting_at(to, 0, order ? (int64_t)order[i] : i, 0).address;
        if (to.element_bytes == sizeof(double)) {
            double *row = (double *)address;
            for (int64_t j = 0; j < in_vectors; j += MG_SIDE) MG_VECTOR_AT(row + j) = MG_VECTOR_AT(from + j);
            for (int64_t j = in_vectors; j < columns; j++) row[j * to.column] = from[j];
        } else {
            float *row = (float *)address;
            for (int64_t j = 0; j < in_vectors; j += MG_SIDE)
                *(mg_singles *)(row + j) = __builtin_convertvector(MG_VECTOR_AT(from + j), mg_singles);
            for (int64_t j = in_vectors; j < columns; j++) row[j * to.column] = (float)from[j];
        }
    }
}

/* The threads that may share some work. `slots` has the layout that mg_in_parts expects: slots[1] is the pool. */
typedef struct { void *slots[2]; int64_t threads; } mg_team;

/* Does one of several independent items of work, and returns 1 if it gives up. `thread` says whose memory to use. */
typedef int mg_item(const void *work, int64_t item, int thread);

typedef struct { mg_team team; mg_item *run; const void *work; int64_t items, parts; int gave_up; } mg_shared_work;

MG_ROUTINE void mg_run_items(void *const *given, int part, int thread) {
    mg_shared_work *shared = (mg_shared_work *)given;
    const int64_t end = shared->items * (part + 1) / shared->parts;
    for (int64_t item = shared->items * part / shared->parts; item < end; item++)
        if (shared->run(shared->work, item, thread)) __atomic_store_n(&shared->gave_up, 1, __ATOMIC_RELAXED);
}

/* Runs all the items on the team's threads, and returns whether any gave up. An item is never split, so the results
   are the same with any number of threads. */
MG_ROUTINE int mg_share(mg_team team, mg_item *run, const void *work, int64_t items) {
    const int64_t threads = mg_min(team.threads, items);
    mg_shared_work shared = {team, run, work, items, threads > 1 ? mg_min(items, 8 * threads) : 1, 0};
    if (threads > 1) mg_in_parts(mg_run_items, shared.team.slots, (int)shared.parts, (int)threads);
    else mg_run_items(shared.team.slots, 0, 0);
    return shared.gave_up;
}

/* One op on a batch of matrices. `Job` in blocked_kernels.py has the same fields, and says what each of them means. */
typedef struct {
    mg_team team;
    int64_t room, room_size;
    int64_t matrices, rows, columns, stride, is_transposed, gives_nan;
    mg_matrices a, b, out;
} mg_job;

MG_INLINE double *mg_room(const mg_job *job, int thread) {
    return (double *)(intptr_t)job->room + thread * job->room_size;
}

/* Returns the address of one matrix in a batch of padded matrices. */
MG_INLINE double *mg_doubles_at(mg_matrices x, int64_t matrix) {
    return (double *)(intptr_t)mg_starting_at(x, matrix, 0, 0).address;
}

/* Returns the threads that may share the work within one item. With a batch, they already share the items. */
MG_INLINE mg_team mg_team_for_one_item(const mg_job *job) {
    mg_team team = job->team;
    if (job->matrices > 1) team.threads = 1;
    return team;
}

/* The items of some ops are the strips of each result. This describes one such item. */
typedef struct { int64_t matrix, first, columns; } mg_strip;

MG_INLINE mg_strip mg_strip_of(const mg_job *job, int64_t item) {
    const int64_t strips = (job->columns + MG_STRIP_WIDTH - 1) / MG_STRIP_WIDTH;
    const int64_t first = item % strips * MG_STRIP_WIDTH;
    return (mg_strip){item / strips, first, mg_min(MG_STRIP_WIDTH, job->columns - first)};
}

/* The two stages of an op on tiny matrices, whose padded factors would take many times the memory of the input. */
typedef struct { const mg_job *job; mg_item *first, *second; } mg_stages;

/* Does one item of the second stage, after finding the factors that it needs. They lie in the thread's scratch memory,
   after a strip of 8 rows. */
MG_ROUTINE int mg_item_both_stages(const void *work, int64_t item, int thread) {
    const mg_stages *stages = work;
    const mg_matrices factors = {(intptr_t)(mg_room(stages->job, thread) + 8 * MG_STRIP_WIDTH), sizeof(double)};
    mg_job job = *stages->job;
    job.out = factors;
    stages->first(&job, mg_strip_of(&job, item).matrix, thread);
    job.a = factors;
    job.out = stages->job->out;
    return stages->second(&job, item, thread);
}

/* LU, Cholesky and QR all finish a matrix one strip after another. A strip must first CATCH UP: it must undergo what
   the finished columns on its left do to the rest of the matrix. This describes one factorisation that is under way. */
typedef struct mg_progress {
    const mg_job *job;
    int64_t columns; /* of the matrix */
    double *memory;
    /* Applies the finished columns from `from` up to `to` to the strip from `first` up to `end`. */
    void (*catch_up)(const struct mg_progress *progress, int64_t first, int64_t end);
    /* Finishes a strip that has caught up. Returns 1 if the result cannot be trusted. */
    int (*finish)(const struct mg_progress *progress, int64_t first, int64_t end);
    int64_t from, to;
} mg_progress;

#define MG_GROUP_WIDTH (3 * MG_STRIP_WIDTH)
#define MG_LEAST_COLUMNS_TO_SHARE 128

MG_ROUTINE int mg_item_catch_up(const void *work, int64_t item, int thread) {
    const mg_progress *progress = work;
    const int64_t first = progress->to + item * MG_STRIP_WIDTH;
    progress->catch_up(progress, first, mg_min(first + MG_STRIP_WIDTH, mg_padded(progress->columns)));
    return 0;
}

/* Runs a factorisation, and returns 1 if it cannot be trusted. One thread finishes a group of strips. Then the later
   strips catch up with that group, which is most of the work, and which the threads can share. */
MG_ROUTINE int mg_factorise(mg_progress progress) {
    const int64_t size = mg_padded(progress.columns);
    for (progress.from = 0; progress.from < size; progress.from = progress.to) {
        const int64_t group_end = mg_min(progress.from + MG_GROUP_WIDTH, size);
        for (progress.to = progress.from; progress.to < group_end;) {
            const int64_t end = mg_min(progress.to + MG_STRIP_WIDTH, size);
            if (progress.to > progress.from) progress.catch_up(&progress, progress.to, end);
            if (progress.finish(&progress, progress.to, end)) return 1;
            progress.to = end;
        }
        const int64_t rest = size - group_end;
        mg_team team = mg_team_for_one_item(progress.job);
        if (rest < MG_LEAST_COLUMNS_TO_SHARE) team.threads = 1;
        if (rest) mg_share(team, mg_item_catch_up, &progress, (rest + MG_STRIP_WIDTH - 1) / MG_STRIP_WIDTH);
    }
    return 0;
}
