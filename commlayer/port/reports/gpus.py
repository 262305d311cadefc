"""Reports each use of a GPU that the port leaves, since the rest of the program moves to the rank's device."""

from __future__ import annotations

import re

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.finding import Advice, shown
from commlayer.port.kinds import Kind
from commlayer.port.names import DEVICE, ON_GPU
from commlayer.port.survey import Target
from commlayer.port.syntax import Node

_FINE_WITHOUT_GPU = re.compile(r"is_init.*|device_count|manual_seed.*|empty_cache|.*memory_(allocated|reserved)|amp")
#: The keys of a GradScaler's state, which is empty on the CPU.
_SCALER_STATE = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")
#: Calls in which "cuda" places no tensor.
_NO_PLACEMENT = re.compile(r".*(autocast|GradScaler|custom_[fb]wd)|print|startswith|find|(has|get)attr|replace|split")
_DEVICE_KEYWORDS = ("device", "device_id", "device_ids", "output_device")
_FIXED = f"every rank takes this same GPU. For a rank's own, write {DEVICE}."
_GPU_NAME = re.compile(r"cuda(:.*)?|torch\.cuda\.\w+Tensor")


def report(target: Target) -> Advice:
    """Yield one piece of advice for each line: the first, which is the most specific."""
    source, lines = target.source, set()
    if source not in target.survey.distributed and source not in target.survey.suspected:
        return
    cause = "" if source in target.survey.distributed else " The file stays, since no rank is seen to import it."
    for find in (_indices, _bare_uses, _cuda_calls, _scaler_state):
        for node, advice in find(target):
            if source.line(node) not in lines:
                lines.add(source.line(node))
                yield node, advice + cause


def _indices(target: Target) -> Advice:
    """Yield advice for each remaining expression that is recognised as a GPU index."""
    calls = (*target.calls(*names.SET_DEVICE, "torch.cuda.device"), *target.method_calls("cuda"))
    certain: list[Node | None] = [syntax.argument(call, "device", 0) for call in calls]
    certain += target.wrapped_devices(names.DDP, names.OUR_DDP)
    possible = [arm for node in target.device_arguments() for arm in syntax.arms(node)] + _passed_on(target)
    for node, index in target.device_constructions().items():
        is_name = syntax.device_name(node) or (isinstance(node, cst.Call) and len(node.args) > 1)
        if not _is_key(target, node):
            (certain if is_name else possible).append(index)
    indices = set(certain)
    for given in (*filter(None, certain), *possible):
        kind, name = target.kind(given), syntax.last_name(given)
        is_tensors = name in ("device", "index") and not re.match(r"(self|args?|opts?)\.", syntax.code(given))
        parts = syntax.walk(given) if isinstance(given, cst.FormattedString | cst.BinaryOperation) else [given]
        is_index = any(target.kind(part) & Kind.OWN_GPU for part in parts)
        is_index |= bool(kind & Kind.OWN and re.search("gpu|rank|_id", name, re.IGNORECASE))
        is_index |= any(syntax.number(value) is not None for value in target.values.held_by(given))
        if syntax.number(given) is not None:
            yield given, _FIXED
        elif (is_tensors and isinstance(given, cst.Attribute)) or (target.is_own(given) and not kind & Kind.OWN_GPU):
            continue
        elif is_index or (given in indices and not syntax.is_name(given, "None")):
            cause = f"{shown(given)} stays, since it is not seen to be always this rank's GPU"
            cure = f"To follow that, and to run on the CPU, write {DEVICE}."
            yield given, f"{cause}. commlayer.init() takes the one that the devices setting gives. {cure}"


def _passed_on(target: Target) -> list[Node]:
    """Return the ranks that go into a library's call or into a dict under the name of a device."""
    source = target.source
    given = [item.value for item in source.all(cst.DictElement) if syntax.text(item.key) in _DEVICE_KEYWORDS]
    for call in source.all(cst.Call):
        if target.project.callee(call.func) is None:
            given += [arg.value for arg in call.args if syntax.is_name(arg.keyword, *_DEVICE_KEYWORDS)]
    parts = (part for value in given for arm in syntax.arms(value) for part in (arm, *(syntax.elements(arm) or ())))
    return [part for part in parts if target.kind(part) & Kind.OWN_GPU]


def _bare_uses(target: Target) -> Advice:
    """Yield advice for each remaining ``.cuda()`` and each string that names a GPU."""
    source = target.source
    for attribute in source.all(cst.Attribute):
        call, name = source.parent[attribute], target.name(attribute)
        is_move = (isinstance(call, cst.Call) and not name.startswith("torch.")) or name.endswith("Tensor.cuda")
        if attribute.attr.value == "cuda" and is_move:
            yield call, f".cuda() stays on a GPU, wherever the rank runs. Write .to({DEVICE})."
    for node in source.all_of(cst.SimpleString, cst.FormattedStringText):
        word = syntax.text(node) or node.value
        if _GPU_NAME.fullmatch(word) and _may_place(target, node):
            advice = f'"{word}" stays a GPU, wherever the rank runs. Write {DEVICE}, in code that the ranks run.'
            yield node, _FIXED if re.fullmatch(r"cuda:\d+", word) else advice


def _is_key(target: Target, node: Node) -> bool:
    """Whether a node is a dict's key. In a map_location, that names the GPU on which a tensor was saved."""
    return getattr(target.source.parent.get(node), "key", None) is node


def _may_place(target: Target, node: Node) -> bool:
    for outer in (node, *target.source.ancestors(node)):
        if isinstance(outer, cst.Comparison | cst.Index) or _is_key(target, outer):
            return False
        if isinstance(outer, cst.Arg) and syntax.is_name(outer.keyword, "choices", "help", "device_type"):
            return False
        if isinstance(outer, cst.Call):
            is_default = syntax.argument(outer, "default", 2) is node
            return is_default or not _NO_PLACEMENT.fullmatch(syntax.last_name(outer.func))
    return True


def _cuda_calls(target: Target) -> Advice:
    for node in target.source.all_of(cst.Attribute, cst.Name):
        if _needs_gpu(target, node) and not target.runs_on_gpu_only(node):
            name = target.name(node) or syntax.last_name(node)
            yield node, f"{name} needs a GPU here. To run on the CPU too, test {ON_GPU}."


def _needs_gpu(target: Target, node: Node) -> bool:
    (owner, _, name), parent = target.name(node).rpartition("."), target.source.parent[node]
    if owner not in ("torch.cuda", "torch.accelerator"):
        return syntax.receiver(parent, "pin_memory") is not None
    if name == "device" and isinstance(parent, cst.Call):  # The CPU's index is None, and the context then does nothing.
        return syntax.last_name(syntax.argument(parent, "device", 0)) != "index"
    if name == "is_available":
        return target.source.enclosing(node, cst.Assert) is not None
    return not _FINE_WITHOUT_GPU.fullmatch(name)


def _scaler_state(target: Target) -> Advice:
    for node in target.source.all(cst.Subscript):
        if syntax.last_name(node) in _SCALER_STATE and not target.runs_on_gpu_only(node):
            values = [node.value, *target.values.held_by(node.value)]
            if any(syntax.receiver(value, "state_dict") for value in values):
                yield node, "a GradScaler turns itself off on the CPU, and its state is then empty. Use get_scale()."
