"""The Communicator: what each collective means, on every backend."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar, cast, overload

import torch

from commlayer.backend import Backend
from commlayer.core import buckets, collectives, objects, rows, subgroups
from commlayer.core.arguments import Arguments
from commlayer.core.call_cache import Repeats
from commlayer.core.collectives import Plan
from commlayer.core.executor import Dispatcher
from commlayer.core.operands import Operand, operand
from commlayer.core.transport import Transport
from commlayer.core.work import Work
from commlayer.watch import exits
from commlayer.watch.signatures import Listed, Signature
from commlayer.watch.stats import CallStats
from commlayer.watch.watchdog import Watchdog

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")  # A torch tensor, a NumPy array or a CuPy array.
Op = Any  # A name in any case, a commlayer.ReduceOp or one of torch's.
Rows = Sequence[int] | None
Blocking = Literal[False]
Async = Literal[True]

_NEVER = timedelta(days=400)
_open: weakref.WeakSet[Communicator] = weakref.WeakSet()


def _disown_all() -> None:
    for comm in _open:
        comm._closed = True
        comm._dispatcher.disown()


os.register_at_fork(after_in_child=_disown_all)


class Communicator:
    """A group of ranks that make the same calls in the same order. `commlayer.init` and `split` make one.

    Tensor calls take torch tensors, NumPy arrays and CuPy arrays in any layout, and return the same kind. Autograd
    does not see them. With ``async_op=True`` they return a `Work`, whose ``wait()`` gives the result.
    """

    def __init__(
        self, adapter: Backend, backend: str, *, check: bool = False, watchdog: Watchdog | None = None
    ) -> None:
        group = adapter.group
        self.rank = group.rank
        self.world_size = group.world_size
        self.local_rank = group.local_rank
        self.local_world_size = group.local_world_size
        self.device = group.device
        self.backend = backend
        self._adapter = adapter
        self._transport = Transport(adapter)
        self._dispatcher = Dispatcher(self._transport, backend, watchdog, check=check)
        self._repeats = Repeats(self._dispatcher, self._transport)
        self._links = subgroups.Links(self._transport)
        self._checks = {name: Arguments(name, self.rank, self.world_size) for name in vars(Communicator)}
        self._split_count = 0
        self._children: dict[Communicator, None] = {}
        self._process_group: ProcessGroup | None = None
        self._on_closing: Callable[[], None] = lambda: None  # Runs before any connection is dropped.
        self._cleanup = contextlib.ExitStack()
        self._closed = self._abandoned = False
        self._failure_at_close: type[Exception] | None = None
        _open.add(self)

    def __repr__(self) -> str:
        state = ", closed" if self._closed else ""
        return f"<Communicator {self.backend}: rank {self.rank} of {self.world_size} on {self.device}{state}>"

    def __deepcopy__(self, memo: object) -> Communicator:
        return self  # A copy of a module that holds one talks to the same ranks.

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Communicator cannot be pickled. To save a module that holds one, save its state_dict().")

    @overload
    def broadcast(self, t: T, src: int = 0, *, async_op: Blocking = False) -> T: ...
    @overload
    def broadcast(self, t: T, src: int = 0, *, async_op: Async) -> Work[T]: ...
    def broadcast(self, t: Any, src: int = 0, *, async_op: bool = False) -> Any:
        """Overwrite ``t`` with rank ``src``'s, and return it."""
        return self._repeats.call(collectives.broadcast, self._checks["broadcast"], t, None, src, async_op)

    @overload
    def all_reduce(self, t: T, op: Op = "sum", *, async_op: Blocking = False) -> T: ...
    @overload
    def all_reduce(self, t: T, op: Op = "sum", *, async_op: Async) -> Work[T]: ...
    def all_reduce(self, t: Any, op: Op = "sum", *, async_op: bool = False) -> Any:
        """Overwrite ``t`` with the reduction over all ranks, and return it."""
        return self._repeats.call(collectives.all_reduce, self._checks["all_reduce"], t, None, op, async_op)

    allreduce = all_reduce

    @overload
    def reduce(self, t: T, dst: int = 0, op: Op = "sum", *, async_op: Blocking = False) -> T: ...
    @overload
    def reduce(self, t: T, dst: int = 0, op: Op = "sum", *, async_op: Async) -> Work[T]: ...
    def reduce(self, t: Any, dst: int = 0, op: Op = "sum", *, async_op: bool = False) -> Any:
        """Overwrite ``t`` with the reduction on rank ``dst``, leave it unchanged elsewhere, and return it."""
        check = self._checks["reduce"]
        x, dst = check.tensor(t, written=True), check.root(dst, "dst")
        op = check.op(op, x.dtype)
        target = x if dst == self.rank else None
        plan = Plan(("reduce", x.dtype, x.shape, dst, op), x, "reduce", target, x, (dst,), op)
        return self._dispatcher.transfer(plan, async_op)

    @overload
    def all_gather(
        self, t: T, *, out: T | None = None, splits: Rows = None, uneven: bool = False, async_op: Blocking = False
    ) -> T: ...
    @overload
    def all_gather(
        self, t: T, *, out: T | None = None, splits: Rows = None, uneven: bool = False, async_op: Async
    ) -> Work[T]: ...
    def all_gather(
        self, t: Any, *, out: Any = None, splits: Rows = None, uneven: bool = False, async_op: bool = False
    ) -> Any:
        """Join the ranks' tensors on dim 0. A 0-d tensor counts as one row.

        Row counts may differ if they are given as ``splits``, or with ``uneven``, which exchanges them first.
        """
        check = self._checks["all_gather"]
        if splits is not None:
            return self._dispatcher.transfer(collectives.all_gather(check, t, out, splits), async_op)
        if not uneven:
            return self._repeats.call(collectives.all_gather, check, t, out, None, async_op)
        x = check.tensor(t)
        given = None if out is None else check.out(out, x, (None, *x.shape[1:]))
        signature = ("all_gather", x.dtype, ("*", *x.shape[1:]))
        return self._dispatcher.compose(signature, async_op, [x], lambda: rows.all_gather(self._transport, x, given))

    @overload
    def reduce_scatter(
        self, t: T, op: Op = "sum", *, out: T | None = None, splits: Rows = None, async_op: Blocking = False
    ) -> T: ...
    @overload
    def reduce_scatter(
        self, t: T, op: Op = "sum", *, out: T | None = None, splits: Rows = None, async_op: Async
    ) -> Work[T]: ...
    def reduce_scatter(
        self, t: Any, op: Op = "sum", *, out: Any = None, splits: Rows = None, async_op: bool = False
    ) -> Any:
        """Give this rank's rows of the reduction, split by ``splits`` or as ``torch.tensor_split`` does."""
        check = self._checks["reduce_scatter"]
        if splits is not None:
            return self._dispatcher.transfer(collectives.reduce_scatter(check, t, out, op, splits), async_op)
        return self._repeats.call(collectives.reduce_scatter, check, t, out, op, async_op)

    @overload
    def all_to_all(self, t: T, splits: Rows = None, *, recv_splits: Rows = None, async_op: Blocking = False) -> T: ...
    @overload
    def all_to_all(self, t: T, splits: Rows = None, *, recv_splits: Rows = None, async_op: Async) -> Work[T]: ...
    def all_to_all(self, t: Any, splits: Rows = None, *, recv_splits: Rows = None, async_op: bool = False) -> Any:
        """Send ``splits[r]`` rows to rank ``r``, and give the rows that arrived, in rank order.

        ``splits`` defaults to those of ``torch.tensor_split``. ``recv_splits`` saves exchanging the counts.
        """
        check = self._checks["all_to_all"]
        x = check.tensor(t)
        sent = check.splits(splits, x)
        signature: Signature = ("all_to_all", x.dtype, ("*", *x.shape[1:]))
        if recv_splits is None:
            return self._dispatcher.compose(signature, async_op, [x], lambda: rows.all_to_all(self._transport, x, sent))
        expected = check.counts(recv_splits, "recv_splits")
        if expected[self.rank] != sent[self.rank]:
            raise check.wrong_value(f"splits {sent} and recv_splits {expected} disagree on what this rank keeps.")
        signature += ("recv_splits",)
        if self._dispatcher.check:
            return self._dispatcher.compose(
                signature, async_op, [x], lambda: rows.all_to_all(self._transport, x, sent, expected)
            )
        target = x.new((sum(expected), *x.shape[1:]))
        counts = rows.elements(expected, x), rows.elements(sent, x)
        return self._dispatcher.transfer(Plan(signature, target, "all_to_all", target, x, counts), async_op)

    @overload
    def all_reduce_many(self, tensors: Iterable[T], op: Op = "sum", *, async_op: Blocking = False) -> list[T]: ...
    @overload
    def all_reduce_many(self, tensors: Iterable[T], op: Op = "sum", *, async_op: Async) -> Work[list[T]]: ...
    def all_reduce_many(self, tensors: Iterable[Any], op: Op = "sum", *, async_op: bool = False) -> Any:
        """`all_reduce` each tensor, in few calls, and return them as a list."""
        check = self._checks["all_reduce_many"]
        xs = check.tensors(tensors)
        for dtype in {x.dtype for x in xs} or {torch.float32}:
            op = check.op(op, dtype)
        signature = ("all_reduce_many", _layout(xs), op)
        return self._dispatcher.compose(signature, async_op, xs, lambda: buckets.all_reduce(self._transport, xs, op))

    @overload
    def broadcast_many(self, tensors: Iterable[T], src: int = 0, *, async_op: Blocking = False) -> list[T]: ...
    @overload
    def broadcast_many(self, tensors: Iterable[T], src: int = 0, *, async_op: Async) -> Work[list[T]]: ...
    def broadcast_many(self, tensors: Iterable[Any], src: int = 0, *, async_op: bool = False) -> Any:
        """`broadcast` each tensor, in few calls, and return them as a list."""
        check = self._checks["broadcast_many"]
        xs, src = check.tensors(tensors), check.root(src, "src")
        signature = ("broadcast_many", _layout(xs), src)
        return self._dispatcher.compose(signature, async_op, xs, lambda: buckets.broadcast(self._transport, xs, src))

    @overload
    def gather(self, t: T, dst: int = 0, *, async_op: Blocking = False) -> T | None: ...
    @overload
    def gather(self, t: T, dst: int = 0, *, async_op: Async) -> Work[T | None]: ...
    def gather(self, t: Any, dst: int = 0, *, async_op: bool = False) -> Any:
        """Give the ranks' tensors joined on dim 0 on rank ``dst``, and None elsewhere. Row counts may differ."""
        check = self._checks["gather"]
        x, dst = check.tensor(t), check.root(dst, "dst")
        signature = ("gather", x.dtype, ("*", *x.shape[1:]), dst)
        return self._dispatcher.compose(signature, async_op, [x], lambda: rows.gather(self._transport, x, dst))

    @overload
    def scatter(self, t: T, src: int = 0, *, async_op: Blocking = False) -> T: ...
    @overload
    def scatter(self, t: T, src: int = 0, *, async_op: Async) -> Work[T]: ...
    def scatter(self, t: Any, src: int = 0, *, async_op: bool = False) -> Any:
        """Give this rank's rows of rank ``src``'s ``t``, split as ``torch.tensor_split`` does.

        The other ranks pass a tensor of the same shape and dtype. For a meta tensor the result is on `device`.
        """
        check = self._checks["scatter"]
        src = check.root(src, "src")
        x = check.tensor(t, meta=src != self.rank)
        counts = check.splits(None, x)
        like = operand(torch.empty(0, dtype=x.dtype, device=self.device)) if x.tensor.is_meta else x
        target = like.new((counts[self.rank], *x.shape[1:]))
        source = x if src == self.rank else like.new((0,))
        sent = rows.elements(counts, x) if src == self.rank else [0] * self.world_size
        arguments = rows.only(src, target.shape.numel(), self.world_size), sent
        signature = ("scatter", x.dtype, x.shape, src)
        return self._dispatcher.transfer(Plan(signature, target, "all_to_all", target, source, arguments), async_op)

    def send(self, t: Any, dst: int) -> None:
        """Send ``t`` to a `recv` on rank ``dst``. This may wait for that call, but for no other."""
        check = self._checks["send"]
        x, dst = check.tensor(t), check.peer(dst, "dst")
        self._dispatcher.message(("send", x.dtype, x.shape, dst), x.nbytes, dst, self._links.run, "send", None, x, dst)

    def recv(self, t: T, src: int) -> T:
        """Overwrite ``t`` with what rank ``src`` sends next, and return it."""
        check = self._checks["recv"]
        x, src = check.tensor(t, written=True), check.peer(src, "src")
        self._dispatcher.message(("recv", x.dtype, x.shape, src), x.nbytes, src, self._links.run, "recv", x, None, src)
        return cast(T, x.result())

    def barrier(self) -> None:
        """Return once every rank has made this call. It raises `MismatchError` if their calls so far differ."""
        self._dispatcher.barrier()

    def broadcast_object(self, obj: Any, src: int = 0) -> Any:
        """Give rank ``src``'s object. It travels pickled, so that rank must be trusted."""
        check = self._checks["broadcast_object"]
        src = check.root(src, "src")
        payload = objects.pickled(obj, check) if src == self.rank else b""
        received = self._dispatcher.block(
            ("broadcast_object", src), len(payload), objects.broadcast_bytes, self._transport, payload, src
        )
        return obj if src == self.rank else pickle.loads(received)

    def all_gather_object(self, obj: T) -> list[T]:
        """Give every rank's object, in rank order. They travel pickled, so the ranks must be trusted."""
        return self._all_gather_object("all_gather_object", obj)

    def _all_gather_object(self, call: str, obj: T) -> list[T]:
        payload = objects.pickled(obj, self._checks[call])
        received = self._dispatcher.block((call,), len(payload), objects.all_gather_bytes, self._transport, payload)
        return [pickle.loads(item) for item in received]

    def split(self, color: int | str | None, key: int | None = None) -> Communicator | None:
        """Give a communicator of the ranks that pass the same ``color``, or None for ``color=None``.

        Its ranks are ordered by ``key``, then by their rank here. It keeps this process's `device`, `local_rank`
        and `local_world_size`, and closes with this communicator at the latest.
        """
        check = self._checks["split"]
        if color is not None and not isinstance(color, str):
            color = check.integer(color, "color")
        everyone = self._all_gather_object("split", (color, self.rank if key is None else check.integer(key, "key")))
        self._split_count += 1
        if color is None:
            return None
        members = sorted((key, rank) for rank, (other, key) in enumerate(everyone) if other == color)
        return self._subgroup([rank for _, rank in members], f"split-{self._split_count}-{members[0][1]}")

    def _subgroup(self, ranks: Sequence[int], name: str, *, watched: bool = True) -> Communicator:
        """Connect ``ranks``. Only they call this, all with one name that is new to this communicator.

        Calls on a subgroup that is not ``watched`` have no timeout.
        """
        connect = functools.partial(subgroups.connect, self._adapter, self.backend, ranks, name)
        if not watched:
            adapter, backend = connect()
            adapter.group = dataclasses.replace(adapter.group, timeout=_NEVER)
            return self._child(adapter, backend, watched=False)
        adapter, backend = self._dispatcher.guard(("split",), connect, ranks=ranks)
        return self._child(adapter, backend)

    def _duplicate(self, name: str) -> Communicator:
        """Give the same ranks an order of calls of their own. Its calls count in this communicator's `stats`."""
        child = self._child(self._dispatcher.guard((name,), subgroups.duplicate, self._adapter, name), self.backend)
        child._dispatcher.counters = self._dispatcher.counters
        return child

    def _child(self, adapter: Backend, backend: str, *, watched: bool = True) -> Communicator:
        watchdog = self._dispatcher.watchdog if watched else None
        child = Communicator(adapter, backend, check=self._dispatcher.check, watchdog=watchdog)
        self._children[child] = None
        child._cleanup.callback(self._children.pop, child)
        return child

    def stats(self) -> dict[str, CallStats]:
        """Give, by the name of the call, how many were made, the bytes passed to them, and the host's time in them."""
        return self._dispatcher.counters.snapshot()

    def close(self) -> None:
        """Finish this rank's pending calls and free the library's resources. It does not wait for the other ranks.

        It raises `MismatchError` if this rank's calls differ from those of a rank that has closed already.
        """
        self._close(wait=True)

    def _close(self, *, wait: bool, report: bool | None = None) -> None:
        if self._closed:
            return
        self._failure_at_close, self._closed = self._failure(), True
        self._abandoned, report = not wait or self._failure_at_close is not None, wait if report is None else report
        if self._abandoned:
            family = self._family()
            groups = [comm._process_group for comm in family if comm._process_group is not None]
            for kind in {type(comm._adapter) for comm in family}:
                kind.abort_together([comm._adapter for comm in family], groups)
        with self._cleanup as last:  # It unwinds in reverse: children, pending calls, links, then what was registered.
            last.callback(self._links.close)
            last.callback(self._dispatcher.close, wait=not self._abandoned, report=report)
            for child in list(self._children):
                last.callback(child._close, wait=not self._abandoned, report=report)
            self._on_closing()

    def _family(self) -> list[Communicator]:
        return [self, *(each for child in list(self._children) for each in child._family())]

    def _failure(self) -> type[Exception] | None:
        """An open child's failure counts, since the same peers are missing here."""
        failures = (self._failure_at_close, *(comm._dispatcher.failure for comm in self._family()))
        return next(filter(None, failures), None)

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, SystemExit):
            exits.follow(error)
        # After an error the peers may never join this rank's pending calls.
        self._close(wait=error is None or (isinstance(error, SystemExit) and not error.code))


def _layout(operands: list[Operand]) -> Listed:
    return Listed(detail for x in operands for detail in (x.dtype, x.shape))
