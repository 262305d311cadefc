"""Keeps the launchers of several hosts on the same attempt at a job, so that they restart together.

Host 0's launcher serves a store at the master port. A thread in each launcher keeps writing its own state there and
reading the others', so the main thread never blocks on a store that is cut off. Each attempt uses a new port.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from commlayer.errors import CommTimeoutError, LaunchError
from commlayer.launch import keepalive, stores
from commlayer.launch.addresses import to_listen_on
from commlayer.launch.deadline import Deadline
from commlayer.launch.job import GRACE_SECONDS, Failure, Nodes
from commlayer.watch.reports import named

_STORE_TIMEOUT = timedelta(days=400)
_LEAVING_SECONDS = 5.0


@dataclasses.dataclass
class _State:
    #: The attempt that this launcher is ready for or running, and the last ones that succeeded and failed on its host.
    attempt: int = -1
    succeeded: int = -1
    failed: int = -1
    failure: Any = None
    #: On host 0, the port at which the ranks of `attempt` meet.
    port: int = 0
    has_left: bool = False
    heartbeat: int = 0


class Attempts:
    def __init__(self, nodes: Nodes, timeout: float) -> None:
        self._nodes, self._timeout = nodes, timeout
        self._listens_on = to_listen_on(nodes.master_addr)
        self._keys = [f"launcher/{host}" for host in range(nodes.nnodes)]
        self._mine, self._states = _State(), [_State() for _ in self._keys]
        self._heard_at = [time.monotonic()] * nodes.nnodes
        self._store: dist.Store | None = None
        if nodes.node_rank == 0:
            self._store = stores.host_store(self._listens_on, nodes.master_port, _STORE_TIMEOUT)
            for key in self._keys:
                self._store.set(key, "{}")
        self._thread = threading.Thread(target=self._share_states, name="commlayer-attempts", daemon=True)
        self._thread.start()

    def begin(self, check_signals: Callable[[], None]) -> Nodes:
        """Wait until every host is ready for the next attempt, and return where that attempt's ranks meet."""
        nodes, attempt = self._nodes, self._mine.attempt + 1
        if nodes.node_rank == 0:
            with keepalive.listen(self._listens_on, 0) as free:
                self._mine.port = free.getsockname()[1]
        self._mine.attempt = attempt

        def missing() -> list[int]:
            behind = [host for host, state in enumerate(self._states) if state.attempt < attempt]
            return [0] if self._store is None else [host for host in behind if host != nodes.node_rank]

        def all_are_ready() -> bool:
            check_signals()
            if left := [host for host in missing() if self._states[host].has_left]:
                raise LaunchError(f"The job cannot start again, since the launcher on {named(left, 'host')} has ended.")
            return not missing() and self._states[nodes.node_rank].attempt == attempt

        # Before a restart, another host may still be waiting for its ranks to end.
        deadline = Deadline(f"host {nodes.node_rank}", self._timeout + max(GRACE_SECONDS.values()) * bool(attempt))
        deadline.address = f"{nodes.master_addr}:{nodes.master_port}"
        if not deadline.wait_until(all_are_ready, lambda: named(missing(), "host")):
            raise CommTimeoutError(
                f"After {deadline.seconds:g} s, {named(missing(), 'host')} never arrived at {deadline.address}. Check "
                "that the launcher runs on every host, with --max-restarts, and can reach that address."
            )
        return nodes._replace(master_port=self._states[0].port)

    def failure(self) -> Failure | None:
        """Return a failure that any host has reported in this attempt."""
        return next((Failure(*each.failure) for each in self._states if each.failed == self._mine.attempt), None)

    def end(self, failure: Failure | None, check_signals: Callable[[], None]) -> Failure | None:
        """Report how this host's ranks have ended. If they succeeded, wait for the other hosts' outcome."""
        attempt = self._mine.attempt
        if failure is not None:
            self._mine.failure, self._mine.failed = failure, attempt
            return failure
        self._mine.succeeded = attempt
        while self.failure() is None and self._thread.is_alive() and any(map(self._runs, range(self._nodes.nnodes))):
            check_signals()
            time.sleep(0.05)
        return self.failure()

    def close(self) -> None:
        self._mine.has_left = True
        self._thread.join(_LEAVING_SECONDS if self._store is not None else 0)

    def _runs(self, host: int) -> bool:
        state, is_heard = self._states[host], time.monotonic() - self._heard_at[host] < self._timeout
        return is_heard and state.succeeded < self._mine.attempt and not state.has_left

    def _share_states(self) -> None:
        nodes = self._nodes
        pause = 0.1 * max(1, nodes.nnodes / 8)  # Poll less often in a large job, since each launcher reads every state.
        while self._store is None and not self._mine.has_left:
            with contextlib.suppress(OSError, RuntimeError):
                socket.create_connection((nodes.master_addr, nodes.master_port), 1).close()
                self._store = dist.TCPStore(nodes.master_addr, nodes.master_port, None, False, _STORE_TIMEOUT)
            time.sleep(pause)
        try:
            while self._store is not None and self._write_and_read(self._store):
                time.sleep(pause)
        except RuntimeError:  # The store has ended with host 0's launcher.
            self._states[0].has_left = True

    def _write_and_read(self, store: dist.Store) -> bool:
        """Exchange states once, and return whether to continue.

        When host 0 wants to leave, the other launchers leave too. Host 0 keeps serving the store until they have.
        """
        is_host_0 = self._nodes.node_rank == 0
        self._mine.heartbeat += 1
        mine = dataclasses.replace(self._mine, has_left=self._mine.has_left or self._states[0].has_left)
        store.set(self._keys[self._nodes.node_rank], json.dumps(dataclasses.asdict(mine)))
        if mine.has_left and not is_host_0:
            return False
        for host, text in enumerate(store.multi_get(self._keys)):
            state = _State(**json.loads(text))
            if state.heartbeat != self._states[host].heartbeat:
                self._heard_at[host] = time.monotonic()
            self._states[host] = state
        return not all(state.has_left or not state.heartbeat for state in self._states)
