/* The Python side of the core, on the stable ABI. _core.pyi documents it. */
#define Py_LIMITED_API 0x030a0000
#include <Python.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

#include "collectives.h"
#include "pipe.h"

/* The mapping has the team's memory, and then a pipe for each ordered pair of ranks. */
typedef struct {
    PyObject_HEAD
    Team team;
    uint32_t ring_bytes;
    const Kernels *kernels;
    PyObject *check, *mismatch, *misuse;
    bool is_in_a_collective;
    unsigned forks;
} Channel;

/* A forked child has a copy of each Channel, but not its mapping. A call from there would put the ranks out of step. */
static unsigned forks;
static void count_fork(void) { forks++; }

static size_t segment_bytes(int size, size_t slot_bytes, size_t ring_bytes) {
    return team_bytes(size, slot_bytes) + (size_t)size * (size_t)(size - 1) * (sizeof(Pipe) + ring_bytes);
}

static Pipe *pipe_between(const Channel *self, int src, int dst) {
    const Team *team = &self->team;
    size_t index = (size_t)(src * (team->size - 1) + dst - (dst > src));
    return (Pipe *)(team->shared + team_bytes(team->size, team->slot_bytes) +
                    index * (sizeof(Pipe) + self->ring_bytes));
}

static PyObject *refuse(const char *problem) {
    PyErr_SetString(PyExc_ValueError, problem);
    return NULL;
}

/* A thread that has released the GIL, and takes it back only to check for Ctrl-C or an interruption. */
typedef struct {
    Waiter waiter;
    PyObject *check;
    PyThreadState *thread;
} Released;

static bool has_raised(void *context) {
    Released *released = context;
    PyEval_RestoreThread(released->thread);
    PyObject *result = PyErr_CheckSignals() ? NULL : PyObject_CallNoArgs(released->check);
    Py_XDECREF(result);
    released->thread = PyEval_SaveThread();
    return result == NULL;
}

static const Waiter *release(const Channel *self, Released *released) {
    *released = (Released){{has_raised, released}, self->check, PyEval_SaveThread()};
    return &released->waiter;
}

/* Read `count` arguments as numbers, of which those after the first `scalars` are lists with one for each rank. */
static bool parse(const Channel *self, PyObject *const *args, Py_ssize_t given, int scalars, int lists,
                  uint64_t *numbers, size_t (*counts)[MAX_RANKS]) {
    if (self->forks != forks) {
        PyErr_SetString(self->misuse,
                        "a forked process, such as a data loader's worker, cannot use its parent's "
                        "communicator. Make the call in the rank itself");
        return false;
    }
    if (given != scalars + lists) return refuse("wrong number of arguments");
    for (int i = 0; i < scalars; i++) numbers[i] = PyLong_AsUnsignedLongLongMask(args[i]);
    for (int i = 0; i < lists; i++) {
        if (PyList_Size(args[scalars + i]) != self->team.size) return refuse("a list needs one count for each rank");
        for (int rank = 0; rank < self->team.size; rank++)
            counts[i][rank] = PyLong_AsSize_t(PyList_GetItem(args[scalars + i], rank));
    }
    return !PyErr_Occurred();
}

#define ADDRESS(number) ((char *)(uintptr_t)(number))

static bool is_rank(const Channel *self, uint64_t rank) {
    return rank < (uint64_t)self->team.size || refuse("no such rank");
}

static bool is_peer(const Channel *self, uint64_t rank) {
    return is_rank(self, rank) && ((int)rank != self->team.rank || refuse("a rank has no pipe to itself"));
}

static bool is_reduction(uint64_t dtype, uint64_t op) {
    return (dtype < DTYPE_COUNT && op < (dtype < FLOAT32 ? AVG : OP_COUNT)) || refuse("no such reduction");
}

/* Evaluate a collective, which uses `call`, without the GIL, and return its outcome to Python. */
#define RETURN_COLLECTIVE(signature, collective)                    \
    if (!enter_collective(self)) return NULL;                       \
    Released released;                                              \
    Call call = {&self->team, release(self, &released), signature}; \
    Outcome outcome = collective;                                   \
    PyEval_RestoreThread(released.thread);                          \
    self->is_in_a_collective = false;                               \
    return answer(self, outcome)

static bool enter_collective(Channel *self) {
    if (!self->is_in_a_collective) return self->is_in_a_collective = true;
    PyErr_SetString(self->misuse, "a thread or a signal handler began a collective during another one");
    return false;
}

static PyObject *answer(const Channel *self, Outcome outcome) {
    /* Python 3.12's macro for this omits the reference, which older ones need. */
    if (outcome == DONE) return Py_NewRef(Py_None);
    if (outcome == UNBALANCED) PyErr_SetString(PyExc_BufferError, "the ranks' counts do not fit together");
    if (outcome == DIFFERENT) PyErr_SetString(self->mismatch, "the ranks' calls differ");
    return NULL;
}

static PyObject *channel_broadcast(Channel *self, PyObject *const *args, Py_ssize_t given) {
    uint64_t n[4]; /* signature, bytes, src, t */
    if (!parse(self, args, given, 4, 0, n, NULL) || !is_rank(self, n[2])) return NULL;
    RETURN_COLLECTIVE(n[0], broadcast(call, ADDRESS(n[3]), n[1], (int)n[2]));
}

static PyObject *channel_all_gather(Channel *self, PyObject *const *args, Py_ssize_t given) {
    uint64_t n[3]; /* signature, out, t */
    size_t bytes[1][MAX_RANKS];
    if (!parse(self, args, given, 3, 1, n, bytes)) return NULL;
    RETURN_COLLECTIVE(n[0], all_gather(call, ADDRESS(n[1]), ADDRESS(n[2]), bytes[0]));
}

static PyObject *channel_all_to_all(Channel *self, PyObject *const *args, Py_ssize_t given) {
    uint64_t n[3]; /* signature, out, t */
    size_t bytes[2][MAX_RANKS];
    if (!parse(self, args, given, 3, 2, n, bytes)) return NULL;
    RETURN_COLLECTIVE(n[0], all_to_all(call, ADDRESS(n[1]), ADDRESS(n[2]), bytes[0], bytes[1]));
}

static PyObject *channel_reduce(Channel *self, PyObject *const *args, Py_ssize_t given) {
    uint64_t n[6]; /* signature, dtype, op, bytes, dst, t */
    if (!parse(self, args, given, 6, 0, n, NULL) || !is_reduction(n[1], n[2])) return NULL;
    if (n[4] != (uint64_t)EVERY_RANK && !is_rank(self, n[4])) return NULL;
    Reduction how = {self->kernels, (Dtype)n[1], (Op)n[2]};
    RETURN_COLLECTIVE(n[0], reduce(call, how, ADDRESS(n[5]), n[3], (int)n[4]));
}

static PyObject *channel_reduce_scatter(Channel *self, PyObject *const *args, Py_ssize_t given) {
    uint64_t n[5]; /* signature, dtype, op, out, t */
    size_t bytes[1][MAX_RANKS];
    if (!parse(self, args, given, 5, 1, n, bytes) || !is_reduction(n[1], n[2])) return NULL;
    Reduction how = {self->kernels, (Dtype)n[1], (Op)n[2]};
    RETURN_COLLECTIVE(n[0], reduce_scatter(call, how, ADDRESS(n[3]), ADDRESS(n[4]), bytes[0]));
}

static PyObject *through_pipe(Channel *self, PyObject *const *args, Py_ssize_t given, bool writes) {
    uint64_t n[3]; /* peer, address, bytes */
    if (!parse(self, args, given, 3, 0, n, NULL) || !is_peer(self, n[0])) return NULL;
    int me = self->team.rank, peer = (int)n[0];
    Released released;
    const Waiter *waiter = release(self, &released);
    bool is_done = writes ? pipe_write(pipe_between(self, me, peer), self->ring_bytes, ADDRESS(n[1]), n[2], waiter)
                          : pipe_read(pipe_between(self, peer, me), self->ring_bytes, ADDRESS(n[1]), n[2], waiter);
    PyEval_RestoreThread(released.thread);
    return answer(self, is_done ? DONE : GAVE_UP);
}

static PyObject *channel_write(Channel *self, PyObject *const *args, Py_ssize_t given) {
    return through_pipe(self, args, given, true);
}

static PyObject *channel_read(Channel *self, PyObject *const *args, Py_ssize_t given) {
    return through_pipe(self, args, given, false);
}

static PyObject *channel_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"fd",      "rank",  "size",     "slot_bytes", "ring_bytes",
                            "kernels", "check", "mismatch", "misuse",     NULL};
    int fd, rank, size, slot_bytes, ring_bytes;
    const char *name;
    PyObject *check, *mismatch, *misuse;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "iiiiisOOO", names, &fd, &rank, &size, &slot_bytes, &ring_bytes,
                                     &name, &check, &mismatch, &misuse))
        return NULL;
    if (rank < 0 || rank >= size || size > MAX_RANKS) return refuse("no such rank");
    if (slot_bytes < 64 * size || slot_bytes % 128 || ring_bytes < 128 || ring_bytes & (ring_bytes - 1))
        return refuse("a slot or a ring has a wrong size");
    const Kernels *kernels;
    for (size_t index = 0; (kernels = usable_kernels(index)) && strcmp(kernels_name(kernels), name);) index++;
    if (!kernels) return refuse("this processor has no such kernels");

    Channel *self = (Channel *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    size_t bytes = segment_bytes(size, (size_t)slot_bytes, (size_t)ring_bytes);
    void *shared = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (shared == MAP_FAILED) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_DECREF(self);
        return NULL;
    }
    madvise(shared, bytes, MADV_DONTFORK);
    self->forks = forks;
    self->team = (Team){.rank = rank, .size = size, .slot_bytes = (size_t)slot_bytes, .shared = shared};
    self->ring_bytes = (uint32_t)ring_bytes;
    self->kernels = kernels;
    self->check = Py_NewRef(check);
    self->mismatch = Py_NewRef(mismatch);
    self->misuse = Py_NewRef(misuse);
    return (PyObject *)self;
}

/* A call holds a reference, so the mapping stays valid while another thread is in a call. */
static void channel_free(Channel *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    if (self->team.shared && self->forks == forks)
        munmap(self->team.shared, segment_bytes(self->team.size, self->team.slot_bytes, self->ring_bytes));
    Py_XDECREF(self->check);
    Py_XDECREF(self->mismatch);
    Py_XDECREF(self->misuse);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))channel_##name, METH_FASTCALL, NULL}

static PyMethodDef channel_methods[] = {
    METHOD(broadcast),      METHOD(all_gather), METHOD(all_to_all), METHOD(reduce),
    METHOD(reduce_scatter), METHOD(write),      METHOD(read),       {NULL, NULL, 0, NULL},
};
static PyType_Slot channel_slots[] = {
    {Py_tp_new, channel_new},
    {Py_tp_dealloc, channel_free},
    {Py_tp_methods, channel_methods},
    {0, NULL},
};
static PyType_Spec channel_spec = {
    "commlayer_shm._core.Channel", sizeof(Channel), 0, Py_TPFLAGS_DEFAULT, channel_slots,
};

static PyObject *module_segment_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int size, slot_bytes, ring_bytes;
    if (!PyArg_ParseTuple(args, "iii", &size, &slot_bytes, &ring_bytes)) return NULL;
    return PyLong_FromSize_t(segment_bytes(size, (size_t)slot_bytes, (size_t)ring_bytes));
}

static PyObject *module_kernels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyList_New(0);
    for (size_t index = 0; names && usable_kernels(index); index++) {
        PyObject *name = PyUnicode_FromString(kernels_name(usable_kernels(index)));
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyMethodDef module_methods[] = {
    {"segment_bytes", module_segment_bytes, METH_VARARGS, NULL},
    {"kernels", module_kernels, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef module_definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_core", .m_methods = module_methods};

PyMODINIT_FUNC PyInit__core(void) {
    if (pthread_atfork(NULL, NULL, count_fork)) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&module_definition);
    PyObject *type = module ? PyType_FromSpec(&channel_spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Channel", type) || PyModule_AddIntMacro(module, MAX_RANKS) ||
        PyModule_AddIntMacro(module, EVERY_RANK))
        Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
