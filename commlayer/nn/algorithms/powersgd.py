"""PowerSGD (Vogels et al., 2019): sends two thin factors of each gradient, and adds what they miss to the next one.

torch's hook of that name waits for the GPU in every bucket, and reseeds the GPU's random numbers.
"""

from __future__ import annotations

from typing import Any, NamedTuple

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
        self._steps = 0
        self._seeds: dict[Tensor, int] = {p: index for index, p in enumerate(module.parameters())}
        self._states: dict[Tensor, _State] = {}

    def on_bucket(self, bucket: dist.GradBucket) -> Any:
        future = super().on_bucket(bucket)
        if bucket.is_last():
            self._steps += 1
        return future

    def on_dense(self, bucket: dist.GradBucket) -> Work[None]:
        if self._steps < self._plain_steps:
            return self.start(self._average, [bucket.buffer()], [], [])
        pairs = list(zip(bucket.parameters(), bucket.gradients(), strict=True))
        compressed = {p: t.view(len(t), -1) for p, t in pairs if self._gains(t)}
        plain = [t for p, t in pairs if p not in compressed]
        self._states |= {p: self._first_state(p, matrix) for p, matrix in compressed.items() if p not in self._states}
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

    def _first_state(self, p: Tensor, matrix: Tensor) -> _State:
        """Use a private CPU generator: all ranks then draw alike, and the program's random state is unchanged."""
        dtype = torch.promote_types(matrix.dtype, torch.float32)
        generator = torch.Generator().manual_seed(self._seeds[p])
        drawn = torch.randn(2, matrix.shape[1], self._rank, generator=generator, dtype=dtype, device="cpu")
        q, restart = drawn.to(matrix.device, non_blocking=True)
        return _State(q, torch.zeros_like(matrix, dtype=dtype), restart)

    def state_dict(self) -> dict[str, Any]:
        states = {name: tuple(self._states[p]) for name, p in self.module.named_parameters() if p in self._states}
        return {"steps": self._steps, "rank": self._rank, "states": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = state if state.get("rank") == self._rank else {"steps": 0, "states": {}}
        held = {self.module.get_parameter(name): tensors for name, tensors in state["states"].items()}
        self._steps, self._states = state["steps"], {p: _State(*(t.to(p.device) for t in held[p])) for p in held}
