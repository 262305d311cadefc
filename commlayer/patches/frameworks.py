"""Patches of ignite, Lightning and accelerate."""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist

from commlayer import bridge
from commlayer.data.sampler import EvalSampler, TrainSampler
from commlayer.errors import LaunchError, UnsupportedError
from commlayer.patches import imports


def name_a_backend_that_ignite_knows(native: Any) -> None:
    if (model := getattr(native, "_NativeDistModel", None)) is not None:
        original = model.backend
        model.backend = lambda self: "gloo" if original(self) == bridge.NAME else original(self)


def compare_lightnings_ranks(module: Any) -> None:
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


def refuse_to_divide_again(module: Any) -> None:
    original = module.BatchSamplerShard.__init__

    @functools.wraps(original)
    def init(self: Any, batch_sampler: Any, *args: Any, **kwargs: Any) -> None:
        original(self, batch_sampler, *args, **kwargs)
        sampler = getattr(batch_sampler, "sampler", batch_sampler)
        if isinstance(sampler, TrainSampler | EvalSampler) and min(sampler.world_size, self.num_processes) > 1:
            raise UnsupportedError(
                f"accelerate would divide {type(sampler).__name__}'s share again, and skip samples. "
                "Leave this loader out of prepare(), or give it a plain sampler."
            )

    module.BatchSamplerShard.__init__ = init
