/* A number in shared memory that processes can wait for. */
#pragma once

#ifndef __linux__
#error "the shm backend needs Linux"
#endif

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* The value only grows, and wraps. Processors fetch cache lines in pairs, so it has 128 bytes to itself. */
typedef struct {
    _Alignas(128) _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
} Counter;

typedef struct {
    /* Called after a signal, and several times a second while the waiter sleeps. */
    bool (*gives_up)(void *context);
    void *context;
} Waiter;

/* Return true once the counter has reached `goal`, or false if the waiter gives up. */
bool counter_wait(Counter *counter, uint32_t goal, const Waiter *waiter);
/* Call this after a change that somebody may be waiting for. */
void counter_wake(Counter *counter);
