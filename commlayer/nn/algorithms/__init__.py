"""What data parallelism may do in place of averaging exact gradients. Each is a hook of torch's DDP, on any backend."""

from __future__ import annotations

from torch.nn.parallel import DistributedDataParallel

from commlayer.core.communicator import Communicator
from commlayer.nn.algorithms.base import Algorithm
from commlayer.nn.algorithms.gradients import ByteGrad, Half, PowerSGD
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
    """All ranks call this together. A head's shard is in none of DDP's buckets, so no algorithm sees it."""
    algorithm = ALGORITHMS[name](ddp.module, comm)
    ddp.register_comm_hook(None, algorithm.hook())
    return algorithm
