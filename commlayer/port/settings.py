"""Sets the backend in a project's settings file, and keeps the rest of the file."""

from __future__ import annotations

import codecs
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit

from commlayer.core.settings import load_settings
from commlayer.core.settings_file import find_settings_file, read_settings_file
from commlayer.errors import ConfigError


def with_backend(paths: Sequence[Path], backend: str) -> tuple[Path, bytes, bytes]:
    """Return the settings file for ``paths``, which may be a new one, with its old and new content."""
    folders = [path.absolute() if path.is_dir() else path.absolute().parent for path in paths]
    top = Path(os.path.commonpath([os.path.normpath(folder) for folder in folders]))
    # Put a new file in the project's root, where scripts are started. A file in a subfolder would not be found.
    is_root = any((Path.cwd() / mark).exists() for mark in (".git", "pyproject.toml", "setup.py"))
    root = Path.cwd() if is_root and top.is_relative_to(Path.cwd()) else top
    file = find_settings_file(top) or root / "commlayer.toml"
    old = b""
    if file.exists():
        read_settings_file(file)  # This raises a clear error if the file is faulty.
        old = file.read_bytes()
    return file, old, _edited(old, file, backend)


def checked_backend(name: str) -> str:
    try:
        return str(load_settings({"backend": name}, env={}, config=None)["backend"])
    except ConfigError as error:
        raise ConfigError(str(error).replace("argument: backend", "--to", 1)) from None


def _edited(raw: bytes, file: Path, backend: str) -> bytes:
    marks = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
    mark = next((mark for mark in marks if raw.startswith(mark)), b"")
    encoding = marks.get(mark, "utf-8")
    text = raw.removeprefix(mark).decode(encoding, errors="surrogateescape")
    newline = next((end for end in ("\r\n", "\n", "\r") if end in text), "\n")
    try:
        document = tomlkit.parse(text.replace("\r\n", "\n").replace("\r", "\n"))
    except ValueError as error:
        raise ConfigError(f'Cannot edit {file}: {error}. Write backend = "{backend}" in it by hand.') from None
    table: Any = document.get("tool", {}).get("commlayer", document.get("commlayer", document))
    key = next((key for key in table if key.strip().lower() == "backend"), "backend")
    if table.get(key) == backend:
        return raw
    table[key] = backend
    return mark + tomlkit.dumps(document).replace("\n", newline).encode(encoding, errors="surrogateescape")
