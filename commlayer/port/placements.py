"""Finds the places where a script says which device to use."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.project import Project
from commlayer.port.source import Source
from commlayer.port.syntax import Expression, Node

DEVICE = "commlayer.get_device()"
ON_GPU = f'{DEVICE}.type == "cuda"'
# torch.cuda's functions whose first argument is no device.
_NO_DEVICE = ("manual_seed", "manual_seed_all", "stream", "set_stream", "set_rng_state")
_NO_TENSORS = ("torch.amp.", "torch.cuda.amp.", "torch.GradScaler", "torch.autocast", "commlayer.", "dict")


def device_arguments(project: Project, source: Source) -> Iterator[Expression]:
    """Yield each argument that torch takes as a device, whether it is a device, a name or an index."""
    for call in source.all(cst.Call):
        name, method = project.name(source, call.func), syntax.method(call)
        if name.startswith(_NO_TENSORS) or project.callee(source, call.func):
            continue
        in_cuda = name.startswith("torch.cuda.") and name.count(".") == 2 and not name.endswith(_NO_DEVICE)
        takes_one = in_cuda or name in names.SET_DEVICE or method in ("to", "cuda")
        if takes_one or name.startswith("torch.") or method.startswith("new_"):
            found = syntax.argument(call, "device", 0 if takes_one else None)
            found = found or syntax.argument(call, "map_location", 1 if name == "torch.load" else None)
            if found is not None:
                yield found


def device_constructions(project: Project, source: Source) -> Iterator[tuple[Expression, Expression]]:
    """Yield each ``torch.device`` or device name that is made from an index, with that index."""
    for call in project.calls(source, "torch.device"):
        given = syntax.argument(call, "index", 1) or syntax.argument(call, "device", 0)
        if given is not None and syntax.text(syntax.argument(call, "type", 0)) != "cpu":
            yield call, given
    for node in source.all_of(cst.FormattedString, cst.BinaryOperation, cst.Call):
        if parts := device_name(node):
            yield node, parts[0]


def device_name(node: Node) -> list[Expression] | None:
    """Return the ``n`` in ``f"cuda:{n}"``, ``"cuda:%d" % n``, ``"cuda:{}".format(n)`` or ``"cuda:" + str(n)``."""
    if isinstance(node, cst.FormattedString):
        filled = [part.expression for part in node.parts if isinstance(part, cst.FormattedStringExpression)]
        shape = "".join(part.value if isinstance(part, cst.FormattedStringText) else "{}" for part in node.parts)
        return filled if shape == "cuda:{}" else None
    if isinstance(node, cst.BinaryOperation) and re.fullmatch(r"cuda:(%[dis])?", syntax.text(node.left) or ""):
        return syntax.elements(node.right) or [node.right]
    if isinstance(node, cst.Call) and (template := syntax.text(syntax.receiver(node, "format"))):
        return [arg.value for arg in node.args] if re.fullmatch(r"cuda:\{[\w:]*\}", template) else None
    return None


def wrapped_devices(call: cst.Call) -> list[Expression]:
    """Return the devices in a DDP call's ``device_ids``."""
    ids = syntax.argument(call, "device_ids", 1)
    return [device for arm in syntax.arms(ids) for device in syntax.elements(arm) or ()] if ids else []
