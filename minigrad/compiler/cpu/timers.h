/* For step.report(): each kernel's nanoseconds and calls, summed over the threads. The last pair times nothing. */
#include <time.h>

int64_t mg_times[MG_TIMERS + 1][2];

static int64_t mg_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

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
