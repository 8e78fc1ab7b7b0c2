/* The threads that all compiled steps of a process share. It needs only pthreads.

   The caller posts one part of a region to each worker, runs part 0, and then takes back every part
   that no worker has started. So a worker that is asleep, or has lost its core to another job,
   delays nothing. Which thread runs a part makes no difference to the result. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#define MOST_THREADS 64
#define SPIN_NANOSECONDS 1000000 /* longer than the Python between two steps, shorter than anyone would mind */

typedef void mg_region(void *const *memory, int part);
enum { IDLE, POSTED, RUNNING };

static struct worker {
    _Alignas(128) atomic_int state;
    atomic_int is_asleep;
    mg_region *region;
    void *const *memory;
    pthread_mutex_t lock;
    pthread_cond_t wake;
} workers[MOST_THREADS];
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

static void *work(void *argument) {
    for (struct worker *self = argument;;) {
        wait_for_work(self);
        if (!claim(self, RUNNING)) continue;
        self->region(self->memory, (int)(self - workers));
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

void mg_run_parts(mg_region *region, void *const *memory, int parts) {
    if (atomic_flag_test_and_set(&is_busy)) { /* another Python thread has the workers */
        for (int part = 0; part < parts; part++) region(memory, part);
        return;
    }
    while (threads < parts && threads < MOST_THREADS && start_worker(&workers[threads])) threads++;
    const int posted = parts < threads ? parts : threads;
    for (struct worker *worker = workers + 1; worker < workers + posted; worker++) {
        worker->region = region, worker->memory = memory;
        worker->state = POSTED;
        if (worker->is_asleep) {
            pthread_mutex_lock(&worker->lock);
            pthread_cond_signal(&worker->wake);
            pthread_mutex_unlock(&worker->lock);
        }
    }
    region(memory, 0);
    for (int part = 1; part < parts; part++)
        if (part >= posted || claim(&workers[part], IDLE)) region(memory, part);
    for (int part = 1; part < posted; part++)
        for (unsigned turn = 1; workers[part].state != IDLE; turn++) pause_or_yield(turn);
    atomic_flag_clear(&is_busy);
}
