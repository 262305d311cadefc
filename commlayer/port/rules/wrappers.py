"""DistributedDataParallel and SyncBatchNorm."""

from __future__ import annotations

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.kinds import Kind
from commlayer.port.placements import wrapped_devices
from commlayer.port.rules.survey import Target
from commlayer.port.syntax import Node

_WORLD = "process_group=torch.distributed.group.WORLD"
#: How many of DDP's parameters always come before process_group. Newer versions of torch have one more.
_BEFORE_GROUP = 5


def port(target: Target) -> None:
    source, edits = target.source, target.edits
    for node in target.references(names.SYNC_BATCH_NORM):
        edits.replace(node, "commlayer.nn.SyncBatchNorm")
    for node in target.references(names.DDP):
        if isinstance(parent := source.parent[node], cst.Call):
            _port_call(target, parent)
        elif _may_be_called(target, node):
            edits.replace(node, names.OUR_DDP)
    listed = [arg.value for arg in source.all(cst.Arg) if syntax.is_name(arg.keyword, "device_ids")]
    listed += [item.value for item in source.all(cst.DictElement) if syntax.text(item.key) == "device_ids"]
    for devices in filter(None, map(syntax.elements, listed)):
        if len(devices) == 1 and target.kind(devices[0]) & Kind.BY_RANK:
            edits.replace(devices[0], "commlayer.get_device()")


def _may_be_called(target: Target, node: Node) -> bool:
    """Ours is a subclass, so isinstance and annotations stay right. An alias is ported where it is called."""
    parent = target.source.parent[node]
    if isinstance(parent, cst.Arg):
        call = target.source.parent[parent]
        return isinstance(call, cst.Call) and target.name(call.func) not in ("isinstance", "issubclass")
    if isinstance(parent, cst.Assign):
        return not target.name(parent.targets[0].target)
    return isinstance(parent, cst.IfExp | cst.Return | cst.DictElement)


def _port_call(target: Target, call: cst.Call) -> None:
    edits, devices = target.edits, wrapped_devices(call)
    edits.replace(call.func, names.OUR_DDP)
    if any(target.kind(device) & Kind.MULTIPLE for device in devices):
        return
    ids, output = syntax.argument(call, "device_ids", 1), syntax.argument(call, "output_device", 2)
    if ids is not None and not syntax.is_name(ids, "None"):
        edits.replace(ids, "[commlayer.get_device()]")  # With it, DDP moves the inputs.
    if output in syntax.positional(call):
        edits.replace(output, "None")
        output = None
    named = syntax.argument(call, "process_group") or syntax.argument(call, "device_mesh")
    needs_group = target.program.needs_torchs_ddp and named is None
    if needs_group and (len(syntax.positional(call)) > _BEFORE_GROUP or any(arg.star for arg in call.args)):
        advice = f"For comm hooks and join() on Bagua, pass one by keyword, such as {_WORLD}."
        edits.note(call, f"these arguments may name a process group, so none is added. {advice}")
        needs_group = False
    edits.drop_arguments(call, [output], [_WORLD] * needs_group)
