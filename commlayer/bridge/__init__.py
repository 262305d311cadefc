"""torch.distributed over a Communicator."""

from commlayer.bridge.registration import process_group, start_torch_distributed

__all__ = ["process_group", "start_torch_distributed"]
