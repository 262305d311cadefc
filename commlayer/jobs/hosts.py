"""Keeps the launchers of several hosts in step: they compare their flags, start together and restart together.

Host 0's launcher serves a store at the master port. A thread in each launcher keeps writing its own
state there and reading the others', so the main thread never blocks on a store that is cut off. The first attempt's
ranks meet at that store too. Each later attempt gets a new one, since torch would read an earlier attempt's keys.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from commlayer.errors import CommTimeoutError, LaunchError
from commlayer.jobs.job import GRACE_SECONDS, Failure, Nodes
from commlayer.launch import stores
from commlayer.launch.addresses import to_listen_on
from commlayer.launch.deadline import Deadline
from commlayer.watch.reports import named

_STORE_TIMEOUT = timedelta(days=400)
#: How long the store outlives its launcher's job, so that the others can read how that has ended.
_LEAVING_SECONDS = 5.0
#: A launcher on this machine that serves the store answers within this time.
_ANSWER_SECONDS = 6.0
#: After a failure, the other hosts get this long to report theirs, which may have come first.
_REPORT_SECONDS = 4.0


@dataclasses.dataclass
class _State:
    #: The launcher's host and process.
    name: str = ""
    #: The attempt that this launcher is ready for or running.
    attempt: int = -1
    #: The last attempt that has ended on this host, and its first `Failure` here, if any.
    ended: int = -1
    failure: Any = None
    #: On host 0, the port at which the ranks of `attempt` meet.
    port: int = 0
    has_left: bool = False
    heartbeat: int = 0


class Hosts:
    """``flags`` must be equal on all hosts. ``check_signals`` is called during each wait, and may raise to end it."""

    def __init__(self, nodes: Nodes, flags: str, timeout: float, check_signals: Callable[[], None]) -> None:
        self._nodes, self._flags, self._timeout, self._check_signals = nodes, flags, timeout, check_signals
        self._keys = [f"launcher/{host}" for host in range(nodes.nnodes)]
        self._mine = _State(f"{socket.gethostname()} (pid {os.getpid()})", port=nodes.master_port)
        self._states, self._heard_at = [_State() for _ in self._keys], [time.monotonic()] * nodes.nnodes
        #: Why the job cannot start, and why this launcher could not serve the store.
        self._problem = self._port_problem = ""
        self._is_connected = self._has_begun = False
        self._listens_on = to_listen_on(nodes.master_addr)
        self._serves_until = math.inf
        #: The stores that this launcher serves: at the master port, and for the ranks of a later attempt.
        self._store: dist.TCPStore | None = None
        self._attempts_store: dist.TCPStore | None = None
        if nodes.node_rank == 0:
            self._serve()
        self._thread = threading.Thread(target=self._share_states, name="commlayer-hosts", daemon=True)
        self._thread.start()

    def begin(self) -> Nodes:
        """Wait until every host is ready for the next attempt, and return where that attempt's ranks meet."""
        nodes, attempt, seconds = self._nodes, self._mine.attempt + 1, self._timeout
        if attempt:
            seconds += max(GRACE_SECONDS.values())  # Another host may still be waiting for its ranks to end.
            if nodes.node_rank == 0:
                self._attempts_store = stores.host_store(self._listens_on, 0, _STORE_TIMEOUT)
                self._mine.port = self._attempts_store.port
        self._mine.attempt, deadline = attempt, Deadline(f"host {nodes.node_rank}", seconds)
        deadline.address = f"{nodes.master_addr}:{nodes.master_port}"

        def missing() -> list[int]:
            behind = [host for host, state in enumerate(self._states) if state.attempt < attempt]
            return [host for host in behind if host != nodes.node_rank] if self._is_connected else [0]

        def all_are_ready() -> bool:
            self._check_signals()
            if self._problem:
                raise LaunchError(self._problem)
            if self._port_problem and not self._is_connected and deadline.left() < seconds - _ANSWER_SECONDS:
                raise LaunchError(self._port_problem)
            if attempt and (left := [host for host in missing() if self._states[host].has_left]):
                raise LaunchError(f"The job cannot start again, since the launcher on {named(left, 'host')} has ended.")
            return all(state.attempt >= attempt for state in self._states)

        if not deadline.wait_until(all_are_ready, lambda: named(missing(), "host")):
            raise CommTimeoutError(
                f"After {deadline.seconds:g} s, {named(missing(), 'host')} never arrived at {deadline.address}. Check "
                "that the launcher runs on every host, and can reach that address."
            )
        return nodes._replace(master_port=self._states[0].port)

    def failure(self) -> Failure | None:
        """Return the first of the failures that the hosts have reported in this attempt, by their clocks."""
        states = [each for each in (self._mine, *self._states) if each.ended == self._mine.attempt]
        failures = [Failure(*each.failure) for each in states if each.failure is not None]
        return min(failures, key=lambda failure: tuple(failure.times), default=None)

    def end(self, failure: Failure | None) -> Failure | None:
        """Report this host's first failure, if any. Wait for the other hosts' reports, and return the first of all."""
        self._mine.failure, self._mine.ended = failure, self._mine.attempt
        give_up_at = math.inf
        while self._thread.is_alive() and any(map(self._runs, range(self._nodes.nnodes))):
            self._check_signals()
            if self.failure() is not None:
                give_up_at = min(give_up_at, time.monotonic() + _REPORT_SECONDS)
            if time.monotonic() > give_up_at:
                break
            time.sleep(0.05)
        return self.failure()

    def close(self) -> None:
        self._mine.has_left, self._serves_until = True, time.monotonic() + _LEAVING_SECONDS
        # The thread must have ended or be stuck. One that returns from torch while Python exits aborts the process.
        self._thread.join(_LEAVING_SECONDS + 1 if self._is_connected else 1)
        if self._problem and self._store is not None:
            time.sleep(_LEAVING_SECONDS / 3)  # Let the other launchers read the problem too.

    def _runs(self, host: int) -> bool:
        state, is_heard = self._states[host], time.monotonic() - self._heard_at[host] < self._timeout
        return is_heard and state.ended < self._mine.attempt and not state.has_left

    def _serve(self) -> None:
        try:
            store = stores.host_store(self._listens_on, self._nodes.master_port, _STORE_TIMEOUT)
        except LaunchError:  # Another launcher on this machine may serve it.
            if self._nodes.node_rank == 0:
                self._port_problem = f"Port {self._nodes.master_port} is taken. Give all hosts another --master-port."
            return
        for key in self._keys:
            store.set(key, "{}")
        store.set("launcher/problem", "")
        store.set("launcher/server", json.dumps([self._nodes.node_rank, self._mine.name, self._flags]))
        self._store = store

    def _share_states(self) -> None:
        pause = 0.1 * max(1, self._nodes.nnodes / 8)  # Poll less often in a large job, since each reads every state.
        patience = time.monotonic() + _ANSWER_SECONDS
        while (store := self._connect()) is None:
            if self._mine.has_left:
                return
            # If no launcher has --node-rank 0, the one at the master address serves, so that they find that out.
            if self._store is None and self._listens_on and time.monotonic() > patience:
                self._serve()
            time.sleep(pause)
        server = 0
        try:
            server, name, flags = json.loads(store.get("launcher/server"))
            if store.check(["launcher/begun"]):
                self._problem = f"The job of {name} runs at port {self._nodes.master_port}. Use another --master-port."
                return
            self._is_connected = True
            if flags != self._flags:
                problem = f"The launcher on {self._mine.name} has {self._flags}, but that on {name} has {flags}."
                store.set("launcher/problem", f"{problem} Make them equal.")
            while self._exchange(store, is_server=name == self._mine.name):
                time.sleep(pause)
        except RuntimeError:  # The store has ended with its launcher.
            self._states[server].has_left = True

    def _connect(self) -> dist.Store | None:
        """Go by the master address even if this launcher serves a store, since another host may take itself for 0."""
        address = self._nodes.master_addr, self._nodes.master_port
        with contextlib.suppress(OSError, RuntimeError):
            socket.create_connection(address, 1).close()
            return dist.TCPStore(*address, None, False, _STORE_TIMEOUT)
        return None

    def _exchange(self, store: dist.Store, *, is_server: bool) -> bool:
        """Read the others' states and write this one's. Return whether to go on, as the server does until all leave."""
        node_rank, mine = self._nodes.node_rank, dataclasses.replace(self._mine, heartbeat=self._mine.heartbeat + 1)
        if not self._has_begun and (problem := store.get("launcher/problem").decode()):
            self._problem = problem
            return False
        for host, text in enumerate(store.multi_get(self._keys)):
            state = _State(**json.loads(text))
            if state.heartbeat != self._states[host].heartbeat:
                self._heard_at[host] = time.monotonic()
            self._states[host] = state
        # Before this launcher has written, the name may be that of one that has been started again.
        if self._mine.heartbeat and (other := self._states[node_rank].name) != mine.name:
            store.set(
                "launcher/problem",
                f"Two hosts have --node-rank {node_rank}: {' and '.join(sorted((mine.name, other)))}. Give each host "
                f"its own, from 0 to {self._nodes.nnodes - 1}, and give 0 to {self._nodes.master_addr}.",
            )
        store.set(self._keys[node_rank], json.dumps(dataclasses.asdict(mine)))
        self._mine.heartbeat = mine.heartbeat
        if not self._has_begun and all(state.attempt >= 0 for state in self._states):
            self._has_begun = True
            store.set("launcher/begun", "")
        others_stay = any(state.heartbeat and not state.has_left for state in self._states)
        return not mine.has_left or (is_server and others_stay and time.monotonic() < self._serves_until)
