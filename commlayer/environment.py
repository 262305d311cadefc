"""What commlayer and its adapters need from the process's surroundings."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def variables(values: Mapping[str, object]) -> Iterator[None]:
    """Set environment variables for a library that has no other way in, and put the old values back."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update({name: str(value) for name, value in values.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def usable_cores() -> set[int]:
    """Those that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def loopback_interface() -> str:
    return next((name for _, name in socket.if_nameindex() if re.fullmatch(r"lo\d*", name)), "lo")
