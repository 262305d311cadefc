"""The shm backend: shared memory between the ranks of one host."""

from commlayer_shm.adapter import Shm

__all__ = ["Shm"]
