"""Checks for torch idioms that Bagua accepts but gets wrong, or that break under its wrappers."""

from __future__ import annotations

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.finding import Advice, shown
from commlayer.port.kinds import Kind
from commlayer.port.script import Script

#: The defaults of these arguments, by keyword and position. With any other value, Bagua's DDP returns torch's.
_DDP_DEFAULTS = {
    ("device_ids", 1): "None",
    ("output_device", 2): "None",
    ("dim", 3): "0",
    ("broadcast_buffers", 4): "True",
    ("check_reduction", 8): "False",
}


def missing_module(script: Script) -> Advice:
    source = script.source
    for node in source.all(cst.Attribute):
        if node.attr.value != "module" or source.is_target(node):
            continue
        if script.kind(node.value) & (Kind.WITH_BAGUA | Kind.WRAPPED) != Kind.WITH_BAGUA:
            continue
        parts = (part for test, _ in source.conditions(node) for part in syntax.walk(test))
        is_tested = any(syntax.is_name(part, "hasattr", "isinstance", "type") for part in parts)
        if not is_tested and not source.is_tried(node):
            cause = f"{shown(node.value)} has no .module, since with_bagua returns the model itself"
            yield node, f"{cause}. Use it as it is, or wrap it in {names.OUR_DDP}."


def torch_op(script: Script) -> Advice:
    for call in script.calls_into(names.BAGUA):
        for arg in call.args:
            if script.kind(arg.value) & Kind.TORCH_OP:
                cause = f"{shown(arg.value)} is torch's ReduceOp, whose numbers Bagua misreads"
                cure = "Pass bagua.ReduceOp, or call comm.all_reduce."
                yield call, f"{cause}: AVG multiplies, and MIN takes the maximum. {cure}"


def silent_fallback(script: Script) -> Advice:
    for call in script.calls(names.BAGUA_DDP):
        for (keyword, position), default in _DDP_DEFAULTS.items():
            value = syntax.argument(call, keyword, position)
            is_known = default == "None" or isinstance(value, cst.Integer) or syntax.is_name(value, "True", "False")
            if value is not None and is_known and syntax.code(value) != default:
                cause = f"with {keyword}, Bagua's DistributedDataParallel returns torch's, and Bagua does nothing"
                yield call, f"{cause}. Leave it out, or use {names.OUR_DDP}."
                break
