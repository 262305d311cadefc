"""A job's ranks on this host: starts them, finds the first one to fail, and cleans up after them."""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from commlayer.core import registry
from commlayer.core.settings import Settings
from commlayer.environment import LAUNCHERS_FOLDER, RUN_ID_UNDER_MPIEXEC, usable_cores
from commlayer.jobs import guard, mpiexec
from commlayer.launch import one_world, stores
from commlayer.launch.addresses import LOOPBACK
from commlayer.launch.launchers import LAUNCHERS
from commlayer.launch.startup import choose_backend

_POLL_SECONDS = 0.02
# After one rank fails, the others get this long to fail by themselves and print their own errors.
_SETTLE_SECONDS = 2.0
#: How long ranks get to end after a signal before they are killed. SIGTERM leaves time to save a checkpoint.
GRACE_SECONDS = {signal.SIGINT: 10.0, signal.SIGTERM: 30.0}
_WHY_ABORTED = (
    ". A library may abort after a timeout, which is then reported above, or when the ranks' tensors differ in size: "
    "COMMLAYER_CHECK=true shows where"
)


Condition = Callable[[], object]


def never() -> bool:
    return False


class Failure(NamedTuple):
    #: The rank that failed first. None if mpiexec ended the job before any rank's status was recorded.
    rank: int | None
    #: Negative for a signal, as in subprocess.
    returncode: int
    #: Whether a library seems to have aborted the process.
    aborted: bool = False
    #: The times at which the rank left its peers and ended, by which failures are ordered. A rank that crashed has 0
    #: for the first, so it comes before the ranks that noticed.
    times: Sequence[int] = (0, 0)

    def __str__(self) -> str:
        who = "a rank" if self.rank is None else f"rank {self.rank}"
        if self.returncode >= 0:
            how = f"exited with status {self.returncode}"
        else:
            how = f"was killed by signal {-self.returncode} ({signal.strsignal(-self.returncode)})"
        return f"{who} {how}{_WHY_ABORTED}" if self.aborted else f"{who} {how}"


class Nodes(NamedTuple):
    """This host's place among several that each run the same number of ranks, in torchrun's terms."""

    nnodes: int
    node_rank: int
    master_addr: str
    master_port: int


class Job:
    """Runs one Python command as ``nprocs`` ranks. Leaving its ``with`` block ends any that still run.

    On one host, this process serves the store on a free loopback port, so no rank has to outlive the others. With
    ``nodes``, host 0's launcher serves it.
    """

    def __init__(self, nprocs: int, settings: Settings, nodes: Nodes | None = None) -> None:
        self.nprocs, self._settings, self._nodes = nprocs, settings, nodes
        self._named: str | None = None
        self._mpiexec: str | None = None
        self._processes: list[subprocess.Popen[bytes]] = []
        self._store = stores.host_store(LOOPBACK, 0, timedelta(seconds=settings["timeout"]))
        self._scratch = tempfile.TemporaryDirectory(prefix="commlayer-", ignore_cleanup_errors=True)
        #: A temporary folder for the ranks' status files. It is private to the user, and removed with the job.
        self.folder = Path(self._scratch.name)
        self._lock_file = (self.folder / "lock").open("wb")
        fcntl.lockf(self._lock_file, fcntl.LOCK_EX)

    def start(self, arguments: Sequence[str], variables: Mapping[str, str] | None = None) -> None:
        """Start ``python *arguments`` on every rank, with ``variables`` added to the environment."""
        self._choose_launcher()
        cores = len(usable_cores())
        env = {
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores // self.nprocs))),
            "PYTHONUNBUFFERED": "1",
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(self._store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            stores.LAUNCHERS_PORT: str(self._store.port),
            "TORCHELASTIC_RESTART_COUNT": "0",
            LAUNCHERS_FOLDER: str(self.folder),
            **(variables or {}),
        }
        if self._nodes is not None:
            env |= {"MASTER_ADDR": self._nodes.master_addr, "MASTER_PORT": str(self._nodes.master_port)}
            env |= {"GROUP_RANK": str(self._nodes.node_rank), stores.LAUNCHERS_PORT: str(self._nodes.master_port)}
        # Run under ``python -m mpi4py``, which aborts MPI on a failing exit that would hang in MPI_Finalize.
        runner = [sys.executable] if self._mpiexec is None else [sys.executable, "-m", "mpi4py"]
        guarded = self._guarded([*runner, *arguments])
        if self._mpiexec is None:
            self._start_directly(guarded, env)
        else:
            self._start_through_mpiexec([self._mpiexec, "-n", str(self.nprocs), *guarded], env)

    def _choose_launcher(self) -> None:
        settings, nodes = self._settings, self._nodes
        name, adapter, device_type = choose_backend(settings)
        # Remember a non-default backend, to warn if the program never starts commlayer and so ignores it.
        self._named = None if name == registry.DEFAULTS[device_type] or settings.redirects else name
        if nodes is None and adapter.needs_mpiexec(settings.options_of(name)):
            self._mpiexec = mpiexec.find_mpiexec()

    def _guarded(self, command: Sequence[str]) -> list[str]:
        """Return the command that runs ``command`` under a guard."""
        # Pass the command in a file, since mpiexec would read a lone ":" as the start of another program.
        (self.folder / "command").write_text(json.dumps(command))
        return [sys.executable, "-m", guard.__name__, str(self.folder)]

    def _start_directly(self, command: list[str], env: dict[str, str]) -> None:
        nnodes, node_rank = self._nodes[:2] if self._nodes else (1, 0)
        for local_rank in range(self.nprocs):
            place = (node_rank * self.nprocs + local_rank, nnodes * self.nprocs, local_rank, self.nprocs)
            own = dict(zip(LAUNCHERS["torchrun"], map(str, place), strict=True))
            own["TORCHELASTIC_RUN_ID"] = "commlayer"  # This tells the ranks that an outer mpiexec did not start them.
            self._processes.append(subprocess.Popen(command, env=os.environ | env | own, start_new_session=True))

    def _start_through_mpiexec(self, command: list[str], env: dict[str, str]) -> None:
        env = mpiexec.on_loopback() | mpiexec.environment() | env | {"TORCHELASTIC_RUN_ID": RUN_ID_UNDER_MPIEXEC}
        self._processes = [subprocess.Popen(command, env=env, start_new_session=True)]

    def remark(self) -> str | None:
        """Return what the user should know of a job that has succeeded. Only host 0 says it."""
        if self._nodes is not None and self._nodes.node_rank > 0:
            return None
        remarks, size = [], self.nprocs * (1 if self._nodes is None else self._nodes.nnodes)
        if size > 1 and not (self.folder / one_world.MET).exists():
            remarks.append(
                f"the {size} ranks never met, so each has run alone. To work together, the program must call "
                "commlayer.init(), init_process_group or, under --redirect, hvd.init()."
            )
        if self._named is not None and not (self.folder / one_world.STARTED).exists():
            remarks.append(
                f"the program never started commlayer, so it did not run on {self._named}. To have its own "
                "init_process_group or hvd.init start that backend, pass --redirect."
            )
        if self._settings["profile"] and not (self.folder / one_world.STARTED).exists():
            remarks.append("there is no profile, since the program never started torch.distributed or commlayer.")
        return "\n".join(f"commlayer: {each}" for each in remarks)

    def running(self) -> bool:
        return None in [process.poll() for process in self._processes]

    def failed(self) -> bool:
        return any(process.poll() for process in self._processes) or any(self._recorded("status").values())

    def wait(self, interrupted: Condition = never, failed_elsewhere: Condition = never) -> Failure | None:
        """Wait until all ranks have ended, one has failed, or a condition is true. Return this host's first failure."""
        self._wait_until(lambda: self.failed() or failed_elsewhere() or interrupted())
        if self.failed() or failed_elsewhere():
            self._wait_until(interrupted, _SETTLE_SECONDS)
        if not self.failed():
            return None
        statuses, pids, left = self._recorded("status"), self._recorded("pid"), self._recorded("left")
        failures = [self._failure(rank, status, left.get(pids[rank], 0)) for rank, status in statuses.items() if status]
        if failures:
            return min(failures, key=lambda failure: tuple(failure.times))
        index, process = next((i, p) for i, p in enumerate(self._processes) if p.returncode)
        first_rank = 0 if self._nodes is None else self._nodes.node_rank * self.nprocs
        return Failure(None if self._mpiexec else first_rank + index, process.returncode)

    def _failure(self, rank: int, status: int, left: int) -> Failure:
        # An MPI abort exits with MPI's error code, whereas Python's own failures exit with 1 or 2.
        by_mpi = self._mpiexec is not None and status > 2 and not left
        ended = (self.folder / f"{rank}.status").stat().st_mtime_ns
        return Failure(rank, status, by_mpi or status == -signal.SIGABRT, (left, ended))

    def stop(self, signum: signal.Signals = signal.SIGTERM, give_up: Condition = never) -> None:
        """Signal the ranks that still run, and wait for them to end, or for ``give_up()`` to be true."""
        signalled: set[int] = set()

        def signal_all() -> object:
            # Repeat at each poll, since a rank may still be starting.
            signalled.update(self.send_signal(signum, but=signalled))
            return give_up()

        self._wait_until(signal_all, GRACE_SECONDS.get(signum, GRACE_SECONDS[signal.SIGTERM]))

    def send_signal(self, signum: signal.Signals, but: Collection[int] = ()) -> list[int]:
        """Signal the running ranks, except those in ``but``, and return their numbers.

        Ctrl-C reaches a rank's whole process group, as in a terminal. Other signals reach the rank alone: they would
        kill its data loader's workers, and the loader would raise before the rank has saved.
        """
        skipped = {*but, *self._recorded("status")}
        pids = {rank: pid for rank, pid in self._recorded("pid").items() if rank not in skipped}
        for pid in pids.values():
            with contextlib.suppress(ProcessLookupError):
                group = os.getpgid(pid)
                os.kill(-group if signum is signal.SIGINT else pid, signum)
                os.killpg(group, signal.SIGCONT)
        return list(pids)

    def close(self) -> None:
        """Kill what still runs, and remove the job's folder."""
        self._lock_file.close()
        self._wait_until(never, 2.0)
        for process in self._processes:
            process.kill()
            process.wait()
        self._scratch.cleanup()

    def __enter__(self) -> Job:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None:
                self.stop(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
        finally:
            self.close()

    def _recorded(self, suffix: str) -> dict[int, int]:
        return {int(path.stem): int(path.read_text() or 0) for path in sorted(self.folder.glob(f"*.{suffix}"))}

    def _wait_until(self, done: Condition, seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while self.running() and not done() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
