"""Follows ranks and devices through assignments, attributes, arguments and results.

The order of statements is ignored, and attributes are matched by name: ``args.gpu`` is one thing in a whole program.
"""

from __future__ import annotations

import collections
import functools
import operator
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import libcst as cst

from commlayer.port import kinds, names, syntax
from commlayer.port.environ import Environ
from commlayer.port.flags import flags_of
from commlayer.port.kinds import Kind
from commlayer.port.project import Project
from commlayer.port.source import Source, Variable
from commlayer.port.syntax import Expression, Function, Node

_WRAPPERS = re.compile(r"(DistributedData|Data|FullyShardedData)Parallel$|(^|\.)(DDP|FSDP|AveragedModel)$")


class _Flow(NamedTuple):
    target: Hashable
    value: Node
    #: The index of the value in a returned tuple.
    position: int | None = None


class Values:
    def __init__(self, project: Project) -> None:
        self.project, self.environ = project, Environ(project)
        self.flags = {source: flags_of(source) for source in project.sources}
        #: Where each attribute, or item with a literal key, is read.
        self._attribute_reads: dict[Hashable, list[Node]] = collections.defaultdict(list)
        self._kinds: dict[Hashable, Kind] = collections.defaultdict(lambda: Kind.NONE)
        self._inflows: dict[Hashable, list[_Flow]] = collections.defaultdict(list)
        self._asked: list[Hashable] = []
        for source in project.sources:
            self._seed(source)
            for flow in self._flows(source):
                self._inflows[flow.target].append(flow)
        for flow in self._spawned():
            self._inflows[flow.target].append(flow)
        self.flows = [flow for flows in self._inflows.values() for flow in flows]
        self._propagate()

    def key(self, node: Node) -> Hashable | None:
        """Identify the variable or attribute that a node reads or writes."""
        if variable := self.project.variable(node):
            return self.project.origin(variable)
        if isinstance(meaning := self.project.meaning(node), Variable):
            return meaning
        name = syntax.last_name(node)
        is_environ = isinstance(node, cst.Subscript) and self.environ.is_environ(node.value)
        return self.attribute(node, name) if name and not is_environ else None

    def attribute(self, node: Node, name: str) -> Hashable:
        """Identify the attribute of this name in a node's program."""
        return self.project.program[self.project.home[node]], name

    def result(self, node: Node, position: int | None = None) -> Hashable | None:
        """Identify what a call of one of the project's functions returns, or one element of that."""
        callee = self.project.callee(node.func) if isinstance(node, cst.Call) else None
        return (callee[0], position) if callee else None

    def reads(self, key: Hashable) -> list[Node]:
        return [*(key.reads if isinstance(key, Variable) else ()), *self._attribute_reads.get(key, ())]

    def assigned(self, key: Hashable) -> list[Node]:
        """Return the expressions whose values a variable, attribute or result takes."""
        return [flow.value for flow in self._inflows.get(key, ())]

    def held_by(self, node: Node) -> list[Node]:
        """Return the expressions that are assigned to the variable or attribute that a node reads."""
        return self.assigned(self.key(node))

    def of_key(self, key: Hashable) -> Kind:
        self._asked.append(key)
        return self._kinds.get(key, Kind.NONE)

    def of(self, node: Node | None) -> Kind:
        if node is None:
            return Kind.NONE
        if read := self.environ.read(node):
            return kinds.OF_GETTER.get(names.GETTER_FOR.get(read.variable, ""), Kind.NONE)
        if isinstance(node, cst.Call):
            return self._of_call(node)
        if isinstance(node, cst.Name | cst.Attribute | cst.Subscript):
            return self._of_place(node)
        if (parts := syntax.device_name(node)) is not None:
            return self._of_device(parts)
        if isinstance(node, cst.BinaryOperation):
            return kinds.arithmetic(node, self.of(node.left), self.of(node.right))
        if isinstance(node, cst.BooleanOperation):
            return self._union((node.left, node.right))
        if isinstance(node, cst.IfExp):
            arms = self._union((node.body, node.orelse))
            return arms & ~Kind.CPU if self.asks_for_gpu(node.test) else arms
        if (inner := syntax.negated(node)) is not None:
            kind = self.of(inner)
            return kinds.as_test(kind, outcome=False) | kind & Kind.OWN
        return Kind.CPU if syntax.text(node) == "cpu" else self._of_comparison(node)

    def asks_for_gpu(self, test: Node) -> bool:
        """Whether a test only asks if there is a GPU, and nothing that the user could choose."""
        test = syntax.negated(test) or test
        return all(self.project.called(value) in names.HAS_GPU for value in self.held_by(test) or [test])

    def _union(self, nodes: Iterable[Node]) -> Kind:
        return functools.reduce(operator.or_, (self.of(node) for node in nodes), Kind.NONE)

    def _of_device(self, parts: Iterable[Node]) -> Kind:
        kind = self._union(parts)
        return Kind.DEVICE if kind & (Kind.OWN_GPU | Kind.DEVICE) else kind & Kind.CPU

    def _of_place(self, node: cst.Name | cst.Attribute | cst.Subscript) -> Kind:
        name = self.project.name(node)
        if name.startswith(f"{names.DIST}ReduceOp.") or name == "mpi4py.MPI.COMM_WORLD":
            return Kind.TORCH_OP if name.startswith("torch") else Kind.MPI_COMMUNICATOR
        if isinstance(node, cst.Attribute) and node.attr.value in kinds.OF_COMMUNICATOR:
            if self.of(node.value) & (Kind.COMMUNICATOR | Kind.MPI_COMMUNICATOR):
                return kinds.OF_COMMUNICATOR[node.attr.value]
        elif isinstance(node, cst.Attribute) and node.attr.value == "index":
            return Kind.GPU if self.of(node.value) & Kind.DEVICE else Kind.NONE
        elif isinstance(node, cst.Subscript) and self.of(syntax.index(node)) & Kind.ANY_RANK:
            return Kind.GPU if re.search("gpu|device", syntax.last_name(node.value), re.IGNORECASE) else Kind.NONE
        return Kind.NONE if name.partition(".")[0] in names.LIBRARIES else self.of_key(self.key(node))

    def _of_call(self, call: cst.Call) -> Kind:
        name, method = self.project.called(call), syntax.method(call)
        # With an argument, get_rank returns the rank within a subgroup.
        if name in kinds.OF_CALL and not (name == f"{names.DIST}get_rank" and call.args):
            return kinds.OF_CALL[name]
        if (parts := syntax.device_name(call)) is not None or name == "torch.device":
            return self._of_device(parts or [arg.value for arg in call.args])
        if name in ("int", "str", "bool"):
            return self._union(syntax.positional(call))
        if name == "getattr" and (attribute := syntax.text(syntax.argument(call, "name", 1))):
            return self.of_key(self.attribute(call, attribute))
        if _WRAPPERS.search(name or syntax.last_name(call.func)):
            return Kind.WRAPPED
        if method == "with_bagua":
            return Kind.WITH_BAGUA
        if self.of(syntax.receiver(call, "Get_rank", "Get_size")) & Kind.MPI_COMMUNICATOR:
            return Kind.RANK if method == "Get_rank" else Kind.WORLD_SIZE
        return self.of_key(self.result(call))

    def _of_comparison(self, node: Node) -> Kind:
        if (parts := syntax.comparison(node)) is None:
            return Kind.NONE
        left, right = self.of(parts[0]), self.of(parts[2])
        if left & Kind.BY_RANK:
            return Kind.NONE if right & Kind.WORLD_SIZE else kinds.compared(parts[1], parts[2])
        if right & Kind.BY_RANK and isinstance(parts[1], cst.Equal | cst.NotEqual):
            return kinds.compared(parts[1], parts[0])
        return Kind.NONE

    def _seed(self, source: Source) -> None:
        for flag in self.flags[source]:
            key = self.attribute(flag.call, flag.dest)
            self._kinds[key] |= Kind.LOCAL_RANK if flag.is_local_rank else Kind.OWN
            if flag.may_name_backend:
                self._kinds[key] |= Kind.BACKEND_FLAG
        for call in source.all(cst.Call):
            if self.project.called(call) in (names.INIT, names.OUR_INIT):
                self._reveal(syntax.argument(call, "rank", 4), Kind.JOINED_AS)
        for place in source.all_of(cst.Attribute, cst.Subscript):
            if isinstance(place, cst.Attribute) and place.attr.value == "with_bagua":
                self._reveal(place.value, Kind.WITH_BAGUA)
            if not source.is_target(place) and (read := self.key(place)) is not None:
                self._attribute_reads[read].append(place)
        for alias in source.all(cst.ImportAlias):
            if (origin := self.key(alias)) is not source.variable[alias]:
                self._attribute_reads[origin].append(alias)

    def _reveal(self, node: Node | None, kind: Kind) -> None:
        """Give a variable or attribute the kind that its use reveals."""
        if node is not None and (key := self.key(node)) is not None:
            self._kinds[key] |= kind

    def workers(self, spawn: cst.Call) -> list[tuple[Function, int]]:
        """Return each function that a spawn may start, with the number of its parameters that are already bound."""
        found, seen = [], set()
        stack: list[tuple[Node | None, int]] = [(syntax.argument(spawn, "fn", 0), 0)]
        while stack:
            node, taken = stack.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if isinstance(node, cst.Call) and self.project.called(node) == "functools.partial":
                stack.append((syntax.argument(node, "func", 0), taken + len(syntax.positional(node)) - 1))
            elif callee := self.project.callee(node):
                found.append((callee[0], taken + callee[1]))
            elif isinstance(node, cst.IfExp):
                stack += [(node.body, taken), (node.orelse, taken)]
            else:
                stack += [(value, taken) for value in self.held_by(node)]
        return found

    def _spawned(self) -> Iterator[_Flow]:
        for call in self.project.calls(*names.SPAWN, names.RUN_RANKS, "commlayer.spawn"):
            is_ours = self.project.called(call) == "commlayer.spawn"
            given = syntax.elements(syntax.argument(call, "args", 2 if is_ours else 1)) or ()
            for function, taken in self.workers(call):
                if parameters := _parameters(function, taken):
                    self._reveal(parameters[0], Kind.COMMUNICATOR if is_ours else Kind.INDEX)
                for parameter, value in zip(parameters[1:], given, strict=False):
                    yield _Flow(self.key(parameter), value)

    def _flows(self, source: Source) -> Iterator[_Flow]:
        pairs = [(each.target, node.value) for node in source.all(cst.Assign) for each in node.targets]
        pairs += [(node.target, node.value) for node in source.all_of(cst.AnnAssign, cst.NamedExpr) if node.value]
        pairs += [(item.asname.name, item.item) for item in source.all(cst.WithItem) if item.asname]
        for target, value in pairs:
            yield from self._assignment(target, value)
        for node in source.all(cst.AugAssign):
            plain = {cst.AddAssign: cst.Add(), cst.ModuloAssign: cst.Modulo()}.get(type(node.operator))
            if plain is not None and (key := self.key(node.target)) is not None:
                yield self._implied(key, node, cst.BinaryOperation(node.target, plain, node.value))
        yield from (_Flow(source.variable[each], each.default) for each in source.all(cst.Param) if each.default)
        for item in source.all(cst.DictElement):
            if name := syntax.text(item.key):
                yield _Flow(self.attribute(item, name), item.value)
        for result in source.all(cst.Return):
            if result.value is not None:
                yield _Flow((source.scope[result], None), result.value)
                for position, value in enumerate(syntax.elements(result.value) or ()):
                    yield _Flow((source.scope[result], position), value)
        for call in source.all(cst.Call):
            yield from self._arguments(call)

    def _implied(self, target: Hashable, origin: Node, value: Node) -> _Flow:
        """Return the flow of an expression that ``origin`` only implies, as ``a += b`` does ``a + b``."""
        self.project.home[value] = self.project.home[origin]
        return _Flow(target, value)

    def _assignment(self, target: Node, value: Expression) -> Iterator[_Flow]:
        targets, values = syntax.elements(target), syntax.elements(value)
        if targets is None and (key := self.key(target)) is not None:
            yield _Flow(key, value)
        for position, part in enumerate(targets or ()):
            if values is not None and len(values) == len(targets or ()):
                yield from self._assignment(part, values[position])
            elif (key := self.key(part)) is not None:
                yield _Flow(key, value, position)

    def _arguments(self, call: cst.Call) -> Iterator[_Flow]:
        callee, given = self.project.callee(call.func), syntax.positional(call)
        name, meaning = self.project.called(call), self.project.meaning(call.func)
        keywords = {arg.keyword.value: arg.value for arg in call.args if arg.keyword}
        if callee is None and (isinstance(meaning, cst.ClassDef) or re.search("^dict$|Namespace$", name)):
            body = syntax.statements(meaning.body) if isinstance(meaning, cst.ClassDef) else []
            fields = [syntax.last_name(field.target) for field in body if isinstance(field, cst.AnnAssign)]
            for field, value in (dict(zip(fields, given, strict=False)) | keywords).items():
                yield _Flow(self.attribute(call, field), value)
        if callee is not None:
            parameters = _parameters(*callee)
            passed = dict(zip(parameters, given, strict=False))
            for parameter in (*parameters, *callee[0].params.kwonly_params):
                if (argument := passed.get(parameter) or keywords.get(parameter.name.value)) is not None:
                    yield _Flow(self.key(parameter), argument)
                elif (namespace := _unpacked_namespace(call)) is not None:
                    self._attribute_reads[self.attribute(call, parameter.name.value)].append(namespace)
                    yield self._implied(self.key(parameter), call, cst.Attribute(namespace, parameter.name))

    def _propagate(self) -> None:
        """Propagate kinds to a fixed point. A flow is evaluated again only when something that it read has changed."""
        readers: dict[Hashable, set[_Flow]] = collections.defaultdict(set)
        pending = collections.OrderedDict.fromkeys(self.flows)
        while pending:
            flow, self._asked = pending.popitem(last=False)[0], []
            kind = self._of_flow(flow)
            for key in self._asked:
                readers[key].add(flow)
            if kind & ~self._kinds[flow.target]:
                self._kinds[flow.target] |= kind
                pending.update(dict.fromkeys(readers[flow.target]))

    def _of_flow(self, flow: _Flow) -> Kind:
        if flow.position is not None:
            return self.of_key(self.result(flow.value, flow.position))
        kind, source = self.of(flow.value), self.project.home[flow.value]
        if kind & Kind.CPU and any(self.asks_for_gpu(test) for test, _ in source.conditions(flow.value)):
            return kind & ~Kind.CPU  # The script uses the CPU only as a fallback.
        return kind


def _unpacked_namespace(call: cst.Call) -> Expression | None:
    """Return ``args`` in ``f(**vars(args))``."""
    for arg in call.args:
        if arg.star == "**" and isinstance(arg.value, cst.Call) and syntax.is_name(arg.value.func, "vars"):
            return syntax.argument(arg.value, "object", 0)
    return None


def _parameters(function: Function, taken: int) -> list[cst.Param]:
    return [*function.params.posonly_params, *function.params.params][taken:]
