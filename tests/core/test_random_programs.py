"""Seeded random programs, against a computation in one process. ``--programs N`` runs more of them.

A program mixes blocking and async calls on the world and on subgroups. All ranks draw the same calls from the seed,
but each has its own layouts, and waits for its handles at moments of its own.
"""

import dataclasses
import random

import torch

from commlayer.backend import DTYPES
from commlayer.testing.cases import MOVEMENTS, REDUCTIONS, Case, ops_for, reduced, start_case, values
from commlayer.testing.layouts import LAYOUTS, Placed, on_host

STEPS = 30
SIZES = (0, 1, 2, 3, 5)


def random_case(draw, size):
    call, dtype = draw.choice((*MOVEMENTS, *REDUCTIONS)), draw.choice((*DTYPES, torch.float32, torch.float32))
    dimensions = draw.randint(int(call in ("reduce_scatter", "all_to_all", "scatter")), 3)
    shape = (3, 30_000) if draw.random() < 0.03 else tuple(draw.choices(SIZES, k=dimensions))
    return Case(
        call,
        dtype,
        shape,
        op=draw.choice(ops_for(dtype)),
        root=draw.randrange(size),
        rows=tuple(draw.choices(SIZES, k=size)) if shape and draw.random() < 0.5 else None,
        tell_rows=draw.random() < 0.5,
        out_layout=draw.choice((None, None, "contiguous", draw.choice(LAYOUTS))),
        kind=draw.choice(("torch", "torch", "numpy")) if dtype is not torch.bfloat16 else "torch",
    )


def single_call(comm, draw, case):
    """Half the layouts are plain, so that a repeated call finds the call cache on some ranks and not on others."""
    layouts = tuple(draw.choice(("contiguous", draw.choice(LAYOUTS))) for _ in range(comm.world_size))
    case = dataclasses.replace(case, layouts=layouts, async_op=draw.random() < 0.5, seed=draw.randrange(1000))
    return start_case(comm, case)


def chain_of_calls(comm, draw):
    """Each call reads what the one before it writes, without waiting for it."""
    case = Case("all_reduce", draw.choice((torch.int64, torch.int16, torch.uint8)), seed=draw.randrange(1000))
    shape, layouts = (draw.choice(SIZES), 2), draw.choices(LAYOUTS, k=comm.world_size)
    everyone = [values(case, rank, shape) for rank in range(comm.world_size)]
    t, works = Placed(everyone[comm.rank], layouts[comm.rank], "torch", comm.device).array, []
    for _ in range(draw.randint(2, 4)):
        op, root, is_async = draw.choice(ops_for(case.dtype)), draw.randrange(comm.world_size), draw.random() < 0.7
        call = draw.choice(("all_reduce", "reduce", "reduce", "broadcast"))
        arguments = {"all_reduce": (op,), "reduce": (root, op), "broadcast": (root,)}[call]
        outcome = getattr(comm, call)(t, *arguments, async_op=is_async)
        if is_async:
            works.append(outcome)
        total = everyone[root] if call == "broadcast" else reduced(everyone, op)
        everyone = [own if call == "reduce" and rank != root else total for rank, own in enumerate(everyone)]

    def check():
        for work in reversed(works):
            work.wait()
        assert torch.equal(on_host(t), everyone[comm.rank])

    return check


def many_tensors(comm, draw):
    """Some ranks list a tensor a second time, where the others have a copy of it."""
    tensors, expected = [], []
    for _ in range(draw.randint(0, 5)):
        case = Case("all_reduce", draw.choice((torch.int32, torch.int8, torch.bool)), seed=draw.randrange(1000))
        shape, layouts = tuple(draw.choices(SIZES, k=2)), draw.choices(LAYOUTS, k=comm.world_size)
        everyone = [values(case, rank, shape) for rank in range(comm.world_size)]
        tensors.append(t := Placed(everyone[comm.rank], layouts[comm.rank], "torch", comm.device).array)
        expected.append(reduced(everyone, "sum"))
        if draw.random() < 0.3:
            tensors.append(t.T if draw.choices((False, True), k=comm.world_size)[comm.rank] else t.T.clone())
            expected.append(expected[-1].T)
    work = comm.all_reduce_many(tensors, async_op=True)
    return lambda: torch.testing.assert_close([on_host(t) for t in work.wait()], expected)


def random_subgroups(comm, draw):
    """Return this rank's subgroup, or None."""
    colors = [draw.choice((0, 0, 1, None)) for _ in range(comm.world_size)]
    keys = [draw.randrange(3) for _ in range(comm.world_size)]
    return comm.split(colors[comm.rank], keys[comm.rank])


def run_program(comm, seed):
    shared, own = random.Random(seed), random.Random(f"{seed} on rank {comm.rank}")
    groups, cases, checks = [comm, comm], {}, []
    for _ in range(STEPS):
        index, draw = shared.randrange(len(groups)), random.Random(shared.random())
        kind = shared.choices(("new", "repeat", "chain", "many", "object", "barrier", "split"), (6, 6, 2, 2, 1, 1, 0.5))
        if kind == ["split"]:
            groups.append(groups[index] and random_subgroups(groups[index], draw))
        elif (group := groups[index]) is None:
            continue
        elif kind == ["barrier"]:
            group.barrier()
        elif kind == ["object"]:
            assert group.all_gather_object((seed, group.rank)) == [(seed, rank) for rank in range(group.world_size)]
        elif kind in (["chain"], ["many"]):
            checks.append((chain_of_calls if kind == ["chain"] else many_tensors)(group, draw))
        else:
            if kind == ["new"] or group not in cases:
                cases[group] = random_case(draw, group.world_size)
            checks.append(single_call(group, draw, cases[group]))
        while checks and own.random() < 0.4:
            checks.pop(own.randrange(len(checks)))()
    for check in checks:
        check()
    for group in filter(None, reversed(groups[2:])):
        group.close()
    comm.barrier()


def test_random_programs(ranks, pytestconfig):
    for seed in range(pytestconfig.getoption("--programs")):
        try:
            ranks.run(run_program, seed, deadline=60)
        except AssertionError as error:
            raise AssertionError(f"The program with seed {seed} failed.") from error
