"""Ends the process, and tells exit handlers its exit status, which Python does not."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from typing import NoReturn


class _ExitTracker:
    """Records a SystemExit's status if nothing catches it.

    Python calls no hook for an uncaught SystemExit, and exit handlers cannot see it. So a tracker is attached to the
    exception, and is freed with it. Only an uncaught exception is freed while no Python frame is running.
    """

    #: The status of the SystemExit that is ending the process.
    status = 0

    def __init__(self, code: object) -> None:
        self._code = code

    def __del__(self) -> None:
        if sys._getframe().f_back is None:
            type(self).status = self._code if isinstance(self._code, int) else int(self._code is not None)


def track(request: SystemExit) -> SystemExit:
    """Make `failure_status` report this exit if it ends the process."""
    vars(request)["_exit_tracker"] = _ExitTracker(request.code)
    return request


def failure_status() -> int:
    """Return the status that the process is about to end with, or 0 if no failure is known."""
    error = getattr(sys, "last_value", None)
    if error is None or hasattr(sys, "ps1"):  # At a prompt, an exception does not end the process.
        return _ExitTracker.status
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
        if threading.current_thread() is threading.main_thread():
            flusher.run()
    finally:
        os._exit(status)
