"""Every change that commlayer makes to another library. `table` lists them, and ``commlayer doctor`` prints that.

Any layer may call `apply`. The table names each patch's function as text, so a patch's module loads only when that
patch is due, and may use any layer. This module loads at start-up, without torch.
"""

from __future__ import annotations

import functools
import pkgutil
from types import ModuleType

from commlayer.patches import imports
from commlayer.patches.table import PATCHES, Patch, Trigger

__all__ = ["PATCHES", "Trigger", "apply"]


def apply(trigger: Trigger) -> None:
    """Make a trigger's patches, each once, and each as soon as its library has been imported."""
    for patch in PATCHES:
        if trigger in patch.triggers:
            _schedule(patch)


@functools.cache
def _schedule(patch: Patch) -> None:
    def change(module: ModuleType) -> None:
        pkgutil.resolve_name(f"{__name__}.{patch.function}")(module)

    for name in patch.modules:
        imports.when_imported(name, change)
