"""Python stacks in hang reports. Each rank captures its own on request, and the reporting rank prints them."""

from __future__ import annotations

import os
import socket
import sys
import threading
import traceback
from collections.abc import Mapping
from typing import TypedDict

from commlayer.watch.reports import named

_FRAMES, _CHARACTERS_IN_A_LINE = 40, 300
_STACKS_SHOWN = 3


class Stack(TypedDict):
    """A rank's stack. It is sent to the peers as JSON."""

    process: str
    frames: str


def take(thread: threading.Thread) -> Stack:
    """Return the innermost frames of a thread of this process, or of the main thread if that one has ended."""
    running = sys._current_frames()  # noqa: SLF001  # Python documents this function.
    frame = running.get(thread.ident or 0) if thread.is_alive() else running.get(threading.main_thread().ident or 0)
    lines = "".join(traceback.format_stack(frame, _FRAMES) if frame else []).splitlines()
    return Stack(
        process=f"pid {os.getpid()} on {socket.gethostname()}",
        frames="\n".join(line[:_CHARACTERS_IN_A_LINE] for line in lines),
    )


def show(stacks: Mapping[int, Stack]) -> str:
    """Return the lines that follow a report. Ranks at the same place share an entry."""
    places: dict[str, list[int]] = {}
    for rank, stack in stacks.items():
        places.setdefault(stack["frames"] or "  No Python code is running: the process is exiting.", []).append(rank)
    text = ""
    for frames, ranks in list(places.items())[:_STACKS_SHOWN]:
        process = stacks[ranks[0]]["process"]
        if len(ranks) > 1:
            process = f"rank {ranks[0]} is {process}"
        text += f"\nStack of {named(ranks)} ({process}), most recent call last:\n{frames}"
    return text
