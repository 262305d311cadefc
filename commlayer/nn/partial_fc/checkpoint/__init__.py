"""Saves a head, and loads it on any number of ranks. docs/checkpoints.md has the format."""

from commlayer.nn.partial_fc.checkpoint.loading import load
from commlayer.nn.partial_fc.checkpoint.saving import save
from commlayer.nn.partial_fc.checkpoint.shard import Shard

__all__ = ["Shard", "load", "save"]
