"""Samplers that divide a dataset among the ranks."""

from commlayer.data.sampler import EvalSampler, TrainSampler

__all__ = ["EvalSampler", "TrainSampler"]
