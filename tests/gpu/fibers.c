/* Runs the threads of one block one at a time, each on a stack of its own, so that they can wait for each other.
   A warp goes as far as it can before the next starts, so a missing barrier shows as a wrong number. */
#define _XOPEN_SOURCE 700 /* macOS declares ucontext only with this */
#undef _FORTIFY_SOURCE    /* its longjmp refuses to change stacks */
#include <setjmp.h>
#include <ucontext.h>

enum { MOST = 1024, WARP = 32, STACK = 1 << 16 };
enum { READY, AT_SHUFFLE, AT_BARRIER, DONE };

static struct { jmp_buf place; int state; } fibers[MOST];
static _Alignas(16) char stacks[MOST][STACK];
static jmp_buf scheduler;
static void **arguments;
static void (*kernel)(void **);
static int running, started;

/* _setjmp and _longjmp make no system call, unlike swapcontext. */
void fiber_wait(int state) {
    fibers[running].state = state;
    if (!_setjmp(fibers[running].place)) _longjmp(scheduler, 1);
}

static void serve(void) {
    for (;;) kernel(arguments), fiber_wait(DONE);
}

static __attribute__((noinline)) void resume(int thread) {
    static ucontext_t first;
    running = thread;
    if (_setjmp(scheduler)) return;
    if (thread < started) _longjmp(fibers[thread].place, 1);
    started++, getcontext(&first);
    first.uc_stack.ss_sp = stacks[thread], first.uc_stack.ss_size = STACK - 64 * (thread % 64);
    makecontext(&first, serve, 0), setcontext(&first);
}

/* Returns 1 if some threads wait where others never come. */
int run_block(void (*function)(void **), void **given, int threads, unsigned *thread_index) {
    kernel = function, arguments = given;
    do {
        for (int first = 0; first < threads; first += WARP) {
            do {
                for (int t = first; t < first + WARP && t < threads; t++) {
                    *thread_index = t, resume(t);
                    if (fibers[t].state != fibers[first].state) return started = 0, 1;
                }
            } while (fibers[first].state == AT_SHUFFLE);
            if (fibers[first].state != fibers[0].state) return started = 0, 1;
        }
    } while (fibers[0].state != DONE);
    return 0;
}
