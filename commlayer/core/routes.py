"""Gap filling: for each primitive, dtype and op, a way through what the adapter declares.

A route depends on sizes, dtype and op only, never on a tensor's device or layout. Those may differ between ranks,
and all ranks must still make the same library calls. Its choices are made once, and give a function of flat tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from commlayer.backend import DTYPES, Backend, Pending, ReduceOp
from commlayer.core.arguments import BitwiseOp, Op, even_splits

# Up to this many bytes, one call that moves too much beats several that move just enough.
_ONE_CALL_BYTES = 256 * 1024
# Half types are reduced in float32. On the CPU that is done in blocks of this size, which stay in cache.
_WIDENED_ELEMENTS = 2**17

# Expanded, these show an adapter's `bind` a dtype and a size without allocating.
_SAMPLES = {dtype: torch.empty((), dtype=dtype, device="cpu") for dtype in DTYPES}
_HALVES = (torch.float16, torch.bfloat16)
_ON_BOOL: dict[Op, Op] = {ReduceOp.SUM: ReduceOp.MAX, ReduceOp.PROD: ReduceOp.MIN}
_COMBINE: dict[Op | None, Callable[..., Tensor]] = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.PROD: torch.mul,
    BitwiseOp.BAND: torch.bitwise_and,
    BitwiseOp.BOR: torch.bitwise_or,
    BitwiseOp.BXOR: torch.bitwise_xor,
}

Function = Callable[..., Any]


class Request(NamedTuple):
    """One of the adapter's primitives, without its tensors."""

    primitive: str
    dtype: torch.dtype
    #: The number of elements in each tensor.
    lengths: tuple[int, ...]
    #: What follows the tensors, up to the op. Counts are tuples.
    arguments: tuple[Any, ...]
    op: Op | None
    #: Whether the tensors are on the host, and the call is to be repeated. The adapter's `bind` then pays.
    binds: bool


class Step(NamedTuple):
    #: Takes the flat tensors. It gives a `Pending` only if it is ``native`` on an asynchronous adapter.
    function: Callable[..., Pending | None]
    #: Whether it is a single library call.
    native: bool = False
    #: Whether it uses only its tensors' addresses, so that they need not be flat or free of autograd.
    by_address: bool = False


class Routes:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._rank, self._size = backend.group.rank, backend.group.world_size
        self._exchanged_bytes = backend.exchange_bytes // self._size if self._size > 1 else 0
        with torch.inference_mode(False):  # Collectives come one at a time, so they can share host memory.
            self._scratch = torch.empty(_ONE_CALL_BYTES // 2, dtype=torch.uint8, device="cpu")

    def choose(self, request: Request) -> Step:
        backend, (primitive, dtype, lengths, _, op, _) = self._backend, request
        if op is None:
            if backend.defines(primitive):
                return self._native(request) if dtype in backend.dtypes else self._viewed_as(request, torch.uint8)
        elif isinstance(op, ReduceOp) and backend.defines(primitive) and backend.reduces(primitive, dtype, op):
            is_faster_exchanged = primitive == "all_reduce" and 0 < lengths[0] * dtype.itemsize <= self._exchanged_bytes
            if not is_faster_exchanged:
                return self._native(request)
        if op is not None and dtype is torch.bool:
            return self._viewed_as(request._replace(op=_ON_BOOL.get(op, op)), torch.uint8)
        if op is not None and dtype.is_complex:  # A complex add would spread an infinity to the other part, as NaN.
            return self._viewed_as(request, dtype.to_real())
        if op is ReduceOp.AVG and dtype not in _HALVES:
            return Step(self._sum_then_divide(request))
        return Step(getattr(self, f"_{primitive}")(request))

    def blocking(self, step: Step) -> Function:
        function: Function = step.function
        if not (step.native and self._backend.asynchronous):
            return function
        return lambda *tensors: (pending := function(*tensors)) and pending.wait()

    def _native(self, request: Request) -> Step:
        backend, primitive = self._backend, request.primitive
        arguments = [list(each) if isinstance(each, tuple) else each for each in request.arguments]
        arguments += [] if request.op is None else [request.op]
        if request.binds and primitive in backend.binds and backend.defines("bind") and not backend.asynchronous:
            samples = (_SAMPLES[request.dtype].expand(length) for length in request.lengths)
            return Step(backend.bind(primitive, *samples, *arguments), native=True, by_address=True)
        function = getattr(backend, primitive)
        return Step(lambda *tensors: function(*tensors, *arguments), native=True)

    def _viewed_as(self, request: Request, carrier: torch.dtype) -> Step:
        factor = request.dtype.itemsize // carrier.itemsize
        lengths, *arguments = (
            tuple(count * factor for count in each) if isinstance(each, tuple) else each
            for each in (request.lengths, *request.arguments)
        )
        inner, native, _ = self.choose(request._replace(dtype=carrier, lengths=lengths, arguments=tuple(arguments)))
        # A contiguous tensor of one element may have any stride, which view() refuses.
        return Step(lambda *tensors: inner(*[t.as_strided(t.shape, (1,)).view(carrier) for t in tensors]), native)

    def _part(
        self, of: Request, primitive: str, lengths: tuple[int, ...], *arguments: Any, op: Op | None = None
    ) -> Function:
        """Give a blocking step of the route for another request."""
        return self.blocking(self.choose(Request(primitive, of.dtype, lengths, arguments, op, of.binds)))

    # Primitives made from others.

    def _sum_then_divide(self, request: Request) -> Function:
        add = self.blocking(self.choose(request._replace(op=ReduceOp.SUM)))
        if request.primitive == "reduce" and request.arguments[0] != self._rank:
            return add

        def average(result: Tensor, *t: Tensor) -> None:
            add(result, *t)
            result.div_(self._size)

        return average

    def _all_gather_uneven(self, request: Request) -> Function:
        (counts,), size = request.arguments, self._size
        longest = max(counts)
        if longest * size <= 2 * sum(counts) or longest * size * request.dtype.itemsize <= _ONE_CALL_BYTES:
            all_gather = self._part(request, "all_gather", (longest * size, longest))

            def padded(out: Tensor, t: Tensor) -> None:
                mine, everyone = t.new_zeros(longest), t.new_empty(size, longest)
                mine[: len(t)] = t
                all_gather(everyone.view(-1), mine)
                torch.cat([row[:count] for row, count in zip(everyone, counts, strict=True)], out=out)

            return padded
        broadcasts = {src: self._part(request, "broadcast", (count,), src) for src, count in enumerate(counts) if count}

        def in_turn(out: Tensor, t: Tensor) -> None:
            pieces = out.split(counts)
            pieces[self._rank].copy_(t)
            for src, broadcast in broadcasts.items():
                broadcast(pieces[src])

        return in_turn

    def _all_reduce(self, request: Request) -> Function:
        (length,), size, op = request.lengths, self._size, request.op
        nbytes = length * request.dtype.itemsize
        if size * nbytes <= _ONE_CALL_BYTES and self._is_a_pair(op):
            swap, combine = self._swap(request, length, length), _COMBINE[op]
            kept = self._scratch.view(request.dtype)[:length] if request.binds else None

            def with_the_peer(t: Tensor) -> None:
                swap(theirs := torch.empty_like(t) if kept is None else kept, t)
                combine(t, theirs, out=t)

            return with_the_peer
        if nbytes <= self._exchanged_bytes:
            exchange = self._reduce_scatter(request._replace(lengths=(length, length * size)))
            return lambda t: exchange(t, t.repeat(size))
        if size * nbytes <= _ONE_CALL_BYTES:
            all_gather = self._part(request, "all_gather", (length * size, length))

            def each_alone(t: Tensor) -> None:
                all_gather(everyone := t.new_empty(size * length), t)
                _fold(everyone.view(size, length), op, out=t)

            return each_alone
        counts = tuple(even_splits(length, size))
        mine = counts[self._rank]
        scatter = self._reduce_scatter_uneven(request._replace(lengths=(mine, length), arguments=(counts,)))
        primitive, arguments = ("all_gather", ()) if counts[0] == counts[-1] else ("all_gather_uneven", (counts,))
        gather = self._part(request, primitive, (length, mine), *arguments)

        def in_shares(t: Tensor) -> None:
            scatter(share := t.new_empty(mine), t)
            gather(t, share)

        return in_shares

    def _reduce(self, request: Request) -> Function:
        all_reduce = self._part(request, "all_reduce", request.lengths, op=request.op)
        return all_reduce if request.arguments[0] == self._rank else lambda t: all_reduce(t.clone())

    def _reduce_scatter(self, request: Request) -> Function:
        return self._reduce_scatter_uneven(request._replace(arguments=(request.lengths[:1] * self._size,)))

    def _reduce_scatter_uneven(self, request: Request) -> Function:
        (mine, length), (counts,), size, op = request.lengths, request.arguments, self._size, request.op
        if self._is_a_pair(op):
            swap, combine = self._swap(request, mine, length - mine), _COMBINE[op]

            def with_the_peer(out: Tensor, t: Tensor) -> None:
                pieces = t.split_with_sizes(counts)
                swap(out, pieces[1 - self._rank])
                combine(out, pieces[self._rank], out=out)

            return with_the_peer
        all_to_all = self._part(request, "all_to_all", (mine * size, length), (mine,) * size, counts)

        def exchange_and_fold(out: Tensor, t: Tensor) -> None:
            all_to_all(shares := t.new_empty(size * mine), t)
            _fold(shares.view(size, mine), op, out=out)

        return exchange_and_fold

    def _is_a_pair(self, op: Op | None) -> bool:
        """Two ranks need no copy of their own part, and one step rounds alike in either order, for half types too."""
        return self._size == 2 and op is not ReduceOp.AVG

    def _swap(self, request: Request, received: int, sent: int) -> Function:
        counts = ((0, count) if self._rank == 0 else (count, 0) for count in (received, sent))
        return self._part(request, "all_to_all", (received, sent), *counts)


def _fold(parts: Tensor, op: Op | None, *, out: Tensor) -> None:
    """Reduce the rows of ``parts``, which is scratch memory.

    Elementwise steps in a fixed order round alike on every rank. ``sum(dim=0)`` picks its order by the hardware.
    """
    if len(parts) > 1 and parts.dtype in _HALVES and op not in (ReduceOp.MAX, ReduceOp.MIN):
        width = max(_WIDENED_ELEMENTS * torch.get_num_threads() // len(parts), 1)
        if parts.is_cpu and len(out) > width:
            for block, result in zip(parts.split(width, 1), out.split(width), strict=True):
                _fold(block, op, out=result)
            return
        parts = parts.float()
    if op is ReduceOp.AVG:
        parts.div_(len(parts))  # Before the sum, which could overflow: bfloat16 has the range of float32.
    combine = _COMBINE[op]
    while len(parts) > 2:
        half = len(parts) // 2
        combine(parts[:half], parts[-half:], out=parts[:half])
        parts = parts[:-half]
    if len(parts) == 2:
        combine(parts[0], parts[1], out=out)
    else:
        out.copy_(parts[0])
