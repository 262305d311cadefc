"""Patches ignite and Lightning, if they are imported, so that neither trains unsynchronised on commlayer's group."""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist

from commlayer import bridge, imports
from commlayer.errors import LaunchError


@functools.cache
def install() -> None:
    imports.when_imported("ignite.distributed.comp_models.native", _name_a_backend_that_ignite_knows)
    for package in ("lightning.fabric", "lightning_fabric"):
        imports.when_imported(f"{package}.utilities.distributed", _compare_lightnings_ranks)


def _name_a_backend_that_ignite_knows(native: Any) -> None:
    """Report the bridge as gloo. ignite's ``auto_model`` silently skips DDP on a backend that it does not know."""
    if (model := getattr(native, "_NativeDistModel", None)) is not None:
        original = model.backend
        model.backend = lambda self: "gloo" if original(self) == bridge.NAME else original(self)


def _compare_lightnings_ranks(module: Any) -> None:
    """Raise if Lightning counts other processes than the default group, which it would use all the same."""
    if (original := getattr(module, "_init_dist_connection", None)) is None:
        return

    @functools.wraps(original)
    def connect(cluster_environment: Any, *args: Any, **kwargs: Any) -> Any:
        expected = cluster_environment.world_size()
        if dist.is_initialized() and dist.get_world_size() < expected:
            raise LaunchError(
                f"Lightning runs {expected} processes, but commlayer.init() came first and joined "
                f"{dist.get_world_size()}, so they would train apart. Start the script with: commlayer run -n "
                f"{expected} SCRIPT. Or leave out init(), and set COMMLAYER_REDIRECT=true."
            )
        if dist.is_initialized() and (rank := cluster_environment.global_rank(), expected) != (
            dist.get_rank(),
            dist.get_world_size(),
        ):
            raise LaunchError(
                f"This is rank {dist.get_rank()} of {dist.get_world_size()}, but Lightning's "
                f"{type(cluster_environment).__name__} makes it rank {rank} of {expected}, so it would divide the "
                "data wrongly. Give Lightning the job's devices and num_nodes, or start it with commlayer run."
            )
        return original(cluster_environment, *args, **kwargs)

    imports.replace(original, connect, within=("lightning", "pytorch_lightning"))
