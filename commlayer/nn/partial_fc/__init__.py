"""A margin-softmax head whose classes are divided among the ranks."""

from commlayer.nn.partial_fc.head import PartialFC, sharing_ranks

__all__ = ["PartialFC", "sharing_ranks"]
