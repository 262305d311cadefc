"""Reports each use of a GPU that the port leaves.

The rest of the program moves to the rank's device, which may differ.
"""

from __future__ import annotations

import re

import libcst as cst

from commlayer.port import names, placements, syntax
from commlayer.port.finding import shown
from commlayer.port.kinds import Kind
from commlayer.port.rules.devices import DEVICE, ON_GPU, runs_on_gpu_only
from commlayer.port.rules.survey import Target
from commlayer.port.syntax import Node

_FINE_WITHOUT_GPU = re.compile(
    r"is_\w+|device(_count)?|manual_seed(_all)?|empty_cache|synchronize|(max_)?memory_(allocated|reserved)|amp|nvtx"
)
#: Calls in which "cuda" places no tensor.
_NO_PLACEMENT = re.compile(r".*(autocast|GradScaler|custom_[fb]wd)|print|startswith|find|(has|get)attr|replace|split")
_FIXED = f"every rank takes this same GPU. For a rank's own, write {DEVICE}."
_GPU_NAME = re.compile(r"cuda(:.*)?|torch\.cuda\.\w+Tensor")


def report(target: Target) -> None:
    #: Keep one piece of advice for each line: the first, which is the most specific.
    advice: dict[int, tuple[Node, str]] = {}
    for find in (_indices, _bare_uses, _cuda_calls):
        for node, text in find(target):
            if target.edits.is_kept(node):
                advice.setdefault(target.source.line(node), (node, text))
    for node, text in advice.values():
        target.edits.note(node, text)
    for statement, written in target.environ.assignments.items():
        is_first = target.source.scope[statement] is target.source.module and syntax.text(written.get(names.VISIBLE))
        if names.VISIBLE in written and not is_first and target.source in target.survey.ported:
            cure = "Set it before the script starts, or use the devices setting."
            target.edits.note(statement, f"{names.VISIBLE} has no effect once commlayer has looked for GPUs. {cure}")


def _indices(target: Target) -> list[tuple[Node, str]]:
    """Return advice for each remaining expression that is recognised as a GPU index."""
    project, source = target.project, target.source
    certain = [syntax.argument(call, "device", 0) for call in target.calls(*names.SET_DEVICE, "torch.cuda.device")]
    certain += [syntax.argument(call, "device", 0) for call in source.all(cst.Call) if syntax.method(call) == "cuda"]
    wrappers = target.calls(names.DDP, names.OUR_DDP)
    certain += [device for call in wrappers for device in placements.wrapped_devices(call)]
    possible = [arm for node in placements.device_arguments(project, source) for arm in syntax.arms(node)]
    for node, index in placements.device_constructions(project, source):
        is_name = placements.device_name(node) or (isinstance(node, cst.Call) and len(node.args) > 1)
        (certain if is_name else possible).append(index)
    found, indices = list[tuple[Node, str]](), set(certain)
    for given in (*filter(None, certain), *possible):
        kind, name = target.kind(given), syntax.last_name(given)
        is_tensors = name in ("device", "index") and not re.match(r"(self|args?|opts?)\.", syntax.code(given))
        parts = syntax.walk(given) if isinstance(given, cst.FormattedString | cst.BinaryOperation) else [given]
        is_index = any(target.kind(part) & Kind.OWN_GPU for part in parts)
        is_index |= bool(kind & Kind.OWN and re.search("gpu|rank|_id", name, re.IGNORECASE))
        is_index |= any(syntax.number(value) is not None for _, value in target.values.assigned(target.key(given)))
        if kind & Kind.MULTIPLE:
            text = "a rank seems to use several GPUs, which is left as it is. Set devices to each rank's first."
        elif syntax.number(given) is not None:
            text = _FIXED
        elif (is_tensors and isinstance(given, cst.Attribute)) or (target.is_own(given) and not kind & Kind.OWN_GPU):
            continue
        elif is_index or (given in indices and not syntax.is_name(given, "None")):
            text = (
                f"{shown(given)} stays, since it is not seen to be always this rank's GPU. commlayer.init() takes the "
                f"one that the devices setting gives. To follow that, and to run on the CPU, write {DEVICE}."
            )
        else:
            continue
        found.append((given, text))
    return found


def _bare_uses(target: Target) -> list[tuple[Node, str]]:
    """Return advice for each remaining ``.cuda()`` and each string that names a GPU."""
    source, found = target.source, list[tuple[Node, str]]()
    for attribute in source.all(cst.Attribute):
        call, name = source.parent[attribute], target.name(attribute)
        is_move = (isinstance(call, cst.Call) and not name.startswith("torch.")) or name.endswith("Tensor.cuda")
        if attribute.attr.value == "cuda" and is_move:
            found.append((call, f".cuda() stays on a GPU, wherever the rank runs. Write .to({DEVICE})."))
    strings: list[cst.SimpleString | cst.FormattedStringText]
    strings = [*source.all(cst.SimpleString), *source.all(cst.FormattedStringText)]
    for node in strings:
        word = syntax.text(node) or node.value
        if _GPU_NAME.fullmatch(word) and _may_place(target, node):
            advice = f'"{word}" stays a GPU, wherever the rank runs. Write {DEVICE}.'
            found.append((node, _FIXED if re.fullmatch(r"cuda:\d+", word) else advice))
    return found


def _may_place(target: Target, node: Node) -> bool:
    for outer in target.source.ancestors(node):
        if isinstance(outer, cst.Comparison | cst.Index) or getattr(outer, "key", None) is node:
            return False
        if isinstance(outer, cst.Arg) and syntax.is_name(outer.keyword, "choices", "help", "device_type"):
            return False
        if isinstance(outer, cst.Call):
            is_default = syntax.argument(outer, "default", 2) is node
            return is_default or not _NO_PLACEMENT.fullmatch(syntax.last_name(outer.func))
    return True


def _cuda_calls(target: Target) -> list[tuple[Node, str]]:
    """Return advice for the first use of each torch.cuda function that needs a GPU."""
    first: dict[str, Node] = {}
    for node in target.source.all(cst.Attribute):
        owner, _, name = target.name(node).rpartition(".")
        is_asserted = name == "is_available" and any(isinstance(n, cst.Assert) for n in target.source.ancestors(node))
        needs_gpu = owner == "torch.cuda" and (is_asserted or not _FINE_WITHOUT_GPU.fullmatch(name))
        if needs_gpu and not target.edits.is_gone(node) and not runs_on_gpu_only(target, node):
            first.setdefault(name, node)
    cure = f"To run on the CPU too, test {ON_GPU}."
    return [(use, f"torch.cuda.{name} needs a GPU here. {cure}") for name, use in first.items()]
