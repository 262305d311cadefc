"""A margin-softmax head whose classes are divided among the ranks.

`batch` joins the ranks' samples, `centres` cuts the chosen rows into tiles, and `softmax` works through those, or
`fused` in Triton kernels. `targets` applies the margin, and `loss` is the one autograd function around it all.
"""

from commlayer.nn.partial_fc.head import PartialFC

__all__ = ["PartialFC"]
