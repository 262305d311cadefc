"""Resolves names, through aliases and across the files of a project."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.source import Source, Variable, module_name
from commlayer.port.syntax import Function, Node

#: A library's dotted name, one of the project's modules or packages, a definition, or any other variable.
Meaning = str | Path | cst.FunctionDef | cst.ClassDef | Variable | None


class Project:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self._modules = {module_path(source.path): source for source in sources}
        self._places = {place for path in self._modules for place in (path, *path.parents)}
        self._by_name: dict[str, list[Path]] = collections.defaultdict(list)
        for place in self._places:
            self._by_name[place.name].append(place)
        self._meanings: dict[Variable, Meaning] = {}
        self._names: dict[Node, str] = {}
        self._calls: dict[Source, dict[str, list[cst.Call]]] = {}
        #: The file of each function and class.
        self.home: dict[Node, Source] = {
            node: source for source in sources for node in (*source.all(Function), *source.all(cst.ClassDef))
        }
        self.imports = {source: set(self._imported_files(source)) for source in sources}
        self.importers: dict[Source, set[Source]] = {source: set() for source in sources}
        for source, imported in self.imports.items():
            for other in imported - {source}:
                self.importers[other].add(source)
        #: For each file, the files that imports connect it with, in either direction. Attributes are matched by name
        #: there.
        self.program = self._programs()
        self._methods: dict[tuple[Source, str], list[Function]] = collections.defaultdict(list)
        for node, source in self.home.items():
            if isinstance(node, Function) and isinstance(source.scope[node], cst.ClassDef):
                self._methods[self.program[source][0], node.name.value].append(node)

    def name(self, source: Source, node: Node) -> str:
        """Return the canonical dotted name of a library's or a built-in object, and an empty string for others."""
        if node not in self._names:
            meaning = self.meaning(source, node)
            self._names[node] = meaning if isinstance(meaning, str) else ""
        return self._names[node]

    def calls(self, source: Source, *wanted: str) -> list[cst.Call]:
        return [call for name in wanted for call in self.library_calls(source).get(name, ())]

    def library_calls(self, source: Source) -> dict[str, list[cst.Call]]:
        if source not in self._calls:
            found = self._calls[source] = collections.defaultdict(list)
            for call in source.all(cst.Call):
                found[self.name(source, call.func)].append(call)
        return self._calls[source]

    def meaning(self, source: Source, node: Node) -> Meaning:
        if isinstance(node, cst.Attribute):
            return self._member(self.meaning(source, node.value), node.attr.value)
        return self._of_variable(source.variable[node]) if node in source.variable else None

    def callee(self, source: Source, func: Node) -> tuple[Function, bool] | None:
        """Return the project's function that a call runs, and whether it gets ``self`` before the arguments."""
        meaning = self.meaning(source, func)
        if isinstance(meaning, cst.ClassDef):
            return self._method(meaning, "__init__")
        if isinstance(meaning, Variable) and len(meaning.bindings) == 1:
            made = meaning.source.assigned(meaning.bindings[0])
            kind = self.meaning(meaning.source, made.func) if isinstance(made, cst.Call) else None
            return self._method(kind, "__call__") if isinstance(kind, cst.ClassDef) else None
        if isinstance(meaning, Function):
            return meaning, False
        if meaning is None and isinstance(func, cst.Attribute):
            candidates = self._methods.get((self.program[source][0], func.attr.value), [])
            if len(candidates) == 1 and func.attr.value not in ("to", "cuda"):
                static = any(syntax.is_name(each.decorator, "staticmethod") for each in candidates[0].decorators)
                return candidates[0], not static
        return None

    def _method(self, kind: cst.ClassDef, name: str) -> tuple[Function, bool] | None:
        method = self.home[kind].variables.get((kind, name))
        return (method.bindings[0], True) if method and isinstance(method.bindings[0], Function) else None

    def taken_from(self, source: Source) -> set[str]:
        """Return the names that other files may import or read from a module."""
        taken: set[str] = set()
        for other in self.importers[source]:
            for statement in other.all(cst.ImportFrom):
                module = self._module(other, len(statement.relative), module_name(statement))
                if isinstance(module, Path) and not isinstance(statement.names, cst.ImportStar):
                    taken.update(alias.evaluated_name for alias in statement.names)
                elif isinstance(module, Path):
                    taken.update(each.name for each in other.variables.values() if not each.bindings)
            owned = (node for node in other.all(cst.Attribute) if isinstance(self.meaning(other, node.value), Path))
            taken.update(node.attr.value for node in owned)
        return taken

    def origin(self, variable: Variable) -> Variable:
        """Return the variable of another file that this one imports, or else the variable itself."""
        meaning = self._of_variable(variable) if not variable.bindings or _import_of(variable) else None
        return meaning if isinstance(meaning, Variable) else variable

    def _of_variable(self, variable: Variable) -> Meaning:
        if variable not in self._meanings:
            self._meanings[variable] = None  # A placeholder stops the recursion in circular imports.
            self._meanings[variable] = self._follow(variable)
        return self._meanings[variable]

    def _follow(self, variable: Variable) -> Meaning:
        source, bindings = variable.source, variable.bindings
        if not bindings:
            return self._starred(source, variable.name, set()) or variable.name
        if alias := _import_of(variable):
            return self._dotted(source, *source.imported(alias))
        if isinstance(bindings[-1], Function | cst.ClassDef):
            return bindings[-1]
        value = source.assigned(bindings[0]) if len(bindings) == 1 else None
        aliased = None if value is None else self.meaning(source, value)
        is_library = isinstance(aliased, str) and aliased.partition(".")[0] in names.LIBRARIES
        return aliased if is_library or isinstance(aliased, Path | Function | cst.ClassDef) else variable

    def _starred(self, source: Source, name: str, seen: set[Source]) -> Meaning:
        seen.add(source)
        for statement in source.all(cst.ImportFrom):
            if isinstance(statement.names, cst.ImportStar):
                module = self._module(source, len(statement.relative), module_name(statement))
                if isinstance(module, Path) and (found := self._global(module, name, seen)):
                    return found
                if isinstance(module, str) and names.exports(module, name):
                    return names.canonical(f"{module}.{name}")
        return None

    def _global(self, module: Path, name: str, seen: set[Source]) -> Meaning:
        source = self._modules.get(module)
        if source is None or source in seen:
            return None
        variable = source.variables.get((source.module, name))
        return self._of_variable(variable) if variable and variable.bindings else self._starred(source, name, seen)

    def _member(self, owner: Meaning, name: str) -> Meaning:
        if isinstance(owner, str):
            return names.canonical(f"{owner}.{name}")
        if isinstance(owner, Path):
            return self._global(owner, name, set()) or self._submodule(owner, name)
        return None

    def _submodule(self, owner: Meaning, name: str) -> Meaning:
        if isinstance(owner, Path):
            return owner / name if owner / name in self._places else None
        return self._member(owner, name)

    def _dotted(self, source: Source, dots: int, name: str) -> Meaning:
        """Return what an import binds."""
        module, _, last = name.rpartition(".")
        if dots or module:
            return self._member(self._module(source, dots, module), last)
        return self._top_level(source, name)

    def _module(self, source: Source, dots: int, name: str) -> Meaning:
        """Resolve a module's name. As in Python, its parts are files and folders, whatever their package defines."""
        parts = name.split(".") if name else []
        meaning: Meaning
        if dots:
            folders = Path(os.path.realpath(source.path)).parents
            meaning = folders[min(dots, len(folders)) - 1]
        else:
            meaning = self._top_level(source, parts.pop(0))
        for part in parts:
            meaning = self._submodule(meaning, part)
        return meaning

    def _top_level(self, source: Source, name: str) -> Path | str:
        """Take the nearest module of that name beside or above the file, or else the project's only one."""
        if name in names.LIBRARIES:
            return name
        here = module_path(source.path)
        folders = Path(os.path.realpath(source.path)).parents
        near = (folder / name for folder in folders if folder / name in self._places and folder / name != here)
        others = [place for place in self._by_name.get(name, ()) if place != here]
        return next(near, others[0] if len(others) == 1 else name)

    def _imported_files(self, source: Source) -> Iterator[Source]:
        meanings = [self._module(source, len(each.relative), module_name(each)) for each in source.all(cst.ImportFrom)]
        for alias in source.all(cst.ImportAlias):
            if isinstance(source.parent[alias], cst.Import):
                meanings.append(self._module(source, 0, alias.evaluated_name))
            else:
                meanings.append(self._dotted(source, *source.imported(alias)))
        for meaning in meanings:
            if isinstance(meaning, Path) and meaning in self._modules:
                yield self._modules[meaning]

    def _programs(self) -> dict[Source, list[Source]]:
        neighbours = {source: imported | self.importers[source] for source, imported in self.imports.items()}
        programs: dict[Source, list[Source]] = {}
        for source in self.sources:
            if source not in programs:
                members = sorted(reachable([source], neighbours), key=lambda member: member.path)
                programs |= dict.fromkeys(members, members)
        return programs


def reachable(start: Iterable[Source], edges: dict[Source, set[Source]]) -> set[Source]:
    found, stack = set(), list(start)
    while stack:
        if (source := stack.pop()) not in found:
            found.add(source)
            stack.extend(edges[source])
    return found


def _import_of(variable: Variable) -> cst.ImportAlias | None:
    return next((binding for binding in variable.bindings if isinstance(binding, cst.ImportAlias)), None)


def module_path(file: Path) -> Path:
    path = Path(os.path.realpath(file))
    return path.parent if path.stem == "__init__" else path.with_suffix("")
