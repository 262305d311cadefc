"""Checks for torch idioms that Bagua accepts but gets wrong, or that break under its wrappers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.finding import Finding, found, shown
from commlayer.port.kinds import Kind
from commlayer.port.script import Script
from commlayer.port.syntax import Node

#: The defaults of these arguments, by keyword and position. With any other value, Bagua's DDP returns torch's.
_DDP_DEFAULTS = {
    ("device_ids", 1): "None",
    ("output_device", 2): "None",
    ("dim", 3): "0",
    ("broadcast_buffers", 4): "True",
    ("check_reduction", 8): "False",
}


def check(scripts: Sequence[Script]) -> Iterator[Finding]:
    for script in scripts:
        yield from _missing_module(script)
        yield from _torch_ops(script)
        yield from _silent_fallback(script)


def _missing_module(script: Script) -> Iterator[Finding]:
    source = script.source
    for node in source.all(cst.Attribute):
        if node.attr.value != "module" or source.is_target(node):
            continue
        kind = script.kind(node.value)
        if kind & Kind.WRAPPED or not (kind & Kind.WITH_BAGUA or _is_bare_model(script, node.value)):
            continue
        tried = any(isinstance(outer, cst.Try) and outer.handlers for outer in source.ancestors(node))
        tests = [test for test, _ in source.conditions(node)]
        asks = (
            _names_wrapper(test) if kind & Kind.WITH_BAGUA else _may_ask_for_wrapper(script, test) for test in tests
        )
        if not tried and not any(asks):
            cause = "with_bagua returns the model itself" if kind & Kind.WITH_BAGUA else "nothing wraps it"
            message = f"{shown(node.value)} has no .module, since {cause}. Use it as it is, or wrap it in"
            yield found(source, node, "CL104", f"{message} commlayer.nn.DistributedDataParallel.")


def _names_wrapper(test: Node) -> bool:
    return any(syntax.is_name(node, "hasattr", "isinstance", "type") for node in syntax.walk(test))


def _may_ask_for_wrapper(script: Script, test: Node) -> bool:
    """Return whether a test might check for a wrapper. Any test might, except one of the rank or of a step count."""
    if isinstance(test, cst.BooleanOperation):
        return _may_ask_for_wrapper(script, test.left) or _may_ask_for_wrapper(script, test.right)
    if script.kind(test) & Kind.RANK_TEST:
        return False
    return not isinstance(test, cst.Comparison) or bool(script.kind(test.left) & (Kind.WORLD_SIZE | Kind.BY_RANK))


def _is_bare_model(script: Script, node: Node) -> bool:
    """Whether a variable only ever holds one of torch's layers, or a plain module defined in the project."""
    variable = script.source.variable.get(node)
    values = [script.source.assigned(binding) for binding in variable.bindings] if variable else []
    made = False
    for value in values:
        while inner := syntax.receiver(value, "to", "cuda", "train", "float"):
            value = inner
        if isinstance(value, cst.Call) and _has_no_module(script, value.func):
            made = True
        elif value is None or script.source.variable.get(value) is not variable:
            return False
    return made


def _has_no_module(script: Script, kind: Node) -> bool:
    meaning = script.project.meaning(script.source, kind)
    if not isinstance(meaning, cst.ClassDef):
        return meaning in ("torch.nn.Sequential", "torch.nn.Linear")
    bases = [script.project.name(script.project.home[meaning], base.value) for base in meaning.bases]
    words = (syntax.last_name(node) or syntax.text(node) for node in syntax.walk(meaning))
    return bases == ["torch.nn.Module"] and {"module", "__getattr__"}.isdisjoint(words)


def _torch_ops(script: Script) -> Iterator[Finding]:
    for call in script.calls_into(names.BAGUA):
        for arg in call.args:
            if script.kind(arg.value) & Kind.TORCH_OP:
                yield found(
                    script.source,
                    call,
                    "CL109",
                    f"{shown(arg.value)} is torch's ReduceOp, whose numbers Bagua misreads: AVG multiplies, and MIN "
                    "takes the maximum. Pass bagua.ReduceOp, or call comm.all_reduce.",
                )


def _silent_fallback(script: Script) -> Iterator[Finding]:
    for call in script.calls(names.BAGUA_DDP):
        for (keyword, position), default in _DDP_DEFAULTS.items():
            value = syntax.argument(call, keyword, position)
            is_known = default == "None" or isinstance(value, cst.Integer) or syntax.is_name(value, "True", "False")
            if value is not None and is_known and syntax.code(value) != default:
                yield found(
                    script.source,
                    call,
                    "CL110",
                    f"with {keyword}, Bagua's DistributedDataParallel returns torch's, and Bagua does nothing. "
                    "Leave it out, or use commlayer.nn.DistributedDataParallel.",
                )
                break
