"""Algorithms in which each rank steps with its own gradients, and the ranks average weights. The replicas differ.

A step is a backward pass outside ``no_sync()``.
"""

from __future__ import annotations

import weakref
from abc import abstractmethod
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from commlayer import compat, dynamo
from commlayer.core.communicator import Communicator
from commlayer.core.work import Work
from commlayer.nn.algorithms.base import Algorithm
from commlayer.optim.rows import values_of
from commlayer.shards import parameters_of


class _OnWeights(Algorithm):
    default_interval: ClassVar[int]

    def __init__(self, module: torch.nn.Module, comm: Communicator) -> None:
        super().__init__(module, comm)
        self._interval = comm.context.settings["communication_interval"] or self.default_interval
        self._parameters: list[Tensor] = []
        self.start_interval()

    def start_interval(self) -> None:
        self._steps = 0

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.start_interval()
        self._steps = state.get("steps", 0)

    def on_bucket(self, bucket: dist.GradBucket) -> Any:
        if bucket.index() == 0:
            self._parameters = []
        self._parameters += bucket.parameters()
        if bucket.is_last():
            compat.after_averaging(self._end_step)
        return self.future(bucket.buffer())

    @dynamo.untraced
    @torch.no_grad()
    def _end_step(self) -> None:
        self._steps += 1
        self.after_backward()
        # Spread an overflow on any rank to all ranks, as averaging would, so that their loss scalers skip the same
        # steps.
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        values = [values_of(grad) for grad in gradients]
        device = self.comm.device
        sums = [t.sum(dtype=torch.promote_types(t.dtype, torch.float32)).to(device) for t in values]
        overflowed = ~torch.stack(sums or [torch.zeros((), device=device)]).isfinite().all()
        self.count(1)
        # Reading the flag on a GPU would make the host wait, so there the kernels read it.
        if self.comm.all_reduce(overflowed, "max").is_cuda or overflowed:
            for t in values:
                t.masked_fill_(overflowed.to(t.device), torch.nan)

    @abstractmethod
    def after_backward(self) -> None:
        """Called at the end of each step, before the optimizer's update."""


class Decentralized(_OnWeights):
    """Bagua's ``shift_one``: a rank swaps weights with a peer during the backward pass, then updates their mean."""

    default_interval = 1

    def __init__(self, module: torch.nn.Module, comm: Communicator) -> None:
        super().__init__(module, comm)
        self._swaps: list[tuple[list[Tensor], Work[Tensor]]] = []

    def on_bucket(self, bucket: dist.GradBucket) -> Any:
        if bucket.index() == 0:
            self._swaps = []
        if self._steps % self._interval == 0:
            parameters, peer = bucket.parameters(), self._peer(self._steps // self._interval)
            flat = torch.cat([p.detach().flatten() for p in parameters])
            splits = [len(flat) if rank == peer else 0 for rank in range(self.comm.world_size)]
            if peer != self.comm.rank:
                self.bytes_sent += flat.nbytes
            swap = self.start(lambda t: self.start_exchange(t, splits)(), flat)
            self._swaps.append((parameters, swap))
        return super().on_bucket(bucket)

    def after_backward(self) -> None:
        for parameters, swap in self._swaps:
            for p, theirs in zip(parameters, swap.wait().split([p.numel() for p in parameters]), strict=True):
                p.data.add_(theirs.view_as(p)).div_(2)
        self._swaps = []

    def _peer(self, turn: int) -> int:
        """Pair each rank of the lower half with those of the upper half in turn. An odd rank out is its own peer."""
        rank, size = self.comm.rank, self.comm.world_size
        half = (size + 1) // 2
        peer = half + (rank + turn) % half if rank < half else (rank - half - turn) % half
        return peer if peer < size else rank


class LocalSGD(_OnWeights):
    """After the optimizer's update in every n-th step, all ranks average their weights."""

    default_interval = 8

    def __init__(self, module: torch.nn.Module, comm: Communicator) -> None:
        super().__init__(module, comm)
        method = weakref.WeakMethod(self._after_optimizer_step)  # torch's list of hooks must not keep the model alive.

        def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if (alive := method()) is not None:
                alive(optimizer)

        weakref.finalize(self, register_optimizer_step_post_hook(after_step).remove)

    def start_interval(self) -> None:
        super().start_interval()
        #: The weights to average, in the same order on all ranks, and those that no optimizer has updated yet.
        self._due: list[Tensor] = []
        self._not_updated: set[Tensor] = set()

    def state_dict(self) -> dict[str, Any]:
        due = set(self._due)
        return super().state_dict() | {"due": [name for name, p in self.module.named_parameters() if p in due]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._due = [self.module.get_parameter(name) for name in state.get("due", ())]

    def after_backward(self) -> None:
        if self._steps % self._interval == 0:
            self._due, self._not_updated = self._parameters, set(self._parameters)

    @dynamo.untraced
    def before_forward(self) -> None:
        """Average any weights that are still due: a scaler may skip the optimizer, or the program may have none."""
        due, self._due = self._due, []
        if due:
            self.count(sum(p.nbytes for p in due))
            self.comm.all_reduce_many(due, "avg")

    @dynamo.untraced
    def _after_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._due:
            self._not_updated.difference_update(parameters_of(optimizer))
            if not self._not_updated:
                self.before_forward()
