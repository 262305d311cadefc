"""The little of CuPy that commlayer and its tests use. As in CuPy, streams and memory are apart from torch's."""

import contextlib
import threading
import types

import numpy as np
import torch
from simulated_gpu import memory, streams

float32 = np.float32
per_thread = threading.local()


class Stream:
    def __init__(self, non_blocking=False, of=None):
        self.stream, self.outer = of or streams.Stream(), []

    def __eq__(self, other):
        return self.stream is other.stream

    def __enter__(self):
        self.outer.append(get_current_stream())
        per_thread.stream = self
        return self

    def __exit__(self, *_):
        per_thread.stream = self.outer.pop()


def get_current_stream(device_id=-1):
    return getattr(per_thread, "stream", None) or Stream(of=streams.default_stream())


class Device(contextlib.nullcontext):
    def __init__(self, id):
        super().__init__()
        self.id = id

    def __eq__(self, other):
        return self.id == other.id


cuda = types.SimpleNamespace(Stream=Stream, get_current_stream=get_current_stream)


def on_own_stream():
    return streams.use_stream(get_current_stream().stream)


class ndarray:
    """A tensor, and the axes along which the array runs backwards through it."""

    def __init__(self, tensor, flipped=frozenset()):
        self.tensor, self.flipped, self.shape = tensor, flipped, tuple(tensor.shape)
        self.dtype, self.device = np.dtype(str(tensor.dtype).removeprefix("torch.")), Device(tensor.device.index)
        signs = (-1 if axis in flipped else 1 for axis in range(tensor.dim()))
        self.strides = tuple(sign * step * tensor.itemsize for sign, step in zip(signs, tensor.stride(), strict=True))

    def export(self):
        """DLPack orders the importer's stream after the exporter's."""
        assert not any(stride < 0 for stride in self.strides)
        streams.current_stream(self.tensor.device).wait_stream(get_current_stream().stream)
        return self.tensor.detach()

    def __getitem__(self, index):
        assert index == slice(None, None, -1)
        return flip(self, (0,))

    def get(self):
        with on_own_stream():
            return np.flip(self.tensor.cpu().numpy(), tuple(self.flipped))

    def fill(self, value):
        with on_own_stream():
            self.tensor.fill_(value)

    def __mul__(self, factor):
        result = empty(self.shape, self.dtype)
        with on_own_stream():
            torch.mul(self.tensor, factor, out=result.tensor)
        return result

    def min(self):
        return self.get().min()

    def sum(self):
        return self.get().sum()


def empty(shape, dtype):
    like = torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name), device="meta")
    return ndarray(memory.allocate(like.shape, like.stride(), like.dtype, get_current_stream().stream, "cupy"))


def full(shape, value, dtype):
    (array := empty(shape, dtype)).fill(value)
    return array


def flip(array, axes):
    return ndarray(array.tensor, array.flipped ^ frozenset(axes))


def from_dlpack(tensor):
    get_current_stream().stream.wait_stream(streams.current_stream(tensor.device))
    return ndarray(tensor.detach())
