"""Puts the simulator into torch, for the rest of the process."""

import atexit
import contextlib
import ctypes
import functools
import os
import sys
import threading
import types

import torch
import torch.distributed as dist
from torch import Tensor

from commlayer.patches import imports
from simulated_gpu import memory, nccl, streams, tensors, triton_kernels

FACTORIES = ("empty", "zeros", "ones", "full", "arange", "linspace", "eye", "rand", "randn", "randint", "randperm")
LIKE_A_TENSOR = ["empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"]
METHODS = ["new_empty", "new_zeros", "new_ones", "new_full"]
CPU = torch.device("cpu")

is_initialized = False
#: For the operations that only CUDA has.
cpu_kernels = torch.library.Library("aten", "IMPL", "CPU")


@functools.cache
def visible_gpus():
    """Like the driver, read the variable once."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")


def resolved(device):
    global is_initialized
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    is_initialized |= device.type == "cuda"
    return torch.device("cuda", streams.index_of(device)) if device.type == "cuda" else device


def factory(original, follows_its_input):
    @functools.wraps(original)
    def make(*args, device=None, pin_memory=False, **kwargs):
        place = resolved(device if device is not None else args[0].device if follows_its_input else CPU)
        before, tensors.placement.device = tensors.placement.device, place
        try:
            # A default device's mode would call this function again, with the CPU as the device.
            with torch._C.DisableTorchFunction() if place.type == "cuda" else contextlib.nullcontext():
                made = original(*args, device=CPU if place.type == "cuda" else device, **kwargs)
        finally:
            tensors.placement.device = before
        return memory.pin(made) if pin_memory else made

    return make


def from_data(original):
    def make(data, *args, device=None, **kwargs):
        return original(data, *args, **kwargs) if device is None else original(data, *args, **kwargs).to(device)

    return make


def patch_tensors():
    base = torch._C.TensorBase

    def block_of(t):
        return memory.block_of(memory.values_of(t) if t.is_sparse else t)

    def device(t):
        return base.device.__get__(t) if (block := block_of(t)) is None else block.stream.device

    def to(t, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        if args and isinstance(args[0], int):
            args = (resolved(args[0]), *args[1:])
        place, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        place, formats = resolved(place or t.device), {"memory_format": layout} if layout else {}
        if place == t.device or "cuda" not in (place.type, t.device.type) or place.type == "meta" or t.is_sparse:
            return base.to(t, CPU if place.type == "cuda" else place, dtype or t.dtype, copy=copy, **formats)
        return torch.empty_like(t, device=place, dtype=dtype, **formats).copy_(t, non_blocking)

    def numpy(t, **options):
        if t.is_cuda:
            raise TypeError("can't convert a CUDA tensor to numpy")
        return base.numpy(t, **options)

    def reduce_ex(t, protocol, original=Tensor.__reduce_ex__):
        return original(t.cpu() if t.is_cuda and not t.requires_grad else t, protocol)

    def pin_memory(t):
        return memory.pin(torch.empty_like(t)).copy_(t)

    Tensor.device, Tensor.to, Tensor.numpy, Tensor.pin_memory = property(device), to, numpy, pin_memory
    Tensor.is_cuda = property(lambda t: block_of(t) is not None)
    Tensor.is_cpu = property(lambda t: base.is_cpu.__get__(t) and block_of(t) is None)
    Tensor.__reduce_ex__ = reduce_ex
    Tensor.cpu = lambda t: t.to(CPU)
    Tensor.cuda = lambda t, device=None, non_blocking=False: t.to("cuda" if device is None else device)
    Tensor.tolist = lambda t: base.tolist(t.detach().cpu())
    Tensor.new_tensor = lambda t, data, dtype=None: torch.tensor(data, dtype=dtype or t.dtype, device=t.device)
    Tensor.record_stream, Tensor.is_pinned = memory.record_stream, memory.is_pinned
    for owner, names in ((torch, FACTORIES), (torch, LIKE_A_TENSOR), (Tensor, METHODS)):
        for name in names:
            setattr(owner, name, factory(getattr(owner, name), names is not FACTORIES))
    torch.tensor, torch.as_tensor = from_data(torch.tensor), from_data(torch.as_tensor)
    sparse = torch.sparse_coo_tensor
    torch.sparse_coo_tensor = lambda *args, device=None, **kwargs: sparse(*args, **kwargs)
    from_dlpack = torch.from_dlpack
    torch.from_dlpack = lambda array: array.export() if hasattr(array, "export") else from_dlpack(array)


class Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)

    def __init__(self, device=None):
        pass


def patch_futures():
    """A CUDA future orders its readers after the stream on which it got its value."""
    future = torch.futures.Future
    create, set_result = future.__init__, future.set_result

    def set_and_record(self, result):
        for block in filter(None, map(memory.block_of, tensors.tensors_in(result))):
            block.future = streams.current_stream(block.stream.device).record_event()
        set_result(self, result)

    future.__init__, future.set_result = lambda self, devices=None: create(self), set_and_record


def patch_autocast():
    """GPU tensors are the CPU's for torch's dispatcher, so the CPU's autocast serves both."""
    start, is_enabled = torch.autocast.__init__, torch.is_autocast_enabled
    torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: start(self, "cpu", *args, **kwargs)
    torch.is_autocast_enabled = lambda device_type=None: is_enabled("cpu")
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False


def is_available():
    """torch's own code must go on believing that there is no GPU."""
    return visible_gpus() != [""] and not sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")


def set_device(device):
    streams.here.gpu = resolved(device).index


@contextlib.contextmanager
def use_device(device):
    before = streams.here.gpu
    set_device(device)
    try:
        yield
    finally:
        streams.here.gpu = before


def properties(device=None):
    uuid = visible_gpus()[streams.index_of(device)]
    return types.SimpleNamespace(major=9, minor=0, uuid=uuid, name="simulated")


def patch_cuda():
    replacements = {
        "Stream": streams.from_the_pool,
        "Event": streams.Event,
        "CUDAGraph": streams.Graph,
        "graph": streams.capturing,
        "stream": streams.use_stream,
        "set_stream": streams.set_stream,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "synchronize": streams.synchronize,
        "is_current_stream_capturing": lambda: streams.current_stream().recorder is not None,
        "is_available": is_available,
        "is_initialized": lambda: is_initialized,
        "device_count": lambda: len(visible_gpus()),
        "current_device": lambda: streams.here.gpu,
        "set_device": set_device,
        "device": use_device,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: "simulated",
        "get_device_capability": lambda device=None: (9, 0),
        "mem_get_info": lambda device=None: (len(memory.arena) - memory.used, len(memory.arena)),
        "memory_allocated": memory.allocated,
        "max_memory_allocated": lambda device=None: memory.peak,
        "reset_peak_memory_stats": memory.reset_peak,
        "manual_seed_all": lambda seed: tensors.generator.manual_seed(seed + 1),
        "get_rng_state": lambda device=None: tensors.generator.get_state(),
        "set_rng_state": lambda state, device=None: tensors.generator.set_state(state),
        "_sleep": lambda cycles: None,  # Every kernel is late already.
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    torch._C._cuda_getCurrentStream = streams.current_stream
    torch.Generator = Generator
    torch.cuda.nccl.version, dist.is_nccl_available, dist.ProcessGroupNCCL = lambda: (2, 0, 0), lambda: True, nccl.Group
    driver = types.SimpleNamespace(cuThreadExchangeStreamCaptureMode=exchange_capture_mode)
    load = ctypes.CDLL.__new__
    ctypes.CDLL.__new__ = lambda cls, name=None, *_, **__: driver if name == "libcuda.so.1" else load(cls)


def exchange_capture_mode(mode):
    streams.here.ignores_captures = mode._obj.value != 0
    return 0


def patch_nccl(adapter):
    """torch does not let another class take the name nccl."""
    dist.Backend.register_backend("simulated", nccl.Group, devices=["cpu", "cuda"])
    adapter.Nccl.torch_backend = "simulated"


class OnTheHost:
    """gloo's threads inherit their caller's modes, so its calls are made with the simulator off."""

    def __init__(self, library):
        self.library = library

    def __getattr__(self, name):
        def call(*arguments):
            assert not any(t.is_cuda for t in tensors.tensors_in(arguments))
            streams.log.add("library calls", name)
            with streams.on_the_host():
                return getattr(self.library, name)(*arguments)

        return call


def patch_gloo(adapter):
    connect = adapter.Gloo._connect
    adapter.Gloo._connect = lambda self, store: OnTheHost(connect(self, store))


def install():
    patch_tensors()
    patch_cuda()
    patch_futures()
    patch_autocast()
    cpu_kernels.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype))
    imports.when_imported("commlayer_torch.gloo", patch_gloo)
    atexit.register(streams.stop)
    imports.when_imported("commlayer_torch.nccl", patch_nccl)
    imports.when_imported("triton.runtime.interpreter", triton_kernels.install)
    threading.Thread(target=streams.run_when_idle, name="simulated GPU", daemon=True).start()
    start = threading.Thread._bootstrap_inner

    def start_with_kernels(thread):
        tensors.enter()
        try:
            start(thread)
        finally:
            tensors.leave()

    threading.Thread._bootstrap_inner = start_with_kernels
    tensors.enter()
