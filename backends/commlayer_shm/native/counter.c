#define _GNU_SOURCE
#include "counter.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* In nanoseconds. */
#define SPIN 100000
#define SPIN_ON_A_BUSY_CORE 5000
#define SLOW_YIELD 1000000
#define NAP 50000000

static _Thread_local int64_t core_is_busy_until;

static bool has_reached(uint32_t value, uint32_t goal) { return value - goal < UINT32_C(1) << 31; }

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Yielding lets a peer that shares this core catch up, far faster than sleeping would. But it gives any other program a
 * whole time slice, so after a slow yield this thread sleeps early for a while instead. */
static bool spin(Counter *counter, uint32_t goal) {
    for (int64_t start = 0;;) {
        for (int turn = 0; turn < 32; turn++) {
            if (has_reached(atomic_load_explicit(&counter->value, memory_order_acquire), goal)) return true;
            relax();
        }
        int64_t time = now();
        bool is_busy = time < core_is_busy_until;
        if (!start) start = time;
        if (time - start >= (is_busy ? SPIN_ON_A_BUSY_CORE : SPIN)) return false;
        if (is_busy) continue;
        sched_yield();
        if (now() - time > SLOW_YIELD) core_is_busy_until = now() + NAP;
    }
}

bool counter_wait(Counter *counter, uint32_t goal, const Waiter *waiter) {
    if (spin(counter, goal)) return true;
    for (;;) {
        /* Both sides write and then read in one total order, so either we see the new value or the waker sees us. */
        atomic_fetch_add(&counter->sleepers, 1);
        uint32_t seen = atomic_load(&counter->value);
        if (!has_reached(seen, goal))
            syscall(SYS_futex, &counter->value, FUTEX_WAIT, seen, &(struct timespec){0, NAP}, NULL, 0);
        atomic_fetch_sub(&counter->sleepers, 1);
        if (has_reached(atomic_load(&counter->value), goal)) return true;
        if (waiter->gives_up(waiter->context)) return false;
    }
}

void counter_wake(Counter *counter) {
    if (atomic_load(&counter->sleepers)) syscall(SYS_futex, &counter->value, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
