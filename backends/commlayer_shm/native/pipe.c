#include "pipe.h"

#include <string.h>

/* Copy at most to the next quarter of the ring, so that the sender and the receiver can copy at the same time. */
static uint32_t next_length(uint32_t position, uint32_t capacity, size_t bytes) {
    uint32_t room = capacity / 4 - position % (capacity / 4);
    return bytes < room ? (uint32_t)bytes : room;
}

static void advance(Counter *counter, uint32_t position) {
    atomic_store(&counter->value, position);
    counter_wake(counter);
}

bool pipe_write(Pipe *pipe, uint32_t capacity, const char *data, size_t bytes, const Waiter *waiter) {
    for (uint32_t position = atomic_load(&pipe->written.value), length; bytes; data += length, bytes -= length) {
        length = next_length(position, capacity, bytes);
        if (!counter_wait(&pipe->read, position + length - capacity, waiter)) return false;
        memcpy(pipe->ring + position % capacity, data, length);
        advance(&pipe->written, position += length);
    }
    return true;
}

bool pipe_read(Pipe *pipe, uint32_t capacity, char *data, size_t bytes, const Waiter *waiter) {
    for (uint32_t position = atomic_load(&pipe->read.value), length; bytes; data += length, bytes -= length) {
        length = next_length(position, capacity, bytes);
        if (!counter_wait(&pipe->written, position + length, waiter)) return false;
        memcpy(data, pipe->ring + position % capacity, length);
        advance(&pipe->read, position += length);
    }
    return true;
}
