"""After the rules: imports commlayer for the new code, and removes the imports that only the old code used."""

from __future__ import annotations

from typing import Any

import libcst as cst

from commlayer.port import syntax
from commlayer.port.edits import Edits
from commlayer.port.rewriting import rewritten
from commlayer.port.source import Source
from commlayer.port.syntax import Node


def tidied(before: Source, module: cst.Module, used_elsewhere: set[str]) -> cst.Module:
    """Tidy ``module``, the port of ``before``. ``used_elsewhere`` are the names that other files take from it."""
    source = Source(before.path, module)
    edits, variables = Edits(source), source.variables.values()
    # A name in a string may be exported, as by __all__, or be part of an annotation.
    used = {*used_elsewhere, *map(syntax.text, source.all(cst.SimpleString)), *(v.name for v in variables if v.reads)}
    unused = {variable.name for variable in before.variables.values() if variable.reads} - used
    dead = {alias for alias in source.all(cst.ImportAlias) if source.variable[alias].name in unused}
    for statement in {source.parent[alias] for alias in dead}:
        _remove_aliases(edits, statement, dead)
    ours = source.variables.get((module, "commlayer"))
    return _with_import(rewritten(edits)) if ours and not ours.bindings else rewritten(edits)


def _remove_aliases(edits: Edits, statement: Any, dead: set[cst.ImportAlias]) -> None:
    if kept := [alias for alias in statement.names if alias not in dead]:
        kept[-1] = kept[-1].with_changes(comma=statement.names[-1].comma)
        edits.change(statement, lambda updated: updated.with_changes(names=kept))
    else:
        edits.remove(statement)


def _with_import(module: cst.Module) -> cst.Module:
    """Import commlayer after the imports at the top of the module, or after its docstring."""
    place = 0
    for position, line in enumerate(module.body):
        first = line.body[0] if isinstance(line, cst.SimpleStatementLine) else None
        is_docstring = position == 0 and isinstance(first, cst.Expr) and isinstance(first.value, cst.BaseString)
        if isinstance(line, cst.FunctionDef | cst.ClassDef) or _mentions_commlayer(line):
            break
        if is_docstring or isinstance(first, cst.Import | cst.ImportFrom):
            place = position + 1
    ours = cst.parse_statement("import commlayer")
    return module.with_changes(body=[*module.body[:place], ours, *module.body[place:]])


def _mentions_commlayer(node: Node) -> bool:
    return any(syntax.is_name(each, "commlayer") for each in syntax.walk(node))
