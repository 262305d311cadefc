"""Optimizers that take row-sparse gradients, and a loss scaler whose ranks decide together."""

from commlayer.optim.optimizers import SGD, AdamW
from commlayer.optim.scaler import GradScaler

__all__ = ["SGD", "AdamW", "GradScaler"]
