/* Calls `mg_step` until `*done` reaches `count`, a call pauses or fails, or it is time to look for Ctrl-C. After each
   call, for every pair in `moves`, the pointer in that slot goes so many bytes further. */
#include <time.h>
static int64_t mg_tenths(void) {
#ifdef _WIN32 /* where this is the time on the wall, and not every C library has the other */
    return clock() / (CLOCKS_PER_SEC / 10);
#else
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (int64_t)now.tv_sec * 10 + now.tv_nsec / 100000000;
#endif
}
int mg_steps(void **memory, int resume, int64_t *done, int64_t count, const int64_t *moves, int pairs) {
    for (const int64_t start = mg_tenths();; resume = 0) {
        const int status = mg_step(memory, resume);
        if (status) return status;
        for (int i = 0; i < pairs; i++) memory[moves[2 * i]] = (char *)memory[moves[2 * i]] + moves[2 * i + 1];
        if (++*done == count || mg_tenths() != start) return 0;
    }
}
