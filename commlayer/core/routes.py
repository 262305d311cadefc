"""Chooses the library calls for each primitive, dtype and op, and builds what the adapter lacks from what it has.

`Routes.choose` returns a `Step`, which depends only on sizes, dtype and op. Device and layout may differ between ranks,
and all ranks must still make the same library calls. `Transport` then adds each rank's own staging, to make a `Route`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from commlayer.backend import DTYPES, Backend, Pending, ReduceOp
from commlayer.core.arguments import BitwiseOp, Op, even_splits
from commlayer.core.images import Image, ordering
from commlayer.core.operands import SIGNED, UNSIGNED

# Up to this many bytes, one call that sends extra data is faster than several calls that send the minimum.
_ONE_CALL_BYTES = 256 * 1024
_CPU_IMAGE_BYTES = 32 << 20
# Half types are reduced in float32. On the CPU that is done in blocks of this size, which stay in cache.
_WIDENED_ELEMENTS = 2**17

# One element of each dtype. Expanded to a length, it shows `Backend.bind` a dtype and a size without allocating.
_SAMPLES = {dtype: torch.empty((), dtype=dtype, device="cpu") for dtype in DTYPES}
_IMAGED = frozenset({ReduceOp.MAX, ReduceOp.MIN, ReduceOp.AVG})
_HALVES = (torch.float16, torch.bfloat16)
_BOOL_OPS: dict[Op, Op] = {ReduceOp.SUM: ReduceOp.MAX, ReduceOp.PROD: ReduceOp.MIN}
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
    """A primitive to find a route for, described without its tensors."""

    primitive: str
    dtype: torch.dtype
    #: The number of elements in each tensor.
    lengths: tuple[int, ...]
    #: The primitive's arguments between the tensors and the op. Counts are tuples, so that a request can be hashed.
    arguments: tuple[Any, ...]
    op: Op | None
    #: Whether to use `Backend.bind`, which pays off for a repeated call.
    use_bind: bool


class Step(NamedTuple):
    """The library calls, and any local arithmetic, that carry out one primitive on flat tensors."""

    #: Takes the flat tensors. It returns a `Pending` only if the step is ``native`` and the adapter is asynchronous.
    function: Callable[..., Pending | None]
    #: Whether it is a single library call.
    native: bool = False
    #: Whether it uses only its tensors' addresses, so that they need not be flat or free of autograd.
    by_address: bool = False


class Routes:
    def __init__(self, adapter: Backend) -> None:
        self._adapter = adapter
        self._reaches_cpu = adapter.reaches(torch.device("cpu"))
        #: Whether the library enqueues its calls on the current stream, as NCCL does.
        self.enqueues = adapter.asynchronous and not self._reaches_cpu and adapter.group.device.type == "cuda"
        self._rank, self._world_size = adapter.group.rank, adapter.group.world_size
        #: An all-reduce of up to this many bytes runs as one all_to_all, even if the adapter has its own.
        self._max_all_to_all_bytes = adapter.exchange_bytes // self._world_size if self._world_size > 1 else 0
        # A communicator runs one collective at a time, so all routes can share one scratch buffer.
        with torch.inference_mode(False):
            self._scratch = torch.empty(_ONE_CALL_BYTES // 2, dtype=torch.uint8, device="cpu")

    def choose(self, request: Request) -> Step:
        """Prefer the adapter's own primitive, then the same on another dtype, then one that is built from others."""
        adapter, (primitive, dtype, _, _, op, _) = self._adapter, request
        if op is None and adapter.defines(primitive):
            return self._native(request) if dtype in adapter.dtypes else self._viewed_as(request, torch.uint8)
        if self._reduces_natively(request):
            return self._native(request)
        if op is not None and dtype is torch.bool:
            return self._viewed_as(request._replace(op=_BOOL_OPS.get(op, op)), torch.uint8)
        # Add the parts as reals: a complex add turns an infinity in one part into NaN in the other.
        if op is not None and dtype.is_complex:
            return self._viewed_as(request, dtype.to_real())
        if op is ReduceOp.AVG and dtype not in _HALVES:  # A half type's sum could overflow before the division.
            return Step(self._sum_then_divide(request))
        builders = {
            "all_gather_uneven": self._all_gather_uneven,
            "all_reduce": self._all_reduce,
            "reduce": self._reduce,
            "reduce_scatter": self._reduce_scatter,
            "reduce_scatter_uneven": self._reduce_scatter_uneven,
        }
        return Step(builders[primitive](request))

    def image(self, primitive: str, dtype: torch.dtype, nbytes: int, op: Op | None) -> Image | None:
        """Return an image of the values that the library can reduce in one call, where that is the best way."""
        if op not in _IMAGED:
            return None
        assert isinstance(op, ReduceOp)
        adapter = self._adapter
        if dtype in UNSIGNED:
            return ordering(dtype, op, SIGNED[dtype.itemsize])
        native = "all_reduce" if primitive == "reduce" and not adapter.defines("reduce") else primitive
        if not dtype.is_floating_point or adapter.reduces(native, dtype, op):
            return None
        if op is ReduceOp.AVG:  # float32 doubles the bytes, so a large average of halves is an exchange instead.
            is_faster = nbytes <= _ONE_CALL_BYTES and dtype in _HALVES and adapter.reduces(native, torch.float32, op)
            return Image(torch.float32) if is_faster else None
        if self._world_size * nbytes <= _ONE_CALL_BYTES:  # A small max is one gather and one kernel.
            return None
        # On the CPU an image takes several passes, which pay only against the slow exchange of a library like gloo.
        if not adapter.group.all_on_gpus and (nbytes < _CPU_IMAGE_BYTES or adapter.defines("reduce_scatter")):
            return None
        carriers = (each for each in SIGNED.values() if dtype.itemsize <= each.itemsize <= 2 * dtype.itemsize)
        carrier = next((each for each in carriers if adapter.reduces(native, each, op)), None)
        return None if carrier is None else ordering(dtype, op, carrier)

    def _reduces_natively(self, request: Request) -> bool:
        adapter, (primitive, dtype, lengths, _, op, _) = self._adapter, request
        if primitive == "all_reduce" and 0 < lengths[0] * dtype.itemsize <= self._max_all_to_all_bytes:
            return False
        return isinstance(op, ReduceOp) and adapter.defines(primitive) and adapter.reduces(primitive, dtype, op)

    def blocking(self, step: Step) -> Function:
        function: Function = step.function
        if not (step.native and self._adapter.asynchronous):
            return function
        # An adapter that enqueues returns None for a call that is on the current stream already.
        return lambda *tensors: (pending := function(*tensors)) and pending.wait()

    def _native(self, request: Request) -> Step:
        adapter, primitive = self._adapter, request.primitive
        arguments = [list(each) if isinstance(each, tuple) else each for each in request.arguments]
        if request.op is not None:
            arguments.append(request.op)
        can_bind = adapter.defines("bind") and (self.enqueues or not adapter.asynchronous)
        if request.use_bind and can_bind and primitive in adapter.binds:
            samples = (_SAMPLES[request.dtype].expand(length) for length in request.lengths)
            return Step(adapter.bind(primitive, *samples, *arguments), native=True, by_address=True)
        function = getattr(adapter, primitive)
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

    def _substep(
        self, of: Request, primitive: str, lengths: tuple[int, ...], *arguments: Any, op: Op | None = None
    ) -> Function:
        """Return a blocking function for one primitive within the route for the request ``of``."""
        return self.blocking(self.choose(Request(primitive, of.dtype, lengths, arguments, op, of.use_bind)))

    # Primitives that are built from others.

    def _sum_then_divide(self, request: Request) -> Function:
        add = self.blocking(self.choose(request._replace(op=ReduceOp.SUM)))
        if request.primitive == "reduce" and request.arguments[0] != self._rank:
            return add

        def average(result: Tensor, *t: Tensor) -> None:
            add(result, *t)
            result.div_(self._world_size)

        return average

    def _all_gather_uneven(self, request: Request) -> Function:
        (counts,), world_size = request.arguments, self._world_size
        longest = max(counts)
        if longest * world_size <= 2 * sum(counts) or longest * world_size * request.dtype.itemsize <= _ONE_CALL_BYTES:
            all_gather = self._substep(request, "all_gather", (longest * world_size, longest))

            def padded(out: Tensor, t: Tensor) -> None:
                mine, everyone = t.new_zeros(longest), t.new_empty(world_size, longest)
                mine[: len(t)] = t
                all_gather(everyone.view(-1), mine)
                torch.cat([row[:count] for row, count in zip(everyone, counts, strict=True)], out=out)

            return padded
        broadcasts = {
            src: self._substep(request, "broadcast", (count,), src) for src, count in enumerate(counts) if count
        }

        def broadcast_each(out: Tensor, t: Tensor) -> None:
            pieces = out.split(counts)
            pieces[self._rank].copy_(t)
            for src, broadcast in broadcasts.items():
                broadcast(pieces[src])

        return broadcast_each

    def _all_reduce(self, request: Request) -> Function:
        (length,), world_size, op = request.lengths, self._world_size, request.op
        nbytes = length * request.dtype.itemsize
        # Two ranks swap small tensors. On a GPU, a gather is launched sooner.
        if world_size * nbytes <= _ONE_CALL_BYTES and self._is_a_pair(op) and not self.enqueues:
            swap, combine = self._swap(request, length, length), _COMBINE[op]
            kept = self._scratch.view(request.dtype)[:length] if request.use_bind and self._reaches_cpu else None

            def swap_and_reduce(t: Tensor) -> None:
                swap(theirs := torch.empty_like(t) if kept is None else kept, t)
                combine(t, theirs, out=t)

            return swap_and_reduce
        # A reduce-scatter of one copy for each rank gives every rank the whole result, in one all_to_all.
        if nbytes <= self._max_all_to_all_bytes:
            exchange = self._reduce_scatter(request._replace(lengths=(length, length * world_size)))
            return lambda t: exchange(t, t.repeat(world_size))
        # Every rank gathers all the small tensors, and reduces them itself.
        if world_size * nbytes <= _ONE_CALL_BYTES:
            all_gather = self._substep(request, "all_gather", (length * world_size, length))

            def gather_and_reduce(t: Tensor) -> None:
                all_gather(everyone := t.new_empty(world_size * length), t)
                _reduce_rows(everyone.view(world_size, length), op, out=t)

            return gather_and_reduce
        # Each rank reduces one share of a large tensor, which sends the least data.
        counts = tuple(even_splits(length, world_size))
        mine = counts[self._rank]
        scatter = self._reduce_scatter_uneven(request._replace(lengths=(mine, length), arguments=(counts,)))
        primitive, arguments = ("all_gather", ()) if counts[0] == counts[-1] else ("all_gather_uneven", (counts,))
        gather = self._substep(request, primitive, (length, mine), *arguments)

        def scatter_and_gather(t: Tensor) -> None:
            scatter(share := t.new_empty(mine), t)
            gather(t, share)

        return scatter_and_gather

    def _reduce(self, request: Request) -> Function:
        all_reduce = self._substep(request, "all_reduce", request.lengths, op=request.op)
        return all_reduce if request.arguments[0] == self._rank else lambda t: all_reduce(t.clone())

    def _reduce_scatter(self, request: Request) -> Function:
        return self._reduce_scatter_uneven(request._replace(arguments=(request.lengths[:1] * self._world_size,)))

    def _reduce_scatter_uneven(self, request: Request) -> Function:
        (mine, length), (counts,), world_size, op = request.lengths, request.arguments, self._world_size, request.op
        if self._is_a_pair(op):
            swap, combine = self._swap(request, mine, length - mine), _COMBINE[op]

            def swap_and_reduce(out: Tensor, t: Tensor) -> None:
                pieces = t.split_with_sizes(counts)
                swap(out, pieces[1 - self._rank])
                combine(out, pieces[self._rank], out=out)

            return swap_and_reduce
        all_to_all = self._substep(request, "all_to_all", (mine * world_size, length), (mine,) * world_size, counts)

        def exchange_and_reduce(out: Tensor, t: Tensor) -> None:
            all_to_all(shares := t.new_empty(world_size * mine), t)
            _reduce_rows(shares.view(world_size, mine), op, out=out)

        return exchange_and_reduce

    def _is_a_pair(self, op: Op | None) -> bool:
        """Return whether two ranks can swap their data and combine it.

        That saves copying a rank's own part. A single add rounds alike in either order, so both get the same result.
        """
        return self._world_size == 2 and op is not ReduceOp.AVG

    def _swap(self, request: Request, received: int, sent: int) -> Function:
        counts = ((0, count) if self._rank == 0 else (count, 0) for count in (received, sent))
        return self._substep(request, "all_to_all", (received, sent), *counts)


def _reduce_rows(parts: Tensor, op: Op | None, *, out: Tensor) -> None:
    """Reduce the rows of ``parts`` into ``out``, overwriting ``parts``.

    Elementwise steps in a fixed order round alike on every rank, whereas the order of ``sum(dim=0)`` depends on the
    hardware.
    """
    if op in (ReduceOp.MAX, ReduceOp.MIN) and not parts.is_cpu:  # These are exact in any order, and take one kernel.
        (torch.amax if op is ReduceOp.MAX else torch.amin)(parts, 0, out=out)
        return
    if len(parts) > 1 and parts.dtype in _HALVES and op not in (ReduceOp.MAX, ReduceOp.MIN):
        width = max(_WIDENED_ELEMENTS * torch.get_num_threads() // len(parts), 1)
        if parts.is_cpu and len(out) > width:
            for block, result in zip(parts.split(width, 1), out.split(width), strict=True):
                _reduce_rows(block, op, out=result)
            return
        parts = parts.float()
    if op is ReduceOp.AVG:
        parts.div_(len(parts))  # Divide first: bfloat16 has float32's range, so the float32 sum could overflow.
    combine = _COMBINE[op]
    while len(parts) > 2:
        half = len(parts) // 2
        combine(parts[:half], parts[-half:], out=parts[:half])
        parts = parts[:-half]
    if len(parts) == 2:
        combine(parts[0], parts[1], out=out)
    else:
        out.copy_(parts[0])
