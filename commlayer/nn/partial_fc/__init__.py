"""A margin-softmax head whose classes are divided among the ranks."""

from commlayer.nn.partial_fc.head import PartialFC, is_shard

__all__ = ["PartialFC", "is_shard"]
