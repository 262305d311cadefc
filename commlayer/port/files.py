"""Finds, reads and replaces a project's files."""

from __future__ import annotations

import ast
import contextlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import libcst as cst

from commlayer.errors import ConfigError
from commlayer.port import syntax

LARGEST_FILE = 2 << 20
#: How deeply a file's syntax may nest. A chain of n terms, elifs or adjacent strings nests n deep.
DEEPEST = 400
_TOO_DEEP = f"it nests deeper than {DEEPEST} levels, the limit"
_NOT_THE_PROJECTS = frozenset({"__pycache__", "site-packages", "node_modules"})


class Unreadable(Exception):
    """A file that has to be left alone."""

    def __init__(self, reason: str, line: int = 1) -> None:
        super().__init__(reason)
        self.line = line


def python_files(paths: Iterable[Path]) -> list[Path]:
    """Return the named files, and the ``.py`` files in the named folders, each once."""
    found: dict[str, Path] = {}
    for path in paths:
        if not path.exists():
            raise ConfigError(f"There is no file or folder {str(path)!r}.")
        if path.suffix == ".ipynb":
            raise ConfigError(f"{path} is a notebook. Export it as a script first, as with jupyter nbconvert.")
        files = list(_below(path)) if path.is_dir() else [path]
        if not files:
            raise ConfigError(f"There is no .py file in {str(path)!r}.")
        for file in files:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _below(folder: Path) -> Iterator[Path]:
    for root, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if _is_the_projects(Path(root, name)))
        yield from (Path(root, name) for name in sorted(files) if name.endswith(".py") and name[0] != ".")


def _is_the_projects(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))  # noqa: PTH110
    return not (folder.name.startswith(".") or folder.name in _NOT_THE_PROJECTS or is_environment)


def read(path: Path) -> tuple[bytes, cst.Module]:
    try:
        if not path.is_file():
            raise Unreadable("it is not a regular file")
        with path.open("rb") as file:
            raw = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise Unreadable(f"it cannot be read: {error.strerror}") from None
    if len(raw) > LARGEST_FILE:
        raise Unreadable(f"it is larger than {LARGEST_FILE >> 20} MiB, the limit")
    return raw, parse(raw)


def parse(raw: bytes) -> cst.Module:
    """Parse with ``ast`` first, which explains errors better and refuses nesting that would overflow libcst."""
    fault = None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _limit_depth(ast.parse(raw), _nested_children)
    except (RecursionError, MemoryError):
        raise Unreadable(_TOO_DEEP) from None
    except (SyntaxError, ValueError) as error:
        cause = (
            "it is UTF-16; save it as UTF-8" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else getattr(error, "msg", error)
        )
        fault = Unreadable(f"it does not parse: {cause}", getattr(error, "lineno", None) or 1)
        if "too many" in str(error):
            raise fault from None
    try:
        module = cst.parse_module(raw)  # libcst also knows syntax that is newer than this Python.
    except (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError, ValueError, LookupError) as error:
        raise fault or Unreadable(f"libcst cannot parse it: {str(error).splitlines()[0]}") from None
    _limit_depth(module, syntax.children)
    return module


def _limit_depth(tree: Any, children: Callable[[Any], Iterable[Any]]) -> None:
    level = [tree]
    for _ in range(DEEPEST):
        if not (level := [child for node in level for child in children(node)]):
            return
    raise Unreadable(_TOO_DEEP)


def _nested_children(node: ast.AST) -> Iterable[ast.AST]:
    """Return a node's children. A chain of ``and`` or ``or`` is flat in ``ast``, but libcst nests it."""
    if isinstance(node, ast.BoolOp) and len(node.values) > DEEPEST:
        raise Unreadable(_TOO_DEEP)
    return ast.iter_child_nodes(node)


def replace_all(contents: Mapping[Path, bytes]) -> None:
    """Write every new file beside its old one, and only then rename them all. Links and permissions are kept."""
    scratch: dict[Path, Path] = {}
    path = None
    try:
        for path, content in contents.items():
            target = Path(os.path.realpath(path))
            if target.exists() and not os.access(target, os.W_OK):
                raise PermissionError(0, "it is read-only")
            with tempfile.NamedTemporaryFile(dir=target.parent, prefix=".commlayer-", delete=False) as file:
                scratch[target] = Path(file.name)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            _take_over_permissions(target, scratch[target])
        for path, ready in scratch.items():
            ready.replace(path)
    except OSError as error:
        changed = [str(target) for target, ready in scratch.items() if not ready.exists()]
        outcome = f"Only these were changed: {', '.join(changed)}." if changed else "No file was changed."
        raise ConfigError(f"Cannot write {path}: {error.strerror}. {outcome}") from None
    finally:
        for ready in scratch.values():
            ready.unlink(missing_ok=True)


def _take_over_permissions(old: Path, new: Path) -> None:
    if not old.exists():
        os.umask(mask := os.umask(0o077))
        new.chmod(0o666 & ~mask)
        return
    with contextlib.suppress(PermissionError):
        os.chown(new, old.stat().st_uid, old.stat().st_gid)
    shutil.copymode(old, new)
