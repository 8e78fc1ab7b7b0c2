/* The threads that all compiled steps of a process share. It needs only pthreads, or Windows's own.

   Each thread starts on its own share of a region's parts, and then helps with the others'. So a
   worker that is asleep, on a slower core, or has lost its core to another job, delays little.
   Which thread runs a part makes no difference to the result. */
#include <stdatomic.h>
#include <stdint.h>

#define MOST_THREADS 64
#define SPIN_NANOSECONDS 1000000 /* longer than the Python between two steps, shorter than anyone would mind */
#define STACK_BYTES (4 << 20)

static void work(void *worker);
static void forget_workers(void);

/* The same few things from either system. A bed is a lock and a condition to sleep on. */
#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef struct { SRWLOCK lock; CONDITION_VARIABLE wake; } bed;
static void make_bed(bed *b) { InitializeSRWLock(&b->lock), InitializeConditionVariable(&b->wake); }
static void lock(bed *b) { AcquireSRWLockExclusive(&b->lock); }
static void unlock(bed *b) { ReleaseSRWLockExclusive(&b->lock); }
static void sleep_in(bed *b) { SleepConditionVariableSRW(&b->wake, &b->lock, INFINITE, 0); }
static void wake(bed *b) { WakeConditionVariable(&b->wake); }
static void offer_core(void) { SwitchToThread(); }

static int64_t now(void) {
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&per_second);
    return (int64_t)(1e9 * ticks.QuadPart / per_second.QuadPart);
}

static DWORD WINAPI thread_main(void *worker) { return work(worker), 0; }

static int start_thread(void *worker) {
    const HANDLE thread = CreateThread(0, STACK_BYTES, thread_main, worker, STACK_SIZE_PARAM_IS_A_RESERVATION, 0);
    return thread && (CloseHandle(thread), 1);
}
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

typedef struct { pthread_mutex_t lock; pthread_cond_t wake; } bed;
static void make_bed(bed *b) { pthread_mutex_init(&b->lock, 0), pthread_cond_init(&b->wake, 0); }
static void lock(bed *b) { pthread_mutex_lock(&b->lock); }
static void unlock(bed *b) { pthread_mutex_unlock(&b->lock); }
static void sleep_in(bed *b) { pthread_cond_wait(&b->wake, &b->lock); }
static void wake(bed *b) { pthread_cond_signal(&b->wake); }
#ifdef __APPLE__
/* There sched_yield lowers the thread's priority for some milliseconds, which is longer than most steps take. */
static void offer_core(void) {}
#else
static void offer_core(void) { sched_yield(); }
#endif

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void *thread_main(void *worker) { return work(worker), (void *)0; }

static int start_thread(void *worker) {
    pthread_attr_t settings;
    pthread_attr_init(&settings);
    pthread_attr_setstacksize(&settings, STACK_BYTES);
    pthread_attr_setdetachstate(&settings, PTHREAD_CREATE_DETACHED);
    sigset_t all, before; /* Ctrl-C is for Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const int failed = pthread_create(&thread, &settings, thread_main, worker);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    pthread_attr_destroy(&settings);
    return !failed;
}

__attribute__((constructor)) static void set_up(void) { pthread_atfork(0, 0, forget_workers); }
#endif

typedef void mg_region(void *const *memory, int part, int thread);
enum { IDLE, POSTED, RUNNING };

static struct worker {
    _Alignas(128) atomic_int state;
    atomic_int is_asleep;
    atomic_int next_part; /* of its share, which stops before `end` */
    int end;
    bed bed;
} workers[MOST_THREADS];
static struct { mg_region *region; void *const *memory; int threads; } job;
static int threads = 1; /* the caller counts as number 0 */
static atomic_flag is_busy = ATOMIC_FLAG_INIT;

/* Spins briefly; then offers the core to whoever else wants it, and says that it has. */
static int pause_or_yield(unsigned turn) {
    if (turn % 128 == 0) return offer_core(), 1;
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
        lock(&self->bed);
        self->is_asleep = 1;
        if (self->state != POSTED) sleep_in(&self->bed);
        self->is_asleep = 0;
        unlock(&self->bed);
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

static void work(void *worker) {
    for (struct worker *self = worker;;) {
        wait_for_work(self);
        if (!claim(self, RUNNING)) continue;
        run_parts((int)(self - workers));
        self->state = IDLE;
    }
}

static int start_worker(struct worker *worker) {
    worker->state = IDLE, worker->is_asleep = 0;
    make_bed(&worker->bed);
    return start_thread(worker);
}

/* A forked child has none of the threads, so it starts its own. */
static void forget_workers(void) {
    threads = 1;
    atomic_flag_clear(&is_busy);
}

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
        if (worker->is_asleep) lock(&worker->bed), wake(&worker->bed), unlock(&worker->bed);
    }
    run_parts(0);
    for (struct worker *worker = workers + 1; worker <= last; worker++) {
        claim(worker, IDLE); /* it need not start any more */
        for (unsigned turn = 1; worker->state != IDLE; turn++) pause_or_yield(turn);
    }
    atomic_flag_clear(&is_busy);
}
