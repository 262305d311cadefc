"""Checks for torch idioms that Bagua accepts but gets wrong, or that break under its wrappers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.finding import Finding, found, shown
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
        if script.kind(node.value) & (Kind.WITH_BAGUA | Kind.WRAPPED) != Kind.WITH_BAGUA:
            continue
        tried = any(isinstance(outer, cst.Try) and outer.handlers for outer in source.ancestors(node))
        tested = (part for test, _ in source.conditions(node) for part in syntax.walk(test))
        if not tried and not any(syntax.is_name(part, "hasattr", "isinstance", "type") for part in tested):
            cause = f"{shown(node.value)} has no .module, since with_bagua returns the model itself"
            yield found(source, node, "CL104", f"{cause}. Use it as it is, or wrap it in {names.OUR_DDP}.")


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
