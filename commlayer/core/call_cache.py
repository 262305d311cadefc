"""The short way for a call that has been made before.

Checking and routing a call takes longer than a small one lasts on a fast library. Training repeats its calls, so a
native one on host memory is remembered by all that its plan depends on, and then goes straight to the adapter.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from commlayer.backend import Pending
from commlayer.compat import profiler
from commlayer.core.arguments import Arguments
from commlayer.core.collectives import Plan, Planner
from commlayer.core.executor import Dispatcher
from commlayer.core.operands import plain_alias
from commlayer.core.transport import Transport
from commlayer.watch.flight_recorder import entry_for

_MOST_REMEMBERED = 4096
_PLAIN = frozenset({Tensor, torch.nn.Parameter})


class Repeats:
    def __init__(self, dispatcher: Dispatcher, transport: Transport) -> None:
        self._dispatcher = dispatcher
        self._queue = dispatcher.queue
        self._log = dispatcher.watched.log
        # A rank that is alone has nobody to compare with, and no watchdog to keep its log short.
        self._entries = self._log.entries if dispatcher.watchdog else collections.deque[object](maxlen=0)
        self._transport = transport
        self._known: dict[object, tuple[Any, ...]] = {}
        dispatcher.on_refusal = self._known.clear

    def call(self, planner: Planner, check: Arguments, t: Any, out: Any, argument: Any, async_op: bool) -> Any:
        """Carry out one of the main collectives. Each line here shows in ``benchmarks/overhead.py``."""
        key: Any = None
        try:
            if type(t) in _PLAIN and t.is_cpu and t.is_contiguous() and not t.is_neg():
                if out is None:
                    key = (planner, argument, type(argument), t.dtype, t.shape)
                elif type(out) in _PLAIN and out.is_cpu and out.is_contiguous() and not out.is_neg():
                    key = (planner, argument, type(argument), t.dtype, t.shape, out.dtype, out.shape)
            known = self._known.get(key)
        except (RuntimeError, TypeError):  # An odd tensor or argument, which the planner will name.
            key = known = None
        if known is None or async_op or self._queue.latest is not None or profiler._is_profiler_enabled:
            return self._first(None if async_op else key, planner(check, t, out, argument), async_op)

        run, nbytes, out_nbytes, out_shape, totals, entries, entry = known
        if out is not None:
            if -out_nbytes < out.data_ptr() - t.data_ptr() < nbytes:
                return self._first(None, planner(check, t, out, argument), async_op)
        elif out_shape is not None:
            out = t.new_empty(out_shape)
        log = self._log
        entries.append(entry)
        log.active = True
        start = perf_counter()
        try:
            run(t) if out is None else run(out, t)
        except BaseException as error:
            self._dispatcher.end_badly(entry.signature, error)
        log.active = False
        totals.seconds += perf_counter() - start
        totals.calls += 1
        totals.bytes += nbytes
        return t if out is None else out

    def _first(self, key: object, plan: Plan, async_op: bool) -> Any:
        result = self._dispatcher.transfer(plan, async_op)
        x, out = plan.source or plan.result, plan.result
        # The key does not tell whether a complex tensor is lazily conjugated.
        if key is None or self._dispatcher.check or x.dtype.is_complex:
            return result
        native = self._transport.native_call(*plan[2:])
        if native is not None:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            out_shape = None if out is x else tuple(out.shape)
            totals = self._dispatcher.counters[plan.signature[0]]
            self._known[key] = (
                self._bind(plan.primitive, *native),
                x.nbytes,
                out.nbytes,
                out_shape,
                totals,
                self._entries,
                entry_for(plan.signature),
            )
        return result

    def _bind(self, primitive: str, call: Callable[..., Pending | None], *given: Any) -> Callable[..., None]:
        """This follows the call's first run, so the adapter still has its signature."""
        backend = self._transport.backend
        if backend.defines("bind") and call == getattr(backend, primitive):
            return backend.bind(primitive, *given)
        arguments = [argument for argument in given if not isinstance(argument, Tensor)]
        signature = backend.signature

        def run(*tensors: Tensor) -> None:
            backend.signature = signature
            pending = call(
                *[alias if alias.dim() == 1 else alias.view(-1) for alias in map(plain_alias, tensors)], *arguments
            )
            if pending is not None:
                pending.wait()

        return run
