"""What a ported script calls: the getters, ``run_ranks`` and ``setting_flag``."""

import argparse
import sys

import pytest

import commlayer
from commlayer.core.settings import load_settings
from tests.support.programs import free_port, launcher, succeeds

PLACE = """
    def place():
        getters = (commlayer.is_launched, commlayer.get_rank, commlayer.get_world_size, commlayer.get_local_rank)
        print(*(getter() for getter in getters), commlayer.device_count(), commlayer.get_device())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "expected"), [(None, ["False 0 1 0 1 cpu"]), ("mpiexec", ["True 0 2 0 2 cpu", "True 1 2 1 2 cpu"])]
)
def test_the_getters_agree_before_during_and_after(script, start, expected):
    program = script(PLACE + "    place()\n    with commlayer.init():\n        place()\n    place()")
    done = succeeds(*(launcher(start) if start else [sys.executable]), program)
    assert sorted(done.stdout.splitlines()) == sorted(expected * 3)


@pytest.mark.slow
def test_they_follow_a_torch_group_that_was_started_by_hand(script):
    program = script(f"""{PLACE}
    def work(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{free_port()}", GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
        place()
        torch.distributed.barrier()
    if __name__ == "__main__":
        torch.multiprocessing.spawn(work, nprocs=2)
    """)
    assert sorted(succeeds(sys.executable, program).stdout.splitlines()) == ["True 0 2 0 2 cpu", "True 1 2 1 2 cpu"]


@pytest.mark.slow
@pytest.mark.parametrize("start", [None, "run", "mpiexec"])
def test_run_ranks_shares_one_parents_arguments_and_returns_once_when_all_are_done(script, tmp_path, start):
    program = script(f"""
        def work(rank, parent):
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{free_port()}")
            commlayer.init().close()
            time.sleep(rank)
            open(f"{{rank}}.result", "w").write(str(parent))
        if __name__ == "__main__":
            commlayer.run_ranks(work, (os.getpid(),), 2)
            print([open(f"{{rank}}.result").read() == str(os.getpid()) for rank in range(2)])
    """)
    assert succeeds(*(launcher(start) if start else [sys.executable]), program, cwd=tmp_path).stdout == "[True, True]\n"


def test_a_flag_is_a_setting_only_when_it_is_given(monkeypatch):
    for name, value in {"BACKEND": "mpi", "DEVICES": "7"}.items():
        monkeypatch.setenv(f"COMMLAYER_{name}", value)
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", action=commlayer.setting_flag("backend"))
    parser.add_argument("--gpus", nargs="+", type=int, default=[0], action=commlayer.setting_flag("devices"))
    for words, stored, devices in (([], [0], (7,)), (["--gpus", "2", "3"], [2, 3], (2, 3))):
        assert vars(parser.parse_args(words)) == {"backend": "mpi", "gpus": stored}
        assert load_settings({})["devices"] == devices
