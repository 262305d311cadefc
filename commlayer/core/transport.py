"""Connects a route to the caller's tensors, through staging where the library cannot use them directly."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from commlayer.backend import Backend, Pending
from commlayer.core import staging
from commlayer.core.arguments import Op
from commlayer.core.call import Route
from commlayer.core.images import Image
from commlayer.core.operands import Operand, operand, overlap, plain_alias
from commlayer.core.routes import Function, Request, Routes

T = TypeVar("T")
#: Bytes to send. They must be writable and not empty, as ``torch.frombuffer`` requires.
Payload = bytearray | memoryview

_CPU = torch.device("cpu")
_CACHED_ROUTES = 256


class Transport:
    """Runs the adapter's primitives on any tensors, through `Routes` and staging.

    A primitive takes ``(t)``, which it reads and writes in place, or ``(out, t)``. These are either operands, or torch
    tensors that are contiguous and do not overlap. ``arguments`` are those between the tensors and the op.
    """

    def __init__(self, adapter: Backend) -> None:
        self.adapter = adapter
        self.rank, self.world_size = adapter.group.rank, adapter.group.world_size
        #: The device for commlayer's own buffers, and for staging tensors that the library cannot reach.
        self.device = _CPU if adapter.reaches(_CPU) else adapter.group.device
        self._routes = Routes(adapter)
        self.enqueues = self._routes.enqueues
        self._uses_chunks = adapter.group.all_on_gpus and not adapter.reaches(adapter.group.device)
        self._route_cache: dict[object, Any] = {}

    def route_chooser(
        self, primitive: str, arguments: tuple[Any, ...] = (), op: Op | None = None
    ) -> Callable[..., Route]:
        """Return a `Call.choose_route`, which takes a call's first tensors and returns a route for all like them."""
        return lambda *tensors: self._build_route(primitive, tensors, arguments, op, is_repeated=True)

    def run(
        self, primitive: str, tensors: tuple[Any, ...], arguments: tuple[Any, ...] = (), op: Op | None = None
    ) -> None:
        """Run a primitive as one step of any call. ``out`` must not overlap ``t``."""
        self._route(primitive, tensors, arguments, op).run(*tensors)

    def start(
        self, primitive: str, tensors: tuple[Any, ...], arguments: tuple[Any, ...] = (), op: Op | None = None
    ) -> Pending | None:
        """Like `run`, but return a `Pending` at once if the library can run the primitive by itself."""
        route = self._route(primitive, tensors, arguments, op)
        if route.launch is not None:
            return route.launch(*tensors)
        route.run(*tensors)
        return None

    def access(self, primitive: str, arguments: tuple[Any, ...]) -> tuple[bool, bool]:
        """Return whether a primitive reads, and whether it writes, on this rank. Staging uses this to skip a copy."""
        is_root = arguments == (self.rank,)
        one_sided = {"send": (True, False), "recv": (False, True), "broadcast": (is_root, not is_root)}
        return one_sided.get(primitive, (True, is_root or primitive != "reduce"))

    def broadcast_bytes(self, src: int, payload: Payload) -> Payload:
        """Return rank ``src``'s payload."""
        size = torch.tensor([len(payload)], device="cpu")
        self.run("broadcast", (size,), (src,))
        data = payload if self.rank == src else np.empty(int(size), np.uint8).data
        self.run("broadcast", (torch.frombuffer(data, dtype=torch.uint8),), (src,))
        return data

    def all_gather_bytes(self, payload: Payload) -> list[memoryview]:
        """Return every rank's payload."""
        sizes = tuple(size for (size,) in self.all_gather_integers([len(payload)]))
        joined = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        self.run("all_gather_uneven", (joined, torch.frombuffer(payload, dtype=torch.uint8)), (sizes,))
        memory = joined.numpy().data
        return [memory[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)])]

    def all_gather_integers(self, mine: list[int]) -> list[list[int]]:
        """Return every rank's equally long list of integers."""
        return self.exchange_integers("all_gather", len(mine))(mine)

    def exchange_integers(self, primitive: str, length: int) -> Callable[[list[int]], list[list[int]]]:
        """Return a function that runs an ``all_gather`` or ``all_to_all`` of ``length`` integers from each rank.

        The function is valid for every call with the same signature as the running one.
        """
        key, size = (primitive, length, self.adapter.signature), self.world_size
        if (known := self._route_cache.get(key)) is not None:
            return known  # type: ignore[no-any-return]
        sent = np.empty(length if primitive == "all_gather" else length * size, np.int64)
        arrived = np.empty((size, length), np.int64)
        with torch.inference_mode(False):
            target, source = torch.from_numpy(arrived), torch.from_numpy(sent)
        counts = () if primitive == "all_gather" else ((length,) * size,) * 2
        run = self.route_chooser(primitive, counts)(target, source).run

        def exchange(mine: list[int]) -> Any:
            sent[:] = mine
            run(target, source)
            return arrived.tolist()

        return self._cache(key, exchange)

    def close(self, *, abort: bool = False) -> None:
        self._route_cache.clear()
        if abort:
            self.adapter.abort()
        else:
            self.adapter.close()

    def _route(self, primitive: str, tensors: tuple[Any, ...], arguments: tuple[Any, ...], op: Op | None) -> Route:
        key: tuple[Any, ...] = (primitive, arguments, op)
        for x in tensors:  # Tensors, flat operands and other operands each need a route of their own.
            key += (x.dtype, x.nbytes, x.device, isinstance(x, Operand) and (x.flat is None,))
        route: Route | None = self._route_cache.get(key)
        return route or self._cache(key, self._build_route(primitive, tensors, arguments, op, is_repeated=False))

    def _cache(self, key: object, value: T) -> T:
        if len(self._route_cache) >= _CACHED_ROUTES:
            self._route_cache.clear()
        self._route_cache[key] = value
        return value

    def _build_route(
        self, primitive: str, tensors: tuple[Any, ...], arguments: tuple[Any, ...], op: Op | None, *, is_repeated: bool
    ) -> Route:
        result, source = tensors[0], tensors[-1]  # They are the same tensor in an in-place call.
        # Skip a call on empty tensors. all_to_all cannot be skipped, since the other ranks may have data to exchange.
        nbytes = max(result.nbytes, source.nbytes)
        if not (nbytes or primitive == "all_to_all" or self.adapter.compares_calls):
            return Route(lambda *_: None)
        # An image and the chunks are made on the tensor's own device, and then take a route of their own.
        device, launch, by_address = source.device, None, False
        if nbytes and (image := self._routes.image(primitive, result.dtype, nbytes, op)):
            run = self._through_image(image, primitive, arguments, op, is_repeated=is_repeated)
        elif self._uses_chunks and primitive in staging.CHUNKED and nbytes > staging.CHUNK_BYTES:
            reads, writes = self.access(primitive, arguments)
            run = staging.in_chunks(reads, writes, lambda *chunks: self.run(primitive, chunks, arguments, op))
        else:
            device = device if self.adapter.reaches(device) else self.device
            lengths = tuple([x.shape.numel() for x in tensors])
            dtype = result.tensor.dtype if isinstance(result, Operand) else result.dtype
            use_bind = is_repeated and (self.enqueues or device.type == "cpu")
            step = self._routes.choose(Request(primitive, dtype, lengths, arguments, op, use_bind))
            run, by_address = self._routes.blocking(step), step.by_address
            launch = step.function if self.adapter.asynchronous and step.native else None

        if isinstance(result, Tensor) and result.device == device == source.device:
            if by_address:
                return Route(run)
        else:
            operands = [operand(x) for x in tensors]
            needs_copy = [x.flat is None or x.device != device for x in operands]
            if len(operands) == 2 and overlap(*operands):
                needs_copy[1] = True  # Copy the input, so that writing the result cannot change it.
            if any(needs_copy):
                return Route(staging.whole(device, needs_copy, *self.access(primitive, arguments), run))
        return Route(_flattening(run), launch and _flattening(launch))

    def _through_image(
        self, image: Image, primitive: str, arguments: tuple[Any, ...], op: Op | None, *, is_repeated: bool
    ) -> Function:
        writes, route = self.access(primitive, arguments)[1], None

        def run(*flat: Tensor) -> None:
            nonlocal route
            is_in_place = primitive == "all_reduce" and flat[0].element_size() == image.carrier.itemsize
            images = [t.view(image.carrier) if is_in_place else torch.empty_like(t, dtype=image.carrier) for t in flat]
            route = route or self._build_route(primitive, tuple(images), arguments, op, is_repeated=is_repeated)
            image.encode(flat[-1], images[-1])
            route.run(*images)
            if writes:
                image.decode(images[0], flat[0])

        return run


def _flattening(function: Function) -> Function:
    """Wrap ``function`` so that it gets flat views.

    The wrapper leaves inference mode, because a library's threads cannot write to tensors that were made in it.
    """

    def run(*tensors: Any) -> Any:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return run(*tensors)
        if isinstance(tensors[0], Operand):
            return function(*[x.flat for x in tensors])
        return function(*[alias if alias.dim() == 1 else alias.view(-1) for alias in map(plain_alias, tensors)])

    return run
