/* Running many steps in a row without returning to Python. `CpuCall.repeat` in program.py calls mg_steps. */
#include <time.h>

/* Returns the reading of a clock that ticks ten times a second. */
static int64_t mg_tenths_of_a_second(void) {
#ifdef _WIN32 /* On Windows, clock() gives the elapsed time, and not every C library has timespec_get. */
    return clock() / (CLOCKS_PER_SEC / 10);
#else
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (int64_t)now.tv_sec * 10 + now.tv_nsec / 100000000;
#endif
}

/* Calls mg_step again and again, and counts the finished calls in `*done`. It returns 0 when that reaches `count`, or
   when the clock has ticked, so that Python can notice Ctrl-C. If a call fails a check, or pauses for Python to
   run an op, it returns that call's status. `resume` is 0, or the status of a paused call that is to carry on.

   `moves` holds pairs of a slot in `memory` and a number of bytes. After each call, the pointer in each of those slots
   moves on by its bytes, to the next row of a stacked input or result. */
int mg_steps(void **memory, int resume, int64_t *done, int64_t count, const int64_t *moves, int pairs) {
    for (const int64_t start = mg_tenths_of_a_second();; resume = 0) {
        const int status = mg_step(memory, resume);
        if (status) return status;
        for (int i = 0; i < pairs; i++) memory[moves[2 * i]] = (char *)memory[moves[2 * i]] + moves[2 * i + 1];
        if (++*done == count || mg_tenths_of_a_second() != start) return 0;
    }
}
