"""Tells exit handlers whether the process is ending in failure, which Python itself does not."""

from __future__ import annotations

import signal
import sys
from typing import Any, NoReturn

_status = 0


class _Witness:
    """Travels with a SystemExit, and is freed with no Python frame running only if nothing caught it."""

    def __init__(self, code: object) -> None:
        self._code = code

    def __del__(self) -> None:
        global _status
        if sys._getframe().f_back is None:
            _status = self._code if isinstance(self._code, int) else int(self._code is not None)


def follow(request: SystemExit) -> SystemExit:
    """Have `failure_status` report this exit, if it goes on to end the process."""
    vars(request)["_witness"] = _Witness(request.code)
    return request


def follow_sys_exit() -> None:
    """Follow every later ``sys.exit``, which ``sys.excepthook`` never sees."""
    if sys.exit.__module__ == __name__:
        return
    previous = sys.exit

    def exit(status: Any = None, /) -> NoReturn:
        try:
            previous(status)
        except SystemExit as request:
            follow(request)
            raise

    sys.exit = exit


def failure_status() -> int:
    """Give the status that the process is about to end with, or 0 if no failure is known."""
    error = getattr(sys, "last_value", None)
    if error is None or hasattr(sys, "ps1"):  # At a prompt, an exception does not end the process.
        return _status
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
