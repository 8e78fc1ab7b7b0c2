/* The thread pool that all the compiled code in a process shares. It needs only pthreads, or the threads of Windows.
   threads.py loads it, and generated code calls mg_run_parts.

   A job is a function, the region, that has to be called once for each of its parts. Each thread starts on its own
   share of the parts, and then helps with the others' shares. With 8 parts and 2 threads, the caller starts on parts 0
   to 3 and a worker on parts 4 to 7. If the worker has begun only part 4 when the caller is done, the caller takes part
   5. So a worker that is asleep, is on a slower core, or has lost its core to another program, causes little delay.
   Which thread runs a part makes no difference to the result.

   Waking a sleeping thread is slow compared with a small job. So an idle worker first spins for a while, watching for
   the next job, and only then goes to sleep. */
#include <stdatomic.h>
#include <stdint.h>

#define MAX_THREADS 64
/* How long an idle worker spins. It is longer than Python takes between two steps, but too short for anyone to mind. */
#define SPIN_NANOSECONDS 1000000
#define STACK_BYTES (4 << 20)

static void worker_loop(void *worker);
static void forget_workers(void);

/* Both branches below provide the same few things:
   - a `sleeper`, which is a lock and a condition variable for one thread to sleep on;
   - yield_core, which lets another thread have this core;
   - now, which returns the time in nanoseconds;
   - start_thread, which returns whether it could start a thread that runs worker_loop. */
#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef struct { SRWLOCK lock; CONDITION_VARIABLE wake; } sleeper;
static void init_sleeper(sleeper *s) { InitializeSRWLock(&s->lock), InitializeConditionVariable(&s->wake); }
static void lock(sleeper *s) { AcquireSRWLockExclusive(&s->lock); }
static void unlock(sleeper *s) { ReleaseSRWLockExclusive(&s->lock); }
static void sleep_until_woken(sleeper *s) { SleepConditionVariableSRW(&s->wake, &s->lock, INFINITE, 0); }
static void wake(sleeper *s) { WakeConditionVariable(&s->wake); }
static void yield_core(void) { SwitchToThread(); }

static int64_t now(void) {
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&per_second);
    return (int64_t)(1e9 * ticks.QuadPart / per_second.QuadPart);
}

static DWORD WINAPI thread_main(void *worker) {
    worker_loop(worker);
    return 0;
}

static int start_thread(void *worker) {
    const HANDLE thread = CreateThread(0, STACK_BYTES, thread_main, worker, STACK_SIZE_PARAM_IS_A_RESERVATION, 0);
    return thread && (CloseHandle(thread), 1);
}
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

typedef struct { pthread_mutex_t lock; pthread_cond_t wake; } sleeper;
static void init_sleeper(sleeper *s) { pthread_mutex_init(&s->lock, 0), pthread_cond_init(&s->wake, 0); }
static void lock(sleeper *s) { pthread_mutex_lock(&s->lock); }
static void unlock(sleeper *s) { pthread_mutex_unlock(&s->lock); }
static void sleep_until_woken(sleeper *s) { pthread_cond_wait(&s->wake, &s->lock); }
static void wake(sleeper *s) { pthread_cond_signal(&s->wake); }
#ifdef __APPLE__
/* On macOS, sched_yield lowers the thread's priority for some milliseconds, which is longer than most steps take. */
static void yield_core(void) {}
#else
static void yield_core(void) { sched_yield(); }
#endif

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void *thread_main(void *worker) {
    worker_loop(worker);
    return 0;
}

static int start_thread(void *worker) {
    pthread_attr_t settings;
    pthread_attr_init(&settings);
    pthread_attr_setstacksize(&settings, STACK_BYTES);
    pthread_attr_setdetachstate(&settings, PTHREAD_CREATE_DETACHED);
    /* The new thread inherits a mask that blocks every signal, so that Ctrl-C goes to one of Python's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const int failed = pthread_create(&thread, &settings, thread_main, worker);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    pthread_attr_destroy(&settings);
    return !failed;
}

__attribute__((constructor)) static void register_fork_handler(void) { pthread_atfork(0, 0, forget_workers); }
#endif

typedef void mg_region(void *const *memory, int part, int thread);

/* The states of a worker. The caller sets POSTED to offer a job. The worker accepts it by changing that to RUNNING, and
   goes back to IDLE when no parts are left. If the job is finished first, the caller withdraws the offer. */
enum { IDLE, POSTED, RUNNING };

static struct worker {
    _Alignas(128) atomic_int state; /* aligned so that no two workers share a cache line */
    atomic_int is_asleep;
    atomic_int next_part; /* the next part of this worker's share that no thread has taken */
    int end;              /* the share stops before this part */
    sleeper sleeper;
} workers[MAX_THREADS];
static struct { mg_region *region; void *const *memory; int threads; } job;
static int thread_count = 1; /* the threads so far, of which the caller is number 0 */
static atomic_flag is_busy = ATOMIC_FLAG_INIT; /* set while a job is running */

/* Waits for a moment, inside a loop that spins. Once in 128 spins it yields the core instead, and then returns 1. */
static int pause_or_yield(unsigned spins) {
    if (spins % 128 == 0) {
        yield_core();
        return 1;
    }
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    return 0;
}

/* Spins until a job is posted, or sleeps if that takes too long. It may also return with no job. */
static void wait_for_work(struct worker *self) {
    const int64_t deadline = now() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; self->state != POSTED; spins++) {
        if (!pause_or_yield(spins) || now() < deadline) continue;
        lock(&self->sleeper);
        self->is_asleep = 1;
        if (self->state != POSTED) sleep_until_woken(&self->sleeper);
        self->is_asleep = 0;
        unlock(&self->sleeper);
        return;
    }
}

/* Atomically changes the worker's state from POSTED to `next`, and returns whether the state was POSTED. */
static int claim_if_posted(struct worker *worker, int next) {
    int expected = POSTED;
    return atomic_compare_exchange_strong(&worker->state, &expected, next);
}

/* Runs the parts of this thread's own share, and then whatever is left of each other thread's share. */
static void run_parts(int thread) {
    for (int i = 0; i < job.threads; i++) {
        struct worker *owner = &workers[(thread + i) % job.threads];
        for (int part; (part = owner->next_part++) < owner->end;) job.region(job.memory, part, thread);
    }
}

static void worker_loop(void *worker) {
    for (struct worker *self = worker;;) {
        wait_for_work(self);
        if (!claim_if_posted(self, RUNNING)) continue;
        run_parts((int)(self - workers));
        self->state = IDLE;
    }
}

static int start_worker(struct worker *worker) {
    worker->state = IDLE;
    worker->is_asleep = 0;
    init_sleeper(&worker->sleeper);
    return start_thread(worker);
}

/* Runs in the child after a fork. The child has none of the parent's threads, so it must start its own. */
static void forget_workers(void) {
    thread_count = 1;
    atomic_flag_clear(&is_busy);
}

/* Runs every part of the region on up to `wanted` threads, counting the caller, and returns when all are done. */
void mg_run_parts(mg_region *region, void *const *memory, int parts, int wanted) {
    if (atomic_flag_test_and_set(&is_busy)) { /* another Python thread is using the workers, so do it all here */
        for (int part = 0; part < parts; part++) region(memory, part, 0);
        return;
    }
    while (thread_count < wanted && thread_count < MAX_THREADS && start_worker(&workers[thread_count]))
        thread_count++;
    job.region = region;
    job.memory = memory;
    job.threads = wanted < thread_count ? wanted : thread_count;
    for (int i = 0; i < job.threads; i++) {
        workers[i].end = (int)((int64_t)parts * (i + 1) / job.threads);
        workers[i].next_part = i ? workers[i - 1].end : 0;
    }
    struct worker *const last = workers + job.threads - 1;
    for (struct worker *worker = workers + 1; worker <= last; worker++) {
        worker->state = POSTED;
        if (worker->is_asleep) {
            lock(&worker->sleeper);
            wake(&worker->sleeper);
            unlock(&worker->sleeper);
        }
    }
    run_parts(0);
    /* Every part has been taken. Withdraw the job from the workers that have not begun, and wait for the others. */
    for (struct worker *worker = workers + 1; worker <= last; worker++) {
        claim_if_posted(worker, IDLE);
        for (unsigned spins = 1; worker->state != IDLE; spins++) pause_or_yield(spins);
    }
    atomic_flag_clear(&is_busy);
}
