/* Running the independent iterations of a loop on several threads. independent_loops.py finds such loops.

   A WORKER takes the next few iterations that nobody has taken, runs them, and comes back for more. It has its own
   counters and its own copy of the body's temporaries. Its function can fail a check or pause for Python, and be
   resumed, just as mg_step can (see emit.py).

   Only the calling thread can return to Python. So it waits until every worker has finished or stopped, and then passes
   on the status of the worker that stopped in the earliest iteration. All the iterations before that one are complete.
   Python therefore sees the same errors and ops, in the same order, as it would with one thread. */

struct mg_worker;
typedef int mg_worker_function(void *const *memory, int resume, struct mg_worker *worker);

struct mg_worker {
    int64_t counters[MG_COUNTERS]; /* its own version of memory[2] */
    int64_t next, end;             /* the iterations that it has taken, but has not begun */
    int64_t cycles;                /* an estimate of its work since it last paused */
    int status;                    /* what its function last returned */
    int can_go_on;                 /* false if it has finished, has failed, or waits for Python to run an op */
    struct mg_team *team;
    char gap[128]; /* so that no two workers write to the same cache line */
};

/* The state of the loop that is running. It lies in memory[2], after the counters, so that it outlives a pause. */
struct mg_team {
    mg_worker_function *function;
    int size;       /* the number of workers */
    int depth;      /* the index of the loop's counter */
    int64_t length; /* the number of iterations */
    int64_t taken;  /* how many of them the workers have taken */
    char gap[128];
    struct mg_worker workers[MG_WORKERS];
};

_Static_assert(MG_COUNTERS * 8 + sizeof(struct mg_team) <= MG_ROOM * 8, "emit.py leaves too little room");
#define MG_TEAM ((struct mg_team *)(iteration + MG_COUNTERS))
/* The last counter holds the number of the worker. */
#define MG_WORKER iteration[MG_COUNTERS - 1]

/* Sets the worker's counter to its next iteration, or returns 0 if none is left. */
static inline int mg_take_iteration(struct mg_worker *worker) {
    struct mg_team *const team = worker->team;
    if (worker->next == worker->end) {
        /* Taking many iterations at once is quicker. Towards the end it takes fewer, so that all finish together. */
        const int64_t left = team->length - __atomic_load_n(&team->taken, __ATOMIC_RELAXED);
        if (left <= 0) return 0;
        const int64_t count = left / (4 * team->size) + 1;
        const int64_t first = __atomic_fetch_add(&team->taken, count, __ATOMIC_RELAXED);
        if (first >= team->length) return 0;
        worker->next = first;
        worker->end = mg_min(first + count, team->length);
    }
    worker->counters[team->depth] = worker->next++;
    return 1;
}

static void mg_start_workers(void *const *memory, mg_worker_function *function, int size, int depth, int64_t length) {
    struct mg_team *const team = MG_TEAM;
    team->function = function;
    team->size = size;
    team->depth = depth;
    team->length = length;
    team->taken = 0;
    for (int i = 0; i < size; i++) {
        struct mg_worker *const worker = &team->workers[i];
        *worker = (struct mg_worker){.can_go_on = 1, .team = team};
        memcpy(worker->counters, iteration, sizeof worker->counters); /* for the loops around this one */
        worker->counters[MG_COUNTERS - 1] = i;
    }
}

/* Lets the worker whose number is `part` run until it finishes or stops. */
static void mg_run_worker(void *const *memory, int part, int thread) {
    struct mg_worker *const worker = &MG_TEAM->workers[part];
    if (!worker->can_go_on) return;
    void *own_memory[MG_SLOTS];
    memcpy(own_memory, memory, sizeof own_memory);
    own_memory[1] = 0; /* the threads are all in use, so a kernel must not ask the pool for more */
    own_memory[2] = worker->counters;
    worker->can_go_on = 0;
    worker->status = worker->team->function(own_memory, worker->status, worker);
}

/* Runs the workers. Returns 0 if the loop is finished, and then adds their work to `*cycles`. Otherwise it returns the
   status for Python, and after a pause it must be called again. */
static int mg_run_workers(void *const *memory, int64_t *cycles) {
    struct mg_team *const team = MG_TEAM;
    mg_in_parts(mg_run_worker, memory, team->size, team->size);
    struct mg_worker *earliest = 0;
    for (struct mg_worker *worker = team->workers; worker < team->workers + team->size; worker++) {
        *cycles += worker->cycles;
        if (worker->status && (!earliest || worker->counters[team->depth] < earliest->counters[team->depth]))
            earliest = worker;
    }
    if (!earliest) return 0;
    /* Python finds the worker's values by these counters, and will have run its op before the next call. */
    memcpy(iteration, earliest->counters, sizeof earliest->counters);
    earliest->can_go_on = 1;
    return earliest->status;
}
