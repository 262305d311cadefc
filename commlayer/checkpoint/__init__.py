"""Saves a whole training's state atomically, and loads it on any number of ranks.

`encoding` turns a state into JSON and `pieces`, `saving` shares the writing among the ranks, and `folder` commits.
`decoding` plans the writes that `loading` makes once all ranks are ready.
"""

from commlayer.checkpoint.loading import exists, load, read
from commlayer.checkpoint.saving import save

__all__ = ["exists", "load", "read", "save"]
