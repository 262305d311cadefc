"""``horovod.common.exceptions`` under the redirect."""

import importlib
from typing import Any

from commlayer.errors import CommError as HorovodInternalError
from commlayer.patches import imports

__all__ = ["HorovodInternalError", "HostsUpdatedInterrupt"]


class HostsUpdatedInterrupt(RuntimeError):
    """Scripts catch this for elastic training. It is never raised, since a job keeps its ranks."""


def __getattr__(name: str) -> Any:
    """Pass other names on to an installed Horovod, whose own modules import them from here."""
    with imports.unaliased():
        try:
            return getattr(importlib.import_module("horovod.common.exceptions"), name)
        except ImportError:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}") from None
