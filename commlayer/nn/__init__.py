"""Training on any backend: differentiable collectives, data parallelism, margins and Partial FC."""

from commlayer.nn import functional
from commlayer.nn.margins import ArcFace, CombinedMargin, CosFace, Margin
from commlayer.nn.parallel import DistributedDataParallel
from commlayer.nn.partial_fc import PartialFC

__all__ = ["ArcFace", "CombinedMargin", "CosFace", "DistributedDataParallel", "Margin", "PartialFC", "functional"]
