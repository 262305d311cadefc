"""Ports Horovod's import to ``commlayer.horovod``. The script's calls stay."""

from __future__ import annotations

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.survey import Target

_MODULES = frozenset({names.HOROVOD.rstrip("."), *(names.HOROVOD + module for module in names.HOROVOD_MODULES)})


def port(target: Target) -> None:
    for plain in target.source.all(cst.Import):
        for alias in plain.names:
            if alias.asname and alias.evaluated_name in _MODULES:
                target.edits.replace(alias.name, names.OUR_HOROVOD)
    for statement in target.source.all(cst.ImportFrom):
        if statement.module is None or statement.relative:
            continue
        module, aliases = syntax.module_name(statement), syntax.aliases(statement)
        takes_module = any(f"{module}.{alias.evaluated_name}" in _MODULES for alias in aliases)
        if takes_module and len(aliases) == 1:
            _import_whole(target, statement, aliases[0].evaluated_alias or aliases[0].evaluated_name)
        elif not takes_module and module in _MODULES:
            target.edits.replace(statement.module, names.OUR_HOROVOD)


def _import_whole(target: Target, statement: cst.ImportFrom, name: str) -> None:
    new = syntax.statements(cst.parse_module(f"import {names.OUR_HOROVOD} as {name}"))[0]
    target.edits.change(statement, lambda old: new.with_changes(semicolon=old.semicolon))
