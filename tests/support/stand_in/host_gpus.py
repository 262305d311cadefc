"""torch.cuda on host memory. Once a rank has taken GPU n, its tensors report the device ``cpu:n``.

That passes Bagua's check against ``cpu``, and its core compares the index with its communicator's.
"""

import contextlib
import mmap
import sys
import types

import torch

GPUS = 8
MAJOR_CAPABILITY = 8
taken = None
free = memoryview(b"")


class Event:
    cuda_event = 0

    def __init__(self, *args, **kwargs): ...
    def synchronize(self): ...


class Stream:
    cuda_stream = 1

    def __init__(self, *args, **kwargs): ...
    def wait_event(self, event): ...
    def wait_stream(self, stream): ...
    def synchronize(self): ...

    def record_event(self, event=None):
        return event or Event()


def only_for_us(fake, real, us=("commlayer", "bagua")):
    """torch's own code must go on believing that there is no GPU."""

    def call(*args, **kwargs):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return (fake if caller.startswith(us) else real)(*args, **kwargs)

    return call


def zeros_like(t, **options):
    """Place tensors as CUDA's allocator does: one after the other, each in a storage of its own."""
    global free
    size = max(-(-t.nbytes // 512), 1) * 512
    free = free if len(free) >= size else memoryview(mmap.mmap(-1, max(size, 2 << 20)))
    block, free = free[:size], free[size:]
    storage = torch.frombuffer(block, dtype=torch.uint8).untyped_storage()
    return t.new_empty(0).set_(storage, 0, t.shape, torch.empty_like(t, **options).stride())


def patch_torch():
    fakes = {
        "is_available": lambda: True,
        "device_count": lambda: GPUS,
        "get_device_properties": lambda device: types.SimpleNamespace(major=MAJOR_CAPABILITY, uuid=device.index),
        "get_device_name": lambda device=None: "host memory",
        "current_device": lambda: "cpu",
        "current_stream": lambda *args: Stream(),
        "stream": lambda stream: contextlib.nullcontext(),
        "set_device": lambda device: None,
        "synchronize": lambda *args: None,
    }
    for name, fake in fakes.items():
        setattr(torch.cuda, name, only_for_us(fake, getattr(torch.cuda, name)))
    torch.zeros_like = only_for_us(zeros_like, torch.zeros_like, "bagua")
    torch.cuda.Stream, torch.cuda.Event = Stream, Event
    torch.cuda.device = type("device", (contextlib.nullcontext,), {})
    real_device = torch.Tensor.device

    def device(tensor):
        real = real_device.__get__(tensor)
        return real if taken is None or real.type != "cpu" else taken

    torch.Tensor.device = property(device)
    torch.serialization.register_package(1, lambda _: None, lambda data, place: data if "cpu:" in place else None)


def patch_commlayer():
    from commlayer.launch import startup

    choose, take = startup.choose_gpu, startup._take_device

    def choose_gpu(*args):
        global taken
        taken = torch.device("cpu", choose(*args).index)
        return taken

    def take_device(*args):
        global taken
        taken = None
        return take(*args)

    startup.choose_gpu, startup._take_device = choose_gpu, take_device
