"""The GPUs' memory, and a caching allocator like torch's and CuPy's.

Blocks lie next to each other, in multiples of 512 bytes. A block that is freed goes back to its stream at once, and a
kernel on that stream fills it with NaN, as its next owner might.
"""

import collections
import mmap
import weakref

import numpy as np
import torch

from simulated_gpu import streams

POISON = 0xFF
MAP_NORESERVE = 0x4000

arena = np.frombuffer(mmap.mmap(-1, 16 << 30, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE), np.uint8)
start, used = arena.ctypes.data, 0
#: The most bytes that were allocated at once, since `reset_peak`. None until then, which saves the counting.
peak = None
#: The blocks that are in use, by their address.
blocks = {}
cached = collections.defaultdict(list)
#: Freed blocks that wait for the streams of their ``record_stream`` calls.
held_back = []
pinned = weakref.WeakSet()


class Block:
    def __init__(self, size, stream, owner):
        global used
        self.bytes, self.address, self.stream, self.owner = arena[used : used + size], start + used, stream, owner
        self.bytes[:] = POISON
        used += size
        self.other_streams, self.is_in_a_graph = set(), False
        #: The event of a future that holds this block, which the next kernel on it waits for.
        self.future = None

    def free(self):
        with streams.lock:
            del blocks[self.address]
            others, self.other_streams, self.future = self.other_streams, set(), None
            if self.is_in_a_graph or self.stream.recorder is not None:  # A graph keeps its memory.
                if self.is_in_a_graph and self.stream.recorder is not None and not others:
                    self.poison()
            elif others:
                held_back.append((self, [stream.end() for stream in others]))
            else:
                self.recycle()

    def recycle(self):
        self.poison()
        cached[self.owner, self.stream, len(self.bytes)].append(self)

    def poison(self):
        def kernel():
            self.bytes.fill(POISON)

        kernel.is_poison = True
        self.stream.launch(kernel)


def allocate(shape, strides, dtype, stream, owner="torch"):
    global peak
    elements = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    size = max(-(-elements * dtype.itemsize // 512), 1) * 512
    with streams.lock:
        for entry in [entry for entry in held_back if all(point.is_reached() for point in entry[1])]:
            if entry[0].stream.recorder is None:
                held_back.remove(entry)
                entry[0].recycle()
        free = cached[owner, stream, size] if stream.recorder is None else []
        block = free.pop() if free else Block(size, stream, owner)
        block.is_in_a_graph, blocks[block.address] = stream.recorder is not None, block
        peak = None if peak is None else max(peak, allocated())
    weakref.finalize(handle := block.bytes[:], block.free).atexit = False
    return tensor_on(handle, dtype, 0, shape, strides)


def tensor_on(array, dtype, offset, shape, strides):
    with streams.on_the_host():
        storage = torch.from_numpy(array).untyped_storage()
        return torch._C._VariableFunctions.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


def block_of(t):
    """Return a GPU tensor's block, and None for any other tensor."""
    try:
        return None if streams.here.is_on_the_host else blocks.get(t.untyped_storage().data_ptr())
    except (RuntimeError, NotImplementedError):  # It is sparse, or has no memory.
        return None


def values_of(sparse):
    with torch._C._DisableTorchDispatch():
        return sparse._values()


def raw(t):
    """Return an alias that does not keep the block allocated, as a kernel's pointer does not."""
    alias = tensor_on(block_of(t).bytes, t.dtype, t.storage_offset(), t.shape, t.stride())
    torch._C._set_conj(alias, t.is_conj())
    torch._C._set_neg(alias, t.is_neg())
    return alias


def pin(t):
    with streams.on_the_host():
        t.untyped_storage().fill_(POISON)
    pinned.add(t.untyped_storage())
    return t


def is_pinned(t):
    return t.untyped_storage() in pinned


def kind_of(address):
    if 0 <= address - start < len(arena):
        return "device"
    return "pinned" if any(0 <= address - each.data_ptr() < each.nbytes() for each in list(pinned)) else "host"


def record_stream(t, stream):
    if (block := block_of(t)).owner == "torch" and stream is not block.stream:
        block.other_streams.add(stream)


def allocated(device=None):
    return sum(len(block.bytes) for block in list(blocks.values()))


def reset_peak(device=None):
    global peak
    peak = allocated()
