"""Ports reads of a launcher's variables to calls that work under every launcher."""

from __future__ import annotations

import libcst as cst

from commlayer.port import names, syntax
from commlayer.port.environ import Read
from commlayer.port.kinds import Kind
from commlayer.port.survey import Target
from commlayer.port.syntax import Node


def port(target: Target) -> None:
    source = target.source
    for test in (*source.all_of(cst.BooleanOperation, cst.Comparison), *target.environ_reads):
        _port_presence(target, test)
    for node, read in target.environ_reads.items():
        if read.variable in names.GETTER_FOR and not target.edits.is_gone(node):
            _port_read(target, node, read)
    for node in source.all(cst.BinaryOperation):
        per_host = isinstance(node.operator, cst.Modulo) and target.kind(node.right) & Kind.GPU_COUNT
        if per_host and target.kind(node) & Kind.BY_RANK == Kind.LOCAL_RANK and not target.program.numbers_itself:
            target.edits.replace(node, "commlayer.get_local_rank()")
    for call in target.calls(f"{names.DIST}get_node_local_rank"):
        target.edits.replace(call, "commlayer.get_local_rank()")


def with_fallback(getter: str, default: Node | None, *, as_text: bool = False) -> str:
    """Return code for a getter that yields ``default`` without a launcher. Scripts use -1 and None to detect that."""
    call = f"str(commlayer.{getter}())" if as_text else f"commlayer.{getter}()"
    # An int default must stay: scripts rely on os.getenv("RANK", 0) == 0 without a launcher.
    is_same_type = not as_text or syntax.text(default) is not None
    when_alone = 1 if getter.endswith("size") else 0
    if default is None or (is_same_type and syntax.literal(default) == when_alone):
        return call
    fallback = syntax.code(default) if as_text or syntax.literal(default) is None else syntax.literal(default)
    return f"{call} if commlayer.is_launched() else {fallback}"


def _port_presence(target: Target, test: Node) -> None:
    parent = target.source.parent[test]
    is_tested = getattr(parent, "test", None) is test or syntax.negated(parent) is test
    for present, code in ((True, "commlayer.is_launched()"), (False, "not commlayer.is_launched()")):
        asks = target.environ.asks_for(test, present=present) & names.TORCHRUN
        if asks and (is_tested or _only_compares(target, test)):
            target.edits.replace(test, code)


def _only_compares(target: Target, test: Node) -> bool:
    """Whether a test's value is a bool, and never a variable's text."""
    if isinstance(test, cst.BooleanOperation):
        return _only_compares(target, test.left) and _only_compares(target, test.right)
    return test not in target.environ_reads


def _when_missing(read: Read) -> Node | None:
    """Return the expression that a read gives for a missing variable, unless it raises KeyError."""
    return (read.default or cst.Name("None")) if read.optional else None


def _port_read(target: Target, node: Node, read: Read) -> None:
    parents, reads = target.source.parent, target.environ_reads
    default = _when_missing(read)
    while isinstance(outer := parents[node], cst.BooleanOperation) and isinstance(outer.operator, cst.Or):
        if outer.left is not node:
            break
        node, default = outer, outer.right
    while default in reads and reads[default].variable in names.GETTER_FOR:
        default = _when_missing(reads[default])
    call = parents[parents[node]] if isinstance(parents[node], cst.Arg) else None
    as_text = not (isinstance(call, cst.Call) and syntax.method(call) == "add_argument")
    if isinstance(call, cst.Call) and target.called(call) == "int" and len(call.args) == 1:
        node, as_text = call, False
        if syntax.is_name(default, "None"):
            default = None
        elif default is not None and syntax.literal(default) is None:
            default = cst.parse_expression(f"int({syntax.code(default)})")
    target.edits.replace(node, with_fallback(names.GETTER_FOR[read.variable], default, as_text=as_text))
