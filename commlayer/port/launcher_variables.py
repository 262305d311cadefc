"""Reports the launcher variables that a ported file still depends on.

This looks at the ported text, from which the code that only served the old set-up has been removed.
"""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.environ import Environ
from commlayer.port.source import Source
from commlayer.port.syntax import Node


def variables_left(source: Source, environ: Environ) -> Iterator[tuple[Node, str]]:
    for node, read in environ.reads.items():
        guarded = any(names.FOREIGN.search(syntax.code(test)) for test, _ in source.conditions(node))
        if (names.FOREIGN.fullmatch(read.variable) or read.variable in names.ADDRESS) and not (
            read.optional or guarded
        ):
            yield node, _not_always_set(read.variable)
    for string in source.all(cst.SimpleString):
        variable, parent = syntax.text(string) or "", source.parent[string]
        branch = source.parent[parent]
        if variable in names.ADDRESS and isinstance(branch, cst.If | cst.Assert) and _may_raise(branch):
            yield string, _not_always_set(variable)
        is_written = any(outer in environ.assignments for outer in source.ancestors(string))
        if variable in names.GETTER_FOR and not is_written and not isinstance(parent, cst.Comparison):
            yield (
                string,
                f"{variable} is one launcher's only. Use commlayer.{names.GETTER_FOR[variable]}() in its place.",
            )


def _may_raise(statement: Node) -> bool:
    return any(isinstance(node, cst.Raise | cst.Assert) for node in syntax.walk(statement))


def _not_always_set(variable: str) -> str:
    return f"not every launcher sets {variable}. init() needs none of this: remove it, or give a default."
