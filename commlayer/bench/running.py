"""Runs a benchmark: on ranks that are started here, one backend after another, or as one rank of a launcher's job."""

from __future__ import annotations

import json
import signal
import socket
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from commlayer.bench import machine, report
from commlayer.bench.cases import Case
from commlayer.bench.outputs import Outputs
from commlayer.bench.planning import Ranks
from commlayer.bench.results import Result, Run, kind_of
from commlayer.core import registry
from commlayer.core.communicator import Communicator
from commlayer.environment import usable_cores
from commlayer.errors import CommError, ConfigError, first_line
from commlayer.jobs import spawning
from commlayer.launch import startup

#: If the ranks send no heartbeat for this long beyond the timeout, they have hung and cannot report it themselves.
_SILENCE_SECONDS = 20.0
_POLL_SECONDS = 0.25
_INTERRUPTED = "it was interrupted."


class Task(NamedTuple):
    """A benchmark, as each rank runs it."""

    #: Returns the rows, given the communicator and the function that sends a heartbeat.
    measure: Callable[[Communicator, Callable[[], object]], Iterable[Any]]
    #: The largest buffer of a rank.
    nbytes: int
    #: Only the benchmark of collectives has cases. It sends heartbeats, and each row is printed as its case ends.
    cases: Sequence[Case] = ()
    bare: bool = False

    @property
    def topics(self) -> int:
        return len({(case.collective, case.dtype, case.op) for case in self.cases})


def benchmark(task: Task, ranks: Ranks, outputs: Outputs) -> bool:
    """Measure, write the files and print the summary. Return whether every backend finished with right results."""
    run = Run[Any](machine.describe())
    for signum in (signal.SIGTERM, signal.SIGHUP):
        if ranks.own_rank in (None, 0) and signal.getsignal(signum) is signal.SIG_DFL:
            signal.signal(signum, lambda number, _: sys.exit(128 + number))
    try:
        if ranks.own_rank is None:
            outputs.require_possible(task.topics)
            for backend in _startable(run, ranks, task.nbytes):
                _announce(run, task, backend, ranks.world_size)
                run.failures[backend] = _INTERRUPTED
                _conclude(run, task, backend, _supervise(run, task, backend, ranks))
        else:
            _as_a_rank(run, task, ranks, outputs)
    finally:  # After a signal or an error too, so that what was measured is kept.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if run.results or (run.failures and ranks.own_rank is None):
            outputs.finish([run])
    return not run.failures and not any(isinstance(row, Result) and row.wrong for row in run.results)


def _startable(run: Run[Any], ranks: Ranks, nbytes: int) -> list[str]:
    """Return the backends that can start here. One that the user named and that cannot is added to the failures."""
    machine.require_memory(nbytes, ranks.world_size, torch.device("cpu"))
    usable, obstacles = [], {}
    for backend in ranks.backends or registry.backend_names():
        try:
            startup.choose_backend(ranks.settings_for(backend))
            usable.append(backend)
        except CommError as error:
            obstacles[backend] = str(error)
    if not usable:
        raise ConfigError(next(iter(obstacles.values())))
    if ranks.backends:
        run.failures |= obstacles
    elif obstacles:
        print(f"# Not usable here: {', '.join(obstacles)}. commlayer doctor says why.")
    _warn_of_crowding([(ranks.world_size, len(usable_cores()))])
    return usable


def _supervise(run: Run[Any], task: Task, backend: str, ranks: Ranks) -> str | None:
    """Run one backend's job, and return the reason if it fails."""
    limit = ranks.settings_for(backend)["timeout"] + _SILENCE_SECONDS
    heard_at, unfinished, rows_before = time.monotonic(), "", len(run.results)

    def has_gone_silent() -> bool:
        nonlocal heard_at, unfinished
        time.sleep(_POLL_SECONDS)  # Sleep, so that this process does not compete with the ranks for cores.
        if news := channel.read():
            heard_at = time.monotonic()
            *lines, unfinished = (unfinished + news).split("\n")
            for row in map(json.loads, filter(None, lines)):
                _record(run, task, kind_of(row)(**row))
        return bool(task.cases and time.monotonic() - heard_at > limit)

    with tempfile.NamedTemporaryFile("r", prefix="commlayer-") as channel:
        try:
            job = spawning.start(
                _spawned_rank, ranks.world_size, (task, Path(channel.name)), {**ranks.settings, "backend": backend}
            )
        except (RuntimeError, OSError) as error:
            return f"{first_line(error)}."
        with job:
            failure = job.wait(interrupted=has_gone_silent)
            has_gone_silent()
            if failure is not None:
                return str(spawning.error_of(job, failure)).strip().splitlines()[-1].removeprefix("spawn: ")
            if job.running():
                return f"it hung, and was ended after {limit:.0f} s."
            if len(run.results) - rows_before < max(len(task.cases), 1):
                return "its ranks exited before they had finished."
            return None


def _spawned_rank(comm: Communicator, task: Task, path: Path) -> None:
    """Measure on one spawned rank. Rank 0 writes a line for each row, and empty lines as a heartbeat."""
    with path.open("a", buffering=1) as file:

        def send(line: str = "") -> None:
            if comm.rank == 0:
                print(line, file=file)

        for row in _rows(comm, task, send):
            send(json.dumps(asdict(row)))


def _as_a_rank(run: Run[Any], task: Task, ranks: Ranks, outputs: Outputs) -> None:
    """Take part in a launcher's job. Only rank 0 prints rows, and only its ``run`` gets results."""
    with startup.init(ranks.backends[0] if ranks.backends else None, **ranks.settings) as comm:
        _require_on_all(comm, lambda: outputs.require_possible(task.topics) if comm.rank == 0 else None)
        hosts: dict[str, list[set[int]]] = defaultdict(list)
        for host, cores in comm.all_gather_object((socket.gethostname(), usable_cores())):
            hosts[host].append(cores)
        if comm.rank == 0:
            loads = [(len(own), len(set().union(*own))) for own in hosts.values()]
            run.machine |= {"hosts": len(hosts), "cores": loads[0][1]}
            _warn_of_crowding(loads)
            _announce(run, task, comm.backend, comm.world_size)
        run.failures[comm.backend], reason = _INTERRUPTED, None
        try:
            for row in _rows(comm, task, lambda: None):
                if comm.rank == 0:
                    _record(run, task, row)
        except ConfigError:
            raise
        except CommError as error:
            reason = str(error)
        _conclude(run, task, comm.backend, reason)


def _rows(comm: Communicator, task: Task, heartbeat: Callable[[], object]) -> Iterable[Any]:
    _require_on_all(comm, lambda: machine.require_memory(task.nbytes, comm.local_world_size, comm.device))
    return task.measure(comm, heartbeat)


def _require_on_all(comm: Communicator, check: Callable[[], None]) -> None:
    """Run a check on every rank, and raise on all of them if it fails on any, since hosts may differ."""
    problem = None
    try:
        check()
    except ConfigError as error:
        problem = str(error)
    if problems := list(filter(None, comm.all_gather_object(problem))):
        raise ConfigError(problems[0])


def _warn_of_crowding(loads: Iterable[tuple[int, int]]) -> None:
    """``loads`` has each host's numbers of ranks and of cores."""
    if warnings := [warning for load in loads if (warning := machine.crowding(*load))]:
        print(f"commlayer: warning: {warnings[0]}", file=sys.stderr)


def _announce(run: Run[Any], task: Task, backend: str, world_size: int) -> None:
    library = run.machine["libraries"][backend] = registry.load(backend).probe()
    heading = report.heading(backend, library, world_size, bare=task.bare) if task.cases else f"# Measuring {backend}."
    print(heading, flush=True)


def _record(run: Run[Any], task: Task, row: Any) -> None:
    run.results.append(row)
    if task.cases:
        print(report.row(row, bare=task.bare), flush=True)


def _conclude(run: Run[Any], task: Task, backend: str, reason: str | None) -> None:
    if reason is None:
        del run.failures[backend]
        return
    done = sum(result.backend == backend for result in run.results)
    run.failures[backend] = reason + (f" The next case was {task.cases[done]}." if 0 < done < len(task.cases) else "")
    print(f"# {backend} failed: {run.failures[backend]}", flush=True)
