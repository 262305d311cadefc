"""The GPU of a script that was not written for commlayer, and so chooses its own.

A choice made before the start is respected. One made afterwards comes too late for CUDA or for the library, so the
script's first optimizer step checks that it has done no harm.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from commlayer.core.communicator import Communicator
from commlayer.errors import ConfigError

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def index_of(device_id: torch.device | int | None) -> int | None:
    """Return the GPU that ``init_process_group``'s argument names, if any."""
    if isinstance(device_id, torch.device):
        return device_id.index if device_id.type == "cuda" else None
    return device_id


@contextlib.contextmanager
def chosen() -> Iterator[int | None]:
    """Yield the index of the GPU that the script has chosen, if that is known, and leave its current GPU as it was."""
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    # GPU 0 is also current where nothing was chosen, and many scripts choose after the start.
    yield current or None
    if current is not None:
        torch.cuda.set_device(current)


def check_at_first_step(comm: Communicator, *, carries_its_calls: bool) -> None:
    """``carries_its_calls`` is whether the script's calls pass through ``comm``, and not through torch's own group."""
    if comm.device.type != "cuda":
        return
    at_start, is_checked = os.environ.get(_VISIBLE), False

    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        nonlocal is_checked
        if is_checked:
            return
        is_checked = True
        used = {p.device.index for group in optimizer.param_groups for p in group["params"] if p.is_cuda}
        for index in used if os.environ.get(_VISIBLE) != at_start else ():
            _require_meant(comm, index, at_start)
        if (
            used
            and comm.device.index not in used
            and carries_its_calls
            and comm.context.transport.device.type == "cuda"
        ):
            raise ConfigError(
                f"Rank {comm.rank} trains on cuda:{min(used)}, but {comm.backend} has started on {comm.device}. Call "
                "torch.cuda.set_device before the start, or list each local rank's GPU in the devices setting."
            )

    comm.context.after_close.callback(register_optimizer_step_pre_hook(check).remove)


def _require_meant(comm: Communicator, index: int, at_start: str | None) -> None:
    """Refuse parameters on a GPU that the script's late variable does not give them."""
    actual = str(index) if at_start is None else at_start.split(",")[index].strip()
    listed = [name.strip() for name in os.environ.get(_VISIBLE, "").split(",")]
    meant = listed[index : index + 1]
    if index == comm.device.index:  # A script that names no index gets the current GPU, and means its list's first.
        meant.append(listed[0])
    if actual not in meant:
        raise ConfigError(
            f"Rank {comm.rank} set {_VISIBLE} to {os.environ.get(_VISIBLE)!r} after CUDA had started, so that had no "
            f"effect, and it trains on GPU {actual}. Set the variable before hvd.init() or init_process_group, or call "
            "torch.cuda.set_device instead."
        )
