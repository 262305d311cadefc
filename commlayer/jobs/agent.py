"""``commlayer run``: starts a `Job`, passes signals on to it, and starts it again after a failure."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Mapping, Sequence

from commlayer.errors import CommError
from commlayer.jobs.guard import FORWARDED, WARNINGS, shell_status
from commlayer.jobs.hosts import Hosts
from commlayer.jobs.job import Failure, Job, Nodes
from commlayer.watch.exits import print_report


class _Interrupted(Exception):
    """The launcher has received a signal that ends the job."""


class Agent:
    def __init__(
        self,
        new_job: Callable[[Nodes | None], Job],
        command: Sequence[str],
        variables: Mapping[str, str],
        max_restarts: int,
    ) -> None:
        self._new_job, self._command, self._variables, self._max_restarts = new_job, command, variables, max_restarts
        self._signals: list[signal.Signals] = []
        self._stop_signal = signal.SIGTERM
        self._job: Job | None = None

    def run_job(self, nodes: Nodes | None, nprocs: int, timeout: float) -> int:
        """Run until the job succeeds, exhausts its restarts or is interrupted. Return the exit status."""
        for signum in FORWARDED:
            if signal.getsignal(signum) is not signal.SIG_IGN or signum is not signal.SIGHUP:  # Respect nohup.
                signal.signal(signum, lambda number, _: self._signals.append(signal.Signals(number)))
        failure, hosts = None, None
        try:
            if nodes is not None:
                flags = f"--nnodes {nodes.nnodes} -n {nprocs} --max-restarts {self._max_restarts}"
                hosts = Hosts(nodes, flags, timeout, self._raise_if_stopped)
            for restarts in range(self._max_restarts + 1):
                self._raise_if_stopped()
                if failure is not None:
                    print_report(
                        f"commlayer: {failure}. Starting all ranks again ({restarts} of {self._max_restarts})."
                    )
                if (failure := self._attempt(restarts, hosts)) is None:
                    return 0
        except _Interrupted:
            return 128 + self._stop_signal
        except CommError as error:
            if failure is None:
                raise
            print_report(f"commlayer: {error}")
        finally:
            if hosts is not None:
                hosts.close()
        assert failure is not None
        print_report(f"commlayer: {failure}.")
        return shell_status(failure.returncode)

    def _attempt(self, restarts: int, hosts: Hosts | None) -> Failure | None:
        """Run this host's ranks once, and return the first failure on any host."""
        counts = {"TORCHELASTIC_RESTART_COUNT": str(restarts), "TORCHELASTIC_MAX_RESTARTS": str(self._max_restarts)}
        with contextlib.closing(self._new_job(hosts.begin() if hosts else None)) as job:
            self._job = job
            try:
                job.start(self._command, {**self._variables, **counts})
                failure = job.wait(self._is_asked_to_stop, failed_elsewhere=lambda: hosts and hosts.failure())
                self._raise_if_stopped()
                if hosts is not None:
                    failure = hosts.end(failure)
                if failure is None and (remark := job.remark()):
                    print_report(remark)
                return failure
            finally:
                job.stop(self._stop_signal, give_up=self._is_asked_to_stop)
                self._job = None

    def _is_asked_to_stop(self) -> bool:
        """Forward preemption warnings to the ranks, and return whether a signal to stop is pending."""
        for warning in [each for each in self._signals if each in WARNINGS]:
            self._signals.remove(warning)
            if self._job is not None:
                self._job.send_signal(warning)
        return any(each not in WARNINGS for each in self._signals)

    def _raise_if_stopped(self) -> None:
        if self._is_asked_to_stop():
            self._stop_signal = self._signals.pop(0)
            raise _Interrupted
