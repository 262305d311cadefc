"""Training on any backend: differentiable collectives, data parallelism, SyncBatchNorm, margins and Partial FC."""

from commlayer.nn import functional
from commlayer.nn.batch_norm import SyncBatchNorm
from commlayer.nn.clipping import clip_grad_norm_
from commlayer.nn.margins import AdaFace, AdaptiveMargin, ArcFace, CombinedMargin, CosFace, CurricularFace, Margin
from commlayer.nn.parallel import DistributedDataParallel
from commlayer.nn.partial_fc import PartialFC
from commlayer.nn.replicas import average_gradients, average_parameters, broadcast_parameters

__all__ = [
    "AdaFace",
    "AdaptiveMargin",
    "ArcFace",
    "CombinedMargin",
    "CosFace",
    "CurricularFace",
    "DistributedDataParallel",
    "Margin",
    "PartialFC",
    "SyncBatchNorm",
    "average_gradients",
    "average_parameters",
    "broadcast_parameters",
    "clip_grad_norm_",
    "functional",
]
