"""Simplifies the code around a test whose outcome is known."""

from __future__ import annotations

import libcst as cst

from commlayer.port import syntax
from commlayer.port.rules.survey import Target
from commlayer.port.syntax import Node


def fold(target: Target, node: Node, outcome: bool) -> None:
    edits, parent = target.edits, target.source.parent[node]
    if syntax.negated(parent) is node:
        fold(target, parent, not outcome)
    elif isinstance(parent, cst.If) and parent.test is node:
        edits.decide(parent, outcome)
    elif isinstance(parent, cst.IfExp) and parent.test is node:
        dropped = parent.orelse if outcome else parent.body
        edits.change(parent, lambda new: _in_place_of(new, new.body if outcome else new.orelse), [node, dropped])
    elif isinstance(parent, cst.BooleanOperation):
        decides = outcome == isinstance(parent.operator, cst.Or)
        if node is parent.right and decides and syntax.may_act(parent.left):
            edits.replace(node, str(outcome))
            edits.note(node, f"this is now always {outcome}, but what comes before it has to run. Simplify it by hand.")
        elif decides:
            fold(target, parent, outcome)
        elif node is parent.right and not _is_only_tested(target, parent):
            edits.replace(node, str(outcome))
        else:
            side = "right" if parent.left is node else "left"
            edits.change(parent, lambda new: _in_place_of(new, getattr(new, side)), [node])


def _is_only_tested(target: Target, node: Node) -> bool:
    """Whether all that counts is if a value is true."""
    parent = target.source.parent[node]
    if isinstance(parent, cst.BooleanOperation):
        return _is_only_tested(target, parent)
    return getattr(parent, "test", None) is node or syntax.negated(parent) is node


def _in_place_of(whole: cst.BaseExpression, part: cst.BaseExpression) -> cst.BaseExpression:
    return part.with_changes(lpar=whole.lpar, rpar=whole.rpar) if whole.lpar else part
