"""What stands behind a Communicator, as ``comm.context``: the interface for the bridge, ``nn`` and the launcher.

docs/architecture.md describes it. It is no part of what users may rely on.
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
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch import Tensor

from commlayer import compat, dynamo
from commlayer.backend import Backend
from commlayer.core import subgroups, traced
from commlayer.core.arguments import Arguments, Checks
from commlayer.core.call import Call, Route
from commlayer.core.executor import Executor
from commlayer.core.operands import Operand, delivered, overlap
from commlayer.core.settings import TRAINING_OPTIONS
from commlayer.core.transport import Transport
from commlayer.errors import CommError
from commlayer.watch.monitor import CLOSED, Monitor
from commlayer.watch.signatures import Signature
from commlayer.watch.stats import Counters
from commlayer.watch.watchdog import Watchdog

T = TypeVar("T")
#: Checks ``t``, ``out`` and a collective's other arguments. Its name is the collective's.
Prepare = Callable[[Transport, Arguments, Any, Any, Any], Call]

_CACHED_CALLS = 4096
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_PROFILER = compat.profiler
_NEVER = timedelta(days=400)
_contexts: weakref.WeakSet[Context] = weakref.WeakSet()


def _disown_all() -> None:
    for context in _contexts:
        context.monitor.disown()
        context.executor.queue.last = None


os.register_at_fork(after_in_child=_disown_all)


class Context:
    def __init__(
        self, adapter: Backend, backend: str, check: bool, watchdog: Watchdog | None, counters: Counters | None = None
    ) -> None:
        group = self.group = adapter.group
        self.adapter, self.backend, self.check = adapter, backend, check
        self.counters = Counters() if counters is None else counters
        #: The checks of arguments, by the name of the call.
        self.checks = Checks(group.rank, group.world_size)
        self.transport = Transport(adapter)
        self.monitor = Monitor(group, backend, adapter)
        self._watchdog = watchdog if group.world_size > 1 else None
        self.executor = Executor(self.transport, self.monitor, self._watchdog, check=check)
        #: The values of the settings for training, which subgroups share.
        self.settings: dict[str, Any] = {key: option.default for key, option in TRAINING_OPTIONS.items()}
        #: The communicator's name in compiled graphs.
        self.name = ""
        #: torch's group of the same ranks, once the bridge has made one.
        self.process_group: torch.distributed.ProcessGroup | None = None
        #: `close` calls these first, with whether it aborts.
        self.before_close: list[Callable[[bool], object]] = []
        #: `close` unwinds this last, when the library is closed.
        self.after_close = contextlib.ExitStack()
        self._calls: dict[object, Call] = {}
        self._links = subgroups.Links(self.transport)
        self._children: dict[Context, None] = {}
        self._made = collections.Counter[object]()
        self._closing = threading.Lock()
        _contexts.add(self)
        if self._watchdog is not None:
            self._watchdog.watch(self.monitor)

    @dynamo.traced_as(traced.call)
    def call(self, prepare: Prepare, t: Any, out: Any, argument: Any, async_op: bool) -> Any:
        """Make a tensor collective. Each line up to the executor shows in a small call's time."""
        key: Any = None
        try:
            if not async_op and type(t) in _PLAIN and t.is_cpu and t.is_contiguous() and not t.is_neg():
                if out is None:
                    key = (prepare, argument, type(argument), t.dtype, t.shape)
                elif type(out) in _PLAIN and out.is_cpu and out.is_contiguous() and not out.is_neg():
                    key = (prepare, argument, type(argument), t.dtype, t.shape, out.dtype, out.shape)
            call = self._calls.get(key)
        except (RuntimeError, TypeError):  # An odd tensor or argument, which the checks will name.
            key = call = None
        if call is None and key is not None and not t.is_complex():  # The key does not tell of lazy conjugation.
            call = self._prepared(key, prepare, t, out, argument)
        if call is None or (out is not None and -call.out_nbytes < out.data_ptr() - t.data_ptr() < call.nbytes):
            # All but separate, contiguous host tensors travel as operands, which know how to be staged. So do those
            # of an async call: an operand keeps its memory even if the caller gives the tensor other data meanwhile.
            check = self.checks[prepare.__name__]
            t, out = check.tensor(t), None if out is None else check.tensor(out, "out")
            layouts = (t.layout(), out and (out.layout(), overlap(out, t)))
            key, call = None, self._prepared((prepare, argument, type(argument), layouts), prepare, t, out, argument)
        if out is None and call.out_shape is not None:
            out = t.new_empty(call.out_shape)
        if key is None or _PROFILER._is_profiler_enabled:  # noqa: SLF001
            return self._execute(call, t, out, async_op, (t.device,) if out is None else (t.device, out.device))
        return self.executor.run(call, t, out)

    def collective(
        self, signature: Signature, step: Callable[[Any], Any], value: Any, nbytes: int = 0, async_op: bool = False
    ) -> Any:
        """Make ``step(value)`` one collective call. It may run any primitives on `transport`, and gives the result."""
        call = Call(signature, nbytes, lambda _: Route(step), has_result=True, totals=self.counters[signature[0]])
        devices = [x.device for x in value] if async_op else ()
        return self._execute(call, value, None, async_op, devices)

    def message(self, primitive: str, x: Operand, peer: int) -> None:
        """Send or receive now, whatever collectives are pending."""
        start = perf_counter()
        with compat.profiled(primitive):
            step = functools.partial(self._links.run, primitive, x, peer)
            self.executor.guard((primitive, x.dtype, x.shape, peer), step, None, (peer,))
        self.counters[primitive].add(x.nbytes, perf_counter() - start)

    def subgroup(self, ranks: Sequence[int], name: str, timeout: timedelta | None = None) -> Context:
        """Connect ``ranks``. Only they call this, all with the same name."""
        self._made[key := (name, *ranks)] += 1  # torch may name a group by its members, who may make it again.
        name = name if self._made[key] == 1 else f"{name}-again-{self._made[key]}"
        adapter, backend = self.executor.guard(
            ("split",), lambda: subgroups.connect(self.adapter, self.backend, ranks, name), ranks=ranks
        )
        return self._child(adapter, backend, self._watchdog, timeout)

    def link(self, ranks: Sequence[int], name: str) -> Context:
        """As `subgroup`, with no timeout for connecting or for any call."""
        return self._child(*subgroups.connect(self.adapter, self.backend, ranks, name), None, _NEVER)

    def duplicate(self, name: str, timeout: timedelta | None = None) -> Context:
        """Give the same ranks an order of calls of their own. Its calls count in this one's `counters`."""
        adapter = self.executor.guard((name,), lambda: subgroups.duplicate(self.adapter, name))
        return self._child(adapter, self.backend, self._watchdog, timeout, self.counters)

    def family(self) -> list[Context]:
        """Give this context, and all open ones that were made from it."""
        return [self, *(each for child in list(self._children) for each in child.family())]

    def failure(self) -> type[CommError] | None:
        """Give the kind of error that ended this communicator or an open subgroup: the same peers are missing here."""
        return next(filter(None, (context.monitor.failure for context in self.family())), None)

    def close(self, *, wait: bool = True) -> None:
        """Without ``wait``, abort: after an error, the peers may never join this rank's pending calls."""
        if self.monitor.state is CLOSED or not self._closing.acquire(blocking=False):
            return
        family, failure = self.family(), self.failure()
        if failure is not None:
            self.monitor.fail(failure, "a call on a subgroup", "see its error")
        abort = not wait or failure is not None
        with self.after_close as steps:  # They run in reverse.
            steps.callback(self._calls.clear)
            steps.callback(self._links.close)
            steps.callback(self.executor.close, abort=abort)
            for child in list(self._children):
                steps.callback(child.close, wait=not abort)
            for callback in self.before_close:
                steps.callback(callback, abort)
            groups = [context.process_group for context in family if context.process_group is not None]
            for kind in {type(context.adapter) for context in family if abort}:
                kind.abort_together([context.adapter for context in family], groups)
        for context in family if wait else ():
            context.executor.raise_unseen("close")

    def _prepared(self, key: object, prepare: Prepare, t: Any, out: Any, argument: Any) -> Call:
        try:
            call = self._calls.get(key)
        except TypeError:
            call = key = None
        if call is None:
            call = prepare(self.transport, self.checks[prepare.__name__], t, out, argument)
            call.totals, call.out_nbytes = self.counters[prepare.__name__], 0 if out is None else out.nbytes
            if len(self._calls) >= _CACHED_CALLS:
                self._calls.clear()
            if key is not None and not isinstance(argument, Tensor):  # A tensor's value may change under its key.
                self._calls[key] = call
        return call

    def _execute(self, call: Call, t: Any, out: Any, async_op: bool, devices: Sequence[torch.device]) -> Any:
        with compat.profiled(call.signature[0]):
            if async_op:
                return self.executor.start(call, t, out, devices)
            return delivered(self.executor.run(call, t, out))

    def _child(
        self,
        adapter: Backend,
        backend: str,
        watchdog: Watchdog | None,
        timeout: timedelta | None = None,
        counters: Counters | None = None,
    ) -> Context:
        adapter.group = dataclasses.replace(adapter.group, timeout=timeout or adapter.group.timeout)
        child = Context(adapter, backend, self.check, watchdog, counters)
        self._children[child], child.settings = None, self.settings
        child.after_close.callback(self._children.pop, child)
        return child
