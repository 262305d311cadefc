"""A margin-softmax head whose classes are divided among the ranks."""

from commlayer.nn.partial_fc.head import PartialFC

__all__ = ["PartialFC"]
