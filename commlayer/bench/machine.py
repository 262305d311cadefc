"""Describes the machine, and checks that a run fits its cores and memory."""

from __future__ import annotations

import contextlib
import platform
import re
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from commlayer.environment import usable_cores
from commlayer.errors import ConfigError
from commlayer.tables import size_text

#: The buffers to allow for: a rank's input and output, and as much again for a library's or a route's own.
_BUFFERS = 4


def describe() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", _text("/proc/cpuinfo"), re.MULTILINE)
    return {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "hosts": 1,
        "cpu": model[1] if model else platform.machine(),
        "cores": len(usable_cores()),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "commlayer": version("commlayer"),
        "libraries": {},
    }


def crowding(ranks: int, core_count: float) -> str | None:
    """Return a warning if one host's ranks have to share cores, or a container's quota of them."""
    with contextlib.suppress(ValueError):  # The file says "max" if there is no quota.
        quota, period = map(int, _text("/sys/fs/cgroup/cpu.max").split())
        core_count = min(core_count, quota / period)
    if ranks <= core_count:
        return None
    return f"{ranks} ranks outnumber a host's {core_count:g} cores, so the times will mostly show the scheduler."


def require_memory(size: int, local_ranks: int, device: torch.device) -> None:
    """Refuse a size that this host's ranks cannot hold. Host memory always counts, since GPU tensors may be staged."""
    rooms = {"this host": (local_ranks, _free_host_bytes())}
    if device.type == "cuda":
        rooms[str(device)] = 1, torch.cuda.mem_get_info(device)[0]
    for place, (ranks, free) in rooms.items():
        if _BUFFERS * ranks * size > free:
            raise ConfigError(
                f"A size of {size_text(size)} needs about {size_text(_BUFFERS * ranks * size)} of memory on {place}, "
                f"but {size_text(free)} is free. Keep the size to {free // (_BUFFERS * ranks) >> 20}M or less."
            )


def _free_host_bytes() -> int:
    limits = [psutil.virtual_memory().available]
    # A container's or a Slurm job's limit is on this process's control group, or on one above it.
    for controllers, group in re.findall(r"^\d+:(|memory):/(.*)", _text("/proc/self/cgroup"), re.MULTILINE):
        for folder in (Path(group), *Path(group).parents):
            place = Path("/sys/fs/cgroup", controllers, folder)
            limit = _text(place / ("memory.limit_in_bytes" if controllers else "memory.max")).strip()
            used = re.search(r"^(?:anon|total_rss) (\d+)", _text(place / "memory.stat"), re.MULTILINE)
            if limit.isdecimal():
                limits.append(max(int(limit) - (int(used[1]) if used else 0), 0))
    return min(limits)


def _text(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
