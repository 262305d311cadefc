"""Host-backed stand-ins for CUDA tensors, streams and CuPy, for machines with no GPU.

Work that is given to `later` runs only when something waits for its stream, so a missing wait gives stale values.
"""

import contextlib
import sys
import threading
import types

import numpy as np
import torch

DEVICE = torch.device("cuda", 0)

device_memory = []  # Kept alive, so that an address means device memory for good.
pinned_memory = []
_threads = threading.local()


class Stream:
    def __init__(self, device=None):
        self.queued = []

    def later(self, work):
        self.queued.append(work)

    def synchronize(self):
        while self.queued:
            self.queued.pop(0)()

    def record_event(self):
        return self

    def query(self):
        return not self.queued

    def wait_event(self, event):
        if event is not self:
            self.later(event.synchronize)


default_stream, cupy_stream = Stream(), Stream()


def current_stream(device=None):
    return getattr(_threads, "stream", default_stream)


@contextlib.contextmanager
def use_stream(stream):
    before, _threads.stream = current_stream(), stream
    try:
        yield
    finally:
        _threads.stream = before


def kind_of(address):
    for kind, memory in (("device", device_memory), ("pinned", pinned_memory)):
        if any(0 <= address - storage.data_ptr() < storage.nbytes() for storage in memory):
            return kind
    return "host"


class DeviceTensor(torch.Tensor):
    device = DEVICE
    is_cuda = True
    is_cpu = False

    def record_stream(self, stream):
        assert stream is current_stream()

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "numpy":
            raise TypeError("can't convert a CUDA tensor to numpy")
        if name in ("copy_", "clone", "flip", "div_", "add", "maximum", "cat", "tolist"):
            current_stream().synchronize()  # Kernels and copies run after what their stream holds.
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        if isinstance(result, tuple) and result and isinstance(result[0], torch.Tensor):
            return tuple(on_device(part) for part in result)
        written = kwargs.get("out", args[0] if name.endswith("_") and not name.endswith("__") else None)
        return on_device(result) if isinstance(result, torch.Tensor) and written is None else result


def on_device(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        device_memory.append(tensor.untyped_storage())
        return tensor.as_subclass(DeviceTensor)


def peek(tensor):
    """View device memory without waiting for any stream."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


class CupyArray:
    def __init__(self, host):
        self.host = host
        self.dtype, self.strides = host.dtype, host.strides


def _cupy_to_torch(array):
    current_stream().wait_event(cupy_stream)  # What DLPack's stream argument asks of the producer.
    return on_device(torch.from_numpy(array.host))


def install():
    """Patch this process for good."""
    if getattr(sys.modules.get("cupy"), "ndarray", None) is CupyArray:
        return
    real_empty = torch.empty

    def empty(*shape, device=None, pin_memory=False, **options):
        tensor = real_empty(*shape, device=None if device == DEVICE else device, **options)
        if pin_memory:
            pinned_memory.append(tensor.untyped_storage())
        return on_device(tensor) if device == DEVICE else tensor

    torch.empty, torch.from_dlpack = empty, _cupy_to_torch
    torch.cuda.Stream, torch.cuda.current_stream, torch.cuda.stream = Stream, current_stream, use_stream
    torch.cuda.set_device = lambda device: None
    cupy = sys.modules["cupy"] = types.ModuleType("cupy")
    cupy.ndarray = CupyArray
    cupy.flip = lambda array, axes: CupyArray(np.flip(array.host, axes))
    cupy.from_dlpack = lambda tensor: CupyArray(peek(tensor).numpy())
