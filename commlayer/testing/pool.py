"""Rank processes that are started once, and then run one test after another."""

from __future__ import annotations

import atexit
import contextlib
import pickle
import socket
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Client, Connection, wait
from typing import Any, TypeVar

from commlayer.core.communicator import Communicator
from commlayer.jobs import spawning
from commlayer.jobs.job import Job

T = TypeVar("T")

_START_SECONDS = 120.0
# After one rank has failed, the others are probably waiting for it in a collective.
_STRAGGLER_SECONDS = 3.0


class RankPool:
    """``nprocs`` real ranks with an open communicator. They start on first use, and again after a failure."""

    def __init__(self, nprocs: int, **settings: Any) -> None:
        self.nprocs = nprocs
        self.settings = settings
        self._job: Job | None = None
        self._ranks: dict[Connection, int] = {}

    def run(self, fn: Callable[..., T], *args: Any, deadline: float = 120.0) -> list[T]:
        """Return each rank's ``fn(comm, *args)``. Raise AssertionError if one raises, dies or misses the deadline."""
        task = pickle.dumps((fn, args))
        try:
            if self._job is None:
                self._start()
            for connection in self._ranks:
                connection.send_bytes(task)
            return self._collect(deadline)
        except BaseException:
            self._end(politely=False)
            raise

    def close(self) -> None:
        self._end(politely=True)

    def __enter__(self) -> RankPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/pool")
            listener.listen()
            self._job = job = spawning.start(_serve, self.nprocs, [f"{folder}/pool"], self.settings)
            atexit.register(self.close)
            end = time.monotonic() + _START_SECONDS
            while len(self._ranks) < self.nprocs:
                if wait([listener], 0.1):
                    connection = Connection(listener.accept()[0].detach())
                    self._ranks[connection] = connection.recv()
                elif job.failed() and (failure := job.wait()) is not None:
                    raise spawning.error_of(job, failure)
                elif time.monotonic() > end:
                    raise AssertionError(f"The ranks did not start within {_START_SECONDS:.0f} s.")

    def _collect(self, deadline: float) -> list[Any]:
        results: dict[int, Any] = {}
        problems: list[str] = []
        waiting = dict(self._ranks)
        end = time.monotonic() + deadline
        while waiting and (ready := wait(list(waiting), max(0.0, end - time.monotonic()))):
            for connection in [connection for connection in waiting if connection in ready]:
                rank = waiting.pop(connection)
                try:
                    problem, results[rank] = pickle.loads(connection.recv_bytes())
                except (EOFError, OSError):
                    problem = "It died."
                if problem:
                    problems.append(f"Rank {rank}: {problem}")
                    end = min(end, time.monotonic() + _STRAGGLER_SECONDS)
        problems += [f"Rank {rank}: It did not answer in time." for rank in waiting.values()]
        if problems:
            raise AssertionError("\n".join(problems))
        return [results[rank] for rank in range(self.nprocs)]

    def _end(self, *, politely: bool) -> None:
        job, self._job = self._job, None
        atexit.unregister(self.close)
        if job is not None and not politely:
            job.close()
        while self._ranks:
            self._ranks.popitem()[0].close()
        if job is not None and politely:
            with job:
                end = time.monotonic() + 30
                job.wait(lambda: time.monotonic() > end)


def _serve(comm: Communicator, address: str) -> None:
    with Client(address) as pool, contextlib.suppress(EOFError):
        pool.send(comm.rank)
        while True:
            task = pool.recv_bytes()
            try:
                fn, args = pickle.loads(task)
                answer = pickle.dumps((None, fn(comm, *args)))
            except BaseException:  # pytest's failures are not Exceptions.
                answer = pickle.dumps((traceback.format_exc(), None))
            pool.send_bytes(answer)
