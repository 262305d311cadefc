"""Random calls on shm, in groups of each size from 2 up: ``shm_stress.py SEED ROUNDS``, under a launcher.

Ranks dawdle at random, so that they spin and sleep in every order. Every other group has tiny slots and rings, so that
its calls take many steps.
"""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import commlayer
from commlayer.backend import DTYPES
from commlayer.testing.cases import MOVEMENTS, REDUCTIONS, Case, check_cases, ops_for, values
from commlayer.testing.layouts import same_bits
from commlayer_shm import _core, segment


def random_case(draw, size):
    call, dtype = draw.choice((*MOVEMENTS, *REDUCTIONS)), draw.choice(DTYPES)

    def length():
        return max(0, 2 ** draw.choice([0, 3, 6, 8, 10, 12, 15]) + draw.randint(-3, 3))

    return Case(
        call,
        dtype,
        (length(),),
        op=draw.choice(ops_for(dtype)),
        root=draw.randrange(size),
        rows=draw.choice([None, tuple(length() for _ in range(size))]),
        tell_rows=draw.random() < 0.5,
        layouts=tuple(draw.choice(["contiguous", "offset"]) for _ in range(size)),
        async_op=draw.random() < 0.2,
        seed=draw.randrange(1000),
    )


def pass_around(comm, case):
    before, after = (comm.rank - 1) % comm.world_size, (comm.rank + 1) % comm.world_size
    mine, theirs = (values(case, rank, case.shape) for rank in (comm.rank, before))
    with ThreadPoolExecutor(1) as thread:
        sent = thread.submit(comm.send, mine, after)
        assert same_bits(comm.recv(torch.empty_like(mine), before), theirs), case
        sent.result()


def differ(comm, case):
    with pytest.raises(commlayer.MismatchError, match="differs between ranks"):
        comm.all_reduce(torch.ones(case.shape[0] + (comm.rank == case.root), dtype=case.dtype))


def stress(comm, seed, rounds):
    shared, own = random.Random(seed), random.Random(f"{seed} {comm.rank}")
    for _ in range(rounds):
        case = random_case(shared, comm.world_size)
        time.sleep(own.choice([0, 0, 0, 0, 0.0001, 0.002]))
        check_cases(comm, [case] * shared.choice([1, 1, 2]))
        shared.choice([pass_around, differ, *[lambda *_: None] * 6])(comm, case)
    comm.barrier()


def main(seed, rounds):
    usual = segment.choose_layout
    with commlayer.init("shm", device="cpu") as world:
        for size in range(2, world.world_size + 1):
            for choose in (usual, lambda *_: segment.Layout(1024, 256)):
                segment.choose_layout = choose
                if (comm := world.split(0 if world.rank < size else None, key=-world.rank)) is not None:
                    with comm:
                        stress(comm, f"{seed} {size} {choose is usual}", int(rounds))
        print("passed with", _core.__file__)


if __name__ == "__main__":
    main(*sys.argv[1:])
