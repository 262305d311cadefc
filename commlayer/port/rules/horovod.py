"""Horovod as one branch of a script that otherwise uses torch.distributed. The other branch now serves both."""

from __future__ import annotations

import re

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.kinds import Kind
from commlayer.port.rules.folding import fold
from commlayer.port.rules.survey import Target
from commlayer.port.syntax import Node

_SWITCH = re.compile(r"(?!(no|not|disable|without|skip)_)(\w*_)?(horovod|hvd)(_\w*)?", re.IGNORECASE)


def drop_branches(target: Target) -> None:
    if not (target.program.uses_horovod and target.program.uses_torch_init):
        return
    source = target.source
    for kind in (cst.Comparison, cst.Call, cst.Attribute, cst.Name):
        for node in source.all(kind):
            if (outcome := _without_horovod(target, node)) is not None:
                fold(target, node, outcome)
    for flag in target.flags:
        if _SWITCH.fullmatch(flag.dest):
            target.edits.note(
                flag.call, f'{flag.spelling} has no effect any more. Set backend = "horovod", and remove it.'
            )


def _without_horovod(target: Target, node: Node) -> bool | None:
    """Give the value of a test for Horovod in a run that does not use it, and None for other nodes."""
    if parts := syntax.comparison(node):
        words = [syntax.text(each) for each in syntax.elements(parts[2]) or (parts[0], parts[2])]
        is_missing = target.name(parts[0]).startswith("horovod") and syntax.is_name(parts[2], "None")
        named = [word for word in words if word is not None]
        if is_missing or (named and all(re.fullmatch("horovod|hvd|HOROVOD_[A-Z_]+", word) for word in named)):
            return isinstance(parts[1], cst.NotEqual | cst.NotIn | cst.Is)
        return None
    name = syntax.last_name(node.func if isinstance(node, cst.Call) else node)
    if isinstance(node, cst.Call) and name == "getattr":
        name = syntax.text(syntax.argument(node, "name", 1)) or ""
    return False if _SWITCH.fullmatch(name) and not target.kind(node) & Kind.BY_RANK else None


def port_calls(target: Target) -> None:
    """Port the set-up calls that are in no branch of their own."""
    source, edits = target.source, target.edits
    for name, getter in names.HOROVOD_GETTERS.items():
        for call in target.calls(name):
            edits.replace(call, f"commlayer.{getter}()")
    for call in target.calls(f"{names.HOROVOD}shutdown"):
        if source in target.survey.started or target.program.uses_horovod:
            edits.replace(call, "commlayer.current().close()")
    for call in target.live(target.calls(names.HOROVOD_INIT)):
        conditions = set(source.conditions(call))
        starts_anyway = any(
            source.scope[init] is source.scope[call] and set(source.conditions(init)) <= conditions
            for init in target.calls(names.INIT, names.OUR_INIT)
            if not any(isinstance(outer, cst.ExceptHandler) for outer in source.ancestors(init))
        )
        beside = _inner_block(target, call)
        if starts_anyway and not any(isinstance(each, cst.Return) for each in beside) and target.statement(call):
            edits.remove(source.parent[call])
        else:
            edits.replace(call, "commlayer.init()")


def _inner_block(target: Target, node: Node) -> list[Node]:
    """Give the statements of the block around a node, or none if that is a function's whole body."""
    block = target.source.block(node)
    return [] if target.source.parent.get(block) is target.source.scope[node] else syntax.statements(block)
