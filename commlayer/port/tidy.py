"""After the rules: adds the imports that the new code needs, and removes what only the old code used."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Hashable
from typing import Any

import libcst as cst

from commlayer.port import syntax
from commlayer.port.edits import Edits
from commlayer.port.project import Project
from commlayer.port.rewriting import rewritten
from commlayer.port.source import Source, Variable
from commlayer.port.syntax import Node

# Calls with no side effects, including queries to the scheduler.
_HARMLESS = re.compile(
    r"int|str|len|list|tuple|map|max|min|bool|os\.(getenv|environ\.get|path\.\w+)|socket\.get\w+|re\.\w+"
    r"|subprocess\.(getoutput|check_output)|commlayer\.(get_\w+|is_launched|device_count)|(datetime\.)+timedelta"
    r"|torch\.(device|(cuda|accelerator)\.(is_available|device_count|current_\w+)|distributed\.(get|is)_\w+)"
)
_TEXT_METHODS = frozenset({"split", "splitlines", "strip", "format", "decode", "replace", "lower", "join", "rstrip"})
_ADDRESS = re.compile(r"port|addr|host|node_?list|url", re.IGNORECASE)


def tidied(before: Source, module: cst.Module, used_elsewhere: Callable[[Variable], bool]) -> cst.Module:
    old = _by_place(before)
    source = Source(before.path, module)
    project, edits = Project([source]), Edits(source)
    # Remove only what the port has made unused. A variable that was never read is left alone.
    removable = {
        variable
        for place, variable in _by_place(source).items()
        if place in old and old[place].reads and not used_elsewhere(old[place])
    }
    # locals(), globals() and class attributes can read a variable without naming it.
    open_scopes = {source.scope[call] for call in project.calls(source, "locals", "vars") if not call.args}
    open_scopes |= {*source.all(cst.ClassDef), *[module] * bool(project.calls(source, "globals", "exec", "eval"))}
    removable -= {variable for variable in removable if variable.scope in open_scopes and not variable.is_import}
    exported = {syntax.text(node) for node in source.all(cst.SimpleString)}
    reads = {variable: len(variable.reads) for variable in removable}
    unused = [variable for variable in removable if not variable.reads]
    dead_aliases: set[Node] = set()
    while unused:
        variable = unused.pop()
        for binding in variable.bindings:
            if isinstance(binding, cst.ImportAlias) and variable.name not in exported:
                dead_aliases.add(binding)
            elif statement := _needless(project, source, binding, variable.name, edits):
                edits.remove(statement)
                for node in syntax.walk(statement.value):
                    if (read := source.variable.get(node)) in reads:
                        reads[read] -= 1
                        unused += [read] * (reads[read] == 0)
    _remove_imports(source, dead_aliases, edits)
    needed = [name for name in ("torch", "commlayer") if _needs_import(source, name, old)]
    return _with_imports(rewritten(edits), needed)


def _by_place(source: Source) -> dict[Hashable, Variable]:
    """Key each variable by its scope's path and its name, which are the same in the old and the new tree."""
    seen: collections.Counter[Hashable] = collections.Counter()
    places: dict[Node, Hashable] = {source.module: ()}
    scopes: list[cst.FunctionDef | cst.ClassDef] = [*source.all(cst.FunctionDef), *source.all(cst.ClassDef)]
    for scope in sorted(scopes, key=source.order.__getitem__):
        place = places.get(source.scope[scope]), scope.name.value
        seen[place] += 1
        places[scope] = place, seen[place]
    return {(places[scope], name): variable for (scope, name), variable in source.variables.items() if scope in places}


def _needless(project: Project, source: Source, target: Node, name: str, edits: Edits) -> cst.Assign | None:
    holder = source.parent[target]
    statement = source.parent[holder] if isinstance(holder, cst.AssignTarget) else None
    if not isinstance(statement, cst.Assign) or len(statement.targets) > 1 or edits.is_gone(statement):
        return None
    for call in syntax.walk(statement.value):
        if isinstance(call, cst.Call) and not _HARMLESS.fullmatch(project.name(source, call.func)):
            finds_address = _ADDRESS.search(name) and _ADDRESS.search(syntax.last_name(call.func))
            if not finds_address and syntax.method(call) not in _TEXT_METHODS:
                return None
    return statement


def _remove_imports(source: Source, dead: set[Node], edits: Edits) -> None:
    statements: set[Any] = {source.parent[alias] for alias in dead}
    for statement in statements:
        keep = [alias not in dead for alias in statement.names]
        if not any(keep):
            edits.remove(statement)
            continue

        def rebuild(updated: Any, keep: list[bool] = keep) -> Any:
            kept = [alias for alias, wanted in zip(updated.names, keep, strict=True) if wanted]
            return updated.with_changes(names=[*kept[:-1], kept[-1].with_changes(comma=updated.names[-1].comma)])

        edits.change(statement, rebuild)


def _needs_import(source: Source, name: str, old: dict[Hashable, Variable]) -> bool:
    variable = source.variables.get((source.module, name))
    was_unbound = ((), name) in old and not old[(), name].bindings  # As after a star import.
    return variable is not None and not variable.bindings and (name == "commlayer" or not was_unbound)


def _with_imports(module: cst.Module, needed: list[str]) -> cst.Module:
    """Add imports after those at the top of the module, or after its docstring."""
    body, place = list(module.body), 0
    for position, line in enumerate(body):
        first = line.body[0] if isinstance(line, cst.SimpleStatementLine) else None
        is_docstring = position == 0 and isinstance(getattr(first, "value", None), cst.BaseString)
        if isinstance(first, cst.Import | cst.ImportFrom) or (is_docstring and isinstance(first, cst.Expr)):
            place = position + 1
        elif isinstance(line, cst.FunctionDef | cst.ClassDef) or _mentions(line, needed):
            break
    return module.with_changes(
        body=[*body[:place], *(cst.parse_statement(f"import {name}") for name in needed), *body[place:]]
    )


def _mentions(node: Node, words: list[str]) -> bool:
    return any(isinstance(each, cst.Name) and each.value in words for each in syntax.walk(node))
