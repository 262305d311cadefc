"""Loads mpi4py, and queries the MPI library under it."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import subprocess
import sys
from typing import Any

from commlayer.backend import BackendUnavailableError, ConfigError, LaunchError, mpi_launcher

_DESCRIBE = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
name, version = MPI.get_vendor()
print(name, ".".join(map(str, version)), "through mpi4py", mpi4py.__version__)
"""


@functools.cache
def describe() -> str:
    """Return the library's name and version. A child process looks, since importing mpi4py here would start MPI."""
    if importlib.util.find_spec("mpi4py") is None:
        raise BackendUnavailableError("mpi4py is not installed.", "pip install mpi4py mpich")
    done = subprocess.run([sys.executable, "-c", _DESCRIBE], capture_output=True, text=True, check=False)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "Error" in line]
        cause = errors[-1] if errors else f"status {done.returncode}"
        raise BackendUnavailableError(f"mpi4py finds no working MPI library ({cause}).", "pip install mpich")
    return done.stdout.strip()


def start() -> Any:
    """Start MPI, and return mpi4py's MPI module. MPI runs until exit, since it cannot start twice."""
    if mpi_launcher() == "outer":
        raise LaunchError(
            "Backend 'mpi' cannot start: mpiexec started this job's launcher, and not its ranks. Leave that launcher "
            "out, as in mpiexec -n 4 python train.py, or use gloo."
        )
    from mpi4py import MPI

    if MPI.Is_finalized():
        raise BackendUnavailableError("MPI was finalized, and cannot start again.", "remove the call to MPI.Finalize()")
    if not MPI.Is_initialized():
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        raise BackendUnavailableError(
            "MPI runs without THREAD_MULTIPLE, which asynchronous calls need.",
            "leave mpi4py.rc.thread_level at its default, or use an MPI that has it (pip install mpich)",
        )
    return MPI


def reports_cuda_support(mpi: Any) -> bool | None:
    """Ask MPICH or Open MPI whether it takes device pointers. Other libraries cannot say."""
    query = getattr(ctypes.CDLL(mpi.__file__), "MPIX_Query_cuda_support", None)
    return None if query is None else query() == 1


def takes_device_memory(mpi: Any, setting: bool | None) -> bool:
    """Resolve ``cuda_aware``. If support is unknown, assume none: a device pointer would crash such an MPI."""
    reported = reports_cuda_support(mpi)
    if setting and reported is False:
        raise ConfigError(
            f"mpi.cuda_aware is true, but {mpi.get_vendor()[0]} reports that it cannot take device memory. "
            'Set it to "auto" to stage through the host, or use a CUDA-aware build.'
        )
    return bool(reported) if setting is None else setting
