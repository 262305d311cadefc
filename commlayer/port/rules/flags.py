"""Ports a script's argparse flags. Every flag stays, so that old command lines keep working."""

from __future__ import annotations

import re

import libcst as cst

from commlayer.port import syntax
from commlayer.port.flags import Flag
from commlayer.port.kinds import Kind
from commlayer.port.rules.ranks import with_fallback
from commlayer.port.survey import Target

_DASHED = "--local-rank"


def port(target: Target) -> None:
    for flag in target.flags:
        if flag.is_local_rank:
            _port_local_rank(target, flag)
        elif flag.may_name_backend and flag.option("action") is None and _chooses_backend(target, flag):
            unwanted = [flag.option(keyword) for keyword in ("default", "choices", "required")]
            target.edits.drop_arguments(flag.call, unwanted, ['action=commlayer.setting_flag("backend")'])


def _chooses_backend(target: Target, flag: Flag) -> bool:
    return target.program.backend_is_flag or bool(re.search("nccl|gloo", syntax.code(flag.call)))


def _port_local_rank(target: Target, flag: Flag) -> None:
    """Fix the flag's default, since only torch.distributed.launch passes it, and add the spelling ``--local-rank``."""
    default, required, added = flag.option("default"), flag.option("required"), []
    is_read = target.values.reads(target.values.attribute(flag.call, flag.dest))
    if (is_read or required) and not target.kind(default) & Kind.LOCAL_RANK:
        code = with_fallback("get_local_rank", default or (None if required else cst.Name("None")))
        if default is None:
            added.append(f"default={code}")
        else:
            target.edits.replace(default, code)
    others = target.program.flags
    is_taken = any(_DASHED in other.spellings and flag.spelling not in other.spellings for other in others)
    if _DASHED not in flag.spellings and not is_taken:
        added.append(syntax.code(flag.call.args[flag.spellings.index(flag.spelling)].value).replace("_", "-"))
    target.edits.drop_arguments(flag.call, [required], added)
