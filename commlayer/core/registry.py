"""Finds adapters through their entry points, and imports one only when it is chosen."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points

from commlayer.backend import Backend
from commlayer.core import hierarchy
from commlayer.errors import BackendUnavailableError
from commlayer.options import nearest, word

#: What ``backend = "auto"`` means on each kind of device. These also run the subgroups of adapters that have none.
DEFAULTS = {"cpu": "gloo", "cuda": "nccl"}


@functools.cache
def _entry_points() -> Mapping[str, EntryPoint]:
    return {point.name.lower(): point for point in entry_points(group="commlayer.backends")}


def backend_names() -> list[str]:
    """Name the installed adapters, whether or not their libraries are there."""
    return sorted(_entry_points())


def parts(name: str) -> list[str]:
    """Split a composed backend's name, such as ``shm+gloo``, into its two parts. Any other name has one part."""
    return [part.strip() for part in name.split("+")]


def parse_name(value: object) -> str:
    """Parse the ``backend`` setting."""
    given, names = parts(word(value)), backend_names()
    if len(given) > 2:
        raise ValueError("expected one backend, or one for within hosts and one for between them, as in 'shm+gloo'")
    choices = ["auto", *names] if len(given) == 1 else names
    for name in given:
        if name not in choices:
            guess = "+".join(each if each in choices else str(nearest(each, choices)) for each in given)
            raise ValueError(f"no such backend; did you mean {guess!r}? The choices are {', '.join(choices)}")
    return "+".join(given)


def load(name: str) -> type[Backend]:
    """Import an adapter, or compose two."""
    if len(parts(name)) == 2:
        return hierarchy.compose(*((part, load(part)) for part in parts(name)))
    point = _entry_points().get(name)
    if point is None:
        raise BackendUnavailableError(
            f"No adapter is installed under the name {name!r}; commlayer's own register when it is installed.",
            "pip install . (in commlayer's source folder)",
        )
    try:
        adapter = point.load()
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        raise BackendUnavailableError(f"Its adapter needs {missing}.", f"pip install {missing}") from error
    except Exception as error:
        raise BackendUnavailableError(f"Its adapter, {point.value}, fails to import: {error!r}.") from error
    if not (isinstance(adapter, type) and issubclass(adapter, Backend)):
        raise BackendUnavailableError(f"Its adapter, {point.value}, is not a subclass of commlayer.backend.Backend.")
    if undefined := sorted(adapter.__abstractmethods__):
        raise BackendUnavailableError(f"Its adapter, {point.value}, does not define {', '.join(undefined)}.")
    return adapter


def load_usable(name: str) -> type[Backend]:
    """Import an adapter and make sure that its library can start here."""
    try:
        adapter = load(name)
        adapter.probe()
    except BackendUnavailableError as error:
        raise BackendUnavailableError(f"Backend {name!r} cannot start. {error.reason}", error.fix) from error.__cause__
    return adapter


def available_backends() -> list[str]:
    """Return the names of the backends that can start here. ``commlayer doctor`` says why the others cannot."""
    names = []
    for name in backend_names():
        try:
            load_usable(name)
        except BackendUnavailableError:
            continue
        names.append(name)
    return names
