"""A call's signature, which is what all ranks must agree on, and the error when they do not."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from commlayer.errors import MismatchError

#: A call's name, then what must be equal on all ranks. It is a plain, hashable tuple because every call builds one.
Signature = tuple[Any, ...]

SAME_CALLS = "Every rank must make the same calls in the same order, with the same dtype, shape, op and root."
_LIBRARIES = tuple(f"{folder}/" for folder in (Path(__file__).parents[1], Path(torch.__file__).parent))


class Listed(tuple[Any, ...]):
    """A list within a signature. It needs a class of its own, because a plain tuple there is a shape."""


def describe(signature: Signature) -> str:
    """Write a call as ``all_reduce(float32[128], sum)``."""
    name, *details = signature
    return f"{name}({_listed([f'rank {detail}' if isinstance(detail, int) else detail for detail in details])})"


def _listed(details: Sequence[Any]) -> str:
    text = ""
    for before, detail in zip([None, *details], details, strict=False):
        if isinstance(before, torch.dtype) and isinstance(detail, tuple):
            text += f"[{', '.join(map(str, detail))}]"
        else:
            item = f"[{_listed(detail)}]" if isinstance(detail, Listed) else str(detail).removeprefix("torch.")
            text += f", {item}" if text else item
    return text


def source_line() -> str:
    """Return the file and line of the nearest caller outside commlayer and torch."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "torch"


def compare(number: int, calls: Sequence[Sequence[str]]) -> None:
    """Raise if the ranks' calls differ. ``calls`` has each rank's description and source line, if known."""
    if len({description for description, _ in calls}) == 1:
        return
    ranks_by_call: dict[tuple[str, ...], list[str]] = {}
    for rank, call in enumerate(calls):
        ranks_by_call.setdefault(tuple(call), []).append(str(rank))
    lines = [f"Call #{number} differs between ranks:"]
    for (description, line), ranks in ranks_by_call.items():
        who = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(ranks)}"
        lines.append(f"  {who}: {description[:300]} at {line}" if line else f"  {who}: {description[:300]}")
    lines.append(SAME_CALLS)
    if all(description.startswith("all_gather(") for description, _ in calls):
        lines[-1] += " To gather different numbers of rows, pass uneven=True."
    raise MismatchError("\n".join(lines))
