"""The adapter for Bagua."""

from commlayer_bagua.adapter import Bagua

__all__ = ["Bagua"]
