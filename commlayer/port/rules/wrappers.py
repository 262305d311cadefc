"""Ports DistributedDataParallel and SyncBatchNorm. A class stays torch's if a type test would notice the change."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.kinds import Kind
from commlayer.port.placements import wrapped_devices
from commlayer.port.rules.devices import DEVICE, ON_GPU
from commlayer.port.rules.survey import Target
from commlayer.port.syntax import Node

_OUR_NORM = "commlayer.nn.SyncBatchNorm"
_WORLD = "process_group=torch.distributed.group.WORLD"
#: How many of DDP's parameters always come before process_group. Newer versions of torch have one more.
_BEFORE_GROUP = 5


def port(targets: Sequence[Target], project: Sequence[Target]) -> None:
    """Port the wrappers. Type tests are sought in the whole ``project``, since models are often loaded by name."""
    norm_test = _first(project, names.SYNC_BATCH_NORM, _may_be_tested)
    ddp_test = _first(project, names.DDP, _is_compared)
    for target in project:
        for node in target.references(names.SYNC_BATCH_NORM):
            if target.source in target.survey.distributed and not _is_alias(target, node):
                _port_norm(target, node, norm_test)
    for target in targets:
        for node in target.references(names.DDP):
            if isinstance(call := target.source.parent[node], cst.Call):
                _port_call(target, call, ddp_test)
            elif not ddp_test and _may_be_called(target, node):
                target.edits.replace(node, names.OUR_DDP)
        _port_listed_devices(target, is_ours=not ddp_test)


def _first(project: Sequence[Target], name: str, wanted: Callable[[Target, Node], bool]) -> str | None:
    """Return the file of the first use of a class that ``wanted`` accepts."""
    return next(
        (str(each.source.path) for each in project for node in each.references(name) if wanted(each, node)), None
    )


def _is_alias(target: Target, node: Node) -> bool:
    """Whether a reference only defines an alias. The alias's uses count as references themselves."""
    parent = target.source.parent[node]
    return isinstance(parent, cst.Assign) and bool(target.name(parent.targets[0].target))


def _may_be_tested(target: Target, node: Node) -> bool:
    """Whether a use may be a type test, which would fail: commlayer's SyncBatchNorm is not a subclass of torch's."""
    return not (
        isinstance(target.source.parent[node], cst.Call | cst.Attribute | cst.Annotation) or _is_alias(target, node)
    )


def _is_compared(target: Target, node: Node) -> bool:
    """Whether a use compares exact types, as in ``type(model) in (DDP, DP)``, which commlayer's subclass would fail."""
    parent = target.source.parent[node]
    if isinstance(parent, cst.Element):
        return not any(_is_instance_test(target, outer) for outer in target.source.ancestors(parent))
    return isinstance(parent, cst.Comparison | cst.ComparisonTarget) or getattr(parent, "key", None) is node


def _is_instance_test(target: Target, node: Node) -> bool:
    return isinstance(node, cst.Subscript) or (
        isinstance(node, cst.Call) and target.name(node.func) in ("isinstance", "issubclass")
    )


def _may_be_called(target: Target, node: Node) -> bool:
    parent = target.source.parent[node]
    if isinstance(parent, cst.Arg):
        call = target.source.parent[parent]
        return isinstance(call, cst.Call) and not _is_instance_test(target, call)
    return isinstance(parent, cst.Assign | cst.IfExp | cst.Return | cst.DictElement) and not _is_alias(target, node)


def _port_norm(target: Target, node: Node, tested_in: str | None) -> None:
    if tested_in is None and target.source in target.survey.ported:
        target.edits.replace(node, _OUR_NORM)
    elif tested_in is not None:
        target.edits.note(
            node,
            f"SyncBatchNorm stays torch's, which needs a GPU, since {tested_in} may test for that class. For the CPU, "
            f"make the layers with {_OUR_NORM}, and test for both classes.",
        )


def _port_call(target: Target, call: cst.Call, tested_in: str | None) -> None:
    edits, devices = target.edits, wrapped_devices(call)
    ids, output = syntax.argument(call, "device_ids", 1), syntax.argument(call, "output_device", 2)
    is_own = len(devices) == 1 and target.is_own(devices[0])
    if is_own and ids is not None:
        _port_devices(target, ids, is_ours=not tested_in)
    if not target.is_own(output):
        output = None
    elif output in syntax.positional(call):
        edits.replace(output, "None")
        output = None
    needs_group = False
    if tested_in:
        advice = f"For a backend's own engine, test with isinstance there, and write {names.OUR_DDP}."
        edits.note(call, f"DDP stays torch's, since {tested_in} compares a type with that class. {advice}")
    else:
        edits.replace(call.func, names.OUR_DDP)
        named = syntax.argument(call, "process_group") or syntax.argument(call, "device_mesh")
        needs_group = target.program.needs_torchs_ddp and named is None
    if needs_group and (len(syntax.positional(call)) > _BEFORE_GROUP or any(arg.star for arg in call.args)):
        advice = f"For comm hooks and join() on Bagua, pass one by keyword, such as {_WORLD}."
        edits.note(call, f"these arguments may name a process group, so none is added. {advice}")
        needs_group = False
    edits.drop_arguments(call, [output], [_WORLD] * needs_group)


def _port_listed_devices(target: Target, *, is_ours: bool) -> None:
    """Port ``device_ids`` that reach DDP indirectly, as in a dict of options. An unknown callee may be torch's DDP."""
    for item in target.source.all(cst.DictElement):
        if syntax.text(item.key) == "device_ids":
            _port_devices(target, item.value, is_ours=is_ours)
    for call in target.source.all(cst.Call):
        name, ids = target.name(call.func), syntax.argument(call, "device_ids")
        if ids is not None and not name.startswith(("torch.", "commlayer.")):
            _port_devices(target, ids, is_ours=is_ours and name in ("dict", "functools.partial"))


def _port_devices(target: Target, ids: Node, *, is_ours: bool) -> None:
    """Port a ``device_ids`` list. commlayer's DDP ignores it on the CPU, but torch's refuses it and needs None."""
    for arm in syntax.arms(ids):
        devices = syntax.elements(arm) or []
        if len(devices) == 1 and target.is_own(devices[0]) and target.kind(devices[0]) & Kind.OWN_GPU:
            target.edits.replace(arm, f"[{DEVICE}]" if is_ours else f"[{DEVICE}] if {ON_GPU} else None")
