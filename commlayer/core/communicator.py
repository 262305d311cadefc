"""The Communicator: the public methods for collectives and messages, which mean the same on every backend."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Literal, NoReturn, TypeVar, cast, overload

import torch

from commlayer import dynamo
from commlayer.backend import Backend
from commlayer.core import buckets, collectives, custom_ops, pickles, traced
from commlayer.core.arguments import WithSplits
from commlayer.core.context import Context
from commlayer.core.operands import Operand
from commlayer.core.work import Work
from commlayer.watch import exits
from commlayer.watch.monitor import CLOSED
from commlayer.watch.signatures import Listed
from commlayer.watch.stats import CallStats
from commlayer.watch.watchdog import Watchdog

T = TypeVar("T")  # A torch tensor, a NumPy array or a CuPy array.
Op = Any  # A name in any case, a commlayer.ReduceOp or one of torch's.
Rows = Sequence[int] | None
Blocking = Literal[False]
Async = Literal[True]


class Communicator:
    """A group of ranks that make the same calls in the same order. `commlayer.init` and `split` create one.

    Tensor calls take torch tensors, NumPy arrays and CuPy arrays in any layout, and return the same kind. Autograd does
    not see them. With ``async_op=True`` they return a `Work`, whose ``wait()`` returns the result.

    An ``op`` is ``"sum"``, ``"avg"``, ``"max"``, ``"min"`` or ``"prod"``, a `ReduceOp`, or one of torch's. ``out`` is a
    buffer for the result, which is otherwise allocated. Rows are indices of dim 0.

    Attributes:
        rank: This process's index in the group.
        world_size: The number of ranks in the group.
        local_rank: This process's index among the job's ranks on its host.
        local_world_size: The number of the job's ranks on this host.
        device: The device that this rank computes on.
        backend: The backend's name.
    """

    def __init__(
        self, adapter: Backend, backend: str, *, check: bool = False, watchdog: Watchdog | None = None
    ) -> None:
        self._attach(Context(adapter, backend, check, watchdog))

    @classmethod
    def over(cls, context: Context) -> Communicator:
        """Wrap a context that `Context.subgroup` or `Context.duplicate` has made."""
        comm = cls.__new__(cls)
        cls._attach(comm, context)
        return comm

    def _attach(self, context: Context) -> None:
        group = context.group
        self.rank, self.world_size = group.rank, group.world_size
        self.device, self.backend = group.device, context.backend
        self.local_rank, self.local_world_size = group.local_rank, group.local_world_size
        #: The interface for the layers above, such as the bridge and ``nn``.
        self.context = context
        self._checks, self._transport, self._splits = context.checks, context.transport, itertools.count(1)
        context.name = custom_ops.register(self)
        # Keep this object alive until it closes: a compiled graph refers to it by name only.
        context.after_close.enter_context(contextlib.nullcontext(self))

    def __repr__(self) -> str:
        state = ", closed" if self.context.monitor.state is CLOSED else ""
        return f"<Communicator {self.backend}: rank {self.rank} of {self.world_size} on {self.device}{state}>"

    def __deepcopy__(self, memo: object) -> Communicator:
        return self  # A copy of a module must keep talking to the same ranks.

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Communicator cannot be pickled. To save a module that holds one, save its state_dict().")

    @overload
    def broadcast(self, t: T, src: int = 0, *, async_op: Blocking = False) -> T: ...
    @overload
    def broadcast(self, t: T, src: int = 0, *, async_op: Async) -> Work[T]: ...
    @dynamo.inlined
    def broadcast(self, t: Any, src: int = 0, *, async_op: bool = False) -> Any:
        """Overwrite ``t`` with rank ``src``'s, and return it."""
        return self.context.call(collectives.broadcast, t, None, src, async_op)

    @overload
    def all_reduce(self, t: T, op: Op = "sum", *, async_op: Blocking = False) -> T: ...
    @overload
    def all_reduce(self, t: T, op: Op = "sum", *, async_op: Async) -> Work[T]: ...
    @dynamo.inlined
    def all_reduce(self, t: Any, op: Op = "sum", *, async_op: bool = False) -> Any:
        """Overwrite ``t`` with the reduction over all ranks, and return it. For a scalar, return the reduced one."""
        # collectives.all_reduce only prepares the call, which the context caches and runs. None stands for out.
        return self.context.call(collectives.all_reduce, t, None, op, async_op)

    allreduce = all_reduce

    @overload
    def reduce(self, t: T, dst: int = 0, op: Op = "sum", *, async_op: Blocking = False) -> T: ...
    @overload
    def reduce(self, t: T, dst: int = 0, op: Op = "sum", *, async_op: Async) -> Work[T]: ...
    @dynamo.inlined
    def reduce(self, t: Any, dst: int = 0, op: Op = "sum", *, async_op: bool = False) -> Any:
        """Overwrite ``t`` with the reduction on rank ``dst``, leave it unchanged elsewhere, and return it."""
        return self.context.call(collectives.reduce, t, None, (self._checks["reduce"].root(dst, "dst"), op), async_op)

    @overload
    def all_gather(
        self, t: T, *, out: T | None = None, splits: Rows = None, uneven: bool = False, async_op: Blocking = False
    ) -> T: ...
    @overload
    def all_gather(
        self, t: T, *, out: T | None = None, splits: Rows = None, uneven: bool = False, async_op: Async
    ) -> Work[T]: ...
    @dynamo.inlined
    def all_gather(
        self, t: Any, *, out: Any = None, splits: Rows = None, uneven: bool = False, async_op: bool = False
    ) -> Any:
        """Join the ranks' tensors on dim 0. A 0-d tensor counts as one row.

        Row counts may differ if they are given as ``splits``, or with ``uneven``, which exchanges them first.
        """
        counts = (True if uneven else None) if splits is None else self._checks["all_gather"].key(splits, "splits")
        return self.context.call(collectives.all_gather, t, out, counts, async_op)

    @overload
    def reduce_scatter(
        self, t: T, op: Op = "sum", *, out: T | None = None, splits: Rows = None, async_op: Blocking = False
    ) -> T: ...
    @overload
    def reduce_scatter(
        self, t: T, op: Op = "sum", *, out: T | None = None, splits: Rows = None, async_op: Async
    ) -> Work[T]: ...
    @dynamo.inlined
    def reduce_scatter(
        self, t: Any, op: Op = "sum", *, out: Any = None, splits: Rows = None, async_op: bool = False
    ) -> Any:
        """Return this rank's rows of the reduction. ``splits`` defaults to the row counts of ``torch.tensor_split``."""
        if splits is not None:
            op = WithSplits(op, self._checks["reduce_scatter"].key(splits, "splits"))
        return self.context.call(collectives.reduce_scatter, t, out, op, async_op)

    @overload
    def all_to_all(
        self, t: T, splits: Rows = None, *, recv_splits: Rows = None, out: T | None = None, async_op: Blocking = False
    ) -> T: ...
    @overload
    def all_to_all(
        self, t: T, splits: Rows = None, *, recv_splits: Rows = None, out: T | None = None, async_op: Async
    ) -> Work[T]: ...
    @dynamo.inlined
    def all_to_all(
        self, t: Any, splits: Rows = None, *, recv_splits: Rows = None, out: Any = None, async_op: bool = False
    ) -> Any:
        """Send ``splits[r]`` rows to rank ``r``, and return the rows that arrived, in rank order.

        ``splits`` defaults to those of ``torch.tensor_split``. ``recv_splits`` saves exchanging the counts.
        """
        check = self._checks["all_to_all"]
        counts = check.key(splits, "splits"), check.key(recv_splits, "recv_splits"), self.context.compares_ranks
        return self.context.call(collectives.all_to_all, t, out, counts, async_op)

    @overload
    def all_reduce_many(self, tensors: Iterable[T], op: Op = "sum", *, async_op: Blocking = False) -> list[T]: ...
    @overload
    def all_reduce_many(self, tensors: Iterable[T], op: Op = "sum", *, async_op: Async) -> Work[list[T]]: ...
    @dynamo.inlined
    def all_reduce_many(self, tensors: Iterable[Any], op: Op = "sum", *, async_op: bool = False) -> Any:
        """`all_reduce` each tensor, packing small ones into buckets, and return them as a list."""
        if dynamo.is_tracing():
            return traced.many(self.context, "all_reduce_many", tensors, async_op, op=op)
        check = self._checks["all_reduce_many"]
        xs = check.tensors(tensors)
        for dtype in {x.dtype for x in xs} or {torch.float32}:
            op = check.op(op, dtype)
        step = functools.partial(buckets.all_reduce, self._transport, op=op)
        return self.context.collective(("all_reduce_many", _layout(xs), op), step, xs, _nbytes(xs), async_op)

    @overload
    def broadcast_many(self, tensors: Iterable[T], src: int = 0, *, async_op: Blocking = False) -> list[T]: ...
    @overload
    def broadcast_many(self, tensors: Iterable[T], src: int = 0, *, async_op: Async) -> Work[list[T]]: ...
    @dynamo.inlined
    def broadcast_many(self, tensors: Iterable[Any], src: int = 0, *, async_op: bool = False) -> Any:
        """`broadcast` each tensor, packing small ones into buckets, and return them as a list."""
        if dynamo.is_tracing():
            return traced.many(self.context, "broadcast_many", tensors, async_op, src=src)
        check = self._checks["broadcast_many"]
        xs, src = check.tensors(tensors), check.root(src, "src")
        step = functools.partial(buckets.broadcast, self._transport, src=src)
        return self.context.collective(("broadcast_many", _layout(xs), src), step, xs, _nbytes(xs), async_op)

    @overload
    def gather(self, t: T, dst: int = 0, *, out: T | None = None, async_op: Blocking = False) -> T | None: ...
    @overload
    def gather(self, t: T, dst: int = 0, *, out: T | None = None, async_op: Async) -> Work[T | None]: ...
    @dynamo.inlined
    def gather(self, t: Any, dst: int = 0, *, out: Any = None, async_op: bool = False) -> Any:
        """Return the ranks' tensors joined on dim 0 on rank ``dst``, and None elsewhere. Row counts may differ.

        The other ranks' ``out`` is ignored.
        """
        return self.context.call(collectives.gather, t, out if dst == self.rank else None, dst, async_op)

    @overload
    def scatter(self, t: T, src: int = 0, *, out: T | None = None, async_op: Blocking = False) -> T: ...
    @overload
    def scatter(self, t: T, src: int = 0, *, out: T | None = None, async_op: Async) -> Work[T]: ...
    @dynamo.inlined
    def scatter(self, t: Any, src: int = 0, *, out: Any = None, async_op: bool = False) -> Any:
        """Return this rank's rows of rank ``src``'s ``t``, split as ``torch.tensor_split`` does.

        The other ranks pass a tensor of the same shape and dtype. For a meta tensor the result is on `device`.
        """
        if getattr(t, "is_meta", False) and src != self.rank:
            t = torch.empty((), dtype=t.dtype, device=self.device).expand(t.shape)
        return self.context.call(collectives.scatter, t, out, src, async_op)

    @overload
    def send(self, t: Any, dst: int, async_op: Blocking = False) -> None: ...
    @overload
    def send(self, t: Any, dst: int, async_op: Async) -> Work[None]: ...
    @dynamo.inlined
    def send(self, t: Any, dst: int, async_op: bool = False) -> Any:
        """Send ``t`` to rank ``dst``. This may block until that rank calls `recv`, but waits for no collective."""
        if dynamo.is_tracing():
            return traced.message(self.context, "send", None, async_op, t=t, dst=dst)
        check, messages = self._checks["send"], self.context.messages
        return (messages.start if async_op else messages.run)("send", check.tensor(t), check.peer(dst, "dst"))

    @overload
    def recv(self, t: T, src: int, async_op: Blocking = False) -> T: ...
    @overload
    def recv(self, t: T, src: int, async_op: Async) -> Work[T]: ...
    @dynamo.inlined
    def recv(self, t: Any, src: int, async_op: bool = False) -> Any:
        """Overwrite ``t`` with what rank ``src`` sends next, and return it."""
        if dynamo.is_tracing():
            return traced.message(self.context, "recv", t, async_op, t=t, src=src)
        check, messages = self._checks["recv"], self.context.messages
        x, src = check.tensor(t, written=True), check.peer(src, "src")
        if async_op:
            return messages.start("recv", x, src)
        messages.run("recv", x, src)
        return t

    @dynamo.inlined
    def sendrecv(self, t: Any, dst: int, out: T, src: int) -> T:
        """Send ``t`` to rank ``dst`` while receiving ``out`` from rank ``src``, and return ``out``.

        A ring of these never deadlocks. ``out`` may be ``t``, and both peers may be this rank.
        """
        if dynamo.is_tracing():
            return cast(T, traced.through_op(self.context, "sendrecv", out, t=t, dst=dst, out=out, src=src))
        check = self._checks["sendrecv"]
        sent, target = check.tensor(t), check.tensor(out, "out", written=True)
        dst, src = check.root(dst, "dst"), check.root(src, "src")
        if dst == src == self.rank:
            check.out(target, sent, tuple(sent.shape))
            target.write_from(sent.copy().tensor.view(-1))
        else:
            self.context.messages.exchange(sent, check.peer(dst, "dst"), target, check.peer(src, "src"))
        return cast(T, target.result())

    @dynamo.inlined
    def barrier(self) -> None:
        """Return once every rank has made this call. It raises `MismatchError` if their calls so far differ."""
        if dynamo.is_tracing():
            traced.through_op(self.context, "barrier", None)
        else:
            self.context.collective(("barrier",), self.context.executor.compare_digests, None)
            self.context.executor.raise_unseen("barrier")

    @dynamo.untraced
    def broadcast_object(self, obj: Any, src: int = 0) -> Any:
        """Return rank ``src``'s object. It travels pickled, and signed with the job's secret."""
        src = self._checks["broadcast_object"].root(src, "src")
        payload = self._pickled("broadcast_object", obj) if src == self.rank else bytearray()
        step = functools.partial(self._transport.broadcast_bytes, src)
        received = self.context.collective(("broadcast_object", src), step, payload, len(payload))
        return obj if src == self.rank else pickles.loads(received, self.context.key, src)

    @dynamo.untraced
    def all_gather_object(self, obj: T) -> list[T]:
        """Return every rank's object, in rank order. They travel pickled, and signed with the job's secret."""
        return self._all_gather_object("all_gather_object", obj)

    def _all_gather_object(self, call: str, obj: T) -> list[T]:
        payload = self._pickled(call, obj)
        payloads = self.context.collective((call,), self._transport.all_gather_bytes, payload, len(payload))
        return [pickles.loads(each, self.context.key, rank) for rank, each in enumerate(payloads)]

    def _pickled(self, call: str, obj: object) -> memoryview:
        try:
            return pickles.dumps(obj, self.context.key)
        except Exception as error:
            raise self._checks[call].wrong_type(f"obj cannot be pickled ({error}). Send plain data instead.") from error

    @dynamo.untraced
    def split(self, color: int | str | None, key: int | None = None) -> Communicator | None:
        """Return a communicator of the ranks that pass the same ``color``, or None for ``color=None``.

        Its ranks are ordered by ``key``, then by their rank here. It keeps this process's `device`, `local_rank`
        and `local_world_size`, and closes with this communicator at the latest.
        """
        check = self._checks["split"]
        if color is not None and not isinstance(color, str):
            color = check.integer(color, "color")
        everyone = self._all_gather_object("split", (color, self.rank if key is None else check.integer(key, "key")))
        number = next(self._splits)
        if color is None:
            return None
        members = sorted((key, rank) for rank, (other, key) in enumerate(everyone) if other == color)
        return self.over(self.context.subgroup([rank for _, rank in members], f"split-{number}-{members[0][1]}"))

    @dynamo.untraced
    def stats(self) -> dict[str, CallStats]:
        """Return the number of calls, their input bytes and the host's seconds in them, by the name of the call."""
        return self.context.counters.snapshot()

    @dynamo.untraced
    def close(self) -> None:
        """Finish this rank's pending calls and free the library's resources. It does not wait for the other ranks.

        It raises `MismatchError` if this rank's calls differ from those of a rank that has closed already.
        """
        self.context.close()

    def __enter__(self) -> Communicator:
        return self

    @dynamo.untraced
    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, SystemExit):
            exits.track(error)
        self.context.close(wait=error is None or (isinstance(error, SystemExit) and not error.code))


def _layout(operands: list[Operand]) -> Listed:
    return Listed(detail for x in operands for detail in (x.dtype, x.shape))


def _nbytes(operands: list[Operand]) -> int:
    return sum(x.nbytes for x in operands)
