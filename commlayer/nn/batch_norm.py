"""Batch normalisation over the ranks' joined batch."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from commlayer import compat, dynamo
from commlayer.core import streams, world
from commlayer.core.communicator import Communicator
from commlayer.nn import traced
from commlayer.nn.linear_maps import joins_backward
from commlayer.nn.ranks import Ranks, TorchGroup


class SyncBatchNorm(_BatchNorm):
    """BatchNorm over all ranks' samples, with the arguments and state dict of torch's SyncBatchNorm.

    It runs on the CPU too. Batch sizes may differ between ranks, or be 0. In ``eval()``, or without a communicator, it
    is plain BatchNorm. It does not subclass torch's layer, which DDP would refuse on the CPU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        comm: Communicator | None = None,
    ) -> None:
        if process_group is not None and comm is not None:
            raise TypeError("SyncBatchNorm: pass process_group or comm, not both.")
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.process_group, self.comm = process_group, comm

    @classmethod
    def convert_sync_batchnorm(
        cls,
        module: torch.nn.Module,
        process_group: dist.ProcessGroup | None = None,
        *,
        comm: Communicator | None = None,
    ) -> torch.nn.Module:
        """Replace every BatchNorm layer in ``module``, and return the module. Parameters and buffers are reused."""
        converted: dict[torch.nn.Module, torch.nn.Module] = {}

        def convert(part: torch.nn.Module) -> torch.nn.Module:
            if part not in converted:
                converted[part] = cls._like(part, process_group, comm) if isinstance(part, _BatchNorm) else part
                for name, child in list(part._modules.items()):  # noqa: SLF001
                    converted[part].add_module(name, None if child is None else convert(child))
            return converted[part]

        return convert(module)

    @classmethod
    def _like(cls, old: _BatchNorm, process_group: dist.ProcessGroup | None, comm: Communicator | None) -> _BatchNorm:
        if isinstance(old, torch.nn.modules.lazy.LazyModuleMixin):
            raise ValueError(f"convert_sync_batchnorm: a {type(old).__name__} has no size yet. Run one batch first.")
        if type(old).forward not in (_BatchNorm.forward, torch.nn.SyncBatchNorm.forward, cls.forward):
            warnings.warn(f"convert_sync_batchnorm drops {type(old).__name__}'s own forward().", stacklevel=2)
        new = cls(
            old.num_features, old.eps, old.momentum, old.affine, old.track_running_stats, process_group, comm=comm
        )
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked", "qconfig"):
            if hasattr(old, name):
                setattr(new, name, getattr(old, name))
        return new.train(old.training)

    def reset_parameters(self) -> None:
        """Reset the statistics and parameters. torch 2.8's version fails without a bias."""
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1.0), (self.bias, 0.0)):
            if parameter is not None:
                torch.nn.init.constant_(parameter, value)

    def _check_input_dim(self, x: Tensor) -> None:
        if isinstance(x, Tensor) and (x.dim() < 2 or x.shape[1] != self.num_features):  # torch.fx passes a proxy.
            raise ValueError(f"SyncBatchNorm: the input has shape {list(x.shape)}, not [N, {self.num_features}, ...].")

    def ranks(self) -> Ranks | None:
        """Return the communicator or process group that the layer synchronises over, if there is one."""
        if self.process_group is None and (self.comm is not None or world.is_open()):
            return self.comm or world.current()
        return TorchGroup(self.process_group) if dist.is_initialized() else None

    def forward(self, input: Tensor) -> Tensor:
        ranks = self.ranks() if self.training else None
        if ranks is None or ranks.world_size == 1:
            return super().forward(input)
        return self._synchronised(input, ranks)

    @dynamo.inlined
    def _synchronised(self, input: Tensor, ranks: Ranks) -> Tensor:
        self._check_input_dim(input)
        needs_grad = input.requires_grad and torch.is_grad_enabled()
        with torch.no_grad():
            count, mean, variance, any_needs_grad = _joined_statistics(input, needs_grad, ranks)
            # Reading the count synchronises with the GPU, so only a rank with at most one value per channel does it.
            if input.numel() <= self.num_features:
                _refuse(
                    count == 1, "SyncBatchNorm: the ranks hold 1 value for each channel together; training needs 2."
                )
            if self.track_running_stats:
                self._track(count, mean, variance * (count / (count - 1)))
        if torch.is_grad_enabled() and not needs_grad:
            input = _joining(input, any_needs_grad, "SyncBatchNorm")
        output: Tensor = _Normalise.apply(input, self.weight, self.bias, count, mean, variance, self.eps, ranks)  # type: ignore[no-untyped-call]
        return output

    def _track(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        share = 1 / self.num_batches_tracked.to(mean.dtype) if self.momentum is None else self.momentum
        for running, value in ((self.running_mean, mean), (self.running_var, variance)):
            if running is not None:
                running.copy_(running.to(value.dtype).lerp(value, (count > 0).to(value.dtype) * share))


@dynamo.traced_as(traced.refuse)
def _refuse(condition: Tensor, message: str) -> None:
    if streams.is_capturing():
        compat.assert_on_gpu(~condition, message)
    elif condition:
        raise ValueError(message)


@dynamo.traced_as(traced.joining)
def _joining(t: Tensor, any_needs_grad: Tensor, call: str) -> Tensor:
    """Make a placeholder require a gradient if any rank's input does, so that its rank joins the backward pass."""
    return t.detach().requires_grad_() if joins_backward(t, any_needs_grad, call) else t


def _precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _joined_statistics(x: Tensor, needs_grad: bool, ranks: Ranks) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the count, each channel's mean and variance, and whether any rank's input needs a gradient.

    The ranks exchange means and variances, because sums of squares lose precision when the mean is large. They use
    float64, since an empty placeholder need not have the dtype of the other ranks' inputs.
    """
    x, channels = _precise(x), x.shape[1]
    mine: Sequence[Tensor]
    if not x.numel():
        mine = (x.new_zeros(2 * channels),)
    elif dynamo.is_tracing():  # The faster op below cannot be compiled for a batch size that varies.
        mine = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)[::-1]
    else:
        mine = torch.batch_norm_update_stats(x, None, None, 0.0)
    header = (x.new_full((1,), value, dtype=torch.float64) for value in (x.numel() // channels, needs_grad))
    rows = ranks.all_gather(torch.cat([*header, *mine])[None])
    counts, flags, means, variances = rows.split([1, 1, channels, channels], dim=1)
    count = counts.sum()
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    return count.to(x.dtype), mean.to(x.dtype), variance.to(x.dtype), flags.any()


class _Normalise(torch.autograd.Function):
    """The normalisation. The weight's and bias's gradients are local, and data parallelism averages them as usual."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        count: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        ranks: Ranks,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, count, mean, variance)
        ctx.eps, ctx.ranks = eps, ranks
        scale, shift = (None if t is None else t.to(mean.dtype) for t in (weight, bias))
        return torch.nn.functional.batch_norm(_precise(x), mean, variance, scale, shift, eps=eps).to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    @dynamo.inlined
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, count, mean, variance = ctx.saved_tensors
        by_channel, others = (-1, *[1] * (x.dim() - 2)), (0, *range(2, x.dim()))
        inverse = (variance + ctx.eps).rsqrt()
        grad, centred = _precise(grad), _precise(x) - mean.view(by_channel)
        grad_weight, grad_bias, grad_x = (grad * centred).sum(others) * inverse, grad.sum(others), None
        if ctx.needs_input_grad[0]:
            along, level = ctx.ranks.all_reduce(torch.stack([grad_weight, grad_bias]).double()).to(grad.dtype) / count
            scale = inverse if weight is None else inverse * weight
            grad_x = centred.mul_((-along * inverse).view(by_channel)).add_(grad).sub_(level.view(by_channel))
            grad_x = grad_x.mul_(scale.view(by_channel))
        wanted = zip((grad_x, grad_weight, grad_bias), ctx.needs_input_grad, strict=False)
        return *(t if needed else None for t, needed in wanted), *[None] * 5
