"""Patches that keep torch's own tools from treating a head's shard as a replica. Frameworks use those tools unasked."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from commlayer.nn import torch_hooks
from commlayer.nn.partial_fc import distinct
from commlayer.patches import imports
from commlayer.shard_tensor import ShardTensor


def watch_wrappers_and_optimizers(_torch: object) -> None:
    register_module_module_registration_hook(torch_hooks.on_wrapping)
    register_optimizer_step_pre_hook(torch_hooks.before_step)
    register_optimizer_step_pre_hook(distinct.record_gradients)


def clip_by_all_shards(module: Any) -> None:
    module._get_total_norm = functools.partial(torch_hooks.gradient_norm, module._get_total_norm)


class _WholeSized(ShardTensor):
    def size(self) -> Any:  # type: ignore[override]
        return self.whole_shape()


def plan_with_whole_sizes(planner: Any) -> None:
    original = planner.create_default_local_load_plan

    @functools.wraps(original)
    def plan(state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        shards = {key: _WholeSized.at(t, t.place) for key, t in state_dict.items() if isinstance(t, ShardTensor)}
        return original({**state_dict, **shards}, *args, **kwargs)

    imports.replace(original, plan, within=("torch.distributed",))


def keep_marks_in_copies(module: Any) -> None:
    original = module._iterate_state_dict

    @functools.wraps(original)
    def iterate(value: Any, *args: Any, **kwargs: Any) -> Any:
        copy = original(value, *args, **kwargs)
        return ShardTensor.at(copy, value.place) if isinstance(value, ShardTensor) and type(copy) is Tensor else copy

    module._iterate_state_dict = iterate
