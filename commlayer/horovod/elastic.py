"""Horovod's elastic training is not supported, so every name here raises."""

from typing import NoReturn

from commlayer.errors import UnsupportedError


def __getattr__(name: str) -> NoReturn:
    if name not in ("ElasticSampler", "ObjectState", "TorchState", "run"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    raise UnsupportedError(
        f"hvd.elastic.{name} is not available: a job keeps its ranks. Save checkpoints, and restart the job."
    )
