import os
import signal
import sys
import textwrap
import threading

import pytest
import torch

import commlayer
from tests.support.programs import run, succeeds

pytestmark = pytest.mark.slow


def gathered(comm, offset):
    return comm.backend, comm.rank, comm.all_gather(torch.tensor(comm.rank + offset))


def test_results_come_in_rank_order_and_the_caller_is_left_as_it_was(backend):
    before = signal.getsignal(signal.SIGINT), dict(os.environ)
    results = commlayer.spawn(gathered, 3, args=(10,), backend=backend)
    assert [(name, rank, t.tolist()) for name, rank, t in results] == [(backend, r, [10, 11, 12]) for r in range(3)]
    assert (signal.getsignal(signal.SIGINT), dict(os.environ)) == before


def raise_on_rank_1(comm):
    if comm.rank == 1:
        raise KeyError("lost")
    comm.barrier()


def test_the_first_error_comes_back_with_its_rank_and_traceback(backend):
    with pytest.raises(commlayer.CommError, match=r"(?s)rank 1 failed.*raise_on_rank_1.*KeyError: 'lost'"):
        commlayer.spawn(raise_on_rank_1, 2, backend=backend)


def test_mistakes_are_refused_before_any_process_starts():
    with pytest.raises(TypeError, match="top level"):
        commlayer.spawn(gathered, 2, [threading.Lock()])
    with pytest.raises(ValueError, match="nprocs"):
        commlayer.spawn(gathered, 0)
    with pytest.raises(commlayer.ConfigError, match="'timeout'"):
        commlayer.spawn(gathered, 2, timout=5)


MAIN = """
    import dataclasses

    @dataclasses.dataclass
    class Result:
        rank: int

    def work(comm):
        return Result(comm.rank)

    if {condition}:
        print(commlayer.spawn(work, 2))
"""


def test_functions_and_classes_of_the_main_script(script):
    done = succeeds(sys.executable, script(MAIN.format(condition='__name__ == "__main__"')))
    assert done.stdout == "[Result(rank=0), Result(rank=1)]\n"


def test_functions_and_classes_of_a_main_module_without_a_file_as_in_a_notebook():
    cell = "import commlayer\n" + textwrap.dedent(MAIN.format(condition=True))
    cell += "assert type(commlayer.spawn(lambda comm: work(comm), 1)[0]) is Result"
    assert succeeds(sys.executable, "-c", cell).stdout == "[Result(rank=0), Result(rank=1)]\n"


def test_a_script_without_a_main_guard_is_told_so(script):
    done = run(sys.executable, script(MAIN.format(condition="True")))
    assert done.returncode == 1
    assert 'Call it under if __name__ == "__main__"' in done.stderr
