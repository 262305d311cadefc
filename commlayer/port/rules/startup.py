"""Ports a process group's set-up and tear-down, and ``spawn``."""

from __future__ import annotations

import re

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.kinds import Kind
from commlayer.port.survey import Target
from commlayer.port.syntax import Expression

_OF_A_LAUNCHER = frozenset({*names.TORCHRUN, *names.ADDRESS, "GROUP_RANK", "NODE_RANK"})
_THIS_HOST = re.compile(r"localhost|127\..*|0\.0\.0\.0|::1")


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
    for statement, written in target.environ.assignments.items():
        if written.keys() <= _OF_A_LAUNCHER and (program.spawns or not _chooses_address(target, written)):
            edits.remove(statement)


def _chooses_address(target: Target, written: dict[str, Expression]) -> bool:
    """Whether a write takes the meeting place from a flag or names another host, which no launcher would know."""
    host = syntax.text(written.get("MASTER_ADDR"))
    parts = (part for name in names.ADDRESS & written.keys() for part in syntax.walk(written[name]))
    return bool(host and not _THIS_HOST.fullmatch(host)) or any(target.kind(part) & Kind.OWN for part in parts)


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
        return not kind & Kind.BACKEND_FLAG and not all(_is_fixed_backend(*each) for each in target.choices(value))
    if name not in ("rank", "world_size", "init_method"):
        return name == "timeout"
    if program.numbers_itself:
        return True
    if name == "init_method":
        codes = (syntax.code(node) for _, node in target.choices(value))
        return not program.spawns and not all(re.search("env://|MASTER_ADDR", code) for code in codes)
    return not program.spawns and not kind & (Kind.ANY_RANK | Kind.WORLD_SIZE | Kind.GPU_COUNT)


def _is_fixed_backend(target: Target, node: syntax.Node) -> bool:
    name = target.name(node.func if isinstance(node, cst.Call) else node)
    is_torchs = name.startswith((f"{names.DIST}Backend.", f"{names.DIST}get_default_backend_for_device"))
    return is_torchs or name == "None" or syntax.text(node) is not None
