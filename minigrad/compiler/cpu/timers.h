/* Timers for step.report(). emit.py includes this file only in a timed program, and compiler/timing.py reads them. */

/* For each kernel: its nanoseconds and its number of calls, summed over the threads. The last row is for
   mg_time_nothing. */
int64_t mg_times[MG_TIMERS + 1][2];

/* mg_now returns the time in nanoseconds. */
#ifdef _WIN32
/* These are declared by hand, since windows.h defines names that the kernels use too. */
int __stdcall QueryPerformanceCounter(int64_t *);
int __stdcall QueryPerformanceFrequency(int64_t *);

static int64_t mg_now(void) {
    int64_t ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return (int64_t)(1e9 * ticks / per_second);
}
#else
#include <time.h>

static int64_t mg_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}
#endif

/* Runs some statements, and adds their time to one row of mg_times. */
#define MG_TIMED(timer, ...)                                                           \
    {                                                                                  \
        const int64_t started = mg_now();                                              \
        __VA_ARGS__                                                                    \
        __atomic_fetch_add(&mg_times[timer][0], mg_now() - started, __ATOMIC_RELAXED); \
        __atomic_fetch_add(&mg_times[timer][1], 1, __ATOMIC_RELAXED);                  \
    }

/* Measures what a timer itself costs, so that this can be subtracted from the kernels' times. */
void mg_time_nothing(void) {
    for (int i = 0; i < 100; i++) MG_TIMED(MG_TIMERS, )
}
