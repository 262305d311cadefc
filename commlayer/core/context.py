"""The state behind a Communicator, ``comm.context``: the interface for the bridge, ``nn`` and the launcher.

It is not part of the public API.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor

from commlayer import compat, dynamo
from commlayer.backend import DTYPES, Backend
from commlayer.core import scalars, streams, subgroups, traced
from commlayer.core.arguments import ArgumentChecker, Checks
from commlayer.core.call import Call, Route
from commlayer.core.gpu_executor import executor_for
from commlayer.core.messages import Messages
from commlayer.core.operands import operand, overlap, unwrap_result
from commlayer.core.settings import TRAINING_OPTIONS
from commlayer.core.transport import Transport
from commlayer.errors import CommError
from commlayer.watch.monitor import CLOSED, Monitor
from commlayer.watch.signatures import Signature
from commlayer.watch.stats import Counters
from commlayer.watch.watchdog import Watchdog

T = TypeVar("T")
#: A function of `collectives`: ``prepare(transport, check, t, out, argument)``. It is named after its collective.
Prepare = Callable[[Transport, ArgumentChecker, Any, Any, Any], Call]

_CACHED_CALLS = 4096
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
# Complex tensors go the way of operands, because the cache's key does not show their lazy conjugation.
_PLAIN_DTYPES = frozenset(dtype for dtype in DTYPES if not dtype.is_complex)
_PROFILER = compat.profiler
_NO_TIMEOUT = timedelta(days=400)
_contexts: weakref.WeakSet[Context] = weakref.WeakSet()


def _disown_all() -> None:
    """Close every context in a forked child. Python cannot remove a fork hook, so all contexts share this one."""
    for context in _contexts:
        context.monitor.disown()
        context.executor.queue.last = None


os.register_at_fork(after_in_child=_disown_all)


class Context:
    def __init__(
        self, adapter: Backend, backend: str, check: bool, watchdog: Watchdog | None, counters: Counters | None = None
    ) -> None:
        group = self.group = adapter.group
        self.adapter, self.backend = adapter, backend
        #: The ``check`` setting: whether the ranks compare each call before they make it.
        self.compares_ranks = check
        self.counters = Counters() if counters is None else counters
        #: The argument checkers, by the name of the call.
        self.checks = Checks(group.rank, group.world_size)
        self.transport = Transport(adapter)
        self.monitor = Monitor(group, backend, adapter)
        self._watchdog = watchdog if group.world_size > 1 else None
        self.executor = executor_for(self.transport)(self.transport, self.monitor, self._watchdog, check=check)
        self.messages = Messages(self.executor, self.transport, backend, self.counters)
        #: The values of the training settings. Subgroups share this dict.
        self.settings: dict[str, Any] = {key: option.default for key, option in TRAINING_OPTIONS.items()}
        #: The values of all the settings, for a world that ``init()`` has opened.
        self.opened_with: dict[str, Any] = {}
        #: The key that signs pickles. It follows from the job's secret, and subgroups share it.
        self.key = os.urandom(32)
        #: The communicator's name in compiled graphs.
        self.name = ""
        #: torch's group of the same ranks, once the bridge has made one.
        self.process_group: torch.distributed.ProcessGroup | None = None
        #: `close` runs these before it closes anything, but after an abort has ended the library. Each is told of that.
        self.before_close: list[Callable[[bool], object]] = []
        #: `close` unwinds this stack last, after the library has closed.
        self.after_close = contextlib.ExitStack()
        self._calls: dict[object, Call] = {}
        self._enqueues = self.transport.enqueues
        self._children: list[Context] = []
        self._on_host: Context | None = None
        self._times_connected = collections.Counter[object]()
        self._closing = threading.Lock()
        _contexts.add(self)
        if self._watchdog is not None:
            self._watchdog.watch(self.monitor)

    @dynamo.traced_as(traced.call)
    def call(self, prepare: Prepare, t: Any, out: Any, argument: Any, async_op: bool) -> Any:
        """Make a tensor collective: find or prepare its `Call`, and hand that to the executor.

        ``argument`` holds all of the collective's arguments but the tensors. This method is the fast path, for
        contiguous torch tensors in a call that runs on this thread, and avoids every function call that it can. "The
        path of a call" in docs/architecture.md shows what follows.
        """
        key: Any = None
        try:
            # is_neg() is torch's lazy negation, under which the memory does not hold the tensor's values.
            if (not async_op or self._enqueues) and type(t) in _PLAIN and t.is_contiguous() and not t.is_neg():
                if out is None:
                    key = (prepare, argument, type(argument), t.dtype, t.shape, t.is_cpu or t.device)
                elif type(out) in _PLAIN and out.is_contiguous() and not out.is_neg():
                    places = t.is_cpu or t.device, out.is_cpu or out.device
                    key = (prepare, argument, type(argument), t.dtype, t.shape, out.dtype, out.shape, places)
            call = self._calls.get(key)
        except (RuntimeError, TypeError):  # A sparse tensor or an unhashable argument, which the checks will report.
            key = call = None
        if call is None:
            if key is None or t.dtype not in _PLAIN_DTYPES:
                return self._call_with_operands(prepare, t, out, argument, async_op)
            call = self._prepared(key, prepare, t, out, argument)
        if out is None:
            out = None if call.out_shape is None else t.new_empty(call.out_shape)
        elif -call.out_nbytes < out.data_ptr() - t.data_ptr() < call.nbytes:  # out overlaps t.
            return self._call_with_operands(prepare, t, out, argument, async_op)
        if _PROFILER._is_profiler_enabled:  # noqa: SLF001
            return self._execute(call, t, out, async_op)
        return self.executor.start(call, t, out) if async_op else self.executor.run(call, t, out)

    def _call_with_operands(self, prepare: Prepare, t: Any, out: Any, argument: Any, async_op: bool) -> Any:
        """Make any other call: on arrays or other layouts, with an overlapping ``out``, or on another thread.

        The tensors are wrapped as operands, which can be staged. Another thread needs them too, because an operand
        keeps its memory alive even if the caller replaces the tensor's data meanwhile.
        """
        check = self.checks[prepare.__name__]
        if prepare.__name__ == "all_reduce" and isinstance(t, scalars.TYPES):
            op = scalars.checked_op(check, t, argument)
            step = functools.partial(scalars.all_reduce, self.transport, op)
            return self.collective(("all_reduce", "scalar", op), step, t, 0, async_op)
        t, out = check.tensor(t), None if out is None else check.tensor(out, "out")
        layouts = (t.layout(), None if out is None else (out.layout(), overlap(out, t)))
        call = self._prepared((prepare, argument, type(argument), layouts), prepare, t, out, argument)
        if out is None and call.out_shape is not None:
            out = t.new_empty(call.out_shape)
        result = self._execute(call, t, out, async_op)
        if not async_op:
            t.result()  # For a CuPy array, this keeps CuPy's stream from changing it before the call has read it.
        return result

    def collective(
        self, signature: Signature, step: Callable[[Any], Any], value: Any, nbytes: int = 0, async_op: bool = False
    ) -> Any:
        """Run ``step(value)`` as one collective, and return its result. It may run any primitives on `transport`.

        If ``value`` is a list of operands, the step must use nothing else, since it may be captured in a CUDA graph.
        """
        call = Call(signature, nbytes, lambda _: Route(step), returns_value=True, totals=self.counters[signature[0]])
        call.is_capturable = self._enqueues and type(value) is list and self._are_capturable(value)
        return self._execute(call, value, None, async_op)

    def subgroup(self, ranks: Sequence[int], name: str, timeout: timedelta | None = None) -> Context:
        """Connect a subgroup of ``ranks``. Only its members call this, all with the same name."""
        # torch may name a group after its members, so the same name can come again.
        self._times_connected[key := (name, *ranks)] += 1
        name = name if self._times_connected[key] == 1 else f"{name}-again-{self._times_connected[key]}"
        adapter, backend = self.executor.guard(
            ("split",), lambda: subgroups.connect(self.adapter, self.backend, ranks, name), ranks=ranks
        )
        return self._child(adapter, backend, self._watchdog, timeout)

    def link(self, ranks: Sequence[int], name: str) -> Context:
        """Like `subgroup`, but on an adapter with ``send`` and ``recv``, and with no timeout."""
        return self._child(*subgroups.link(self.adapter, self.backend, ranks, name), None, _NO_TIMEOUT)

    def duplicate(self, name: str, timeout: timedelta | None = None) -> Context:
        """Connect the same ranks again, for calls that are ordered independently. They count in `counters`."""
        adapter = self.executor.guard((name,), lambda: subgroups.duplicate(self.adapter, name))
        return self._child(adapter, self.backend, self._watchdog, timeout, self.counters)

    def on_host(self) -> Context:
        """Return a context of the same ranks whose calls launch nothing on a GPU. The first call may connect it."""
        if self._on_host is None and self.transport.device != torch.device("cpu"):
            connected = self.executor.guard(("hosts",), lambda: subgroups.on_cpu(self.adapter, "hosts"))
            self._on_host = self._child(*connected, self._watchdog)
        return self._on_host or self

    def with_subgroups(self) -> list[Context]:
        """Return this context and all open contexts that were made from it."""
        return [self, *(each for child in list(self._children) for each in child.with_subgroups())]

    def failure(self) -> type[CommError] | None:
        """Return the type of the error that failed this communicator or an open subgroup, if any."""
        return next(filter(None, (context.monitor.failure for context in self.with_subgroups())), None)

    def is_held_by_a_graph(self) -> bool:
        """Decide whether a CUDA graph may hold this context's calls, in which case the library must stay open."""
        # The executor does not see a capture of the calls in torch's own group.
        is_possible = self.executor.was_captured or (self._enqueues and self.process_group is not None)
        self.executor.is_in_a_graph = is_possible and streams.graphs_are_alive()
        return self.executor.is_in_a_graph

    def close(self, *, wait: bool = True) -> None:
        """Close this context and its subgroups.

        ``wait=False`` aborts instead, because after an error the peers may never join this rank's pending calls.
        """
        if self.monitor.state is CLOSED or not self._closing.acquire(blocking=False):
            return
        with_subgroups, failure = self.with_subgroups(), self.failure()
        if failure is not None:
            self.monitor.fail(failure, "a call on a subgroup", "see its error")
        abort = not wait or failure is not None
        free = [context for context in with_subgroups if not context.is_held_by_a_graph()]
        with self.after_close as steps:  # The steps run in reverse order.
            steps.callback(self._calls.clear)
            steps.callback(lambda: self.messages.close(abort=self.monitor.gave_up))
            steps.callback(self.executor.close, abort=abort, others_are_idle=self.messages.is_idle)
            if not abort:
                steps.callback(self.messages.finish)
            for child in list(self._children):
                steps.callback(child.close, wait=not abort)
            for callback in self.before_close:
                steps.callback(callback, abort)
            if abort:
                groups = [context.process_group for context in free if context.process_group is not None]
                adapters = [each for context in free for each in (context.adapter, *context.messages.links())]
                for kind in {type(adapter) for adapter in adapters}:
                    kind.abort_together(adapters, groups)
        if wait:
            for context in with_subgroups:
                context.executor.raise_unseen("close")

    def _prepared(self, key: object, prepare: Prepare, t: Any, out: Any, argument: Any) -> Call:
        try:
            call = self._calls.get(key)
        except TypeError:
            call = key = None
        if call is None:
            call = prepare(self.transport, self.checks[prepare.__name__], t, out, argument)
            call.totals, call.out_nbytes = self.counters[prepare.__name__], 0 if out is None else out.nbytes
            call.is_capturable = self._enqueues and not call.returns_value and self._are_capturable([t, out])
            if len(self._calls) >= _CACHED_CALLS:
                self._calls.clear()
            # A tensor argument is not cached, because its value can change while its hash stays the same.
            if key is not None and not isinstance(argument, Tensor):
                self._calls[key] = call
        return call

    def _are_capturable(self, tensors: list[Any]) -> bool:
        return all(operand(x).is_torchs_on(self.group.device) for x in tensors if x is not None)

    def _execute(self, call: Call, t: Any, out: Any, async_op: bool) -> Any:
        with compat.profiled(call.signature[0]):
            if async_op:
                return self.executor.start(call, t, out)
            return unwrap_result(self.executor.run(call, t, out))

    def _child(
        self,
        adapter: Backend,
        backend: str,
        watchdog: Watchdog | None,
        timeout: timedelta | None = None,
        counters: Counters | None = None,
    ) -> Context:
        adapter.group = dataclasses.replace(adapter.group, timeout=timeout or adapter.group.timeout)
        child = Context(adapter, backend, self.compares_ranks, watchdog, counters)
        child.settings, child.key, child.executor.timings = self.settings, self.key, self.executor.timings
        self._children.append(child)
        child.after_close.callback(self._children.remove, child)
        return child
