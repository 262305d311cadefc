"""Saves a whole training's state atomically, and loads it on any number of ranks."""

from commlayer.checkpoint.loading import exists, load, read
from commlayer.checkpoint.saving import save

__all__ = ["exists", "load", "read", "save"]
