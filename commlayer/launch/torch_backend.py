"""Makes ``init_process_group("commlayer")`` work.

From torch 2.5 every ``import torch`` runs `register`, through an entry point. So this module loads nothing until a
group is made, and a failure stays silent here: asking for the backend then reports it as unknown.
"""

from __future__ import annotations

import contextlib
from typing import Any


def register() -> None:
    with contextlib.suppress(Exception):
        from torch.distributed import Backend

        if not hasattr(Backend, "COMMLAYER"):
            Backend.register_backend("commlayer", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(request: Any, _options: object) -> Any:
    from commlayer import bridge
    from commlayer.launch.startup import open_for_torch

    return bridge.create_group(request, open_for_torch)
