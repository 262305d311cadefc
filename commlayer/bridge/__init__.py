"""torch.distributed over a Communicator."""

from commlayer.bridge.group import NAME
from commlayer.bridge.registration import (
    create_group,
    is_registering,
    own_timeout,
    process_group,
    start_torch_distributed,
)

__all__ = ["NAME", "create_group", "is_registering", "own_timeout", "process_group", "start_torch_distributed"]
