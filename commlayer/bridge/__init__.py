"""The bridge: a torch.distributed process group that runs on a Communicator."""

from commlayer.bridge.group import NAME, BridgeGroup
from commlayer.bridge.registration import (
    create_group,
    is_registering,
    own_timeout,
    process_group,
    start_torch_distributed,
)
from commlayer.bridge.work import future_of

__all__ = [
    "NAME",
    "BridgeGroup",
    "create_group",
    "future_of",
    "is_registering",
    "own_timeout",
    "process_group",
    "start_torch_distributed",
]
