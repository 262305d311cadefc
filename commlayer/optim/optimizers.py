"""torch's SGD and AdamW, with torch's own formulas applied to just the rows of a sparse gradient."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from commlayer import compat, kernels, shards
from commlayer.core import streams
from commlayer.errors import UnsupportedError
from commlayer.optim import rows

Group = dict[str, Any]

_NEEDS_A_STEP = "each replay would set up its state anew. Take a step before the capture"


class _Operands(NamedTuple):
    """A parameter or a tile of its rows, with the same rows of its gradient and its state."""

    weight: Tensor
    gradient: Tensor
    state: list[Tensor]
    #: The number of earlier steps, if it is counted.
    steps: Tensor | None


class _ByRows(torch.optim.Optimizer):
    """A mixin that updates sparse, sharded and very large parameters by rows, and leaves the rest to torch's optimizer.

    A GPU updates a parameter in one kernel. Elsewhere torch's own function runs on a tile of rows at a time.
    """

    #: Whether the formulas need the number of steps. Stochastic rounding needs it anyway, as its seed.
    _counts_steps: bool

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        due = [(p, p.grad, group) for group in self.param_groups for p in group["params"] if p.grad is not None]
        # With fused=True, a loss scaler leaves skipping and unscaling to the optimizer, through two tensors.
        heads, skips = shards.owners(), getattr(self, "found_inf", None)
        if (skips is not None or streams.is_capturing()) and any(self._lacks_state(p, group) for p, _, group in due):
            self._require_no_capture(_NEEDS_A_STEP)
            if skips:  # torch's fused SGD would skip too, but keep a momentum that it has not initialised.
                return loss
        taken = [(p, gradient, group) for p, gradient, group in due if self._takes(p, gradient, group, p in heads)]
        try:
            for parameter, _, _ in taken:
                parameter.grad = None
            if len(taken) < len(due):
                compat.step_without_hooks(super().step)
        finally:
            for parameter, gradient, _ in taken:
                parameter.grad = gradient
        with torch.no_grad():
            for parameter, gradient, group in taken:
                rounds = parameter.dtype is torch.bfloat16 and (gradient.is_sparse or parameter in heads)
                self._update(parameter, rows.summed(gradient) if gradient.is_sparse else gradient, group, rounds)
        return loss

    def _lacks_state(self, parameter: Tensor, group: Group) -> bool:
        return any(self.state.get(parameter, {}).get(key) is None for key in self._keys(group))

    def _takes(self, parameter: Tensor, gradient: Tensor, group: Group, is_shard: bool) -> bool:
        """Return whether to update this parameter here, and raise if that cannot be done right."""
        if not gradient.is_sparse:
            if group.get("differentiable"):
                return False
            if not (is_shard and (parameter.dtype is torch.bfloat16 or _has_kernel(parameter, group))):
                return not any(map(group.get, ("foreach", "fused", "capturable"))) and rows.gains_from_tiles(parameter)
        elif gradient.sparse_dim() != 1 or group.get("differentiable"):
            raise ValueError(
                f"{self._name}: a sparse gradient must be sparse in its rows alone, and does not go with "
                f"differentiable. Make the gradient of the parameter with shape {list(parameter.shape)} dense."
            )
        for key, value in self.state.get(parameter, {}).items():
            if isinstance(value, Tensor) and value.dim() and value.shape != parameter.shape:
                raise ValueError(
                    f"{self._name}: {key} has shape {list(value.shape)}, but its parameter {list(parameter.shape)}. "
                    "To restore a shard's state, call head.load(folder, optimizer) after load_state_dict()."
                )
        return True

    @property
    def _name(self) -> str:
        return f"commlayer.optim.{type(self).__name__}"

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group, rounds: bool) -> None:
        skips, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        keys, counts = self._keys(group), rounds or self._counts_steps
        state, has_kernel = self.state[parameter] if keys or counts else {}, _has_kernel(parameter, group)
        options, steps = self._options(group, state), None
        for key in keys:
            state[key] = torch.zeros_like(parameter) if state.get(key) is None else state[key].to_dense()
        if counts:
            steps = state["step"] if "step" in state else torch.zeros((), dtype=torch.float32, device="cpu")
            if has_kernel and steps.device != parameter.device:
                self._require_no_capture(_NEEDS_A_STEP)
                steps = steps.to(parameter.device)
            state["step"] = steps

        operands = _Operands(parameter, gradient, [state[key] for key in keys], steps)
        if not (has_kernel and self._launch(operands, skips, scale, options)):
            self._require_no_capture("it needs its Triton kernel, and so float32 or bfloat16 and no fused=False")
            if skips:
                return
            self._in_tiles(operands, scale, options | _how(operands, group, rounds), rounds)
        if steps is not None:
            steps += 1 if skips is None else (skips == 0).to(steps.device).view(())

    def _launch(self, operands: _Operands, skips: Tensor | None, scale: Tensor | None, options: Group) -> bool:
        parameter, gradient, state, steps = operands
        values, lr, device = rows.values_of(gradient).contiguous(), options["lr"], parameter.device
        if not all(t.dtype is parameter.dtype and t.device == device and t.is_contiguous() for t in state):
            return False
        indices = compat.sparse_indices(gradient).contiguous() if gradient.is_sparse else None
        # A learning rate on the GPU is read there, so a CUDA graph sees its changes.
        rates = (lr, 0.0) if isinstance(lr, Tensor) and lr.device == device else (None, float(lr))
        name, *own = self._kernel(state, options)
        torch.autograd.graph.increment_version(parameter)
        return kernels.launch(
            name,
            values.numel(),
            *(parameter, values, indices, values.numel()),
            *(t if t is None else t.to(device) for t in (skips, scale)),
            *(steps, *rates, -1.0 if options["maximize"] else 1.0, float(options["weight_decay"])),
            *(*own, parameter.shape[1:].numel()),
        )

    def _in_tiles(self, operands: _Operands, scale: Tensor | None, options: Group, rounds: bool) -> None:
        parameter, gradient, state, steps = operands
        steps = None if steps is None else steps.cpu()
        # torch's fused kernel makes a single pass, so tiles would gain nothing.
        if "fused" in options and scale is None and not rounds and not gradient.is_sparse:
            self._apply(_Operands(parameter, gradient, state, steps), options)
            return
        # The noise depends on the step alone, so replicas round alike, and so does a run that has been resumed.
        generator = torch.Generator(parameter.device).manual_seed(int(steps)) if rounds and steps is not None else None
        for piece, stored in rows.tiles(gradient, [parameter, *state]):
            with contextlib.nullcontext(stored) if generator is None else rows.in_float32(stored, generator) as pieces:
                values = piece.to(pieces[0].dtype)
                values = values if scale is None else values / scale
                self._apply(_Operands(pieces[0], values, pieces[1:], steps), options)

    def _require_no_capture(self, reason: str) -> None:
        if streams.is_capturing():
            raise UnsupportedError(f"{self._name} cannot be captured in a CUDA graph, since {reason}.")

    def _keys(self, group: Group) -> list[str]:
        """Return the keys of the state that has the parameter's shape."""
        raise NotImplementedError

    def _options(self, group: Group, state: Group) -> Group:
        """Return the arguments of torch's function."""
        raise NotImplementedError

    def _apply(self, operands: _Operands, options: Group) -> None:
        """Call torch's function, and leave the number of steps unchanged."""
        raise NotImplementedError

    def _kernel(self, state: list[Tensor], options: Group) -> tuple[Any, ...]:
        """Return the kernel's name, and the arguments that the other optimizer's kernel does not have."""
        raise NotImplementedError


def _has_kernel(parameter: Tensor, group: Group) -> bool:
    return rows.fits_kernels(parameter) and group.get("fused") is not False


def _how(operands: _Operands, group: Group, rounds: bool) -> Group:
    """Choose torch's fused CPU kernel if it can be used. It does not check layouts, so this function does."""
    parameter, gradient, state, _ = operands
    tensors = [parameter, *state, rows.values_of(gradient)]
    is_plain = all(t.is_cpu and t.dtype is parameter.dtype and t.is_contiguous() for t in tensors)
    is_plain &= all(t.shape == parameter.shape for t in state)
    if not (is_plain and (parameter.dtype is torch.float32 or rounds)) or group.get("fused") is False:
        return {"foreach": False}
    torch.autograd.graph.increment_version(parameter)  # The fused kernel does not bump the version counter itself.
    return {"fused": True}


class SGD(_ByRows, torch.optim.SGD):
    """`torch.optim.SGD`, with its arguments and state dict.

    Rows that a sparse gradient does not hold stay as they are: they neither decay nor move by their momentum.
    """

    _counts_steps = False

    def _keys(self, group: Group) -> list[str]:
        return ["momentum_buffer"] if group["momentum"] else []

    def _options(self, group: Group, state: Group) -> Group:
        options = {key: group[key] for key in ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")}
        # torch starts the momentum with the whole first gradient.
        return options | {"dampening": 0} if state.get("momentum_buffer") is None else options

    def _apply(self, operands: _Operands, options: Group) -> None:
        sgd([operands.weight], [operands.gradient], [*operands.state] or [None], **options)

    def _kernel(self, state: list[Tensor], options: Group) -> tuple[Any, ...]:
        factors = float(options["momentum"]), 1.0 - options["dampening"]
        return "updates.sgd", state[0] if state else None, *factors, bool(options["nesterov"])


class AdamW(_ByRows, torch.optim.AdamW):
    """`torch.optim.AdamW`, with its arguments and state dict.

    Rows that a sparse gradient does not hold stay as they are, and so do their moments. As in `torch.optim.SparseAdam`,
    the bias correction counts the parameter's steps, not each row's.
    """

    _counts_steps = True

    def _keys(self, group: Group) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]

    def _options(self, group: Group, state: Group) -> Group:
        options = {key: group[key] for key in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
        return options | dict(zip(("beta1", "beta2"), group["betas"], strict=True))

    def _apply(self, operands: _Operands, options: Group) -> None:
        weight, gradient, state, steps = operands
        assert steps is not None
        adamw([weight], [gradient], state[:1], state[1:2], state[2:], [steps.clone()], **options)

    def _kernel(self, state: list[Tensor], options: Group) -> tuple[Any, ...]:
        shares = 1 - float(options["beta1"]), 1 - float(options["beta2"])
        return "updates.adamw", *[*state, None][:3], *shares, float(options["eps"])
