"""Makes a script's own command-line flag one of commlayer's settings."""

from __future__ import annotations

import argparse
import os
from typing import Any

import torch

from commlayer.core import registry
from commlayer.core.settings import load_settings

_KEYS = ("backend", "device", "devices", "timeout", "config")


def setting_flag(key: str) -> type[argparse.Action]:
    """Return an argparse action, as in ``add_argument("--backend", action=commlayer.setting_flag("backend"))``.

    When the flag is given, its value is stored as usual, and also sets ``COMMLAYER_<KEY>`` for this process and the
    ranks that it starts. The flag's default sets nothing, so the settings file still applies. A backend flag with no
    default stores the name of the backend that the settings choose.
    """
    if key not in _KEYS:
        raise ValueError(f"setting_flag: key is {key!r}. Use one of {', '.join(_KEYS)}.")

    class Setting(argparse.Action):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            if key == "backend" and self.default is None:
                self.default = _backend()

        def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
            setattr(namespace, self.dest, values)
            if values is not None:
                items = values if isinstance(values, list | tuple) else [values]
                os.environ[f"COMMLAYER_{key.upper()}"] = ",".join(map(str, items))

    return Setting


def _backend() -> str:
    settings = load_settings({})
    on_gpu = settings["device"] != "cpu" and torch.cuda.is_available()
    return registry.DEFAULTS["cuda" if on_gpu else "cpu"] if settings["backend"] == "auto" else str(settings["backend"])
