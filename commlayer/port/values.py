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
from commlayer.port.placements import device_name
from commlayer.port.project import Project
from commlayer.port.source import Source, Variable
from commlayer.port.syntax import Expression, Function, Node

_WRAPPERS = re.compile(r"(DistributedData|Data|FullyShardedData)Parallel$|(^|\.)(DDP|FSDP|AveragedModel)$")


class _Flow(NamedTuple):
    target: Hashable
    source: Source
    value: Node
    #: The index of the value in a returned tuple.
    position: int | None = None


class Values:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.environ = {source: Environ(project, source) for source in project.sources}
        self.flags = {source: flags_of(source) for source in project.sources}
        #: Where each attribute, or item with a literal key, is read.
        self.attribute_reads: dict[Hashable, list[tuple[Source, Node]]] = collections.defaultdict(list)
        self._kinds: dict[Hashable, Kind] = collections.defaultdict(lambda: Kind.NONE)
        self._inflows: dict[Hashable, list[_Flow]] = collections.defaultdict(list)
        self._asked: list[Hashable] = []
        for source in project.sources:
            self._seed(source)
            for flow in self._flows(source):
                self._inflows[flow.target].append(flow)
        for source in project.sources:
            for flow in self._spawned(source):
                self._inflows[flow.target].append(flow)
        self.flows = [flow for flows in self._inflows.values() for flow in flows]
        self._propagate()

    def key(self, source: Source, node: Node) -> Hashable | None:
        """Identify the variable or attribute that a node reads or writes."""
        if node in source.variable:
            return self.project.origin(source.variable[node])
        if isinstance(meaning := self.project.meaning(source, node), Variable):
            return meaning
        name = syntax.last_name(node)
        is_environ = isinstance(node, cst.Subscript) and self.environ[source].is_environ(node.value)
        return self.attribute(source, name) if name and not is_environ else None

    def attribute(self, source: Source, name: str) -> Hashable:
        return self.project.program[source][0], name

    def reads(self, key: Hashable) -> list[tuple[Source, Node]]:
        own = [(key.source, read) for read in key.reads] if isinstance(key, Variable) else []
        return [*own, *self.attribute_reads.get(key, ())]

    def assigned(self, key: Hashable) -> list[tuple[Source, Node]]:
        """Return the expressions whose values a variable or attribute takes."""
        return [(flow.source, flow.value) for flow in self._inflows.get(key, ())]

    def of_key(self, key: Hashable) -> Kind:
        self._asked.append(key)
        return self._kinds[key]

    def of(self, source: Source, node: Node | None) -> Kind:
        if node is None:
            return Kind.NONE
        if read := self.environ[source].read(node):
            return kinds.OF_GETTER.get(names.GETTER_FOR.get(read.variable, ""), Kind.NONE)
        if isinstance(node, cst.Call):
            return self._of_call(source, node)
        if isinstance(node, cst.Name | cst.Attribute | cst.Subscript):
            return self._of_place(source, node)
        if (parts := device_name(node)) is not None:
            return self._of_device(source, parts)
        if isinstance(node, cst.BinaryOperation):
            return kinds.arithmetic(node, self.of(source, node.left), self.of(source, node.right))
        if isinstance(node, cst.BooleanOperation):
            return self._union(source, (node.left, node.right))
        if isinstance(node, cst.IfExp):
            arms = self._union(source, (node.body, node.orelse))
            return arms & ~Kind.CPU if self.asks_for_gpu(source, node.test) else arms
        if (inner := syntax.negated(node)) is not None:
            kind = self.of(source, inner)
            return kinds.as_test(kind, outcome=False) | kind & Kind.OWN
        return Kind.CPU if syntax.text(node) == "cpu" else self._of_comparison(source, node)

    def asks_for_gpu(self, source: Source, test: Node) -> bool:
        """Whether a test only asks if there is a GPU, and nothing that the user could choose."""
        test = syntax.negated(test) or test
        origins = self.assigned(self.key(source, test)) or [(source, test)]
        return all(
            isinstance(value, cst.Call) and self.project.name(home, value.func) in names.HAS_GPU
            for home, value in origins
        )

    def _union(self, source: Source, nodes: Iterable[Node]) -> Kind:
        return functools.reduce(operator.or_, (self.of(source, node) for node in nodes), Kind.NONE)

    def _of_device(self, source: Source, parts: Iterable[Node]) -> Kind:
        kind = self._union(source, parts)
        return Kind.DEVICE if kind & (Kind.OWN_GPU | Kind.DEVICE) else kind & Kind.CPU

    def _of_place(self, source: Source, node: cst.Name | cst.Attribute | cst.Subscript) -> Kind:
        name = self.project.name(source, node)
        if name.startswith(f"{names.DIST}ReduceOp.") or name == "mpi4py.MPI.COMM_WORLD":
            return Kind.TORCH_OP if name.startswith("torch") else Kind.MPI_COMMUNICATOR
        if isinstance(node, cst.Attribute) and node.attr.value in kinds.OF_COMMUNICATOR:
            if self.of(source, node.value) & (Kind.COMMUNICATOR | Kind.MPI_COMMUNICATOR):
                return kinds.OF_COMMUNICATOR[node.attr.value]
        elif isinstance(node, cst.Attribute) and node.attr.value == "index":
            return Kind.GPU if self.of(source, node.value) & Kind.DEVICE else Kind.NONE
        elif isinstance(node, cst.Subscript) and self.of(source, syntax.index(node)) & Kind.ANY_RANK:
            return Kind.GPU if re.search("gpu|device", syntax.last_name(node.value), re.IGNORECASE) else Kind.NONE
        key = None if name.partition(".")[0] in names.LIBRARIES else self.key(source, node)
        return Kind.NONE if key is None else self.of_key(key)

    def _of_call(self, source: Source, call: cst.Call) -> Kind:
        name, method = self.project.name(source, call.func), syntax.method(call)
        # With an argument, get_rank returns the rank within a subgroup.
        if name in kinds.OF_CALL and not (name == f"{names.DIST}get_rank" and call.args):
            return kinds.OF_CALL[name]
        if (parts := device_name(call)) is not None or name == "torch.device":
            return self._of_device(source, parts or [arg.value for arg in call.args])
        if name in ("int", "str", "bool"):
            return self._union(source, syntax.positional(call))
        if name == "getattr" and (attribute := syntax.text(syntax.argument(call, "name", 1))):
            return self.of_key(self.attribute(source, attribute))
        if _WRAPPERS.search(name or syntax.last_name(call.func)):
            return Kind.WRAPPED
        if method == "with_bagua":
            return Kind.WITH_BAGUA
        if self.of(source, syntax.receiver(call, "Get_rank", "Get_size")) & Kind.MPI_COMMUNICATOR:
            return Kind.RANK if method == "Get_rank" else Kind.WORLD_SIZE
        callee = self.project.callee(source, call.func)
        return Kind.NONE if callee is None else self.of_key((callee[0], None))

    def _of_comparison(self, source: Source, node: Node) -> Kind:
        if (parts := syntax.comparison(node)) is None:
            return Kind.NONE
        left, right = self.of(source, parts[0]), self.of(source, parts[2])
        if left & Kind.BY_RANK:
            return Kind.NONE if right & Kind.WORLD_SIZE else kinds.compared(parts[1], parts[2])
        if right & Kind.BY_RANK and isinstance(parts[1], cst.Equal | cst.NotEqual):
            return kinds.compared(parts[1], parts[0])
        return Kind.NONE

    def _seed(self, source: Source) -> None:
        for flag in self.flags[source]:
            key = self.attribute(source, flag.dest)
            self._kinds[key] |= Kind.LOCAL_RANK if flag.is_local_rank else Kind.OWN
            if flag.may_name_backend:
                self._kinds[key] |= Kind.BACKEND_FLAG
        for node, kind in self._revealed_by_use(source):
            if node is not None and (given := self.key(source, node)) is not None:
                self._kinds[given] |= kind
        for place in source.all_of(cst.Attribute, cst.Subscript):
            if not source.is_target(place) and (read := self.key(source, place)) is not None:
                self.attribute_reads[read].append((source, place))
        for alias in source.all(cst.ImportAlias):
            if (origin := self.project.origin(source.variable[alias])) is not source.variable[alias]:
                self.attribute_reads[origin].append((source, alias))

    def _revealed_by_use(self, source: Source) -> Iterator[tuple[Node | None, Kind]]:
        """Yield the values whose kind is revealed by how they are used."""
        for call in self.project.calls(source, names.INIT, names.OUR_INIT):
            yield syntax.argument(call, "rank", 4), Kind.JOINED_AS
        for attribute in source.all(cst.Attribute):
            if attribute.attr.value == "with_bagua":
                yield attribute.value, Kind.WITH_BAGUA

    def workers(self, source: Source, spawn: cst.Call) -> list[tuple[Function, int]]:
        """Return each function that a spawn may start, with the number of its parameters that are already bound."""
        found, seen = [], set()
        stack: list[tuple[Source, Node | None, int]] = [(source, syntax.argument(spawn, "fn", 0), 0)]
        while stack:
            source, node, taken = stack.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if isinstance(node, cst.Call) and self.project.name(source, node.func) == "functools.partial":
                stack.append((source, syntax.argument(node, "func", 0), taken + len(syntax.positional(node)) - 1))
            elif callee := self.project.callee(source, node):
                found.append((callee[0], taken + callee[1]))
            elif isinstance(node, cst.IfExp):
                stack += [(source, node.body, taken), (source, node.orelse, taken)]
            else:
                stack += [(other, value, taken) for other, value in self.assigned(self.key(source, node))]
        return found

    def _spawned(self, source: Source) -> Iterator[_Flow]:
        for call in self.project.calls(source, *names.SPAWN, names.RUN_RANKS, "commlayer.spawn"):
            is_ours = self.project.name(source, call.func) == "commlayer.spawn"
            given = syntax.elements(syntax.argument(call, "args", 2 if is_ours else 1)) or ()
            for function, taken in self.workers(source, call):
                variables = [self.project.home[function].variable[each] for each in _parameters(function, taken)]
                for first in variables[:1]:
                    self._kinds[first] |= Kind.COMMUNICATOR if is_ours else Kind.INDEX
                yield from (
                    _Flow(variable, source, value) for variable, value in zip(variables[1:], given, strict=False)
                )

    def _flows(self, source: Source) -> Iterator[_Flow]:
        pairs = [(each.target, node.value) for node in source.all(cst.Assign) for each in node.targets]
        pairs += [(node.target, node.value) for node in source.all_of(cst.AnnAssign, cst.NamedExpr) if node.value]
        pairs += [(item.asname.name, item.item) for item in source.all(cst.WithItem) if item.asname]
        for target, value in pairs:
            yield from self._assignment(source, target, value)
        for node in source.all(cst.AugAssign):
            plain = {cst.AddAssign: cst.Add(), cst.ModuloAssign: cst.Modulo()}.get(type(node.operator))
            if plain is not None and (key := self.key(source, node.target)) is not None:
                yield _Flow(key, source, cst.BinaryOperation(node.target, plain, node.value))
        yield from (
            _Flow(source.variable[each], source, each.default) for each in source.all(cst.Param) if each.default
        )
        for item in source.all(cst.DictElement):
            if name := syntax.text(item.key):
                yield _Flow(self.attribute(source, name), source, item.value)
        for result in source.all(cst.Return):
            if result.value is not None:
                yield _Flow((source.scope[result], None), source, result.value)
                for position, value in enumerate(syntax.elements(result.value) or ()):
                    yield _Flow((source.scope[result], position), source, value)
        for call in source.all(cst.Call):
            yield from self._arguments(source, call)

    def _assignment(self, source: Source, target: Node, value: Expression) -> Iterator[_Flow]:
        targets, values = syntax.elements(target), syntax.elements(value)
        if targets is None and (key := self.key(source, target)) is not None:
            yield _Flow(key, source, value)
        for position, part in enumerate(targets or ()):
            if values is not None and len(values) == len(targets or ()):
                yield from self._assignment(source, part, values[position])
            elif (key := self.key(source, part)) is not None:
                yield _Flow(key, source, value, position)

    def _arguments(self, source: Source, call: cst.Call) -> Iterator[_Flow]:
        callee, given = self.project.callee(source, call.func), syntax.positional(call)
        name, meaning = self.project.name(source, call.func), self.project.meaning(source, call.func)
        keywords = {arg.keyword.value: arg.value for arg in call.args if arg.keyword}
        if callee is None and (isinstance(meaning, cst.ClassDef) or re.search("^dict$|Namespace$", name)):
            body = syntax.statements(meaning.body) if isinstance(meaning, cst.ClassDef) else []
            fields = [syntax.last_name(field.target) for field in body if isinstance(field, cst.AnnAssign)]
            for field, value in (dict(zip(fields, given, strict=False)) | keywords).items():
                yield _Flow(self.attribute(source, field), source, value)
        if callee is not None:
            variables, parameters = self.project.home[callee[0]].variable, _parameters(*callee)
            passed = dict(zip(parameters, given, strict=False))
            for parameter in (*parameters, *callee[0].params.kwonly_params):
                if (argument := passed.get(parameter) or keywords.get(parameter.name.value)) is not None:
                    yield _Flow(variables[parameter], source, argument)
                elif (namespace := _unpacked_namespace(call)) is not None:
                    attribute = cst.Attribute(namespace, cst.Name(parameter.name.value))
                    self.attribute_reads[self.attribute(source, parameter.name.value)].append((source, namespace))
                    yield _Flow(variables[parameter], source, attribute)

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
        source, value = flow.source, flow.value
        if flow.position is not None:
            callee = self.project.callee(source, value.func) if isinstance(value, cst.Call) else None
            return Kind.NONE if callee is None else self.of_key((callee[0], flow.position))
        kind = self.of(source, value)
        if kind & Kind.CPU and any(self.asks_for_gpu(source, test) for test, _ in source.conditions(value)):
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
