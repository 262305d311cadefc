"""The conformance suite: the contract as tests that any adapter must pass. It needs pytest and hypothesis.

from commlayer.testing import Conformance

class TestMine(Conformance):
    backend = "mine"
"""

from typing import TYPE_CHECKING

from commlayer.testing.pool import RankPool

__all__ = ["Conformance", "RankPool"]

if TYPE_CHECKING:
    from commlayer.testing.suite import Conformance
else:

    def __getattr__(name):
        """Import the suite lazily. Ranks import this package too, and do not need pytest and hypothesis."""
        if name != "Conformance":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            from commlayer.testing.suite import Conformance
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"{error}. To add it: pip install pytest hypothesis", name=error.name) from None
        return Conformance
