"""Helpers for the process's environment: variables, launchers, deadlines, cores and interfaces."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

#: An MPI launcher sets one of these variables.
_MPI_LAUNCHER_VARIABLES = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK")
#: Frameworks take their ranks from torchrun's variables only if it has set a run id. So ``commlayer run`` sets this one
#: where it starts the ranks through mpiexec.
RUN_ID_UNDER_MPIEXEC = "commlayer-mpiexec"
#: The variable that names the folder in which ``commlayer run`` reads its ranks' marks.
LAUNCHERS_FOLDER = "COMMLAYER_LAUNCHERS_FOLDER"

_TIMER = """
import os, select, signal, sys
pid, seconds, report, notice_at, notice = sys.argv[1:]
for pause, text in ((float(notice_at), notice), (float(seconds) - float(notice_at), report)):
    if select.select([0], [], [], pause)[0]:
        sys.exit()
    if text:
        print(text, file=sys.stderr, flush=True)
os.kill(int(pid), signal.SIGKILL)
"""


def mark_for_launcher(name: str) -> None:
    """Leave a file that holds the present time, if ``commlayer run`` has started this process."""
    if LAUNCHERS_FOLDER in os.environ:
        with contextlib.suppress(OSError):  # The process may have outlived the job whose variable it inherited.
            Path(os.environ[LAUNCHERS_FOLDER], name).write_text(str(time.time_ns()))


def mark_leaving() -> None:
    """Record that this rank leaves its peers, so that the launcher can tell which of several ranks failed first."""
    mark_for_launcher(f"{os.getpid()}.left")


@contextlib.contextmanager
def variables(values: Mapping[str, object]) -> Iterator[None]:
    """Set environment variables within a block, for a library that can be configured in no other way."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update({name: str(value) for name, value in values.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def hard_deadline(seconds: float, report: str, notice: tuple[float, str] | None = None) -> Iterator[None]:
    """Print ``report`` and kill this process if the block takes too long, even while a library holds the GIL.

    ``notice`` is an earlier time in seconds, and a text to print then.
    """
    arguments = (os.getpid(), seconds, report, *(notice if notice and notice[0] < seconds else (0, "")))
    command = [sys.executable, "-I", "-S", "-c", _TIMER, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as timer:
        try:
            yield
        finally:
            timer.kill()


def mpi_launcher() -> Literal["none", "direct", "outer"]:
    """Return whether an MPI launcher started this rank. ``outer`` means through torchrun, where MPI cannot start."""
    if not any(name in os.environ for name in _MPI_LAUNCHER_VARIABLES):
        return "none"
    return "direct" if os.environ.get("TORCHELASTIC_RUN_ID", RUN_ID_UNDER_MPIEXEC) == RUN_ID_UNDER_MPIEXEC else "outer"


def unlink_mpich_segments() -> None:
    """Unlink MPICH's files in /dev/shm, which it leaves behind if the job is killed. Its mappings stay valid."""
    with contextlib.suppress(OSError):
        for path in set(re.findall(r"(?m) (/dev/shm/mpich_\w+)$", Path("/proc/self/maps").read_text(errors="replace"))):
            Path(path).unlink(missing_ok=True)


def register_torch_backend(factory: Callable[[Any, object], Any]) -> None:
    """Register "commlayer" as a backend of torch.distributed, once. This runs within ``import torch``."""
    from torch.distributed import Backend

    if not hasattr(Backend, "COMMLAYER"):
        Backend.register_backend("commlayer", factory, extended_api=True, devices=["cpu", "cuda"])


def usable_cores() -> set[int]:
    """Return the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def loopback_interface() -> str:
    return next((name for _, name in socket.if_nameindex() if re.fullmatch(r"lo\d*", name)), "lo")


def is_writable(path: Path) -> bool:
    try:
        return not path.is_dir() and path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)
    except OSError:
        return False
