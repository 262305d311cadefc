"""Gap filling: for each primitive, dtype and op, a way through what the adapter declares.

A route depends on sizes, dtype and op only, never on a tensor's device or layout. Those may differ between ranks,
and all ranks must still make the same library calls.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from commlayer.backend import Backend, Pending, ReduceOp
from commlayer.core.arguments import even_splits

# Up to this many bytes, one call that moves too much beats several that move just enough.
_ONE_CALL_BYTES = 256 * 1024
# Half types are reduced in float32. On the CPU that is done in blocks of this size, which stay in cache.
_WIDENED_ELEMENTS = 2**17

_HALVES = (torch.float16, torch.bfloat16)
_ON_BOOL = {ReduceOp.SUM: ReduceOp.MAX, ReduceOp.PROD: ReduceOp.MIN}
_COMBINE: dict[ReduceOp, Callable[..., Tensor]] = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.PROD: torch.mul,
}


class Route(NamedTuple):
    """``call`` has the arguments of the adapter's primitive. If ``native``, it is a single library call."""

    call: Callable[..., Pending | None]
    native: bool


class Routes(dict[tuple[str, torch.dtype, ReduceOp | None], Route]):
    """Routes by primitive, dtype and op (None for a movement), each worked out on first use.

    The primitives are the adapter's, and ``reduce_scatter_uneven(out, t, counts, op)``.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._rank = backend.group.rank
        self._size = backend.group.world_size
        self._exchanged_bytes = backend.exchange_bytes // self._size if self._size > 1 else 0

    def choose(self, primitive: str, dtype: torch.dtype, op: ReduceOp | None, nbytes: int) -> Route:
        """``nbytes`` is the size of the primitive's first tensor."""
        route = self[primitive, dtype, op]
        if primitive == "all_reduce" and route.native and 0 < nbytes <= self._exchanged_bytes:
            route = Route(self._all_reduce, native=False)
            # A complex add multiplies by 1 + 0j, which spreads an infinity to the other part as NaN.
            return _reinterpreted(route, dtype, dtype.to_real(), op) if dtype.is_complex else route
        return route

    def __missing__(self, key: tuple[str, torch.dtype, ReduceOp | None]) -> Route:
        primitive, dtype, op = key
        route = self[key] = self._movement(primitive, dtype) if op is None else self._reduction(primitive, dtype, op)
        return route

    def _movement(self, primitive: str, dtype: torch.dtype) -> Route:
        if not self._backend.defines(primitive):
            return Route(getattr(self, f"_{primitive}"), native=False)
        if dtype in self._backend.dtypes:
            return Route(getattr(self._backend, primitive), native=True)
        return _reinterpreted(self[primitive, torch.uint8, None], dtype, torch.uint8, None)

    def _reduction(self, primitive: str, dtype: torch.dtype, op: ReduceOp) -> Route:
        backend = self._backend
        if hasattr(backend, primitive) and backend.reduces(primitive, dtype, op):
            return Route(getattr(backend, primitive), native=True)
        if dtype is torch.bool:
            op = _ON_BOOL.get(op, op)
            return _reinterpreted(self[primitive, torch.uint8, op], dtype, torch.uint8, op)
        if dtype.is_complex:
            return _reinterpreted(self[primitive, dtype.to_real(), op], dtype, dtype.to_real(), op)
        if op is ReduceOp.AVG and dtype not in _HALVES:
            return self._sum_then_divide(primitive)
        return Route(getattr(self, f"_{primitive}"), native=False)

    def _sum_then_divide(self, primitive: str) -> Route:
        def average(result: Tensor, *arguments: Any) -> None:
            self._run(primitive, result, *arguments[:-1], op=ReduceOp.SUM)
            if primitive != "reduce" or arguments[0] == self._rank:
                result.div_(self._size)

        return Route(average, native=False)

    def _run(self, primitive: str, first: Tensor, *arguments: Any, op: ReduceOp | None = None) -> None:
        call = self.choose(primitive, first.dtype, op, first.nbytes).call
        pending = call(first, *arguments) if op is None else call(first, *arguments, op)
        if pending is not None:
            pending.wait()

    # Primitives made from others.

    def _all_gather_uneven(self, out: Tensor, t: Tensor, counts: list[int]) -> None:
        longest = max(counts)
        padded_count = longest * self._size
        if padded_count <= 2 * len(out) or padded_count * t.element_size() <= _ONE_CALL_BYTES:
            mine, everyone = t.new_zeros(longest), t.new_empty(self._size, longest)
            mine[: len(t)] = t
            self._run("all_gather", everyone.view(-1), mine)
            torch.cat([row[:count] for row, count in zip(everyone, counts, strict=True)], out=out)
            return
        pieces = out.split(counts)
        pieces[self._rank].copy_(t)
        for src, piece in enumerate(pieces):
            if len(piece):
                self._run("broadcast", piece, src)

    def _all_reduce(self, t: Tensor, op: ReduceOp) -> None:
        is_small = self._size * t.nbytes <= _ONE_CALL_BYTES
        if is_small and self._is_a_pair(op):
            _COMBINE[op](t, self._swap(torch.empty_like(t), t), out=t)
            return
        if t.nbytes <= self._exchanged_bytes:
            self._reduce_scatter(t, t.repeat(self._size), op)
            return
        if is_small:
            everyone = t.new_empty(self._size, len(t))
            self._run("all_gather", everyone.view(-1), t)
            _fold(everyone, op, out=t)
            return
        counts = even_splits(len(t), self._size)
        share = t.new_empty(counts[self._rank])
        self._reduce_scatter_uneven(share, t, counts, op)
        if counts[0] == counts[-1]:
            self._run("all_gather", t, share)
        else:
            self._run("all_gather_uneven", t, share, counts)

    def _reduce(self, t: Tensor, dst: int, op: ReduceOp) -> None:
        self._run("all_reduce", t if self._rank == dst else t.clone(), op=op)

    def _reduce_scatter(self, out: Tensor, t: Tensor, op: ReduceOp) -> None:
        self._reduce_scatter_uneven(out, t, [len(out)] * self._size, op)

    def _reduce_scatter_uneven(self, out: Tensor, t: Tensor, counts: list[int], op: ReduceOp) -> None:
        if self._is_a_pair(op):
            pieces = t.split(counts)
            _COMBINE[op](self._swap(out, pieces[1 - self._rank]), pieces[self._rank], out=out)
            return
        shares = t.new_empty(self._size, len(out))
        self._run("all_to_all", shares.view(-1), t, [len(out)] * self._size, counts)
        _fold(shares, op, out=out)

    def _is_a_pair(self, op: ReduceOp) -> bool:
        """Two ranks need no copy of their own part, and one step rounds alike in either order, for half types too."""
        return self._size == 2 and op is not ReduceOp.AVG

    def _swap(self, out: Tensor, t: Tensor) -> Tensor:
        received, sent = ([0 if rank == self._rank else len(x) for rank in range(2)] for x in (out, t))
        self._run("all_to_all", out, t, received, sent)
        return out


def _reinterpreted(inner: Route, dtype: torch.dtype, carrier: torch.dtype, op: ReduceOp | None) -> Route:
    """Take ``inner``, a route for ``carrier`` and ``op``, over the same memory."""
    factor = dtype.itemsize // carrier.itemsize

    def convert(argument: Any) -> Any:
        if isinstance(argument, Tensor):
            # A contiguous tensor of one element may have any stride, which view() refuses.
            return argument.as_strided(argument.shape, (1,)).view(carrier)
        if isinstance(argument, list):
            return [count * factor for count in argument]
        return op if isinstance(argument, ReduceOp) else argument

    def call(*arguments: Any) -> Pending | None:
        with torch.inference_mode(False):  # A library's threads could not write to a view made in that mode.
            return inner.call(*map(convert, arguments))

    return Route(call, inner.native)


def _fold(parts: Tensor, op: ReduceOp, *, out: Tensor) -> None:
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
