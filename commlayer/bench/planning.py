"""Turns a run's flags into the ranks to measure on."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from commlayer.bench.cases import choices
from commlayer.core import registry
from commlayer.core.settings import Settings, load_settings
from commlayer.errors import LaunchError
from commlayer.launch import detect

_TIMEOUT_SECONDS = 60


class Ranks(NamedTuple):
    world_size: int
    #: This process's rank, if a launcher has already started the ranks.
    own_rank: int | None
    #: The backends to measure, or None for all that can start.
    backends: list[str] | None
    #: The arguments of ``init``, without the backend.
    settings: Mapping[str, Any]

    def settings_for(self, backend: str | None) -> Settings:
        arguments = {**self.settings, "backend": backend}
        return load_settings(arguments, arguments.pop("config", None))


def choose_ranks(
    nprocs: int | None, backends: str | None, flags: Mapping[str, Any], config: Path | None, usual: int | None = None
) -> Ranks:
    """``usual`` is the number of ranks to start without ``-n``, if that is not one for each GPU."""
    # These are for the user's program. They would change the baseline, and overwrite a profile.
    os.environ.update(COMMLAYER_REDIRECT="off", COMMLAYER_PROFILE="off", COMMLAYER_TIMELINE="off")
    settings, place = load_settings(flags, config), detect()
    arguments = {**flags, "config": settings.file}
    if settings.entries["timeout"].source == "default":
        arguments["timeout"] = _TIMEOUT_SECONDS
    named = None if backends is None else _backends(backends)
    if place.world_size > 1 or (place.launcher != "none" and nprocs is None):
        if nprocs not in (None, place.world_size) or len(named or ()) > 1:
            raise LaunchError(
                f"A launcher started these {place.world_size} ranks, so bench measures one backend on them. Leave out "
                "-n, make a run with --json for each backend, and join them with commlayer bench compare."
            )
        return Ranks(place.world_size, place.rank, named, arguments)
    gpus = 0 if settings["device"] == "cpu" else len(settings["devices"] or ()) or torch.cuda.device_count()
    world_size = nprocs or usual or max(gpus, 1 if settings["device"] == "cuda" else 2)
    if 0 < gpus < world_size and settings["device"] == "auto" and settings["devices"] is None:
        arguments["device"] = "cpu"
        print(f"# On the CPU, since {world_size} ranks outnumber the GPUs. --devices can make ranks share one.")
    return Ranks(world_size, None, None if backends == "all" else named, arguments)


def _backends(text: str) -> list[str]:
    """Read ``--backends``. A composed backend is measured only if it is named: ``all`` leaves them out."""
    names: list[str] = []
    for given in text.replace(",", " ").split() or [""]:
        each_part = [choices(part, registry.backend_names(), "--backends") for part in registry.parts(given)]
        names += map("+".join, itertools.product(*each_part))
    return list(dict.fromkeys(names))
