"""What a rule, a report or a check knows about one file."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.environ import Read
from commlayer.port.kinds import Kind
from commlayer.port.source import Source
from commlayer.port.syntax import Expression, Node
from commlayer.port.values import Values

# torch.cuda's functions whose first argument is no device.
_NO_DEVICE = ("manual_seed", "manual_seed_all", "stream", "set_stream", "set_rng_state")
_NO_TENSORS = ("torch.amp.", "torch.cuda.amp.", "torch.GradScaler", "torch.autocast", "commlayer.", "dict")


class Script:
    def __init__(self, source: Source, values: Values) -> None:
        self.source, self.values, self.project = source, values, values.project
        self.environ, self.flags = values.environ, values.flags[source]
        self.calls_by_name = self.project.calls_in[source]

    def name(self, node: Node) -> str:
        return self.project.name(node)

    def called(self, node: Node | None) -> str:
        return self.project.called(node)

    def kind(self, node: Node | None) -> Kind:
        return self.values.of(node)

    def calls(self, *wanted: str) -> list[cst.Call]:
        return [call for name in wanted for call in self.calls_by_name.get(name, ())]

    def calls_into(self, *libraries: str) -> list[cst.Call]:
        return self.calls(*(name for name in self.calls_by_name if name.startswith(libraries)))

    def method_calls(self, *methods: str) -> list[cst.Call]:
        return [call for call in self.source.all(cst.Call) if syntax.method(call) in methods]

    def references(self, *wanted: str) -> list[Node]:
        """Return each use of a library's object, called or not."""
        candidates = self.source.all_of(cst.Name, cst.Attribute)
        return [node for node in candidates if self.name(node) in wanted and not self.source.is_target(node)]

    def imports(self) -> Iterator[tuple[Node, str]]:
        """Yield each absolute import, by statement or by call, with the dotted name of what it takes."""
        for plain in self.source.all(cst.Import):
            yield from ((plain, alias.evaluated_name) for alias in plain.names)
        for statement in self.source.all(cst.ImportFrom):
            if not statement.relative:
                taken = [alias.evaluated_name for alias in syntax.aliases(statement)] or ["*"]
                yield from ((statement, f"{syntax.module_name(statement)}.{name}") for name in taken)
        for call in self.calls("importlib.import_module", "__import__"):
            yield call, syntax.text(syntax.argument(call, "name", 0)) or ""

    @functools.cached_property
    def environ_reads(self) -> dict[Node, Read]:
        """Every read of an environment variable, outer ones first."""
        nodes = self.source.all_of(cst.Subscript, cst.Call)
        return {node: read for node in nodes if (read := self.environ.read(node))}

    @functools.cached_property
    def environ_writes(self) -> dict[Node, dict[str, Expression]]:
        """Every statement that sets environment variables, with the values that it sets."""
        statements = self.source.all_of(cst.Assign, cst.Expr)
        return {node: written for node in statements if (written := self.environ.writes(node))}

    def device_arguments(self) -> Iterator[Node]:
        """Yield each argument that torch takes as a device, whether it is a device, a name or an index."""
        for call in self.source.all(cst.Call):
            name, method = self.called(call), syntax.method(call)
            if name.startswith(_NO_TENSORS) or self.project.callee(call.func):
                continue
            in_cuda = name.startswith("torch.cuda.") and name.count(".") == 2 and not name.endswith(_NO_DEVICE)
            takes_one = in_cuda or name in names.SET_DEVICE or method in ("to", "cuda")
            if takes_one or name.startswith("torch.") or method.startswith("new_"):
                found = syntax.argument(call, "device", 0 if takes_one else None)
                found = found or syntax.argument(call, "map_location", 1 if name == "torch.load" else None)
                if found is not None:
                    yield found

    def device_constructions(self) -> dict[Node, Node]:
        """Return each ``torch.device`` or device name that is made from an index, with that index."""
        found: dict[Node, Node] = {}
        for call in self.calls("torch.device"):
            given = syntax.argument(call, "index", 1) or syntax.argument(call, "device", 0)
            if given is not None and syntax.text(syntax.argument(call, "type", 0)) != "cpu":
                found[call] = given
        for node in self.source.all_of(cst.FormattedString, cst.BinaryOperation, cst.Call):
            if parts := syntax.device_name(node):
                found[node] = parts[0]
        return found

    def wrapped_devices(self, *wrappers: str) -> list[Node]:
        """Return the devices in the ``device_ids`` of these wrappers."""
        lists = (arm for call in self.calls(*wrappers) for arm in syntax.arms(syntax.argument(call, "device_ids", 1)))
        return [device for each in lists for device in syntax.elements(each) or ()]
