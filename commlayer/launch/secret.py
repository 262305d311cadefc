"""The secret by which a job's ranks know each other."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from commlayer.core.settings import Settings


def of_job(settings: Settings) -> bytes:
    """Return the ``secret`` setting, or else the user's own secret, which this makes on first use.

    Where the config folder is read-only, as in many containers, a file in the temporary folder still serves one host.
    """
    if settings["secret"] is not None:
        return os.fsencode(settings["secret"].text)
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111  # Path's may raise.
    for path in (Path(config, "commlayer", "secret"), Path(tempfile.gettempdir(), f"commlayer-{os.getuid()}.secret")):
        with contextlib.suppress(OSError):
            if path.is_absolute() and (secret := _read_or_create(path)):
                return secret
    return secrets.token_bytes()


def _read_or_create(path: Path) -> bytes | None:
    """Return None for a file that another user could have read or written."""
    if not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # A link appears whole and never replaces a file, so ranks that start together all get the first one's secret.
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft, contextlib.suppress(FileExistsError):
            draft.write(secrets.token_hex().encode())
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    status = path.stat()
    return path.read_bytes().strip() if status.st_uid == os.geteuid() and not status.st_mode & 0o077 else None
