"""PowerSGD (Vogels et al., 2019): sends two thin factors of each gradient, and adds what they miss to the next one.

torch's hook of that name waits for the GPU in every bucket, and reseeds the GPU's random numbers.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from commlayer.core.communicator import Communicator
from commlayer.core.work import Work
from commlayer.nn.algorithms.base import Compressing

#: A matrix is compressed only if its factors are smaller by more than this factor.
_LEAST_GAIN = 2


class _State(NamedTuple):
    #: The right factor, which is equal on all ranks and starts the next step's power iteration.
    q: Tensor
    #: The part of this rank's gradients that no step has sent yet.
    error: Tensor
    #: Random values that restart the iteration. They are drawn ahead, since only the GPU sees when they are needed.
    restart: Tensor


class PowerSGD(Compressing):
    def __init__(self, module: torch.nn.Module, comm: Communicator) -> None:
        super().__init__(module, comm)
        self._rank: int = comm.context.settings["powersgd_rank"]
        self._plain_steps: int = comm.context.settings["powersgd_start"]
        self._steps, self._seeds = 0, np.random.RandomState(0)
        self._states: dict[Tensor, _State] = {}

    def on_bucket(self, bucket: dist.GradBucket) -> Any:
        future = super().on_bucket(bucket)
        self._steps += bucket.is_last()
        return future

    def on_dense(self, bucket: dist.GradBucket) -> Work[None]:
        if self._steps < self._plain_steps:
            return self.start(self._average, [bucket.buffer()], [], [])
        pairs = list(zip(bucket.parameters(), bucket.gradients(), strict=True))
        compressed = {p: t.view(len(t), -1) for p, t in pairs if self._gains(t)}
        plain = [t for p, t in pairs if p not in compressed]
        if any(self._steps == self._plain_steps + 1 or p not in self._states for p in compressed):
            self._draw(compressed)
        return self.start(self._average, plain, [self._states[p] for p in compressed], list(compressed.values()))

    def _gains(self, t: Tensor) -> bool:
        if t.dim() < 2 or not t.numel():
            return False
        return (len(t) + t.numel() // len(t)) * self._rank * _LEAST_GAIN < t.numel()

    def _average(self, plain: list[Tensor], states: list[_State], matrices: list[Tensor]) -> None:
        with torch.no_grad(), torch.autocast(self.comm.device.type, enabled=False):
            totals = [state.error.add_(matrix) for state, matrix in zip(states, matrices, strict=True)]
            ps = [total @ state.q for total, state in zip(totals, states, strict=True)]
            self._mean([*plain, *ps])
            ps = [torch.linalg.qr(p).Q for p in ps]
            qs = self._mean([total.T @ p for total, p in zip(totals, ps, strict=True)])
            for state, matrix, p, q in zip(states, matrices, ps, qs, strict=True):
                matrix.copy_(p @ q.T)
                # A loss scaler skips a step that overflows, so that step leaves no error behind. The iteration could
                # never recover from a column of zeros or NaN.
                lengths = torch.linalg.vector_norm(q, dim=0)
                is_finite = lengths.isfinite()
                state.error.sub_(matrix).masked_fill_(~is_finite.all(), 0)
                state.q.copy_(torch.where(is_finite & (lengths > 0), q / lengths, state.restart))

    def _mean(self, tensors: list[Tensor]) -> list[Tensor]:
        self.count(sum(t.nbytes for t in tensors))
        return self.comm.all_reduce_many(tensors, "avg") if tensors else tensors

    def _draw(self, matrices: dict[Tensor, Tensor]) -> None:
        """Draw `_State.q` in the first compressed step, and `_State.restart` in the second.

        The generator is our own and on the CPU, so all ranks get the same values and the program's are left alone.
        """
        generator = torch.Generator().manual_seed(int(self._seeds.randint(10**9)))
        for p, matrix in matrices.items():
            dtype = torch.promote_types(matrix.dtype, torch.float32)
            q = torch.randn(matrix.shape[1], self._rank, generator=generator, dtype=dtype, device="cpu")
            q = q.to(matrix.device, non_blocking=True)
            if p in self._states:
                self._states[p].restart.copy_(q)
            else:
                self._states[p] = _State(q, torch.zeros_like(matrix, dtype=dtype), q.clone())
