"""Carries operands through a route, copying those that the library cannot use where and as they lie."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from commlayer.backend import Backend, Pending, ReduceOp
from commlayer.core.operands import Operand, overlap
from commlayer.core.routes import Routes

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
    """Runs primitives on operands.

    ``target`` is written and ``source`` is read. An in-place primitive gets one operand as both, or None for the
    role that this rank lacks. ``arguments`` follow the tensors in the primitive's signature, up to the op.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.rank = backend.group.rank
        self.world_size = backend.group.world_size
        self._routes = Routes(backend)
        self._reaches = functools.cache(backend.reaches)
        #: Where to put tensors that commlayer makes itself, and those on a device out of the library's reach.
        self.device = _CPU if backend.reaches(_CPU) else backend.group.device
        self._pinned = PinnedBuffers()

    def run(
        self,
        primitive: str,
        target: Operand | None,
        source: Operand | None,
        arguments: tuple[Any, ...] = (),
        op: ReduceOp | None = None,
    ) -> None:
        native = self.native_call(primitive, target, source, arguments, op)
        if native is None:
            self._run_indirectly(primitive, target, source, arguments, op)
        elif (pending := native[0](*native[1:])) is not None:
            pending.wait()

    def native_call(
        self,
        primitive: str,
        target: Operand | None,
        source: Operand | None,
        arguments: tuple[Any, ...],
        op: ReduceOp | None,
    ) -> tuple[Any, ...] | None:
        """Give the one library call that does it all in the operands' own memory, then its arguments, or None."""
        first = target or source
        assert first is not None
        call, native = self._routes.choose(primitive, first.dtype, op, first.nbytes)
        if not native or first.flat is None or not self._reaches(first.device):
            return None
        if op is not None:
            arguments += (op,)
        if source is None or source is first:
            return (call, first.flat, *arguments)
        if source.flat is None or source.device != first.device or overlap(first.flat, source.flat):
            return None
        return (call, first.flat, source.flat, *arguments)

    def _run_indirectly(
        self,
        primitive: str,
        target: Operand | None,
        source: Operand | None,
        arguments: tuple[Any, ...],
        op: ReduceOp | None,
    ) -> None:
        operands = [x for x in dict.fromkeys((target, source)) if x is not None]
        # In all_to_all, a rank with nothing to send or receive cannot tell that the others have nothing either.
        if not any(x.nbytes for x in operands) and primitive != "all_to_all" and not self.backend.compares_calls:
            return
        device = self.device_for(operands[-1])
        with contextlib.ExitStack() as stack:
            if torch.is_inference_mode_enabled():  # A library's threads could not write to scratch memory made in it.
                stack.enter_context(torch.inference_mode(False))
            tensors: list[Tensor] = []
            for x in operands:
                if x.flat is not None and x.device == device and not any(overlap(x.flat, t) for t in tensors):
                    tensors.append(x.flat)
                    continue
                tensors.append(self._buffer(x, device, stack))
                if x is source:
                    x.read_into(tensors[-1])
            call = self._routes.choose(primitive, operands[0].dtype, op, operands[0].nbytes).call
            pending: Pending | None = call(*tensors, *arguments, *(() if op is None else (op,)))
            if pending is not None:
                pending.wait()
            if target is not None and tensors[0] is not target.flat:
                target.write_from(tensors[0])

    def device_for(self, x: Operand) -> torch.device:
        """Where the library gets to see this operand's data."""
        return x.device if self._reaches(x.device) else self.device

    def _buffer(self, x: Operand, device: torch.device, stack: contextlib.ExitStack) -> Tensor:
        if x.nbytes and x.device.type == "cuda" and device == _CPU:
            return stack.enter_context(self._pinned.lend(x.nbytes)).view(x.dtype)
        return torch.empty(x.shape.numel(), dtype=x.dtype, device=device)

    def all_gather_integers(self, mine: list[int]) -> list[list[int]]:
        """Give every rank's equally long list of integers."""
        source = torch.tensor(mine, dtype=torch.int64, device=self.device)
        target = source.new_empty(self.world_size, len(mine))
        self.run("all_gather", Operand(target, target), Operand(source, source))
        return target.tolist()

    def close(self, *, abort: bool = False) -> None:
        self._pinned.clear()
        self._routes.clear()
        self.backend.abort() if abort else self.backend.close()
