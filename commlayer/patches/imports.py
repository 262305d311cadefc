"""Import hooks, for programs that do not import commlayer. This module loads at start-up, without torch."""

from __future__ import annotations

import contextlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_aliases: list[_Aliases] = []


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call ``callback`` with a module as soon as it is imported, or now if it already is."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


def replace(old: Callable[..., Any], new: Callable[..., Any], *, within: tuple[str, ...]) -> None:
    """Replace a function in every loaded module that has imported it, and whose name starts with one of ``within``."""
    for module in [each for name, each in list(sys.modules.items()) if name.startswith(within)]:
        if getattr(module, "__dict__", {}).get(old.__name__) is old:
            setattr(module, old.__name__, new)


def alias(targets: Mapping[str, str], is_wanted: Callable[[], bool]) -> None:
    """Make the import of each name return its target module. The packages above the names need not be installed."""
    _aliases.append(finder := _Aliases(targets, is_wanted))
    sys.meta_path.insert(0, finder)


@contextlib.contextmanager
def unaliased() -> Iterator[None]:
    """Suspend the aliases, so that the block imports the real modules. Keep references: the aliases then return."""
    with contextlib.ExitStack() as stack:
        for finder in _aliases:
            stack.enter_context(finder.suspended())
        yield


class _Watcher:
    def __init__(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        self._name, self._callback, self._is_searching = name, callback, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            spec.loader = _Notifying(spec.loader, self._callback)
        return spec  # type: ignore[no-any-return]


class _Notifying:
    def __init__(self, loader: Any, callback: Callable[[ModuleType], object]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)


class _Aliases:
    def __init__(self, targets: Mapping[str, str], is_wanted: Callable[[], bool]) -> None:
        self._targets, self._is_wanted, self._is_suspended = targets, is_wanted, False
        self._packages = {name[: dot.start()] for name in targets for dot in re.finditer(r"\.", name)} - targets.keys()
        self._synthetic: set[str] = set()

    def find_spec(self, name: str, path: Any = None, *_: Any) -> ModuleSpec | None:
        if self._is_suspended or not (name in self._targets or name in self._packages) or not self._is_wanted():
            return None
        if name in self._packages:
            others = (finder for finder in sys.meta_path if not isinstance(finder, _Aliases | _Watcher))
            if any(finder.find_spec(name, path) for finder in others):
                return None
            self._synthetic.add(name)
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in self._targets:
            sys.modules[module.__name__] = importlib.import_module(self._targets[module.__name__])

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        if self._is_suspended or not self._is_wanted():
            yield
            return
        hidden, self._is_suspended = self._swap({}), True
        try:
            yield
        finally:
            self._is_suspended = False
            self._swap(hidden)

    def _swap(self, modules: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
        """Put ``modules`` into ``sys.modules`` under the aliased names, and return the modules that were there."""
        before = {name: sys.modules.pop(name) for name in {*self._targets, *self._synthetic} if name in sys.modules}
        sys.modules.update(modules)
        for package, _, child in (name.rpartition(".") for name in self._targets):
            # ``from package import child`` looks at the package's attributes first.
            if package in self._packages and package in sys.modules:
                vars(sys.modules[package]).pop(child, None)
        return before
