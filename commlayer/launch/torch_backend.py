"""Makes ``init_process_group("commlayer")`` work, and the ``redirect`` setting under any launcher.

Every ``import torch`` runs `register`, through an entry point. So this module loads nothing until a group is made.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
from pathlib import Path
from typing import Any

from commlayer.environment import register_torch_backend

_KEY = re.compile(rb"""(redirect|profile)["']?\s*[=:]""")
_TABLE = re.compile(rb"""tool["']?\s*(\.\s*["']?commlayer|])""")


def register() -> None:
    try:
        register_torch_backend(_create)
        if _may_redirect():
            from commlayer import patches

            patches.apply(patches.Trigger.START)
    except Exception as error:  # An error here would make ``import torch`` fail in every program.
        logging.getLogger("commlayer").warning(f"commlayer cannot register with torch, or redirect it: {error!r}")


def _may_redirect() -> bool:
    """Return whether redirect or profile might be set. Parsing the settings would slow every ``import torch``."""
    if "COMMLAYER_REDIRECT" in os.environ or "COMMLAYER_PROFILE" in os.environ:
        return True
    named, folders = os.environ.get("COMMLAYER_CONFIG", "").strip(), []
    with contextlib.suppress(FileNotFoundError):  # The working directory has been removed.
        folders = [] if named else [Path.cwd(), *Path.cwd().parents]
    nearby = [folder / name for folder in folders for name in ("commlayer.toml", "pyproject.toml")]
    for file in filter(os.path.isfile, [Path(named).expanduser()] if named else nearby):
        if not os.access(file, os.R_OK):
            continue
        with file.open("rb") as stream:
            text = stream.read(1 << 20).replace(b"\0", b"").lower()
        if _KEY.search(text) and (file.name != "pyproject.toml" or _TABLE.search(text)):
            return True
        if file.name == "commlayer.toml":  # It hides the files further up.
            break
    return False


def _create(request: Any, options: object) -> Any:
    from commlayer.launch.startup import create_torch_group

    return create_torch_group(request, options)
