#include "collectives.h"

#include <string.h>

#define HEADER_BYTES 128
/* Above this size, the ranks divide a reduction among them, at the cost of one more step. */
#define UNDIVIDED_BYTES 4096

/* The header before a slot. It is written in a call's first step only. */
typedef struct {
    uint64_t signature;
    /* These two are for all_to_all, where no rank knows all the counts. The ranks' balances add up to 0. */
    uint64_t balance, longest;
} Header;

size_t team_bytes(int size, size_t slot_bytes) {
    return sizeof(Counter) + 2 * (size_t)size * (HEADER_BYTES + slot_bytes);
}

static char *slot_at(const Team *team, int rank, uint32_t step) {
    size_t index = 2 * (size_t)rank + step % 2;
    return team->shared + sizeof(Counter) + index * (HEADER_BYTES + team->slot_bytes) + HEADER_BYTES;
}

/* The slot that this rank fills for the next step, and the slot that a rank filled for the last one. */
static char *outbox(const Team *team) { return slot_at(team, team->rank, team->step); }
static char *inbox(const Team *team, int rank) { return slot_at(team, rank, team->step - 1); }

/* If each rank receives different data, a slot is cut into one piece for each rank. */
static size_t piece_bytes(const Team *team) { return team->slot_bytes / (size_t)team->size / 64 * 64; }

/* How many of `total` bytes lie in the window of `width` that starts `at`. */
static size_t within(size_t total, size_t at, size_t width) {
    return total <= at ? 0 : total - at < width ? total - at : width;
}

/* An empty tensor's address is NULL, which not even an empty copy may use. */
static void put(char *slot, const char *t, size_t at, size_t bytes) {
    if (bytes) memcpy(slot, t + at, bytes);
}

static void take(char *t, size_t at, const char *slot, size_t bytes) {
    if (bytes) memcpy(t + at, slot, bytes);
}

static uint64_t mixed(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    hash = (hash ^ hash >> 32) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 29;
}

/* End a step. The first step also fills `agreed`, with the maximum of the ranks' `longest`. */
static Outcome meet(Call call, Header *agreed) {
    Team *team = call.team;
    Counter *arrivals = (Counter *)team->shared;
    if (agreed) *(Header *)(outbox(team) - HEADER_BYTES) = *agreed;
    uint32_t everyone = ++team->step * (uint32_t)team->size;
    if (atomic_fetch_add(&arrivals->value, 1) + 1 == everyone)
        counter_wake(arrivals);
    else if (!counter_wait(arrivals, everyone, call.waiter))
        return GAVE_UP;
    if (!agreed) return DONE;
    for (int rank = 0; rank < team->size; rank++) {
        if (rank == team->rank) continue;
        const Header *theirs = (const Header *)(inbox(team, rank) - HEADER_BYTES);
        if (theirs->signature != agreed->signature) return DIFFERENT;
        agreed->balance += theirs->balance;
        if (theirs->longest > agreed->longest) agreed->longest = theirs->longest;
    }
    return agreed->balance ? UNBALANCED : DONE;
}

#define MEET(call, at, header)                                 \
    do {                                                       \
        Outcome outcome = meet(call, (at) ? NULL : &(header)); \
        if (outcome != DONE) return outcome;                   \
    } while (0)

Outcome broadcast(Call call, char *t, size_t bytes, int src) {
    const Team *team = call.team;
    Header header = {.signature = mixed(call.signature, bytes)};
    size_t at = 0, width = team->slot_bytes;
    do {
        if (team->rank == src) put(outbox(team), t, at, within(bytes, at, width));
        MEET(call, at, header);
        if (team->rank != src) take(t, at, inbox(team, src), within(bytes, at, width));
    } while ((at += width) < bytes);
    return DONE;
}

/* The header of a call in which every rank knows all ranks' counts. */
static Header header_for(Call call, const size_t *bytes) {
    Header header = {.signature = call.signature};
    for (int rank = 0; rank < call.team->size; rank++) {
        header.signature = mixed(header.signature, bytes[rank]);
        if (bytes[rank] > header.longest) header.longest = bytes[rank];
    }
    return header;
}

Outcome all_gather(Call call, char *out, const char *t, const size_t *bytes) {
    const Team *team = call.team;
    Header header = header_for(call, bytes);
    size_t at = 0, width = team->slot_bytes;
    do {
        put(outbox(team), t, at, within(bytes[team->rank], at, width));
        MEET(call, at, header);
        size_t start = 0;
        for (int rank = 0; rank < team->size; start += bytes[rank++]) {
            size_t length = within(bytes[rank], at, width);
            if (length) take(out, start + at, rank == team->rank ? t + at : inbox(team, rank), length);
        }
    } while ((at += width) < header.longest);
    return DONE;
}

Outcome all_to_all(Call call, char *out, const char *t, const size_t *received, const size_t *sent) {
    const Team *team = call.team;
    size_t me = (size_t)team->rank, size = (size_t)team->size, at = 0, width = piece_bytes(team);
    Header header = {.signature = call.signature};
    for (size_t rank = 0; rank < size; rank++) {
        header.balance +=
            mixed(mixed(1, me * size + rank), sent[rank]) - mixed(mixed(1, rank * size + me), received[rank]);
        if (sent[rank] > header.longest) header.longest = sent[rank];
    }
    do {
        size_t own = 0;
        for (size_t rank = 0, start = 0; rank < size; start += sent[rank++]) {
            if (rank == me)
                own = start;
            else
                put(outbox(team) + rank * width, t, start + at, within(sent[rank], at, width));
        }
        MEET(call, at, header);
        for (size_t rank = 0, start = 0; rank < size; start += received[rank++]) {
            size_t length = within(received[rank], at, width);
            if (length) take(out, start + at, rank == me ? t + own + at : inbox(team, (int)rank) + me * width, length);
        }
    } while ((at += width) < header.longest);
    return DONE;
}

/* Reduce what lies at `offset` in the peers' last slots with this rank's `own` part. */
static void fold_inboxes(const Team *team, Reduction how, char *out, const char *own, size_t offset, size_t bytes) {
    const char *parts[MAX_RANKS];
    for (int rank = 0; rank < team->size; rank++) parts[rank] = rank == team->rank ? own : inbox(team, rank) + offset;
    fold(how, out, parts, team->size, bytes);
}

/* For small tensors: each rank that needs the result computes all of it. */
static Outcome reduce_alone(Call call, Header header, Reduction how, char *t, size_t bytes, int dst) {
    const Team *team = call.team;
    size_t at = 0, width = team->slot_bytes;
    do {
        size_t length = within(bytes, at, width);
        if (dst != team->rank) put(outbox(team), t, at, length);
        MEET(call, at, header);
        if (length && (dst == team->rank || dst == EVERY_RANK)) fold_inboxes(team, how, t + at, t + at, 0, length);
    } while ((at += width) < bytes);
    return DONE;
}

/* Rank r reduces piece r of each chunk. The result travels in piece r of its next slot, beside the next chunk. */
static Outcome reduce_together(Call call, Header header, Reduction how, char *t, size_t bytes, int dst) {
    const Team *team = call.team;
    size_t me = (size_t)team->rank, size = (size_t)team->size, width = piece_bytes(team);
    if (bytes < size * width) width = (bytes + 64 * size - 1) / (64 * size) * 64;
    size_t chunk = size * width;
    bool needs_result = dst == team->rank || dst == EVERY_RANK;
    for (size_t at = 0; at < bytes + chunk; at += chunk) {
        for (size_t rank = 0, start = at; rank < size; rank++, start += width)
            if (rank != me) put(outbox(team) + rank * width, t, start, within(bytes, start, width));
        MEET(call, at, header);
        for (size_t rank = 0, start = at - chunk; at && needs_result && rank < size; rank++, start += width)
            if (rank != me) take(t, start, inbox(team, (int)rank) + rank * width, within(bytes, start, width));
        size_t start = at + me * width, length = within(bytes, start, width);
        if (!length) continue;
        char *result = outbox(team) + me * width;
        fold_inboxes(team, how, needs_result ? t + start : result, t + start, me * width, length);
        if (needs_result) put(result, t, start, length);
    }
    return DONE;
}

Outcome reduce(Call call, Reduction how, char *t, size_t bytes, int dst) {
    Header header = {.signature = mixed(call.signature, bytes)};
    bool is_divided = call.team->size > 1 && bytes > UNDIVIDED_BYTES;
    return (is_divided ? reduce_together : reduce_alone)(call, header, how, t, bytes, dst);
}

Outcome reduce_scatter(Call call, Reduction how, char *out, const char *t, const size_t *bytes) {
    const Team *team = call.team;
    Header header = header_for(call, bytes);
    size_t me = (size_t)team->rank, at = 0, width = piece_bytes(team);
    do {
        size_t own = 0, length = within(bytes[me], at, width);
        for (size_t rank = 0, start = 0; rank < (size_t)team->size; start += bytes[rank++]) {
            if (rank == me)
                own = start;
            else
                put(outbox(team) + rank * width, t, start + at, within(bytes[rank], at, width));
        }
        MEET(call, at, header);
        if (length) fold_inboxes(team, how, out + at, t + own + at, me * width, length);
    } while ((at += width) < header.longest);
    return DONE;
}
