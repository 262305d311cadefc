"""Adapters for torch.distributed's libraries: gloo and NCCL."""

from commlayer_torch.gloo import Gloo
from commlayer_torch.nccl import Nccl

__all__ = ["Gloo", "Nccl"]
