"""torch's SGD and AdamW, with torch's own formulas applied to just the rows of a sparse gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from commlayer import compat
from commlayer.optim import rows

Group = dict[str, Any]


class _ByRows(torch.optim.Optimizer):
    """A mixin that updates sparse and very large parameters by rows, and leaves the rest to torch's optimizer."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        taken = [(p, p.grad, group) for group in self.param_groups for p in group["params"] if self._takes(p, group)]
        try:
            for parameter, _, _ in taken:
                parameter.grad = None
            compat.step_without_hooks(super().step)
        finally:
            for parameter, gradient, _ in taken:
                parameter.grad = gradient
        # With fused=True, a loss scaler leaves skipping and unscaling to the optimizer, through found_inf and
        # grad_scale.
        if not (taken and getattr(self, "found_inf", False)):
            with torch.no_grad():
                for parameter, _, group in taken:
                    self._update(parameter, group)
        return loss

    def _takes(self, parameter: Tensor, group: Group) -> bool:
        if parameter.grad is None:
            return False
        if not parameter.grad.is_sparse:
            is_default = not any(map(group.get, ("foreach", "fused", "capturable", "differentiable")))
            return is_default and rows.gains_from_tiles(parameter)
        name = f"commlayer.optim.{type(self).__name__}"
        if parameter.grad.sparse_dim() != 1 or group.get("capturable") or group.get("differentiable"):
            raise ValueError(
                f"{name}: a sparse gradient must be sparse in its rows alone, and goes with neither capturable nor "
                f"differentiable. Make the gradient of the parameter with shape {list(parameter.shape)} dense."
            )
        for key, value in self.state.get(parameter, {}).items():
            if isinstance(value, Tensor) and value.dim() and value.shape != parameter.shape:
                raise ValueError(
                    f"{name}: {key} has shape {list(value.shape)}, but its parameter {list(parameter.shape)}. "
                    "To restore a shard's state, call head.load(folder, optimizer) after load_state_dict()."
                )
        return True

    def _tiles(self, parameter: Tensor, state: list[Tensor], how: Group) -> Iterator[tuple[Tensor, list[Tensor]]]:
        assert parameter.grad is not None
        scale = getattr(self, "grad_scale", None)
        # The fused kernel makes a single pass, so tiles would gain nothing.
        if "fused" in how and scale is None and not parameter.grad.is_sparse:
            yield parameter.grad, [parameter, *state]
            return
        for gradient, pieces in rows.tiles(parameter.grad, [parameter, *state]):
            yield gradient if scale is None else gradient / scale, pieces

    def _state(self, parameter: Tensor, key: str) -> Tensor:
        state = self.state[parameter]
        state[key] = torch.zeros_like(parameter) if state.get(key) is None else state[key].to_dense()
        found: Tensor = state[key]
        return found

    def _update(self, parameter: Tensor, group: Group) -> None:
        raise NotImplementedError


def _kernel(parameter: Tensor, state: list[Tensor], group: Group) -> Group:
    """Choose torch's fused CPU kernel if it can be used. It does not check layouts, so this function does."""
    assert parameter.grad is not None
    tensors = [parameter, *state, compat.sparse_values(parameter.grad) if parameter.grad.is_sparse else parameter.grad]
    is_plain = all(t.is_cpu and t.dtype is torch.float32 and t.is_contiguous() for t in tensors)
    if not (is_plain and all(t.shape == parameter.shape for t in state)):
        return {"foreach": False}
    torch.autograd.graph.increment_version(parameter)  # The fused kernel does not bump the version counter itself.
    return {"foreach": False} if group.get("fused") is False else {"fused": True}


class SGD(_ByRows, torch.optim.SGD):
    """`torch.optim.SGD`, with its arguments and state dict.

    Rows that a sparse gradient does not hold stay as they are: they neither decay nor move by their momentum.
    """

    def _update(self, parameter: Tensor, group: Group) -> None:
        options = {key: group[key] for key in ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")}
        if self.state.get(parameter, {}).get("momentum_buffer") is None:
            options["dampening"] = 0  # torch starts the momentum with the whole first gradient.
        state = [self._state(parameter, "momentum_buffer")] if group["momentum"] else []
        how = _kernel(parameter, state, group)
        for gradient, (weights, *momentum) in self._tiles(parameter, state, how):
            sgd([weights], [gradient], [*momentum] or [None], **options, **how)


class AdamW(_ByRows, torch.optim.AdamW):
    """`torch.optim.AdamW`, with its arguments and state dict.

    Rows that a sparse gradient does not hold stay as they are, and so do their moments. As in `torch.optim.SparseAdam`,
    the bias correction counts the parameter's steps, not each row's.
    """

    def _update(self, parameter: Tensor, group: Group) -> None:
        options = {key: group[key] for key in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
        options["beta1"], options["beta2"] = group["betas"]
        keys = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
        state = [self._state(parameter, key) for key in keys]
        steps = self.state[parameter].setdefault("step", torch.zeros((), dtype=torch.float32, device="cpu"))
        options |= (how := _kernel(parameter, state, group))
        for gradient, (weights, mean, square, *peak) in self._tiles(parameter, state, how):
            adamw([weights], [gradient], [mean], [square], peak, [steps.to("cpu", copy=True)], **options)
        steps += 1
