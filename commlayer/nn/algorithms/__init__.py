"""Alternatives to averaging exact gradients. Each algorithm is a comm hook of torch's DDP, and runs on any backend."""

from __future__ import annotations

from torch.nn.parallel import DistributedDataParallel

from commlayer.core.communicator import Communicator
from commlayer.nn.algorithms.base import Algorithm
from commlayer.nn.algorithms.powersgd import PowerSGD
from commlayer.nn.algorithms.quantised import ByteGrad, Half
from commlayer.nn.algorithms.weights import Decentralized, LocalSGD, start_interval

__all__ = ["ALGORITHMS", "Algorithm", "PowerSGD", "attach", "start_interval"]

ALGORITHMS: dict[str, type[Algorithm]] = {
    "half": Half,
    "bytegrad": ByteGrad,
    "powersgd": PowerSGD,
    "decentralized": Decentralized,
    "local_sgd": LocalSGD,
}


def attach(name: str, ddp: DistributedDataParallel, comm: Communicator) -> Algorithm:
    """Register an algorithm's hook on ``ddp``. This is collective. A head's shard is in no bucket, so it is skipped."""
    algorithm = ALGORITHMS[name](ddp.module, comm)
    ddp.register_comm_hook(None, algorithm.hook())
    return algorithm
