"""Makes ``init_process_group("commlayer")`` work, and the ``redirect`` setting under any launcher.

Every ``import torch`` runs `register`, through an entry point. So this module loads nothing until a
group is made, and a failure stays silent here: asking for the backend then reports it as unknown.
"""

from __future__ import annotations

import contextlib
from typing import Any

from commlayer.environment import register_torch_backend
from commlayer.launch import redirect


def register() -> None:
    with contextlib.suppress(Exception):
        register_torch_backend(_create)
        if redirect.is_mentioned():
            redirect.install()


def _create(request: Any, options: object) -> Any:
    from commlayer.launch.startup import create_torch_group

    return create_torch_group(request, options)
