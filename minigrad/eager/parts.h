/* How each of eager mode's kernels hands its work to the threads of compiler/cpu/pool.c. */
#include <stdint.h>

/* A function that does one part of a job. `thread` tells it whose scratch memory to use. */
typedef void mg_part(void *job, int part, int thread);

/* Calls `function` once for each part, on at most `threads` threads. `pool` is the address of the thread pool's
   function, or 0 to do all the parts on the calling thread. */
static void mg_share_out(mg_part *function, void *job, int64_t parts, int64_t pool, int64_t threads) {
    typedef void thread_pool(mg_part *, void *job, int parts, int threads);
    if (threads > parts) threads = parts;
    if (pool && threads > 1) ((thread_pool *)(intptr_t)pool)(function, job, (int)parts, (int)threads);
    else for (int part = 0; part < parts; part++) function(job, part, 0);
}
