"""Runs a benchmark: on ranks that are started here, one backend after another, or as one rank of a launcher's job."""

from __future__ import annotations

import json
import socket
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from commlayer.bench import machine, report, timing
from commlayer.bench.planning import Ranks, Task
from commlayer.bench.results import Result, Run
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


def on_this_host(run: Run, task: Task, ranks: Ranks) -> None:
    """Add to ``run`` the results of the named backends, or of all that can start here."""
    for backend in _startable(run, ranks, task.largest):
        _announce(run, task, backend, ranks.world_size)
        run.failures[backend] = _INTERRUPTED
        _conclude(run, task, backend, _supervise(run, task, backend, ranks))


def on_each_backend(
    run: Run[Any], ranks: Ranks, nbytes: int, check_outputs: Callable[[], None], measure: Callable[..., Any], *args: Any
) -> None:
    """Add ``measure(comm, *args)``'s rows to ``run``, for each backend. Under a launcher, only rank 0 gets them."""
    if ranks.own_rank is not None:
        with startup.init(ranks.backends[0] if ranks.backends else None, **ranks.settings) as comm:
            _require_on_all(comm, check_outputs if comm.rank == 0 else lambda: None)
            _require_on_all(comm, lambda: machine.require_memory(nbytes, comm.local_world_size, comm.device))
            rows = measure(comm, *args)
            run.results += rows if comm.rank == 0 else []
        return
    check_outputs()
    for backend in _startable(run, ranks, nbytes):
        print(f"# Measuring {backend}.", flush=True)
        try:
            run.results += spawning.spawn(measure, ranks.world_size, args, backend=backend, **ranks.settings)[0]
        except CommError as error:
            run.failures[backend] = str(error).strip().splitlines()[-1]
            print(f"# {backend} failed: {run.failures[backend]}", flush=True)


def _startable(run: Run[Any], ranks: Ranks, nbytes: int) -> list[str]:
    """Return the backends that can start here. One that the user named and that cannot is added to the failures."""
    backends, nprocs = ranks.backends, ranks.world_size
    machine.require_memory(nbytes, nprocs, torch.device("cpu"))
    usable, obstacles = [], {}
    for backend in backends or registry.backend_names():
        try:
            startup.choose_backend(ranks.settings_for(backend))
            usable.append(backend)
        except CommError as error:
            obstacles[backend] = str(error)
    if not usable:
        raise ConfigError(next(iter(obstacles.values())))
    if backends:
        run.failures |= obstacles
    elif obstacles:
        print(f"# Not usable here: {', '.join(obstacles)}. commlayer doctor says why.")
    _warn(machine.crowding(nprocs, len(usable_cores())))
    return usable


def as_a_rank(run: Run, task: Task, ranks: Ranks, check_outputs: Callable[[], None]) -> None:
    """Take part in a launcher's job. Only rank 0 prints rows, and only its ``run`` gets results."""
    with startup.init(ranks.backends[0] if ranks.backends else None, **ranks.settings) as comm:
        _require_on_all(comm, check_outputs if comm.rank == 0 else lambda: None)
        hosts: dict[str, list[set[int]]] = defaultdict(list)
        for host, cores in comm.all_gather_object((socket.gethostname(), usable_cores())):
            hosts[host].append(cores)
        if comm.rank == 0:
            usable = [(len(ranks), len(set().union(*ranks))) for ranks in hosts.values()]
            run.machine |= {"hosts": len(hosts), "cores": usable[0][1]}
            _warn(next(filter(None, (machine.crowding(*host) for host in usable)), None))
            _announce(run, task, comm.backend, comm.world_size)
        run.failures[comm.backend], reason = _INTERRUPTED, None
        try:
            _measure_all(comm, task, lambda result: _record(run, task, result), lambda: None)
        except CommError as error:
            if isinstance(error, ConfigError):
                raise
            reason = str(error)
        _conclude(run, task, comm.backend, reason)


def _conclude(run: Run, task: Task, backend: str, reason: str | None) -> None:
    if reason is None:
        del run.failures[backend]
        return
    done = sum(result.backend == backend for result in run.results)
    run.failures[backend] = reason + (f" The next case was {task.cases[done]}." if 0 < done < len(task.cases) else "")
    print(f"# {backend} failed: {run.failures[backend]}", flush=True)


def _measure_all(comm: Communicator, task: Task, record: Callable[[Result], None], on_round: timing.Call) -> None:
    _require_on_all(comm, lambda: machine.require_memory(task.largest, comm.local_world_size, comm.device))
    for case in task.cases:
        result = timing.measure(comm, case, task.seconds, bare=task.bare, on_round=on_round)
        if comm.rank == 0:
            record(result)


def _require_on_all(comm: Communicator, check: Callable[[], None]) -> None:
    """Run a check on every rank, and raise on all of them if it fails on any, since hosts may differ."""
    problem = None
    try:
        check()
    except ConfigError as error:
        problem = str(error)
    if problems := list(filter(None, comm.all_gather_object(problem))):
        raise ConfigError(problems[0])


def _spawned_rank(comm: Communicator, task: Task, path: Path) -> None:
    """Measure on one spawned rank. Rank 0 writes a line for each result, and empty lines as a heartbeat."""
    with path.open("a", buffering=1) as file:
        _measure_all(
            comm,
            task,
            lambda result: print(json.dumps(asdict(result)), file=file),
            lambda: comm.rank or print(file=file),
        )


def _supervise(run: Run, task: Task, backend: str, ranks: Ranks) -> str | None:
    """Run one backend's job, and return the reason if it fails."""
    limit = ranks.settings_for(backend)["timeout"] + _SILENCE_SECONDS
    heard_at, unfinished = time.monotonic(), ""

    def has_gone_silent() -> bool:
        nonlocal heard_at, unfinished
        time.sleep(_POLL_SECONDS)  # Sleep, so that this process does not compete with the ranks for cores.
        if news := channel.read():
            heard_at, (*lines, unfinished) = time.monotonic(), (unfinished + news).split("\n")
            for line in filter(None, lines):
                _record(run, task, Result(**json.loads(line)))
        return bool(time.monotonic() - heard_at > limit)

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
            return f"it hung, and was ended after {limit:.0f} s." if job.running() else None


def _announce(run: Run, task: Task, backend: str, world_size: int) -> None:
    library = run.machine["libraries"][backend] = registry.load(backend).probe()
    print(report.heading(backend, library, world_size, bare=task.bare), flush=True)


def _record(run: Run, task: Task, result: Result) -> None:
    run.results.append(result)
    print(report.row(result, bare=task.bare), flush=True)


def _warn(warning: str | None) -> None:
    if warning is not None:
        print(f"commlayer: warning: {warning}", file=sys.stderr)
