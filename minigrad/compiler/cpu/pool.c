/* The threads that all compiled steps of a process share. It needs only pthreads.

   Each thread starts on its own share of a region's parts, and then helps with the others'. So a
   worker that is asleep, on a slower core, or has lost its core to another job, delays little.
   Which thread runs a part makes no difference to the result. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#define MOST_THREADS 64
#define SPIN_NANOSECONDS 1000000 /* longer than the Python between two steps, shorter than anyone would mind */

typedef void mg_region(void *const *memory, int part, int thread);
enum { IDLE, POSTED, RUNNING };

static struct worker {
    _Alignas(128) atomic_int state;
    atomic_int is_asleep;
    atomic_int next_part; /* of its share, which stops before `end` */
    int end;
    pthread_mutex_t lock;
    pthread_cond_t wake;
} workers[MOST_THREADS];
static struct { mg_region *region; void *const *memory; int threads; } job;
static int threads = 1; /* the caller counts as number 0 */
static atomic_flag is_busy = ATOMIC_FLAG_INIT;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Spins briefly; then offers the core to whoever else wants it, and says that it has. */
static int pause_or_yield(unsigned turn) {
    if (turn % 128 == 0) return sched_yield(), 1;
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    return 0;
}

static void wait_for_work(struct worker *self) {
    const int64_t deadline = now() + SPIN_NANOSECONDS;
    for (unsigned turn = 1; self->state != POSTED; turn++) {
        if (!pause_or_yield(turn) || now() < deadline) continue;
        pthread_mutex_lock(&self->lock);
        self->is_asleep = 1;
        if (self->state != POSTED) pthread_cond_wait(&self->wake, &self->lock);
        self->is_asleep = 0;
        pthread_mutex_unlock(&self->lock);
        return;
    }
}

static int claim(struct worker *worker, int next) {
    int expected = POSTED;
    return atomic_compare_exchange_strong(&worker->state, &expected, next);
}

static void run_parts(int thread) {
    for (int turn = 0; turn < job.threads; turn++) {
        struct worker *owner = &workers[(thread + turn) % job.threads];
        for (int part; (part = owner->next_part++) < owner->end;) job.region(job.memory, part, thread);
    }
}

static void *work(void *argument) {
    for (struct worker *self = argument;;) {
        wait_for_work(self);
        if (!claim(self, RUNNING)) continue;
        run_parts((int)(self - workers));
        self->state = IDLE;
    }
    return 0;
}

static int start_worker(struct worker *worker) {
    worker->state = IDLE, worker->is_asleep = 0;
    pthread_mutex_init(&worker->lock, 0);
    pthread_cond_init(&worker->wake, 0);
    pthread_attr_t settings;
    pthread_attr_init(&settings);
    pthread_attr_setstacksize(&settings, 4 << 20);
    pthread_attr_setdetachstate(&settings, PTHREAD_CREATE_DETACHED);
    sigset_t all, before; /* Ctrl-C is for Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const int failed = pthread_create(&thread, &settings, work, worker);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    pthread_attr_destroy(&settings);
    return !failed;
}

/* A forked child has none of the threads, so it starts its own. */
static void forget_workers(void) {
    threads = 1;
    atomic_flag_clear(&is_busy);
}

__attribute__((constructor)) static void set_up(void) { pthread_atfork(0, 0, forget_workers); }

void mg_run_parts(mg_region *region, void *const *memory, int parts, int wanted) {
    if (atomic_flag_test_and_set(&is_busy)) { /* another Python thread has the workers */
        for (int part = 0; part < parts; part++) region(memory, part, 0);
        return;
    }
    while (threads < wanted && threads < MOST_THREADS && start_worker(&workers[threads])) threads++;
    job.region = region, job.memory = memory, job.threads = wanted < threads ? wanted : threads;
    for (int i = 0; i < job.threads; i++) {
        workers[i].end = (int)((int64_t)parts * (i + 1) / job.threads);
        workers[i].next_part = i ? workers[i - 1].end : 0;
    }
    struct worker *const last = workers + job.threads - 1;
    for (struct worker *worker = workers + 1; worker <= last; worker++) {
        worker->state = POSTED;
        if (worker->is_asleep) {
            pthread_mutex_lock(&worker->lock);
            pthread_cond_signal(&worker->wake);
            pthread_mutex_unlock(&worker->lock);
        }
    }
    run_parts(0);
    for (struct worker *worker = workers + 1; worker <= last; worker++) {
        claim(worker, IDLE); /* it need not start any more */
        for (unsigned turn = 1; worker->state != IDLE; turn++) pause_or_yield(turn);
    }
    atomic_flag_clear(&is_busy);
}
