"""Loads the compiled core, or says why there is none."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import Any

from commlayer.backend import BackendUnavailableError

_REASON = Path(__file__).with_name("why_not_compiled.txt")  # setup.py writes it.


def load() -> Any:
    if sys.platform != "linux":
        raise BackendUnavailableError("It needs Linux.")
    try:
        return importlib.import_module("commlayer_shm._core")
    except ImportError as error:
        reason = _REASON.read_text(encoding="utf-8") if _REASON.exists() else str(error)
        raise BackendUnavailableError(
            f"Its C core is missing ({reason.rstrip('.')}).",
            "install a C compiler and Python's headers (apt install gcc python3-dev), then install commlayer again",
        ) from None
