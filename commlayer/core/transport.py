"""Carries operands through a route, copying those that the library cannot use where and as they lie."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from commlayer.backend import Backend
from commlayer.core.arguments import Op
from commlayer.core.call import Route
from commlayer.core.operands import Operand, operand, overlap, plain_alias
from commlayer.core.routes import Function, Request, Routes

_CPU = torch.device("cpu")


class PinnedBuffers:
    """Page-locked host memory for staging. Locking pages is slow, so a buffer is kept and lent again."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def lend(self, nbytes: int) -> Iterator[Tensor]:
        with self._lock:
            self._free.sort(key=len)
            # With none big enough the largest is replaced, so their number stays that of simultaneous users.
            index = next((i for i, free in enumerate(self._free) if len(free) >= nbytes), -1)
            buffer = self._free.pop(index) if self._free else None
        if buffer is None or len(buffer) < nbytes:
            buffer = torch.empty(1 << (nbytes - 1).bit_length(), dtype=torch.uint8, device=_CPU, pin_memory=True)
        yield buffer[:nbytes]
        with self._lock:  # Not reached after an error, when the library may still write to the buffer.
            self._free.append(buffer)

    def clear(self) -> None:
        with self._lock:
            self._free.clear()


class Transport:
    """Binds primitives to tensors.

    A primitive takes ``(t)``, which it reads and writes in place, or ``(out, t)``. They are either operands, or torch
    tensors that are contiguous and separate. ``arguments`` are those between the tensors and the op.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.rank, self.world_size = backend.group.rank, backend.group.world_size
        self._routes = Routes(backend)
        self._choose_once = functools.lru_cache(256)(self._routes.choose)
        self._reaches = functools.cache(backend.reaches)
        #: Where to put tensors that commlayer makes itself, and those on a device out of the library's reach.
        self.device = _CPU if backend.reaches(_CPU) else backend.group.device
        self._pinned = PinnedBuffers()

    def binder(
        self,
        primitive: str,
        arguments: tuple[Any, ...] = (),
        op: Op | None = None,
        *,
        reads: bool = True,
        writes: bool = True,
    ) -> Callable[..., Route]:
        """Give a function that takes a call's tensors, and gives the route for all tensors like them.

        In place, a rank that only ``reads`` or only ``writes`` saves a copy when it stages.
        """
        return lambda *tensors: self._bind(primitive, tensors, arguments, op, reads, writes, is_repeated=True)

    def run(
        self,
        primitive: str,
        tensors: tuple[Any, ...],
        arguments: tuple[Any, ...] = (),
        op: Op | None = None,
        *,
        reads: bool = True,
        writes: bool = True,
    ) -> None:
        """Run a primitive once."""
        self._bind(primitive, tensors, arguments, op, reads, writes, is_repeated=False).run(*tensors)

    def all_gather_integers(self, mine: list[int]) -> list[list[int]]:
        """Give every rank's equally long list of integers."""
        source = torch.tensor(mine, dtype=torch.int64, device=self.device)
        target = source.new_empty(self.world_size, len(mine))
        self.run("all_gather", (target, source))
        return target.tolist()

    def close(self, *, abort: bool = False) -> None:
        self._pinned.clear()
        self._choose_once.cache_clear()
        self.backend.abort() if abort else self.backend.close()

    def _bind(
        self,
        primitive: str,
        tensors: tuple[Any, ...],
        arguments: tuple[Any, ...],
        op: Op | None,
        reads: bool,
        writes: bool,
        is_repeated: bool,
    ) -> Route:
        first, last = tensors[0], tensors[-1]
        # In all_to_all, a rank with nothing to send or receive cannot tell that the others have nothing either.
        if not (first.nbytes or last.nbytes or primitive == "all_to_all" or self.backend.compares_calls):
            return Route(lambda *_: None)
        device = last.device if self._reaches(last.device) else self.device
        lengths, binds = tuple([x.shape.numel() for x in tensors]), is_repeated and device.type == "cpu"
        choose = self._routes.choose if binds else self._choose_once
        step = choose(Request(primitive, first.dtype, lengths, arguments, op, binds))
        is_there = first.device == device == last.device
        wrap: Callable[[Function], Function]
        if isinstance(first, Tensor) and is_there:
            wrap, copies = _as_it_is if step.by_address else _flattening, [False]
        else:
            xs = [operand(x) for x in tensors]
            copies = [x.flat is None or x.device != device for x in xs]
            copies[-1] |= len(xs) == 2 and overlap(*xs)
            wrap = functools.partial(self._staging, device, copies, reads, writes) if any(copies) else _flattening
        may_launch = self.backend.asynchronous and step.native and not any(copies)
        return Route(wrap(self._routes.blocking(step)), wrap(step.function) if may_launch else None)

    def _staging(
        self, device: torch.device, copies: list[bool], reads: bool, writes: bool, function: Function
    ) -> Function:
        def run(*given: Any) -> None:
            operands = [operand(x) for x in given]
            with contextlib.ExitStack() as stack:
                if torch.is_inference_mode_enabled():
                    stack.enter_context(torch.inference_mode(False))
                flat: list[Any] = [
                    self._buffer(x, device, stack) if copy else x.flat for x, copy in zip(operands, copies, strict=True)
                ]
                if reads and copies[-1]:
                    operands[-1].read_into(flat[-1])
                function(*flat)
                if writes and copies[0]:
                    operands[0].write_from(flat[0])

        return run

    def _buffer(self, x: Operand, device: torch.device, stack: contextlib.ExitStack) -> Any:
        if x.nbytes and x.device.type == "cuda" and device == _CPU:
            return stack.enter_context(self._pinned.lend(x.nbytes)).view(x.dtype)
        return torch.empty(x.shape.numel(), dtype=x.dtype, device=device)


def _as_it_is(function: Function) -> Function:
    return function


def _flattening(function: Function) -> Function:
    """Give ``function`` flat views. A library's threads could not write to views or scratch made in inference mode."""

    def run(*tensors: Any) -> Any:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return run(*tensors)
        if isinstance(tensors[0], Operand):
            return function(*[x.flat for x in tensors])
        return function(*[alias if alias.dim() == 1 else alias.view(-1) for alias in map(plain_alias, tensors)])

    return run
