"""Dividing a dataset among the ranks."""

from commlayer.data.sampler import EvalSampler

__all__ = ["EvalSampler"]
