"""More ranks and more bytes than the other tests use."""

import pytest
import torch

from commlayer.testing import RankPool
from commlayer.testing.cases import MOVEMENTS, REDUCTIONS, Case, check_cases, ops_for
from tests.support.backends import BACKENDS, device_of

pytestmark = pytest.mark.matrix

ON_THE_CPU = BACKENDS[:-1]


@pytest.mark.parametrize("backend", ON_THE_CPU)
def test_eight_ranks_pass_the_core_of_the_conformance_suite(backend):
    cases = [
        Case(call, dtype, shape=(19, 3), op=op, root=5, rows=rows)
        for call in (*MOVEMENTS, *REDUCTIONS)
        for dtype, rows in ((torch.float32, None), (torch.int16, (0, 3, 1, 0, 5, 2, 2, 1)), (torch.bfloat16, None))
        for op in (ops_for(dtype) if call in REDUCTIONS else ["sum"])
    ]
    with RankPool(8, backend=backend, device=device_of(backend)) as ranks:
        assert ranks.run(check_cases, cases, deadline=240) == [None] * 8


def above_2_gib(comm, dtype):
    """The values repeat with a period that no power of two divides, so a wrapped offset shows."""
    period, count = 101, (2**31 // dtype.itemsize // 202 + 1000) * 202
    row = torch.arange(period).to(dtype)

    def mine():
        return (row + comm.rank).repeat(count // period)

    def holds(t, expected):
        return all(torch.equal(part, expected.expand_as(part)) for part in t.view(-1, period).split(1 << 18))

    def halves_hold(t):
        return all(holds(half, row + rank) for rank, half in enumerate(t.chunk(2)))

    def exchanged(t):
        return comm.recv(t, 0) if comm.rank else comm.send(t, 1) or t

    return {
        "all_reduce": holds(comm.all_reduce(mine()), 2 * row + 1),
        "broadcast": holds(comm.broadcast(mine(), 1), row + 1),
        "all_gather": halves_hold(comm.all_gather(mine())),
        "reduce_scatter": holds(comm.reduce_scatter(mine()), 2 * row + 1),
        "all_to_all": halves_hold(comm.all_to_all(mine())),
        "send": holds(exchanged(mine()), row),
    }


@pytest.mark.large
@pytest.mark.timeout(900)
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
@pytest.mark.parametrize("backend", ON_THE_CPU)
def test_a_tensor_above_2_gib_arrives_whole(backend, dtype):
    with RankPool(2, backend=backend, device="cpu") as ranks:
        for outcomes in ranks.run(above_2_gib, dtype, deadline=800):
            assert all(outcomes.values()), outcomes
