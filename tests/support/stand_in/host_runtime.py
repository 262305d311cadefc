"""Gives Bagua's compiled core an NCCL and a CUDA runtime that work on host memory."""

import ctypes
import importlib.machinery
import mmap
import subprocess
import sys
import time
import traceback
from pathlib import Path

import nccl_over_gloo
import torch
from torch.utils._python_dispatch import _disable_current_modes

RUNTIME_CALLS = {
    "host_ok": "SetDevice StreamSynchronize StreamWaitEvent EventRecord EventQuery EventDestroy "
    "GetLastError PeekAtLastError",
    "host_handle": "EventCreateWithFlags",
    "host_device": "GetDevice",
    "host_device_count": "GetDeviceCount",
    "host_malloc": "Malloc",
    "host_free": "Free",
    "host_memcpy": "Memcpy MemcpyAsync",
    "host_kernel": "LaunchKernel",
}


@ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, *[ctypes.c_long] * 7)
def forward(call, *args):
    try:
        # NCCL knows nothing of torch's modes.
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False), _disable_current_modes():
            return nccl_over_gloo.carry_out(call.decode(), *args)
    except BaseException as error:
        if "by peer" in str(error):
            time.sleep(600)  # On one host NCCL does not notice that a peer is gone.
        traceback.print_exc()
        return -1


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def redirect_cuda_runtime(standin):
    """The core links cudart statically but is unstripped: jump from each entry point, in this process only."""
    package = Path(importlib.machinery.PathFinder.find_spec("bagua_core").submodule_search_locations[0])
    core = str(next(package.glob("bagua_core*.so")))
    listing = subprocess.check_output(["nm", "--defined-only", core], text=True)
    offsets = {line[19:]: int(line[:16], 16) for line in listing.splitlines()}
    base = address_of(ctypes.CDLL(core).PyInit_bagua_core) - offsets["PyInit_bagua_core"]
    mprotect = ctypes.CDLL(None).mprotect
    mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    runnable = mmap.PROT_READ | mmap.PROT_EXEC
    for replacement, calls in RUNTIME_CALLS.items():
        target = address_of(getattr(standin, replacement)).to_bytes(8, "little")
        jump = b"\x48\xb8" + target + b"\xff\xe0"  # x86-64: mov rax, target; jmp rax
        for call in calls.split():
            entry = base + offsets["cuda" + call]
            page = entry & -mmap.PAGESIZE
            assert mprotect(page, 2 * mmap.PAGESIZE, runnable | mmap.PROT_WRITE) == 0
            ctypes.memmove(entry, jump, len(jump))
            mprotect(page, 2 * mmap.PAGESIZE, runnable)


def install():
    standin = ctypes.CDLL(str(Path(sys.prefix, "lib", "nccl_stand_in.so")))  # `make test-bagua` compiles it.
    ctypes.c_void_p.in_dll(standin, "forward").value = address_of(forward)
    redirect_cuda_runtime(standin)
