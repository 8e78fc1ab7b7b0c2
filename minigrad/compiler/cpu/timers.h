/* For step.report(): each kernel's nanoseconds and calls, summed over the threads. The last pair times nothing. */
int64_t mg_times[MG_TIMERS + 1][2];

#ifdef _WIN32 /* declared here, since windows.h takes names that the kernels use */
int __stdcall QueryPerformanceCounter(int64_t *);
int __stdcall QueryPerformanceFrequency(int64_t *);

static int64_t mg_now(void) {
    int64_t ticks, per_second;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&per_second);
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

#define MG_TIMED(timer, ...)                                                           \
    {                                                                                  \
        const int64_t started = mg_now();                                              \
        __VA_ARGS__                                                                    \
        __atomic_fetch_add(&mg_times[timer][0], mg_now() - started, __ATOMIC_RELAXED); \
        __atomic_fetch_add(&mg_times[timer][1], 1, __ATOMIC_RELAXED);                  \
    }

void mg_time_nothing(void) {
    for (int i = 0; i < 100; i++) MG_TIMED(MG_TIMERS, )
}
