"""Loads the settings. An argument overrides a ``COMMLAYER_<KEY>`` variable, which overrides the file."""

from __future__ import annotations

import contextlib
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from commlayer.core import registry
from commlayer.core.settings_file import find_settings_file, read_settings_file
from commlayer.errors import BackendUnavailableError, ConfigError
from commlayer.options import Option, Secret, boolean, duration, indices, nearest, one_of, whole_number, word

_PREFIX = "COMMLAYER_"


def _device(value: object) -> str:
    if word(value) == "gpu" or word(value).startswith("cuda:"):
        raise ValueError("expected one of auto, cpu, cuda. Use cuda for GPUs, and the devices setting to choose them")
    return one_of("auto", "cpu", "cuda")(value)


def _secret(value: object) -> Secret | None:
    if type(value) not in (str, int):
        raise ValueError("expected text")
    return Secret(text) if (text := str(value).strip()) else None


def _file(value: object) -> str | None:
    if word(value) in ("", "false", "no", "off", "0"):
        return None
    if not isinstance(value, str | os.PathLike) or word(value) in ("true", "yes", "on", "1"):
        raise ValueError("expected the name of a file to write, such as calls.json")
    return os.fspath(value).strip().strip("'\"")


ALGORITHMS = ("gradient_allreduce", "half", "bytegrad", "powersgd", "decentralized", "local_sgd")
#: The settings that data parallelism reads. An adapter that has ``algorithms`` may give them a second name.
TRAINING_OPTIONS = {
    "algorithm": Option(ALGORITHMS[0], lambda value: one_of(*ALGORITHMS)(word(value).replace("-", "_"))),
    "communication_interval": Option(None, whole_number(1)),
    "powersgd_rank": Option(4, whole_number(1)),
    "powersgd_start": Option(10, whole_number(2)),  # At least 2, because DDP rebuilds its buckets after the first step.
    "compare_replicas": Option(True, boolean),
}
_OPTIONS = {
    "backend": Option("auto", registry.parse_name),
    "device": Option("auto", _device),
    "devices": Option(None, indices),
    "timeout": Option(600.0, duration),
    "check": Option(False, boolean),
    "redirect": Option(False, boolean),
    "profile": Option(None, _file),
    "timeline": Option(None, _file),
    "secret": Option(None, _secret),
    **TRAINING_OPTIONS,
}


class Setting(NamedTuple):
    value: Any
    source: str


@dataclass(frozen=True)
class Settings:
    """Every setting with its value and source. An adapter's keys are spelled ``mpi.cuda_aware``."""

    entries: Mapping[str, Setting]
    file: Path | None

    def __getitem__(self, key: str) -> Any:
        return self.entries[key].value

    @property
    def redirects(self) -> bool:
        """Whether the redirect is on. A profile implies it."""
        return bool(self["redirect"] or self["profile"])

    def options_of(self, backend: str) -> dict[str, Any]:
        """Return the values of all the settings that an adapter declares. A composed one gets each part's, by name."""
        if len(parts := registry.parts(backend)) > 1:
            return {part: self.options_of(part) for part in parts}
        declared = registry.load(backend).options
        return {key: self.entries.get(f"{backend}.{key}", _default(option)).value for key, option in declared.items()}

    def training(self, backend: str) -> dict[str, Any]:
        """Return the training settings that differ from their defaults, under either of their names."""
        changed = {}
        for key, option in TRAINING_OPTIONS.items():
            has_both = f"{backend}.{key}" in self.entries and registry.load(backend).algorithms
            names = [key, f"{backend}.{key}"] if has_both else [key]
            given = {name: self.entries[name] for name in names if self[name] != option.default}
            if len({entry.value for entry in given.values()}) > 1:
                both = ", but ".join(f"{name} is {value!r} ({source})" for name, (value, source) in given.items())
                raise ConfigError(f"{both}. They are the same setting, so remove one.")
            if given:
                changed[key] = self[min(given)]
        return changed

    def with_adapter_defaults(self) -> dict[str, Setting]:
        """Return the entries, and the defaults of every adapter that can be imported."""
        entries = dict(self.entries)
        for backend in registry.backend_names():
            with contextlib.suppress(BackendUnavailableError):
                for key, option in registry.load(backend).options.items():
                    entries.setdefault(f"{backend}.{key}", _default(option))
        return entries


def load_settings(
    arguments: Mapping[str, Any], config: str | os.PathLike[str] | None = None, env: Mapping[str, str] = os.environ
) -> Settings:
    """Combine all sources. A wrong value is an error even where a stronger source overrides it."""
    named = os.fspath(config) if config is not None else env.get(f"{_PREFIX}CONFIG", "").strip()
    file = Path(named).expanduser().absolute() if named else find_settings_file(Path.cwd())
    entries = {key: _default(option) for key, option in _OPTIONS.items()}
    if file is not None:
        entries.update(_from_table(read_settings_file(file, [*_OPTIONS, *registry.backend_names()]), str(file)))
    entries.update(_from_variables(env))
    entries.update(_from_table(arguments, "argument"))
    return Settings(entries, file)


def _default(option: Option) -> Setting:
    return Setting(option.default, "default")


def _from_table(table: Mapping[Any, Any], source: str) -> dict[str, Setting]:
    entries: dict[str, Setting] = {}
    for key, value in _flattened(table, source):
        if key in entries:
            raise ConfigError(f"{source}: {key!r} is set twice.")
        entries.update(_parse(key, value, source))
    return entries


def _flattened(table: Mapping[Any, Any], source: str) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        key = _spelled(key)
        if key in registry.backend_names() and value is not None:
            if not isinstance(value, Mapping):
                raise ConfigError(f"{source}: {key!r} is a table of that backend's settings. Use backend = {key!r}.")
            yield from ((f"{key}.{_spelled(inner)}", item) for inner, item in value.items())
        elif key not in registry.backend_names():
            yield key, value


def _spelled(key: object) -> str:
    name = str(key).strip().lower()
    return name if name in registry.backend_names() else name.replace("-", "_")


def _from_variables(env: Mapping[str, str]) -> dict[str, Setting]:
    entries: dict[str, Setting] = {}
    for variable, value in env.items():
        key = variable.removeprefix(_PREFIX).lower()
        if not variable.startswith(_PREFIX) or key == "config" or not value.strip():
            continue
        for backend in registry.backend_names():
            if key.startswith(backend.replace("-", "_") + "_"):
                key = f"{backend}.{key[len(backend) + 1 :]}"
        if "." in key or key in _OPTIONS:
            entries.update(_parse(key, value, variable))
        elif guess := nearest(key, [*_OPTIONS, "config"], cutoff=0.75):
            # Report near misses only. Other programs, such as Kubernetes, also derive variables from a project's name.
            raise ConfigError(f"{variable} is not a setting. Did you mean {_PREFIX}{guess.upper()}?")
    return entries


def _parse(key: str, value: Any, source: str) -> dict[str, Setting]:
    """Return ``{key: setting}``, or an empty dict if the value is left empty."""
    backend, _, name = key.rpartition(".")
    if backend in registry.backend_names():
        try:
            options = registry.load(backend).options
        except BackendUnavailableError:
            return {}  # Ignore the key, so that one file serves machines with and without that backend.
    else:
        backend, name, options = "", key, _OPTIONS
    if name not in options:
        raise _unknown(name, backend, options if backend else [*options, *registry.backend_names()], source)
    if value is None:
        return {}
    try:
        return {key: Setting(options[name].parse(value), source)}
    except (ValueError, OverflowError) as error:
        problem = str(error) if str(error).endswith("?") else f"{error}."
        shown = "wrong" if key == "secret" else reprlib.repr(value)
        raise ConfigError(f"{source}: {key} is {shown}: {problem}") from None


def _unknown(name: str, backend: str, known: Iterable[str], source: str) -> ConfigError:
    problem = f"{source}: unknown setting {name!r}" + (f" for backend {backend!r}." if backend else ".")
    if backend and name in _OPTIONS:
        return ConfigError(f"{problem} It belongs at the top level, above the [{backend}] table.")
    if not known:
        return ConfigError(f"{problem} That backend has no settings.")
    return ConfigError(f"{problem} Did you mean {nearest(name[:100], known)!r}? The keys are {', '.join(known)}.")
