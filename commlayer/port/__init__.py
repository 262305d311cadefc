"""``commlayer port``: rewrites torch.distributed scripts to run on any backend, and checks ports made by hand.

`source`, `project` and `values` work out what names mean and which values are ranks or devices. `rules` edit the
code, `reports` say what is left, and `checks` find mistakes. Nothing here imports or runs the user's code.
"""

from commlayer.port.runs import Outcome, check, port

__all__ = ["Outcome", "check", "port"]
