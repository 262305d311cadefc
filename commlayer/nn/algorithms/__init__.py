"""Alternatives to averaging exact gradients. Each algorithm is a comm hook of torch's DDP, and runs on any backend."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from commlayer.core.communicator import Communicator
from commlayer.errors import UnsupportedError
from commlayer.nn.algorithms.base import Algorithm, Compressing
from commlayer.nn.algorithms.powersgd import PowerSGD
from commlayer.nn.algorithms.quantised import ByteGrad, Half
from commlayer.nn.algorithms.weights import Decentralized, LocalSGD

__all__ = ["ALGORITHMS", "Algorithm", "PowerSGD", "attach", "interval_of", "keeps_replicas_equal"]

ALGORITHMS: dict[str, type[Algorithm]] = {
    "half": Half,
    "bytegrad": ByteGrad,
    "powersgd": PowerSGD,
    "decentralized": Decentralized,
    "local_sgd": LocalSGD,
}


def keeps_replicas_equal(name: str) -> bool:
    return name not in ALGORITHMS or issubclass(ALGORITHMS[name], Compressing)


def interval_of(name: str, settings: Mapping[str, Any]) -> int:
    """Return the steps between two of an algorithm's exchanges."""
    default = getattr(ALGORITHMS.get(name), "default_interval", None)
    return 1 if default is None else int(settings["communication_interval"] or default)


def attach(name: str, ddp: DistributedDataParallel, comm: Communicator) -> Algorithm:
    """Register an algorithm's hook on ``ddp``. This is collective. A head's shard is in no bucket, so it is skipped."""
    if ddp.skip_all_reduce_unused_params and ALGORITHMS[name].counts_steps:
        raise UnsupportedError(
            f"DistributedDataParallel: {name} needs every bucket in every step. Leave out "
            "skip_all_reduce_unused_params."
        )
    algorithm = ALGORITHMS[name](ddp.module, comm)
    ddp.register_comm_hook(None, algorithm.hook())
    return algorithm
