"""Patches of Python's own ``sys``."""

from __future__ import annotations

from typing import Any

from commlayer.watch import exits


def track_exits(sys: Any) -> None:
    previous = sys.exit

    def exit(status: Any = None, /) -> None:
        try:
            previous(status)
        except SystemExit as request:
            exits.track(request)
            raise

    sys.exit = exit


def write_whole_lines(sys: Any) -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None and not stream.closed and stream.write_through:
            stream.reconfigure(line_buffering=True, write_through=False)
