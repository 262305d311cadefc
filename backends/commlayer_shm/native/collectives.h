/* Collectives in steps: each rank fills a slot, all meet, and each reads the others' slots.
 *
 * A rank has two slots and uses them in turn. So it can fill the next while its peers still read the last, and a slot
 * is free again once the ranks have met one more time. Slots are small enough to stay in cache.
 *
 * A call's first step also carries its signature. Every rank reads all of them before it writes to its tensors, so
 * either all go on, or all return DIFFERENT and are still in step.
 */
#pragma once

#include "counter.h"
#include "kernels.h"

#define MAX_RANKS 256
#define EVERY_RANK (-1)

typedef enum { DONE, DIFFERENT, UNBALANCED, GAVE_UP } Outcome;

typedef struct {
    int rank, size;
    /* At least 64 for each rank, and a multiple of 128. */
    size_t slot_bytes;
    /* `team_bytes` of zeros at first, at the same alignment as a Counter. */
    char *shared;
    /* How often this rank has met the others. */
    uint32_t step;
} Team;

typedef struct {
    Team *team;
    const Waiter *waiter;
    uint64_t signature;
} Call;

size_t team_bytes(int size, size_t slot_bytes);

Outcome broadcast(Call call, char *t, size_t bytes, int src);
/* `dst` may be EVERY_RANK. */
Outcome reduce(Call call, Reduction how, char *t, size_t bytes, int dst);
/* These take a number of bytes for each rank. all_to_all returns UNBALANCED if the ranks' counts do not match. */
Outcome all_gather(Call call, char *out, const char *t, const size_t *bytes);
Outcome reduce_scatter(Call call, Reduction how, char *out, const char *t, const size_t *bytes);
Outcome all_to_all(Call call, char *out, const char *t, const size_t *received, const size_t *sent);
