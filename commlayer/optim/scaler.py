"""A loss scaler whose ranks skip a step together."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from commlayer import agreement, compat
from commlayer.core.communicator import Communicator
from commlayer.core.world import current
from commlayer.errors import MismatchError
from commlayer.optim import rows


class GradScaler(compat.GradScaler):
    """torch's scaler, with its arguments. An overflow on any rank makes every rank skip the step and lower the scale.

    Unscaling is a collective, whether `unscale_` or `step` does it. ``device`` defaults to the communicator's.
    """

    def __init__(
        self, device: str | torch.device | None = None, *args: Any, comm: Communicator | None = None, **kwargs: Any
    ) -> None:
        # The first argument of torch.cuda.amp's scaler is init_scale.
        if not isinstance(device, str | torch.device | None):
            device, args = None, (device, *args)
        self._comm, self._calls = comm or current(), 0
        super().__init__(torch.device(device or self._comm.device).type, *args, **kwargs)

    def _unscale(self, parameters: list[Tensor], factor: Tensor, overflow: Tensor) -> Tensor:
        # torch's kernel for GPUs does not take bfloat16.
        ours = {p: p.grad for p in parameters if p.grad is not None and p.grad.dtype is torch.bfloat16}
        overflow = super()._unscale([p for p in parameters if p not in ours], factor, overflow)
        for gradient in ours.values():
            rows.rescale(gradient, factor, overflow)
        self._calls += 1
        scale = self._scale_on_device()
        maxima = self._comm.all_reduce(torch.stack([overflow, scale, -scale]), "max")
        if maxima.is_cpu or agreement.is_due(self._calls):  # On a GPU, reading the scales makes the host wait.
            _, largest, least = maxima.abs().tolist()
            if largest > least:
                raise MismatchError(
                    f"GradScaler: the ranks' scales differ, from {least:g} to {largest:g}, so their average gradient "
                    "is wrong. Load the scaler's state, and call update(), on every rank."
                )
        return maxima[0]
