// A host-only libnccl.so.2: the symbols that Bagua's compiled core imports, each forwarded to one Python callback,
// plus host versions of the CUDA runtime calls that the core makes.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

typedef struct { char bytes[128]; } UniqueId;

long (*forward)(const char *call, long comm, long send, long recv, long count, long dtype, long op, long peer);

int ncclGetVersion(int *version) { *version = 21403; return 0; }
const char *ncclGetErrorString(int code) { return "stand-in NCCL error"; }
int ncclGetUniqueId(UniqueId *id) { return getrandom(id->bytes, sizeof id->bytes, 0) != sizeof id->bytes; }
int ncclCommInitRank(long *comm, int size, UniqueId id, int rank) {
    *comm = forward("init", 0, (long)id.bytes, 0, size, 0, 0, rank);
    return *comm <= 0;
}
int ncclCommAbort(long comm) { return 0; }
int ncclGroupStart(void) { return forward("group_start", 0, 0, 0, 0, 0, 0, 0); }
int ncclGroupEnd(void) { return forward("group_end", 0, 0, 0, 0, 0, 0, 0); }
int ncclAllReduce(long send, long recv, long count, int dtype, int op, long comm, long stream) {
    return forward("all_reduce", comm, send, recv, count, dtype, op, 0);
}
int ncclReduce(long send, long recv, long count, int dtype, int op, int root, long comm, long stream) {
    return forward("reduce", comm, send, recv, count, dtype, op, root);
}
int ncclReduceScatter(long send, long recv, long count, int dtype, int op, long comm, long stream) {
    return forward("reduce_scatter", comm, send, recv, count, dtype, op, 0);
}
int ncclAllGather(long send, long recv, long count, int dtype, long comm, long stream) {
    return forward("all_gather", comm, send, recv, count, dtype, 0, 0);
}
int ncclBroadcast(long send, long recv, long count, int dtype, int root, long comm, long stream) {
    return forward("broadcast", comm, send, recv, count, dtype, 0, root);
}
int ncclSend(long send, long count, int dtype, int peer, long comm, long stream) {
    return forward("send", comm, send, 0, count, dtype, 0, peer);
}
int ncclRecv(long recv, long count, int dtype, int peer, long comm, long stream) {
    return forward("recv", comm, 0, recv, count, dtype, 0, peer);
}

int host_ok(void) { return 0; }
int host_handle(void **handle) { *handle = malloc(1); return 0; }
int host_device(int *index) { *index = 0; return 0; }
int host_device_count(int *count) { *count = 8; return 0; }
int host_malloc(void **memory, size_t size) { *memory = calloc(1, size ? size : 1); return 0; }
int host_free(void *memory) { free(memory); return 0; }
int host_memcpy(void *to, const void *from, size_t size) { memmove(to, from, size); return 0; }
int host_kernel(void) { fputs("stand-in: this call needs a real CUDA kernel\n", stderr); _Exit(86); }
