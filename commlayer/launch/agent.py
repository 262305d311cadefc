"""``commlayer run`` as one of torch's elastic agents. The agent starts, watches, stops and restarts a `Job`."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import RunResult, SimpleElasticAgent, WorkerSpec, WorkerState
from torch.distributed.elastic.events.api import Event
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo

from commlayer.errors import CommError
from commlayer.launch.addresses import LOOPBACK
from commlayer.launch.attempts import Attempts
from commlayer.launch.guard import FORWARDED, WARNINGS, shell_status
from commlayer.launch.job import Failure, Job, Nodes
from commlayer.launch.node_check import NodeCheck
from commlayer.watch.exits import print_report


class _Interrupted(Exception):
    """The launcher has received a signal that ends the job. torch would log its own exception for this."""


class _ThisHostAlone(RendezvousHandler):
    """A rendezvous that shows torch one host with one worker. torch's own rendezvous would renumber the hosts."""

    def next_rendezvous(self) -> RendezvousInfo:
        return RendezvousInfo(dist.HashStore(), 0, 1, RendezvousStoreInfo(LOOPBACK, 0))

    def get_backend(self) -> str:
        return "commlayer"

    def get_run_id(self) -> str:
        return "commlayer"

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True


class Agent(SimpleElasticAgent):
    def __init__(
        self,
        new_job: Callable[[Nodes | None], Job],
        command: Sequence[str],
        variables: Mapping[str, str],
        max_restarts: int,
    ) -> None:
        # torch requires these two, but only passes them on to workers.
        place = {"master_addr": LOOPBACK, "master_port": 1}
        super().__init__(
            WorkerSpec(
                "commlayer",
                1,
                _ThisHostAlone(),
                entrypoint="python",
                max_restarts=max_restarts,
                monitor_interval=0.01,
                **place,  # type: ignore[arg-type]
            )
        )
        self._new_job, self._command, self._variables = new_job, command, variables
        self._max_restarts, self._restarts = max_restarts, 0
        self._signals: list[signal.Signals] = []
        self._stop_signal = signal.SIGTERM
        self._job: Job | None = None
        self._failure: Failure | None = None
        self._nodes: Nodes | None = None
        self._node_check: NodeCheck | None = None
        self._attempts: Attempts | None = None

    def run_job(self, nodes: Nodes | None, nprocs: int, timeout: float) -> int:
        """Run until the job succeeds, exhausts its restarts or is interrupted. Return the exit status."""
        for signum in FORWARDED:
            if signal.getsignal(signum) is not signal.SIG_IGN or signum is not signal.SIGHUP:  # Respect nohup.
                signal.signal(signum, lambda number, _: self._signals.append(signal.Signals(number)))
        self._nodes = nodes
        if nodes is not None:
            flags = f"--nnodes {nodes.nnodes} -n {nprocs} --max-restarts {self._max_restarts}"
            self._node_check = NodeCheck(nodes, flags)
        try:
            with contextlib.ExitStack() as stack:
                if nodes is not None and self._max_restarts:
                    self._attempts = stack.enter_context(contextlib.closing(Attempts(nodes, timeout)))
                self.run()
        except _Interrupted:
            return 128 + self._stop_signal
        except CommError as error:
            if self._failure is None:
                raise
            print_report(f"commlayer: {error}")
        if self._failure is not None:
            print_report(f"commlayer: {self._failure}.")
        return 0 if self._failure is None else shell_status(self._failure.returncode)

    def _start_workers(self, worker_group: object) -> dict[int, Any]:
        self._raise_if_stopped()
        if self._failure is not None:
            self._restarts += 1
            print_report(
                f"commlayer: {self._failure}. Starting all ranks again ({self._restarts} of {self._max_restarts})."
            )
        self._job = self._new_job(self._attempts.begin(self._raise_if_stopped) if self._attempts else self._nodes)
        counts = {"TORCHELASTIC_RESTART_COUNT": self._restarts, "TORCHELASTIC_MAX_RESTARTS": self._max_restarts}
        self._job.start(self._command, {**self._variables, **{name: str(count) for name, count in counts.items()}})
        return {}

    def _monitor_workers(self, worker_group: object) -> RunResult:
        job, attempts = self._job, self._attempts
        assert job is not None

        def must_end() -> object:
            if self._node_check is not None:
                self._node_check.raise_problem()
            return self._is_asked_to_stop() or (attempts and attempts.failure())

        self._failure = job.wait(interrupted=must_end)
        self._raise_if_stopped()
        if attempts is not None:
            self._failure = attempts.end(self._failure or attempts.failure(), self._raise_if_stopped)
        if self._failure is not None:
            return RunResult(WorkerState.FAILED)
        if remark := job.remark():
            print_report(remark)
        return RunResult(WorkerState.SUCCEEDED, return_values={0: None})

    def _stop_workers(self, worker_group: object = None, *_: object, **__: object) -> None:
        if self._job is not None:
            with self._job as job:
                job.stop(self._stop_signal, give_up=self._is_asked_to_stop)
            self._job = None

    def _shutdown(self, *_: object, **__: object) -> None:
        self._stop_workers()

    def _construct_event(self, state: str, source: Any, *_: object, **__: object) -> Event:
        """Skip the look-up of the host's name, which can take seconds. torch discards these events anyway."""
        return Event(state, source)

    def _is_asked_to_stop(self) -> bool:
        """Forward preemption warnings to the ranks, and return whether a signal to stop is pending."""
        for warning in [each for each in self._signals if each in WARNINGS]:
            self._signals.remove(warning)
            if self._job is not None:
                self._job.send_signal(warning)
        return any(each not in WARNINGS for each in self._signals)

    def _raise_if_stopped(self) -> None:
        if self._node_check is not None:
            self._node_check.raise_problem()
        if self._is_asked_to_stop():
            self._stop_signal = self._signals.pop(0)
            raise _Interrupted
