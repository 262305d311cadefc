"""torch.distributed over a Communicator."""

from commlayer.bridge.registration import (
    create_group,
    is_registering,
    own_timeout,
    process_group,
    start_torch_distributed,
)

__all__ = ["create_group", "is_registering", "own_timeout", "process_group", "start_torch_distributed"]
