/* A stream of bytes from one rank to another, through a ring in shared memory. It shares nothing with collectives. */
#pragma once

#include <stddef.h>

#include "counter.h"

typedef struct {
    Counter written, read;
    char ring[];
} Pipe;

/* `capacity` is the ring's size, a power of two from 128. These return false if the waiter gives up. */
bool pipe_write(Pipe *pipe, uint32_t capacity, const char *data, size_t bytes, const Waiter *waiter);
bool pipe_read(Pipe *pipe, uint32_t capacity, char *data, size_t bytes, const Waiter *waiter);
