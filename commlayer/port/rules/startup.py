"""Ports a process group's set-up and tear-down, and ``spawn``."""

from __future__ import annotations

import re

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.kinds import Kind
from commlayer.port.survey import Target
from commlayer.port.syntax import Expression, Node

_OF_A_LAUNCHER = frozenset({*names.TORCHRUN, *names.ADDRESS, "GROUP_RANK", "NODE_RANK"})
#: This host, or a port.
_LOCAL = re.compile(r"localhost|127\..*|0\.0\.0\.0|::1|\d+")


def port(target: Target) -> None:
    edits, program = target.edits, target.program
    for call in target.calls(names.INIT):
        _port_init(target, call)
    for call in target.calls(f"{names.DIST}destroy_process_group"):
        if not call.args:
            edits.replace(call, "commlayer.current().close()")
    for call in target.calls(f"{names.DIST}new_group"):
        backend = syntax.argument(call, "backend")
        if syntax.text(backend) == "nccl" or target.kind(backend) & Kind.BACKEND_FLAG:
            edits.drop_arguments(call, [backend])
    for call in target.calls(f"{names.DIST}barrier"):
        edits.drop_arguments(call, [syntax.argument(call, "device_ids")])
    if program.numbers_itself:
        return
    for call in target.calls(*names.SPAWN):
        edits.replace(call.func, names.RUN_RANKS)
        options = (("join", 3), ("daemon", 4), ("start_method", 5))
        edits.drop_arguments(call, [syntax.argument(call, *option) for option in options])
    writes = target.environ_writes
    keeps_address = not program.spawns and any(_chooses_address(target, *write) for write in writes.items())
    for statement, written in writes.items():
        if written.keys() <= _OF_A_LAUNCHER and not (keeps_address and written.keys() & names.ADDRESS):
            edits.remove(statement)


def _chooses_address(target: Target, statement: Node, written: dict[str, Expression]) -> bool:
    """Whether a write names a meeting place that no launcher knows: another host, or one that is not a constant."""
    if any(target.environ.asks_for(test, present=holds) for test, holds in target.source.conditions(statement)):
        return False
    return not all(_LOCAL.fullmatch(syntax.text(written[name]) or "") for name in names.ADDRESS & written.keys())


def _port_init(target: Target, call: cst.Call) -> None:
    given = dict(zip(names.INIT_PARAMETERS, syntax.positional(call), strict=False))
    given |= {arg.keyword.value: arg.value for arg in call.args if arg.keyword}
    kept = [f"{name}={syntax.code(value)}" for name, value in given.items() if _is_needed(target, name, value)]
    kept += [f"**{syntax.code(arg.value)}" for arg in call.args if arg.star]
    target.edits.replace(call, f"commlayer.init({', '.join(kept)})")


def _is_needed(target: Target, name: str, value: Expression) -> bool:
    """Whether an argument of ``init_process_group`` says something that the launcher and the settings do not."""
    program, kind = target.program, target.kind(value)
    if name == "backend":
        choices = target.survey.choices(value)
        return not kind & Kind.BACKEND_FLAG and not all(_is_fixed_backend(target, each) for each in choices)
    if name not in ("rank", "world_size", "init_method"):
        return name == "timeout"
    if program.numbers_itself:
        return True
    if name == "init_method":
        codes = map(syntax.code, target.survey.choices(value))
        return not program.spawns and not all(re.search("env://|MASTER_ADDR", code) for code in codes)
    return not program.spawns and not kind & (Kind.ANY_RANK | Kind.WORLD_SIZE | Kind.GPU_COUNT)


def _is_fixed_backend(target: Target, node: Node) -> bool:
    name = target.called(node) or target.name(node)
    is_torchs = name.startswith((f"{names.DIST}Backend.", f"{names.DIST}get_default_backend_for_device"))
    return is_torchs or name == "None" or syntax.text(node) is not None
