/* Shares the rows of a Fourier transform among threads. fourier.py puts compiler/cpu/fourier.h in front of this file,
   and defines T as the element type. */

enum { PARTS = 16 };

/* An array of `blocks` times `rows` rows. `block` is the stride from one block to the next. */
typedef struct { int64_t address, block; mg_fourier_strides strides; } operand;

typedef struct {
    int64_t pool, threads, is_split, primitive, blocks, rows, tables, rooms, room_bytes;
    operand x, out;
} request;

typedef struct { const request *asked; const mg_fourier_plan *plan; T scale; } job;

static T *row_of(operand array, int64_t block, int64_t row) {
    return (T *)(intptr_t)array.address + block * array.block + row * array.strides.row;
}

static __typeof__(&TYPED(mg_fft)) const functions[2][3] = {
    {TYPED(mg_fft), TYPED(mg_rfft), TYPED(mg_irfft)},
    {TYPED(mg_split_fft), TYPED(mg_split_rfft), TYPED(mg_split_irfft)},
};

static void run_part(void *given, int part, int thread) {
    const job *work = given;
    const request *asked = work->asked;
    const int64_t most_rows = asked->is_split ? 1 : TYPED(MG_LANES); /* in a group, which one call transforms */
    const int64_t groups_per_block = (asked->rows + most_rows - 1) / most_rows;
    const int64_t groups = asked->blocks * groups_per_block;
    const T *tables = (const T *)(intptr_t)asked->tables;
    T *room = (T *)(intptr_t)(asked->rooms + thread * asked->room_bytes);
    for (int64_t group = groups * part / PARTS; group < groups * (part + 1) / PARTS; group++) {
        const int64_t block = group / groups_per_block, row = group % groups_per_block * most_rows;
        functions[asked->is_split][asked->primitive](
            work->plan, tables, mg_min(most_rows, asked->rows - row), row_of(asked->x, block, row), asked->x.strides,
            row_of(asked->out, block, row), asked->out.strides, work->scale, room);
    }
}

/* The entry point, which Python calls. */
void mg_transform_all(const request *asked, const mg_fourier_plan *plan, double scale) {
    job work = {asked, plan, (T)scale};
    mg_share_out(run_part, &work, PARTS, asked->pool, asked->threads);
}
