"""Ends the process, and tells exit handlers whether it is ending in failure, which Python itself does not."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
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


def say(report: str) -> None:
    """Print to standard error, past Python's own stream, which may be replaced or locked by a thread that hangs."""
    with contextlib.suppress(OSError):
        os.write(2, f"{report}\n".encode())


def exit_now(status: int) -> NoReturn:
    """End the process without its exit handlers. A thread that hangs may hold the streams, so flushing has a limit."""
    flusher = threading.Thread(target=lambda: [stream.flush() for stream in (sys.stdout, sys.stderr)], daemon=True)
    try:
        flusher.start()
        flusher.join(0.5)
    except RuntimeError:  # From Python 3.12, an exit handler cannot start a thread.
        flusher.run() if threading.current_thread() is threading.main_thread() else None
    finally:
        os._exit(status)
