"""What is measured: each collective described as data, and the cases that a run's flags select."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from commlayer.backend import ReduceOp
from commlayer.core.arguments import is_defined
from commlayer.core.communicator import Communicator
from commlayer.core.operands import DTYPE_NAMES
from commlayer.errors import ConfigError
from commlayer.options import nearest

#: A part of a result: the rank whose input it comes from (None for the reduction), and the index of the share.
Piece = tuple[int | None, int]


class Collective(NamedTuple):
    """A collective to measure. The root is rank 0. A buffer is either the whole size, or one rank's share of it."""

    #: Makes the call, given the communicator, the output, the input and the op.
    call: Callable[[Communicator, Tensor, Tensor, Any], Tensor | None]
    #: Given a rank and the number of ranks, returns the equally long pieces of that rank's correct result.
    pieces: Callable[[int, int], list[Piece]]
    #: Given the number of ranks, returns nccl-tests' ratio of busbw to algbw.
    bus_factor: Callable[[int], float]
    sends: str = "whole"
    #: None for a call that works in place.
    receives: str | None = None
    reduces: bool = False


def _others_share(ranks: int) -> float:
    return (ranks - 1) / ranks


COLLECTIVES = {
    "all_reduce": Collective(
        lambda comm, out, t, op: comm.all_reduce(t, op),
        lambda rank, ranks: [(None, 0)],
        lambda ranks: 2 * _others_share(ranks),
        reduces=True,
    ),
    "all_gather": Collective(
        lambda comm, out, t, op: comm.all_gather(t, out=out),
        lambda rank, ranks: [(source, 0) for source in range(ranks)],
        _others_share,
        sends="share",
        receives="whole",
    ),
    "reduce_scatter": Collective(
        lambda comm, out, t, op: comm.reduce_scatter(t, op, out=out),
        lambda rank, ranks: [(None, rank)],
        _others_share,
        receives="share",
        reduces=True,
    ),
    "broadcast": Collective(lambda comm, out, t, op: comm.broadcast(t), lambda rank, ranks: [(0, 0)], lambda ranks: 1),
    "reduce": Collective(
        lambda comm, out, t, op: comm.reduce(t, 0, op),
        lambda rank, ranks: [(rank or None, 0)],
        lambda ranks: 1,
        reduces=True,
    ),
    "all_to_all": Collective(
        lambda comm, out, t, op: comm.all_to_all(t, recv_splits=[len(t) // comm.world_size] * comm.world_size, out=out),
        lambda rank, ranks: [(source, rank) for source in range(ranks)],
        _others_share,
        receives="whole",
    ),
    "gather": Collective(
        lambda comm, out, t, op: comm.gather(t, out=out),
        lambda rank, ranks: [] if rank else [(source, 0) for source in range(ranks)],
        _others_share,
        sends="share",
        receives="whole",
    ),
    "scatter": Collective(
        lambda comm, out, t, op: comm.scatter(t, out=out),
        lambda rank, ranks: [(0, rank)],
        _others_share,
        receives="share",
    ),
}
# nccl-tests' and torch's other names.
_SYNONYMS = {"half": "float16", "float": "float32", "double": "float64", "fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Case:
    collective: str
    dtype: str
    op: ReduceOp | None
    size_bytes: int
    #: As in nccl-tests: the elements of a share, or of the whole for a call that works in place.
    count: int

    def __str__(self) -> str:
        return f"{self.collective} of {self.size_bytes} bytes of {self.dtype}" + (f" ({self.op})" if self.op else "")


def choices(text: str, known: Collection[str], flag: str) -> list[str]:
    """Read a list such as ``all_reduce, AllGather``, or ``all``."""
    by_letters = {name.replace("_", ""): name for name in known}
    chosen: list[str] = []
    for given in text.replace(",", " ").split() or [""]:
        letters = given.lower().removeprefix("torch.").replace("_", "")
        name = by_letters.get(_SYNONYMS.get(letters, letters)) or by_letters.get(letters.replace("-", ""))
        if name is None and letters != "all":
            raise ConfigError(
                f"{flag} has no {given!r}; did you mean {nearest(given.lower(), known)!r}? "
                f"The choices are {', '.join(known)} and all."
            )
        chosen += [name] if name else known
    return list(dict.fromkeys(chosen))


def make_cases(collectives: str, dtypes: str, ops: str, sizes: Sequence[int], world_size: int) -> list[Case]:
    """Build the cases. Sizes are rounded down to whole elements for each rank, and undefined ops are left out."""
    reductions = [ReduceOp(name) for name in choices(ops, [op.value for op in ReduceOp], "--ops")]
    cases = []
    for name, dtype_name in itertools.product(
        choices(collectives, COLLECTIVES, "--collectives"), choices(dtypes, DTYPE_NAMES, "--dtypes")
    ):
        collective, dtype = COLLECTIVES[name], DTYPE_NAMES[dtype_name]
        unit = dtype.itemsize * (world_size if collective.receives else 1)
        chosen: Sequence[ReduceOp | None] = [op for op in reductions if is_defined(op, dtype)]
        for op, size in itertools.product(chosen if collective.reduces else [None], sizes):
            if size >= unit:
                cases.append(Case(name, dtype_name, op, size // unit * unit, size // unit))
    if not cases:
        raise ConfigError(
            "These flags leave nothing to measure. A size must hold an element for each rank, avg needs floating-point "
            "or complex numbers, and max, min and prod take no complex ones."
        )
    return list(dict.fromkeys(cases))
