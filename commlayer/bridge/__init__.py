"""torch.distributed over a Communicator."""

from commlayer.bridge.registration import create_group, process_group, start_torch_distributed

__all__ = ["create_group", "process_group", "start_torch_distributed"]
