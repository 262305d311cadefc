"""Resolves names, through aliases and across the files of a project."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.source import Source, Variable
from commlayer.port.syntax import Function, Node, reachable

#: A library's dotted name, one of the project's modules or packages, a definition, or any other variable.
Meaning = str | Path | cst.FunctionDef | cst.ClassDef | Variable | None


class Project:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self._modules = {module_path(source.path): source for source in sources}
        self._folders = {source: source.path.resolve().parents for source in sources}
        self._places = {place for path in self._modules for place in (path, *path.parents)}
        self._by_name: dict[str, list[Path]] = collections.defaultdict(list)
        for place in self._places:
            self._by_name[place.name].append(place)
        self._meanings: dict[Variable, Meaning] = {}
        #: The file that each node is in. `values` adds the expressions that a statement only implies.
        self.home = {node: source for source in sources for node in source.order}
        self._imports = {source: set(self._imported_files(source)) for source in sources}
        self.importers: dict[Source, set[Source]] = {source: set() for source in sources}
        for source, imported in self._imports.items():
            for other in imported - {source}:
                self.importers[other].add(source)
        #: A program is a set of files that imports connect, in either direction. One of its files stands for it.
        self.program: dict[Source, Source] = {}
        for source in sources:
            if source not in self.program:
                members = reachable([source], lambda each: self._imports[each] | self.importers[each])
                self.program |= dict.fromkeys(members, source)
        self._names: dict[Node, str] = {}
        self._methods: dict[tuple[Source, str], list[Function]] = collections.defaultdict(list)
        #: Each file's calls, by the `name` of what they call.
        self.calls_in: dict[Source, dict[str, list[cst.Call]]] = {source: {} for source in sources}
        for source in sources:
            self._index(source)

    def _index(self, source: Source) -> None:
        for node in source.all_of(cst.Name, cst.Attribute, cst.ImportAlias):
            if isinstance(meaning := self.meaning(node), str):
                self._names[node] = meaning
        for call in source.all(cst.Call):
            self.calls_in[source].setdefault(self.name(call.func), []).append(call)
        for function in source.all(Function):
            if isinstance(source.scope[function], cst.ClassDef):
                self._methods[self.program[source], function.name.value].append(function)

    def name(self, node: Node) -> str:
        """Return the canonical dotted name of a library's or a built-in object, and an empty string for others."""
        return self._names.get(node, "")

    def called(self, node: Node | None) -> str:
        """Return the `name` of what a node calls, and an empty string if it is no call."""
        return self.name(node.func) if isinstance(node, cst.Call) else ""

    def calls(self, *wanted: str) -> list[cst.Call]:
        return [call for calls in self.calls_in.values() for name in wanted for call in calls.get(name, ())]

    def scope(self, node: Node) -> Node:
        return self.home[node].scope[node]

    def variable(self, node: Node) -> Variable | None:
        return self.home[node].variable.get(node)

    def meaning(self, node: Node) -> Meaning:
        if isinstance(node, cst.Attribute):
            return self._member(self.meaning(node.value), node.attr.value)
        return self._of_variable(variable) if (variable := self.variable(node)) else None

    def callee(self, func: Node) -> tuple[Function, int] | None:
        """Return the project's function that a call runs, and how many parameters, such as ``self``, are bound."""
        meaning = self.meaning(func)
        if isinstance(meaning, cst.ClassDef):
            return self._method(meaning, "__init__")
        if isinstance(meaning, Variable) and len(meaning.bindings) == 1:
            made = meaning.source.assigned(meaning.bindings[0])
            kind = self.meaning(made.func) if isinstance(made, cst.Call) else None
            return self._method(kind, "__call__") if isinstance(kind, cst.ClassDef) else None
        if isinstance(meaning, Function):
            return meaning, 0
        if meaning is None and isinstance(func, cst.Attribute):
            candidates = self._methods.get((self.program[self.home[func]], func.attr.value), [])
            if len(candidates) == 1 and func.attr.value not in ("to", "cuda"):
                static = any(syntax.is_name(each.decorator, "staticmethod") for each in candidates[0].decorators)
                return candidates[0], 0 if static else 1
        return None

    def _method(self, kind: cst.ClassDef, name: str) -> tuple[Function, int] | None:
        method = self.home[kind].variables.get((kind, name))
        return (method.bindings[0], 1) if method and isinstance(method.bindings[0], Function) else None

    def with_imports(self, sources: Iterable[Source]) -> set[Source]:
        return set(reachable(sources, self._imports.__getitem__))

    def running_with(self, sources: Iterable[Source]) -> set[Source]:
        """Return the files that may be loaded in one process with any of these."""
        return self.with_imports(reachable(sources, self.importers.__getitem__))

    def taken_from(self, source: Source) -> set[str]:
        """Return the names that other files may import or read from a module."""
        taken: set[str] = set()
        for other in self.importers[source]:
            for statement in other.all(cst.ImportFrom):
                if isinstance(self._module_of(statement), Path):
                    unbound = (each.name for each in other.variables.values() if not each.bindings)
                    taken.update([alias.evaluated_name for alias in syntax.aliases(statement)] or unbound)
            owned = (node for node in other.all(cst.Attribute) if isinstance(self.meaning(node.value), Path))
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
            return self._imported(alias)
        if isinstance(bindings[-1], Function | cst.ClassDef):
            return bindings[-1]
        value = source.assigned(bindings[0]) if len(bindings) == 1 else None
        aliased = None if value is None else self.meaning(value)
        is_library = isinstance(aliased, str) and aliased.partition(".")[0] in names.LIBRARIES
        return aliased if is_library or isinstance(aliased, Path | Function | cst.ClassDef) else variable

    def _starred(self, source: Source, name: str, seen: set[Source]) -> Meaning:
        seen.add(source)
        for statement in source.all(cst.ImportFrom):
            if isinstance(statement.names, cst.ImportStar):
                module = self._module_of(statement)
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

    def _imported(self, alias: cst.ImportAlias) -> Meaning:
        """Return what an import binds."""
        source, name = self.home[alias], alias.evaluated_name
        if isinstance(statement := source.parent[alias], cst.ImportFrom):
            return self._member(self._module_of(statement), name)
        module, _, last = name.rpartition(".")
        if module and alias.asname:
            return self._member(self._module(source, 0, module), last)
        return self._top_level(source, name.partition(".")[0])

    def _module_of(self, statement: cst.ImportFrom) -> Meaning:
        return self._module(self.home[statement], len(statement.relative), syntax.module_name(statement))

    def _module(self, source: Source, dots: int, name: str) -> Meaning:
        """Resolve a module's name. As in Python, its parts are files and folders, whatever their package defines."""
        parts = name.split(".") if name else []
        folders = self._folders[source]
        meaning: Meaning = folders[min(dots, len(folders)) - 1] if dots else self._top_level(source, parts.pop(0))
        for part in parts:
            meaning = self._submodule(meaning, part)
        return meaning

    def _top_level(self, source: Source, name: str) -> Path | str:
        """Take the nearest module of that name beside or above the file, or else the project's only one."""
        if name in names.LIBRARIES:
            return name
        here = module_path(source.path)
        others = [place for place in self._by_name.get(name, ()) if place != here]
        near = (folder / name for folder in self._folders[source] if folder / name in others)
        return next(near, others[0] if len(others) == 1 else name)

    def _imported_files(self, source: Source) -> Iterator[Source]:
        meanings = [self._module_of(statement) for statement in source.all(cst.ImportFrom)]
        for alias in source.all(cst.ImportAlias):
            is_plain = isinstance(source.parent[alias], cst.Import)
            meanings.append(self._module(source, 0, alias.evaluated_name) if is_plain else self._imported(alias))
        return (self._modules[each] for each in meanings if isinstance(each, Path) and each in self._modules)


def _import_of(variable: Variable) -> cst.ImportAlias | None:
    return next((binding for binding in variable.bindings if isinstance(binding, cst.ImportAlias)), None)


def module_path(file: Path) -> Path:
    path = file.resolve()
    return path.parent if path.stem == "__init__" else path.with_suffix("")
