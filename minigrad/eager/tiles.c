/* Runs a kernel that was compiled for one tile over any number of rows. tiles.py calls mg_run_tiles.

   A row is a slice of an array along axis 0, and a tile is a fixed number of rows. The tiles are divided into parts,
   and each thread takes whole parts. For example, 100 rows with 32 rows in a tile make four tiles, of which the last
   has only 4 real rows. With two parts, part 0 gets tiles 0 and 1, and part 1 gets tiles 2 and 3.

   A total is an array to which every tile adds, such as the gradient of a weight. Each part has its own copy of it, and
   the copies are added up at the end. Which tiles a part gets depends only on the sizes, so the result is the same with
   any number of threads. */
#include <stdint.h>
#include <string.h>

/* The bits of an operand's `access`: what the kernel does with the array. */
enum { READ = 1, WRITTEN = 2 };

/* One array that the kernel uses. Every field has 64 bits, so that Python can fill in the job as a table of integers.
   All steps and sizes are in bytes. */
typedef struct {
    int64_t address;
    int64_t slot;      /* the array's index in the table of pointers that the kernel is given */
    int64_t tile_step; /* the distance from one tile's data to the next tile's; 0 if all tiles share the array */
    int64_t part_step; /* for a total, the distance from one part's copy to the next part's; 0 for any other array */
    int64_t access;    /* READ, WRITTEN or both for an array with rows, and 0 for any other array */
    int64_t row_bytes, row_step; /* the length of a row, and the distance from one row to the next */
    int64_t staging;             /* the offset in a thread's scratch memory that is reserved for a copy of one tile */
    int64_t staged_row_bytes;    /* the length of a row as the kernel expects it, which may be more than `row_bytes` */
    int64_t element_bytes;
    int64_t sum; /* for a total, the address at which to add up the parts' copies, or 0 to leave them apart */
} operand;

/* The arguments of one call. */
typedef struct {
    int64_t rows;           /* the number of rows in the whole input */
    int64_t scratch;        /* the address of the working memory of all the threads */
    int64_t parts, threads;
    int64_t pool;           /* the address of the thread pool's function, or 0 to run on the calling thread */
    int64_t clears_totals;  /* whether the totals are set to zero first */
    int64_t kernel;         /* the address of the compiled function for one tile */
    int64_t tile_rows;
    int64_t scratch_bytes;  /* the working memory of one thread, which starts with the kernel's temporary arrays */
    int64_t pointers;       /* the offset in that memory of the kernel's table of pointers */
    int64_t counters;       /* the offset in that memory of the kernel's loop counters */
    int64_t has_failed;     /* set to 1 if a run-time check in the kernel fails */
    int64_t unused_slot;    /* the slot of every array that the kernel never looks at */
    int64_t operand_count;
    operand operands[];
} job;

typedef int tile_kernel(void **memory, int resume);

/* Returns whether this tile of `x` must be staged, which means copied to scratch memory and padded there with zeros.
   The kernel expects a full tile, with rows of the full length and no gaps between them. */
static int is_staged(const job *work, const operand *x, int64_t rows) {
    return x->access && (rows < work->tile_rows || x->row_step != x->row_bytes || x->row_bytes != x->staged_row_bytes);
}

static void copy_rows(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t rows, int64_t bytes) {
    if (to_step == bytes && from_step == bytes) memcpy(to, from, rows * bytes);
    else for (int64_t row = 0; row < rows; row++) memcpy(to + row * to_step, from + row * from_step, bytes);
}

/* Runs the kernel on the tile that `memory` points at, and returns whether a run-time check has failed. */
static int run_to_the_end(const job *work, void **memory) {
    /* A negative status means that a long loop has paused. There is nothing to do in the pause, so resume at once. */
    int status = 0;
    do status = ((tile_kernel *)(intptr_t)work->kernel)(memory, status);
    while (status < 0);
    return status;
}

/* Points the kernel at one tile of each array, runs it, and copies the staged results to where they belong. */
static void run_tile(job *work, char *scratch, int64_t tile, int part, int is_first_tile) {
    void **memory = (void **)(scratch + work->pointers);
    const int64_t left = work->rows - tile * work->tile_rows;
    const int64_t rows = left < work->tile_rows ? left : work->tile_rows;
    const operand *const end = work->operands + work->operand_count;

    for (const operand *x = work->operands; x < end; x++) {
        char *tile_data = (char *)(intptr_t)x->address + tile * x->tile_step + part * x->part_step;
        if (is_staged(work, x, rows)) {
            char *copy = scratch + x->staging;
            if (x->access & READ) {
                /* Zero what the copy will not cover. The padding of short rows stays zero from tile to tile. */
                const int is_clean = x->row_bytes == x->staged_row_bytes || (x->access == READ && !is_first_tile);
                const int64_t filled = is_clean ? rows : 0;
                memset(copy + filled * x->staged_row_bytes, 0, (work->tile_rows - filled) * x->staged_row_bytes);
                copy_rows(copy, x->staged_row_bytes, tile_data, x->row_step, rows, x->row_bytes);
            }
            tile_data = copy;
        }
        memory[x->slot] = tile_data;
    }

    if (run_to_the_end(work, memory)) __atomic_store_n(&work->has_failed, 1, __ATOMIC_RELAXED);

    for (const operand *x = work->operands; x < end; x++) {
        char *tile_data = (char *)(intptr_t)x->address + tile * x->tile_step;
        if (x->access & WRITTEN && is_staged(work, x, rows))
            copy_rows(tile_data, x->row_step, scratch + x->staging, x->staged_row_bytes, rows, x->row_bytes);
    }
}

/* Runs the tiles of one part. The thread pool calls this function, and `given` is the job. */
static void run_part(void *given, int part, int thread) {
    job *work = given;
    char *scratch = (char *)(intptr_t)work->scratch + thread * work->scratch_bytes;
    void **memory = (void **)(scratch + work->pointers);
    /* Compiled code reserves the first three pointers. The kernel gets its temporary arrays and its counters there. */
    memory[0] = scratch, memory[1] = 0, memory[2] = scratch + work->counters;

    for (const operand *x = work->operands; work->clears_totals && x < work->operands + work->operand_count; x++)
        if (x->part_step) memset((char *)(intptr_t)x->address + part * x->part_step, 0, x->part_step);

    const int64_t tiles = (work->rows + work->tile_rows - 1) / work->tile_rows;
    const int64_t first = tiles * part / work->parts;
    for (int64_t tile = first; tile < tiles * (part + 1) / work->parts; tile++)
        run_tile(work, scratch, tile, part, tile == first);
}

/* Adds up the parts' copies of a total, for the elements from `start` to `end`. The order of the additions is fixed. */
#define ADD_UP(T)                                                                         \
    do {                                                                                  \
        const T *restrict entries = (const T *)(intptr_t)x->address;                      \
        T *restrict sum = (T *)(intptr_t)x->sum;                                          \
        for (int64_t i = start; i < end; i++) sum[i] = entries[i] + entries[size + i];    \
        for (int64_t other = 2; other < work->parts; other++)                             \
            for (int64_t i = start; i < end; i++) sum[i] += entries[other * size + i];    \
    } while (0)

/* Adds up one range of the elements of each total. Here `part` chooses the range, so that threads share the work. */
static void add_up_totals(void *given, int part, int thread) {
    const job *work = given;
    for (const operand *x = work->operands; x < work->operands + work->operand_count; x++) {
        if (!x->sum) continue;
        const int64_t size = x->part_step / x->element_bytes;
        const int64_t start = size * part / work->parts, end = size * (part + 1) / work->parts;
        if (x->element_bytes == sizeof(float)) ADD_UP(float);
        else ADD_UP(double);
    }
}

/* The entry point, which Python calls. Returns 1 if a run-time check in the kernel has failed, and otherwise 0. */
int mg_run_tiles(job *work) {
    mg_share_out(run_part, work, work->parts, work->pool, work->threads);
    int has_sums = 0;
    for (int64_t i = 0; i < work->operand_count; i++) has_sums |= work->operands[i].sum != 0;
    if (has_sums) mg_share_out(add_up_totals, work, work->parts, work->pool, work->threads);
    return (int)work->has_failed;
}
