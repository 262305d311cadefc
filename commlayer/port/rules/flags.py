"""Ports a script's argparse flags. Every flag stays, so that old command lines keep working."""

from __future__ import annotations

import re

import libcst as cst

from commlayer.port import syntax
from commlayer.port.flags import Flag
from commlayer.port.kinds import Kind
from commlayer.port.rules.ranks import with_fallback
from commlayer.port.rules.survey import Target

_DASHED = "--local-rank"


def port(target: Target) -> None:
    program = target.program
    for flag in target.flags:
        if flag.is_local_rank:
            _port_local_rank(target, flag)
        elif flag.option("action") is not None:
            continue
        elif flag.may_name_backend and (program.backend_is_flag or re.search("nccl|gloo", syntax.code(flag.call))):
            unwanted = [flag.option(keyword) for keyword in ("default", "choices", "required")]
            target.edits.drop_arguments(flag.call, unwanted, ['action=commlayer.setting_flag("backend")'])
        elif flag.may_list_devices and program.devices_is_flag:
            _port_devices(target, flag)
    for node in target.source.all(cst.Comparison):
        _port_backend_test(target, node)


def _port_backend_test(target: Target, node: cst.Comparison) -> None:
    """Port a test of the backend flag. In a torch script, nccl means "on the GPU" and gloo means "on the CPU"."""
    parts = syntax.comparison(node)
    if parts is None or not target.kind(parts[0]) & Kind.BACKEND_FLAG:
        return
    words = {syntax.text(each) for each in syntax.elements(parts[2]) or [parts[2]]}
    holds = isinstance(parts[1], cst.Equal | cst.In)
    if words >= {"nccl", "gloo"}:
        target.edits.replace(node, str(holds))
    elif words & {"nccl", "gloo"}:
        device = "cuda" if "nccl" in words else "cpu"
        target.edits.replace(node, f'commlayer.get_device().type {"==" if holds else "!="} "{device}"')


def _port_local_rank(target: Target, flag: Flag) -> None:
    """Fix the flag's default, since only torch.distributed.launch passes it, and add the spelling ``--local-rank``."""
    default, required, added = flag.option("default"), flag.option("required"), []
    is_read = target.live_reads(target.values.attribute(target.source, flag.dest))
    if (is_read or required) and not target.kind(default) & Kind.LOCAL_RANK:
        code = with_fallback("get_local_rank", default or (None if required else cst.Name("None")))
        if default is None:
            added.append(f"default={code}")
        else:
            target.edits.replace(default, code)
    others = (other for each in target.program.targets for other in each.flags)
    is_taken = any(_DASHED in other.spellings and flag.spelling not in other.spellings for other in others)
    if _DASHED not in flag.spellings and not is_taken:
        added.append(syntax.code(flag.call.args[flag.spellings.index(flag.spelling)].value).replace("_", "-"))
    target.edits.drop_arguments(flag.call, [required], added)


def _port_devices(target: Target, flag: Flag) -> None:
    target.edits.drop_arguments(flag.call, [], ['action=commlayer.setting_flag("devices")'])
    default = flag.option("default")
    listed = [] if default is None else [int(digits) for digits in re.findall(r"\d+", syntax.code(default))]
    if listed != list(range(len(listed))):
        advice = f"{flag.spelling} now sets devices, but its default does not. To keep it, set devices = {listed}."
        target.edits.note(flag.call, advice)
