"""Finds a settings file, and reads it however its editor saved it."""

from __future__ import annotations

import io
import json
import re
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import yaml

from commlayer.compat import tomllib
from commlayer.errors import ConfigError

_LARGEST_FILE = 1 << 20
#: tomllib takes time and memory in the square of a dotted key's parts.
_MOST_DOTS = 32
_TOML_TEXT = re.compile(
    r"""(?s)\"\"\"(?:\\.|.)*?(?:"{3,5}|\Z)|'''.*?(?:'{3,5}|\Z)|"(?:\\.|[^"\n])*"?|'[^'\n]*'?|#[^\n]*"""
)
_TYPOGRAPHIC_QUOTES = "\u201c\u201d\u2018\u2019\u201e"


def find_settings_file(start: Path) -> Path | None:
    """Return the nearest ``commlayer.toml``, or ``pyproject.toml`` with ``[tool.commlayer]``, from ``start`` upward."""
    for folder in (start, *start.parents):
        own, project = folder / "commlayer.toml", folder / "pyproject.toml"
        try:
            if own.is_file():
                return own
            if project.is_file() and _has_our_table(project):
                return project
        except PermissionError:
            continue
    return None


def _has_our_table(project: Path) -> bool:
    try:
        text = _decode(project.read_bytes())
        return "commlayer" in text and "commlayer" in _read_toml(text).get("tool", {})
    except (ValueError, TypeError, RecursionError):
        # If the broken file seems to have our table, choose it, so that reading it reports the syntax error.
        return "tool.commlayer" in text


def read_settings_file(path: Path, keys: Collection[str] = ()) -> dict[Any, Any]:
    """Return the table of settings in a TOML, YAML or JSON file. ``keys`` are those of its top level."""
    readers: dict[str, Any] = {".toml": _read_toml, ".yaml": _read_yaml, ".yml": _read_yaml, ".json": _read_json}
    text = ""
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_FILE + 1)
        if path.suffix.lower() not in readers:
            raise ConfigError(f"{path}: a settings file's name must end in one of {', '.join(readers)}.")
        if len(raw) > _LARGEST_FILE:
            raise ConfigError(f"{path} is larger than 1 MiB, the limit for a settings file.")
        text = _decode(raw)
        table = readers[path.suffix.lower()](text) if text.strip() else None
    except OSError as error:
        raise ConfigError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot parse {path}: {_described(error)}.{_hint(error, text)}") from None
    if table is not None and not isinstance(table, dict):
        raise ConfigError(f"{path} must hold keys with values, but holds a {type(table).__name__}.")
    return _our_table(table or {}, path, keys)


def _our_table(table: dict[Any, Any], path: Path, keys: Collection[str]) -> dict[Any, Any]:
    """Step into ``[tool.commlayer]`` or ``[commlayer]``, where the file has one."""
    tools = table.get("tool")
    if isinstance(tools, dict) and "commlayer" in tools:
        ours = tools["commlayer"]
    elif path.name == "pyproject.toml":
        raise ConfigError(f"{path} has no [tool.commlayer] table.")
    elif "commlayer" in table:
        ours = table["commlayer"]
    else:
        return table
    if ours is not None and not isinstance(ours, dict):
        raise ConfigError(f"{path}: 'commlayer' must be a table of settings, but is a {type(ours).__name__}.")
    return _with_keys_beside(ours or {}, table, path, keys)


def _with_keys_beside(ours: dict[Any, Any], table: dict[Any, Any], path: Path, keys: Collection[str]) -> dict[Any, Any]:
    """Add the settings outside the commlayer table, unless the file also holds another program's settings."""
    inside = {str(key).strip().lower() for key in ours}
    beside = {key: value for key, value in table.items() if str(key).strip().lower() in keys}
    if path.name == "commlayer.toml" or table.keys() <= {*beside, "commlayer", "tool"}:
        taken = {key: value for key, value in beside.items() if key.strip().lower() not in inside}
        ignored, reason = beside.keys() - taken.keys(), "which sets it too"
    else:
        taken = {}
        ignored = {key for key in beside if key.strip().lower() not in inside}
        reason = "in a file that holds another program's settings too. If it is meant for commlayer, move it there"
    for key in sorted(ignored):
        warnings.warn(f"{path}: {key!r} is ignored, since it is outside the commlayer table, {reason}.", stacklevel=1)
    return taken | ours


def _decode(raw: bytes) -> str:
    """Decode a file. Keys and values are ASCII, so replacing a comment's undecodable bytes does no harm."""
    text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors="replace").read()
    return text.replace("\N{NO-BREAK SPACE}", " ")


def _described(error: Exception) -> str:
    """Leave out the line that a YAML error quotes, which may hold the secret."""
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark) is not None:
        problem = re.sub(r"'[^']{3,}'", "'...'", f"{error.context or ''} {error.problem}".strip())
        return f"{problem} (at line {mark.line + 1}, column {mark.column + 1})"
    return " ".join(str(error).split())


def _hint(error: Exception, text: str) -> str:
    if any(quote in text for quote in _TYPOGRAPHIC_QUOTES):
        return ' Replace its curly quotes with plain ones (").'
    if isinstance(error, tomllib.TOMLDecodeError):
        return ' TOML is written key = "text", with quotes around words and times such as "10m".'
    if isinstance(error, json.JSONDecodeError):
        return " JSON takes no comments, single quotes or trailing commas."
    if isinstance(error, yaml.YAMLError) and "\t" in text:
        return " YAML is indented with spaces, not tabs."
    return ""


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Build a dict and refuse a repeated key, which the YAML and JSON readers would silently overwrite."""
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{key!r} is set twice")
        table[key] = value
    return table


def _read_toml(text: str) -> dict[str, Any]:
    if any(key.count(".") > _MOST_DOTS for key in re.split(r"[=,\n]", _TOML_TEXT.sub("", text))):
        raise ValueError(f"a key has more than {_MOST_DOTS} dots, which is the limit")
    return tomllib.loads(text)


def _read_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_without_repeats)


class _YamlLoader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _without_repeats((key.value, value) for key, value in node.value if isinstance(key, yaml.ScalarNode))
        return node


def _integer(loader: _YamlLoader, node: yaml.ScalarNode) -> int:
    """Read 0600 as 600. YAML 1.1 would read it as octal."""
    digits = node.value.replace("_", "")
    return int(digits) if digits.lstrip("+-").isdecimal() else loader.construct_yaml_int(node)


_YamlLoader.add_constructor("tag:yaml.org,2002:int", _integer)


def _read_yaml(text: str) -> Any:
    return yaml.load(text, _YamlLoader)
