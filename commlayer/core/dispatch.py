"""Decides when and on which thread a checked call runs, and explains its failure."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, TypeVar

import torch

from commlayer.backend import Pending
from commlayer.core.objects import all_gather_bytes
from commlayer.core.operands import Operand
from commlayer.core.plans import Plan
from commlayer.core.rows import OutDoesNotFit
from commlayer.core.transport import Transport
from commlayer.core.work import Task, Work, WorkQueue
from commlayer.errors import CommError, CommTimeoutError, ConfigError, MismatchError, PeerLostError, first_line
from commlayer.watch import calls
from commlayer.watch.calls import Signature
from commlayer.watch.stats import Counters

T = TypeVar("T")

_REMEDIES: dict[type[CommError], str] = {
    CommTimeoutError: " A rank is late or skipped the call: set check = true to find it, or raise the timeout setting.",
    PeerLostError: " Another rank has ended: look for its error in the job's output.",
}


class Dispatcher:
    """Runs one communicator's calls in order."""

    def __init__(self, transport: Transport, backend_name: str, *, check: bool) -> None:
        self.counters = Counters()
        self.check = check
        #: Called when the communicator fails or closes.
        self.on_refusal: Callable[[], None] = lambda: None
        self._transport = transport
        self._backend_name = backend_name
        self.queue = WorkQueue()
        self._checked = 0
        #: Why no further call can be made: the error's type, and the end of its message.
        self._refusal: tuple[type[CommError], str] | None = None

    def transfer(self, plan: Plan, async_op: bool) -> Any:
        """Carry out a call that is one primitive."""
        transport, signature, result = self._transport, plan.signature, plan.result
        nbytes = (plan.source or result).nbytes
        if not async_op:
            self.block(signature, nbytes, transport.run, *plan[2:])
            return result.result()
        if transport.backend.asynchronous and not self.check and not self.queue.thread_is_busy():
            native = transport.native_call(*plan[2:])
            if native is not None:
                pending: Any = self.attempt(signature, nbytes, *native)
                self.queue.latest = pending
                return Work(pending, lambda: self._finish_native(signature, pending, result))

        def step() -> Operand:
            transport.run(*plan[2:])
            return result

        return self.compose(signature, True, [x for x in (plan.target, plan.source) if x is not None], step, nbytes)

    def compose(
        self,
        signature: Signature,
        async_op: bool,
        operands: list[Operand],
        step: Callable[[], Operand | list[Operand] | None],
        nbytes: int | None = None,
    ) -> Any:
        """Carry out a call of several primitives. ``step`` makes them, and gives the operands to return."""
        size = sum(x.nbytes for x in operands) if nbytes is None else nbytes
        if not async_op:
            return _delivered(self.block(signature, size, step))
        self.require_open(signature[0])
        line = calls.source_line() if self.check else ""

        def in_turn() -> Operand | list[Operand] | None:
            if self.check:
                self._compare(signature, line)
            return self.attempt(signature, size, step)

        task = self.submit(in_turn, (x.device for x in operands))
        return Work(task, lambda: _delivered(_kept_for_this_stream(self._wait(signature, task))))

    def submit(self, function: Callable[[], T], devices: Iterable[torch.device]) -> Task[T]:
        """Run a function on the queue's thread. Blocking calls that it makes take its place in the order."""
        return self.queue.submit(function, {self._transport.device, *devices})

    def block(self, signature: Signature, nbytes: int, step: Callable[..., T], *arguments: Any) -> T:
        """Run a collective on this thread, after all earlier ones."""
        if self.queue.latest is not None:
            self.guard(signature, self.queue.drain)
        if self.check:
            self._compare(signature, calls.source_line())
        return self.attempt(signature, nbytes, step, *arguments)

    def attempt(self, signature: Signature, nbytes: int, step: Callable[..., T], *arguments: Any) -> T:
        """Run a step now, and count it."""
        start = perf_counter()
        outcome = self.guard(signature, step, *arguments)
        self.counters[signature[0]].add(nbytes, perf_counter() - start)
        return outcome

    def guard(self, signature: Signature, step: Callable[..., T], *arguments: Any) -> T:
        """Run a step that talks to the library, unless no more may, and explain its failure."""
        if self._refusal is not None:
            self.require_open(signature[0])
        try:
            return step(*arguments)
        except (MismatchError, OutDoesNotFit):
            raise  # The ranks are still in step.
        except Exception as error:
            raise self.explained(signature, error) from error

    @property
    def failed(self) -> bool:
        return self._refusal is not None

    def require_open(self, call: str) -> None:
        if self._refusal is not None:
            kind, reason = self._refusal
            raise kind(f"{call} on rank {self._transport.rank}: {reason}")

    def close(self, *, wait: bool) -> None:
        try:
            if wait and self._refusal is None:
                self.guard(("close",), self.queue.drain)
        finally:
            abort = not wait or self.failed
            self._refusal = ConfigError, "the communicator is closed. Make the call before close(), or init() again."
            self.on_refusal()
            self.queue.stop()
            if self.queue.latest is None or self.queue.latest.is_completed():
                self._transport.close(abort=abort)
            else:
                # Freeing a library's group waits for its calls, even at exit, and this one may never end.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _wait(self, signature: Signature, pending: Pending) -> Any:
        try:
            outcome = pending.wait()
        except Exception as error:
            if isinstance(pending, Task):  # Its own thread has explained it.
                raise
            raise self.explained(signature, error) from error
        if self.queue.latest is pending:
            self.queue.latest = None
        return outcome

    def _finish_native(self, signature: Signature, pending: Pending, result: Operand) -> Any:
        start = perf_counter()
        self._wait(signature, pending)
        self.counters[signature[0]].seconds += perf_counter() - start
        return result.result()

    def _compare(self, signature: Signature, line: str) -> None:
        self._checked += 1
        mine = f"{calls.describe(signature)}\n{line}".encode()
        everyone = self.guard(signature, all_gather_bytes, self._transport, mine)
        calls.compare(self._checked, [bytes(call).decode().split("\n", 1) for call in everyone])

    def explained(self, signature: Signature, error: Exception) -> CommError:
        """Translate an error. The ranks are now out of step, so no call may follow."""
        kind = type(error) if isinstance(error, CommError) else self._transport.backend.classify(error)
        call = calls.describe(signature)[:300]
        cause = first_line(error)
        self._refusal = self._refusal or (kind, f"the communicator is unusable since {call} failed: {cause}.")
        self.on_refusal()
        where = f"{call} failed on rank {self._transport.rank} ({self._backend_name})"
        return kind(f"{where}: {cause}.{_REMEDIES.get(kind, '')}")


def _kept_for_this_stream(outcome: T) -> T:
    """The queue's stream may have allocated the result, and would reuse its memory while the caller's still reads."""
    if isinstance(outcome, Operand) and outcome.tensor.is_cuda:
        outcome.tensor.record_stream(torch.cuda.current_stream(outcome.device))
    return outcome


def _delivered(outcome: Operand | list[Operand] | None) -> Any:
    if isinstance(outcome, list):
        return [x.result() for x in outcome]
    return None if outcome is None else outcome.result()
