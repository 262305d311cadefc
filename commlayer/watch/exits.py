"""Ends the process, and tells exit handlers its exit status, which Python does not."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from typing import NoReturn

_status = 0


class _ExitTracker:
    """Records a SystemExit's status if nothing catches it.

    The tracker is attached to the exception. Only an uncaught exception is freed while no Python frame is running.
    """

    def __init__(self, code: object) -> None:
        self._code = code

    def __del__(self) -> None:
        global _status
        if sys._getframe().f_back is None:
            _status = self._code if isinstance(self._code, int) else int(self._code is not None)


def track(request: SystemExit) -> SystemExit:
    """Make `failure_status` report this exit if it ends the process."""
    vars(request)["_exit_tracker"] = _ExitTracker(request.code)
    return request


def failure_status() -> int:
    """Return the status that the process is about to end with, or 0 if no failure is known."""
    error = getattr(sys, "last_value", None)
    if error is None or hasattr(sys, "ps1"):  # At a prompt, an exception does not end the process.
        return _status
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def print_report(report: str) -> None:
    """Write to file descriptor 2 directly, since ``sys.stderr`` may be replaced, or locked by a hung thread."""
    with contextlib.suppress(OSError):
        os.write(2, f"{report}\n".encode())


def exit_now(status: int) -> NoReturn:
    """End the process without running exit handlers. Flushing has a deadline: a hung thread may hold the streams."""
    flusher = threading.Thread(target=lambda: [stream.flush() for stream in (sys.stdout, sys.stderr)], daemon=True)
    try:
        flusher.start()
        flusher.join(0.5)
    except RuntimeError:  # From Python 3.12, an exit handler cannot start a thread.
        flusher.run() if threading.current_thread() is threading.main_thread() else None
    finally:
        os._exit(status)
