"""A whole training's state, saved in one step. It loads on any number of ranks. docs/checkpoints.md has the format."""

from commlayer.checkpoint.loading import exists, load
from commlayer.checkpoint.saving import save

__all__ = ["exists", "load", "save"]
