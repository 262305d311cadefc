"""The conformance suite as pytest tests."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from commlayer.backend import DTYPES
from commlayer.core.communicator import Communicator
from commlayer.testing import behaviours, ordering
from commlayer.testing.cases import MOVEMENTS, REDUCTIONS, Case, check_cases, ops_for
from commlayer.testing.layouts import LAYOUTS
from commlayer.testing.pool import RankPool

_CALLS = (*MOVEMENTS, *REDUCTIONS)
_NEED_ROWS = ("reduce_scatter", "all_to_all", "scatter")
#: Each public function of these modules is a test.
_PROMISES = [
    function
    for module in (behaviours, ordering)
    for name, function in vars(module).items()
    if inspect.isfunction(function) and function.__module__ == module.__name__ and not name.startswith("_")
]


@st.composite
def random_cases(draw: st.DrawFn, world_size: int, kinds: Sequence[str]) -> Case:
    call, dtype = draw(st.sampled_from(_CALLS)), draw(st.sampled_from(DTYPES))
    sizes = st.sampled_from([1, 2, 3, 5, 0])
    shape = tuple(draw(st.lists(sizes, min_size=int(call in _NEED_ROWS), max_size=4)))
    return Case(
        call,
        dtype,
        shape,
        op=draw(st.sampled_from(ops_for(dtype))),
        root=draw(st.integers(0, world_size - 1)),
        rows=draw(st.none() | st.tuples(*[sizes] * world_size)) if shape else None,
        tell_rows=draw(st.booleans()),
        layouts=draw(st.tuples(*[st.sampled_from(LAYOUTS)] * world_size)),
        out_layout=draw(st.none() | st.sampled_from(LAYOUTS)),
        kind="torch" if dtype is torch.bfloat16 else draw(st.sampled_from(kinds)),
        async_op=draw(st.booleans()),
        seed=draw(st.integers(0, 1000)),
    )


class Conformance:
    """Subclass it under a name that starts with ``Test``, and set `backend`."""

    backend: ClassVar[str]
    #: Further arguments of ``init()``.
    settings: ClassVar[Mapping[str, Any]] = {"device": "cpu"}
    world_sizes: ClassVar[Sequence[int]] = (1, 2, 3)
    #: The kinds of array to pass, out of torch, numpy and cupy.
    kinds: ClassVar[Sequence[str]] = ("torch", "numpy")
    #: The number of seeded random cases for each world size.
    examples: ClassVar[int] = 250

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize("world_size", self.world_sizes, scope="class")

    @pytest.fixture(scope="class")
    @classmethod
    def ranks(cls, world_size: int) -> Iterator[RankPool]:
        with RankPool(world_size, backend=cls.backend, **cls.settings) as pool:
            yield pool

    @pytest.mark.parametrize("call", _CALLS)
    def test_every_dtype_and_op(self, ranks: RankPool, call: str) -> None:
        ranks.run(
            check_cases,
            [
                Case(call, dtype, shape=(12, 7), op=op, root=ranks.nprocs - 1)
                for dtype in DTYPES
                for op in (ops_for(dtype) if call in REDUCTIONS else ["sum"])
            ],
        )

    @pytest.mark.parametrize("call", _CALLS)
    def test_every_layout(self, ranks: RankPool, call: str) -> None:
        cases = [
            Case(call, dtype, (4, 3, 2, 2), layouts=(layout, "contiguous"), out_layout=layout, kind=kind)
            for layout, kind, dtype in itertools.product(LAYOUTS, self.kinds, (torch.float32, torch.complex64))
        ]
        shapes = [(0,), (3, 0), (1,), *([] if call in _NEED_ROWS else [()])]
        for shape, kind, dtype in itertools.product(shapes, self.kinds, (torch.float32, torch.int16)):
            cases.append(Case(call, dtype, shape, layouts=("column", "contiguous"), kind=kind))
        ranks.run(check_cases, cases)

    @pytest.mark.parametrize("call", _CALLS)
    def test_large_tensors(self, ranks: RankPool, call: str) -> None:
        """Routes and libraries change their method with the size."""
        skewed = (0,) * (ranks.nprocs - 1) + (200_003,)
        cases = [
            Case(call, dtype, (rows,), op=op, rows=split)
            for dtype, op in ((torch.float32, "sum"), (torch.float32, "max"), (torch.int16, "prod"))
            for rows, split in ((300_000, None), (200_003, skewed))
        ]
        ranks.run(check_cases, cases)

    def test_random_shapes_strides_and_splits(self, ranks: RankPool) -> None:
        # No shrinking: each failure costs a restart of the ranks, and the cases are small already.
        @settings(
            max_examples=self.examples,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        @given(random_cases(ranks.nprocs, self.kinds))
        def check(case: Case) -> None:
            ranks.run(check_cases, [case])

        check()

    @pytest.mark.parametrize("promise", _PROMISES, ids=lambda promise: promise.__name__)
    def test_promise(self, ranks: RankPool, promise: Callable[[Communicator], None]) -> None:
        ranks.run(promise)
