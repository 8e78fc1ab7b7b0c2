/* Gathers and scatters on large arrays. indexed.py calls them. This file is compiled after strided.c, and uses its
   routes to read index arrays of any strides.

   The indices apply to the leading axes of a table. Each position in the index arrays so picks one row, which is what
   lies along the table's other axes. The indices have already been checked to be in range. */

enum { POSITIONS_AT_ONCE = 1024 };

typedef struct {
    int64_t pool, threads;
    int64_t table, rows;               /* the table, and the dense array of all the rows that the indices pick */
    int64_t table_bytes, element_bytes; /* the size of an element of each. A scatter may add floats up in doubles. */
    int64_t is_float, count, indices[];
} indexed_arguments;

typedef struct {
    const array *table;
    char *rows;
    int64_t positions, row_size, element_bytes, count;
    int parts;
    route indices[MOST_ARRAYS];
    route row; /* from the table's first row to the first of `rows` */
} indexed_job;

static void plan_indexed(indexed_job *work, const indexed_arguments *call) {
    const array *table = (const array *)(intptr_t)call->table, *rows = (const array *)(intptr_t)call->rows;
    const int count = (int)call->count;
    for (int i = 0; i < count; i++) {
        const array *index = (const array *)(intptr_t)call->indices[i];
        plan_route(&work->indices[i], index, index, sizeof(int64_t), 1);
        work->positions = size_of(index);
    }
    const array row = {table->data, table->ndim - count, table->shape + count, table->strides + count};
    plan_route(&work->row, &row, &row, call->element_bytes, 1);
    work->table = table, work->rows = rows->data, work->count = count;
    work->row_size = size_of(&row), work->element_bytes = call->element_bytes;
}

/* Finds how many bytes into the table the rows lie that `count` positions pick, from the position `start` on. */
static void find_offsets(const indexed_job *work, int64_t start, int64_t count, int64_t *restrict offsets) {
    int64_t index[POSITIONS_AT_ONCE];
    memset(offsets, 0, count * sizeof(int64_t));
    for (int axis = 0; axis < work->count; axis++) {
        const int64_t size = work->table->shape[axis], stride = work->table->strides[axis];
        copy_range(&work->indices[axis], (intptr_t)index - start * 8, start, start + count);
        for (int64_t i = 0; i < count; i++) offsets[i] += (index[i] < 0 ? index[i] + size : index[i]) * stride;
    }
}

static void gather_part(void *given, int part, int thread) {
    const indexed_job *work = given;
    const int64_t bytes = work->element_bytes, row_bytes = work->row_size * bytes;
    const int64_t end = work->positions * (part + 1) / work->parts;
    const char *table = work->table->data;
    int64_t offsets[POSITIONS_AT_ONCE];
    route row = work->row;
    const int is_one_line = row.ndim == 2 && row.axes[1].size == 1;
    for (int64_t start = work->positions * part / work->parts; start < end; start += POSITIONS_AT_ONCE) {
        const int64_t count = smaller(POSITIONS_AT_ONCE, end - start);
        char *out = work->rows + start * row_bytes;
        find_offsets(work, start, count, offsets);
        if (work->row_size == 1 && bytes == 4)
            for (int64_t i = 0; i < count; i++) memcpy(out + 4 * i, table + offsets[i], 4);
        else if (work->row_size == 1 && bytes == 8)
            for (int64_t i = 0; i < count; i++) memcpy(out + 8 * i, table + offsets[i], 8);
        else
            for (int64_t i = 0; i < count; i++) {
                row.from = (intptr_t)table + offsets[i];
                if (is_one_line) copy_line(&row, 0, (intptr_t)out + i * row_bytes, row.from, work->row_size);
                else copy_range(&row, (intptr_t)out + i * row_bytes, 0, work->row_size);
            }
    }
}

/* Does `rows[...] = table[indices]`. */
void mg_gather(const indexed_arguments *call) {
    indexed_job work;
    plan_indexed(&work, call);
    work.parts = (int)smaller(count_parts(work.positions * work.row_size), work.positions);
    mg_share_out(gather_part, &work, work.parts, call->pool, call->threads);
}

#define ADD_ROWS(TOTAL, T)                                                             \
    for (int64_t i = 0; i < count; i++) {                                              \
        TOTAL *restrict totals = (TOTAL *)(work.table->data + offsets[i]);             \
        const T *restrict terms = (const T *)work.rows + (start + i) * work.row_size;  \
        if (work.row_size == 1) *totals += *terms;                                     \
        else for (int64_t k = 0; k < work.row_size; k++) totals[k] += terms[k];        \
    }

/* Does `table[indices] += rows`, for a dense table of floats or of 64-bit integers. An index may repeat, so one thread
   does all the work, in order. */
void mg_scatter_add(const indexed_arguments *call) {
    indexed_job work;
    plan_indexed(&work, call);
    int64_t offsets[POSITIONS_AT_ONCE];
    for (int64_t start = 0; start < work.positions; start += POSITIONS_AT_ONCE) {
        const int64_t count = smaller(POSITIONS_AT_ONCE, work.positions - start);
        find_offsets(&work, start, count, offsets);
        if (!call->is_float) ADD_ROWS(uint64_t, uint64_t)
        else if (call->element_bytes == 8) ADD_ROWS(double, double)
        else if (call->table_bytes == 8) ADD_ROWS(double, float)
        else ADD_ROWS(float, float)
    }
}
