"""Hooks that keep torch's own tools from treating a shard as a replica. Frameworks use those tools unasked.

The hooks are process-wide, so `patches.heads` installs them only once a head exists. They leave other models alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from commlayer import compat, shards
from commlayer.errors import UnsupportedError
from commlayer.nn import clipping
from commlayer.shard_tensor import ShardTensor
from commlayer.shards import parameters_of


def fsdp_refusal(cure: str) -> UnsupportedError:
    return UnsupportedError(
        f"FSDP takes a PartialFC's weight for a replica, and would mix up the ranks' classes. Pass {cure}, or keep the "
        "head outside the module that FSDP shards."
    )


def on_wrapping(wrapper: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
    """Catch DDP or FSDP as it stores its module, which is before it broadcasts parameters or builds buckets."""
    if module is None:
        return
    # Skip commlayer's subclass when it runs an engine, since torch's constructor does not run then.
    if isinstance(wrapper, DistributedDataParallel) and name == "module" and "process_group" in vars(wrapper):
        _exclude_shards(wrapper, module)
    elif compat.is_instance(wrapper, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        heads = [part for part in module.modules() if isinstance(part, shards.Sharded) and part.comm.world_size > 1]
        if any(getattr(head, "weight", None) not in compat.ignored_by_fsdp(wrapper) for head in heads):
            raise fsdp_refusal("ignored_modules=[head]")


def _exclude_shards(ddp: DistributedDataParallel, module: torch.nn.Module) -> None:
    divided = shards.divided()
    names = [name for name, parameter in module.named_parameters(remove_duplicate=False) if parameter in divided]
    if names and not any(parameter.requires_grad for parameter in compat.exclude_from_running_ddp(ddp, module, names)):
        raise UnsupportedError(
            "torch's DistributedDataParallel has nothing to average: only a PartialFC trains, and that is sharded. "
            "Leave the module unwrapped, or wrap it in commlayer.nn.DistributedDataParallel with no process_group."
        )


def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if compat.is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        if not shards.divided().keys().isdisjoint(parameters_of(optimizer)):
            raise UnsupportedError(
                "ZeroRedundancyOptimizer would overwrite every rank's shard of the PartialFC with one rank's. Give the "
                "head an optimizer of its own: its state is divided among the ranks already."
            )
    else:
        mark_state_dicts(optimizer)


def mark_state_dicts(optimizer: torch.optim.Optimizer) -> None:
    """Make an optimizer mark its shards' state in its state dict. Call this before a step or a load creates state."""
    if not compat.has_state_dict_hook(optimizer, _mark_rows):
        optimizer.register_state_dict_post_hook(_mark_rows)


def _mark_rows(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Mark the optimizer's state for a shard, such as its momentum, as divided like the shard itself."""
    owners, state = shards.owners(), saved["state"]
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    for key, parameter in zip(keys, parameters_of(optimizer), strict=False):
        if parameter in owners and key in state:
            state[key] = {name: ShardTensor.mark(value, owners[parameter]) for name, value in state[key].items()}


def gradient_norm(
    original: Callable[..., Tensor],
    gradients: Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Return the norm over all shards for torch's ``clip_grad_norm_``. Local norms would let the replicas diverge."""
    gradients = list(gradients)
    heads = clipping.heads_by_gradient()
    comm = next((heads[each].comm for each in gradients if each in heads), None)
    if comm is None or (comm.world_size == 1 and not any(each.is_sparse for each in gradients)):
        return original(gradients, norm_type, error_if_nonfinite, foreach)
    return clipping.total_norm(gradients, float(norm_type), error_if_nonfinite, comm)
