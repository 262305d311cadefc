"""The kinds of value that the porter tracks, such as ranks and devices, and how operators combine them."""

from __future__ import annotations

import enum

import libcst as cst

from commlayer.port import names, syntax


class Kind(enum.IntFlag):
    """A set of kinds. A variable has every kind that any of its assignments gives it."""

    NONE = 0
    RANK = enum.auto()
    LOCAL_RANK = enum.auto()
    #: The first argument of a function that ``spawn`` starts.
    INDEX = enum.auto()
    #: A GPU index made from a rank: by arithmetic, as with an offset, or by a look-up in a list.
    GPU = enum.auto()
    #: A GPU index made from the rank in the whole job.
    SHIFTED_RANK = enum.auto()
    #: What the script passes as its rank to ``init_process_group``.
    JOINED_AS = enum.auto()
    WORLD_SIZE = enum.auto()
    GPU_COUNT = enum.auto()
    #: A value from a command-line flag, or from arithmetic on the job's size, and not from the launcher alone.
    OWN = enum.auto()
    #: A device, or a device's name, that depends on the rank.
    DEVICE = enum.auto()
    #: The CPU, by the script's own choice.
    CPU = enum.auto()
    HAS_GPU = enum.auto()
    BACKEND_FLAG = enum.auto()
    #: Tests of the rank: one that rank 0 passes, and one that rank 0 fails.
    ON_FIRST = enum.auto()
    ON_OTHERS = enum.auto()
    TORCH_OP = enum.auto()
    COMMUNICATOR = enum.auto()
    MPI_COMMUNICATOR = enum.auto()
    #: A wrapped model, which has ``.module``, and the result of ``with_bagua``, which does not.
    WRAPPED = enum.auto()
    WITH_BAGUA = enum.auto()

    ANY_RANK = RANK | LOCAL_RANK | INDEX
    BY_RANK = ANY_RANK | GPU
    OWN_GPU = BY_RANK | JOINED_AS
    RANK_TEST = ON_FIRST | ON_OTHERS


OF_GETTER = {
    "get_rank": Kind.RANK,
    "get_local_rank": Kind.LOCAL_RANK,
    "get_world_size": Kind.WORLD_SIZE,
    "get_local_world_size": Kind.GPU_COUNT,
}
OF_CALL = {
    **{library + name: kind for library in (names.DIST, names.BAGUA, "commlayer.") for name, kind in OF_GETTER.items()},
    f"{names.HOROVOD}rank": Kind.RANK,
    f"{names.HOROVOD}size": Kind.WORLD_SIZE,
    f"{names.HOROVOD}local_rank": Kind.LOCAL_RANK,
    f"{names.HOROVOD}local_size": Kind.GPU_COUNT,
    **dict.fromkeys((*names.GPU_COUNT, "commlayer.device_count"), Kind.GPU_COUNT),
    **dict.fromkeys(names.HAS_GPU, Kind.HAS_GPU),
    **dict.fromkeys((names.OUR_INIT, "commlayer.current"), Kind.COMMUNICATOR),
    f"{names.DIST}get_node_local_rank": Kind.LOCAL_RANK,
    "torch.cuda.current_device": Kind.LOCAL_RANK,
    "commlayer.get_device": Kind.DEVICE,
}
OF_COMMUNICATOR = {
    "rank": Kind.RANK,
    "local_rank": Kind.LOCAL_RANK,
    "world_size": Kind.WORLD_SIZE,
    "device": Kind.DEVICE,
}


def arithmetic(node: cst.BinaryOperation, left: Kind, right: Kind) -> Kind:
    both, operator = left | right, node.operator
    if isinstance(operator, cst.Modulo):
        if not left & Kind.BY_RANK:
            return Kind.NONE
        is_shifted = isinstance(node.left, cst.BinaryOperation) and left & Kind.GPU
        return Kind.LOCAL_RANK | Kind.GPU if is_shifted or syntax.number(node.right) else Kind.LOCAL_RANK
    if isinstance(operator, cst.Multiply):
        if both & Kind.BY_RANK:
            return Kind.GPU
        return Kind.OWN if both & (Kind.OWN | Kind.WORLD_SIZE | Kind.GPU_COUNT) else Kind.NONE
    if not isinstance(operator, cst.Add) or not both & Kind.BY_RANK:
        return Kind.NONE
    for product, other in ((node.left, right), (node.right, left)):
        is_product = isinstance(product, cst.BinaryOperation) and isinstance(product.operator, cst.Multiply)
        if is_product and other & (Kind.LOCAL_RANK | Kind.INDEX):  # As in node * gpus_per_node + local_rank.
            return Kind.RANK | Kind.OWN
    return Kind.GPU | Kind.OWN | (Kind.SHIFTED_RANK if both & Kind.BY_RANK == Kind.RANK else Kind.NONE)


def compared(operator: cst.BaseCompOp, other: cst.BaseExpression) -> Kind:
    """Classify the test ``rank <operator> other``. A comparison with -1 or None only asks if the job is distributed."""
    listed = syntax.elements(other)
    values = [syntax.number(each) for each in ([other] if listed is None else listed)]
    if set(values) <= {-1} or syntax.is_name(other, "None") or isinstance(operator, cst.Is | cst.IsNot):
        return Kind.NONE
    if isinstance(operator, cst.LessThan | cst.GreaterThanEqual) and values == [0]:
        return Kind.NONE
    on_first = isinstance(operator, cst.LessThan | cst.LessThanEqual)
    if isinstance(operator, cst.Equal | cst.In | cst.NotEqual | cst.NotIn):
        on_first = (0 in values) == isinstance(operator, cst.Equal | cst.In)
    return Kind.ON_FIRST if on_first else Kind.ON_OTHERS


def as_test(kind: Kind, outcome: bool = True) -> Kind:
    """Return the ranks on which a value of this kind has the truth value ``outcome``."""
    test = kind & Kind.RANK_TEST or (Kind.ON_OTHERS if kind & Kind.ANY_RANK else Kind.NONE)
    return test if outcome or test in (Kind.NONE, Kind.RANK_TEST) else test ^ Kind.RANK_TEST
