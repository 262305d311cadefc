"""A folder keeps one whole checkpoint through async saves, other jobs and kills."""

import errno
import sys
import threading
from unittest import mock

import pytest
import torch

import commlayer
from commlayer import checkpoint, nn
from commlayer.checkpoint import folder as folders
from commlayer.checkpoint import loading, objects, pieces
from tests.support.backends import pool
from tests.support.programs import eventually, run, succeeds


def state_at(step):
    return {"step": step, "head": nn.PartialFC(4, 5), "steps": torch.full((3,), step)}


def step_in(comm, folder):
    state = checkpoint.load(folder, state_at(0))
    return state["step"], *state["steps"].tolist()


def held_back(release):
    write = pieces.write
    return mock.patch.object(pieces, "write", lambda *arguments: release.wait(60) and write(*arguments))


def trains_beside_a_save(comm, folder):
    checkpoint.save(folder, state_at(1))
    with held_back(release := threading.Event()):
        work = checkpoint.save(folder, state := state_at(2), async_op=True)
        state["steps"].add_(comm.all_reduce(1))
        assert (work.is_completed(), checkpoint.read(folder, "step")) == (False, 1)
        comm.barrier()
        release.set()
        assert step_in(comm, folder) == (2,) * 4
    assert work.wait() is None
    with comm.split(0) as other:
        for step in (3, 4):
            checkpoint.save(folder, {"step": step}, comm=other, async_op=True)
    return checkpoint.read(folder, "step")


def test_an_async_save_has_copied_the_state_and_later_calls_wait_for_it(three_ranks, tmp_path):
    assert three_ranks.run(trains_beside_a_save, tmp_path) == [4] * 3


def saves_sizes_in_turn(comm, folder):
    """The ranks' states are equal, so in the first save only one of them has anything to write."""
    for size in (0, 2**21 + 1, 5, 2**21):
        with mock.patch.object(objects, "random_state", return_value=None):
            checkpoint.save(folder, {"t": torch.arange(size), "one": torch.ones(1)}, async_op=True).wait()
        assert torch.equal(checkpoint.read(folder, "t"), torch.arange(size))


def test_async_saves_of_any_sizes_follow_each_other(tmp_path):
    pool(2, "shm").run(saves_sizes_in_turn, tmp_path)


def fails_in_the_background(comm, folder):
    checkpoint.save(folder, state_at(1))
    with mock.patch.object(pieces.os, "fsync", side_effect=OSError(errno.ENOSPC, "No space") if comm.rank else None):
        work = checkpoint.save(folder, state_at(2), async_op=True)
        if comm.rank == 0:
            with pytest.raises(commlayer.CheckpointError, match=r"rank 1: .* \(No space\)"):
                work.wait()
        with pytest.raises(commlayer.CheckpointError, match="nothing waited for it"):
            checkpoint.save(folder, state_at(3))
    return step_in(comm, folder), len(list(folder.iterdir()))


def test_a_failed_async_save_is_raised_on_all_ranks_and_leaves_nothing(tmp_path):
    assert pool(2, "shm").run(fails_in_the_background, tmp_path) == [((1,) * 4, 2)] * 2


def changes_during_a_save(comm, folder):
    checkpoint.save(folder, state_at(1))
    state, write = state_at(2), pieces.write
    with (
        mock.patch.object(pieces, "write", lambda *arguments: (state["steps"].add_(1), write(*arguments))[1]),
        pytest.raises(commlayer.CheckpointError, match="has changed during the save"),
    ):
        checkpoint.save(folder, state)
    return step_in(comm, folder)


def test_a_file_that_would_not_match_its_checksums_replaces_nothing(tmp_path):
    assert pool(1, "shm").run(changes_during_a_save, tmp_path) == [(1,) * 4]


def meets_another_saver(comm, folder, has_locks):
    """Each rank is a job of its own. Rank 1's saves while rank 0's save is under way."""
    no_locks = mock.patch.object(folders.fcntl, "lockf", side_effect=OSError(errno.ENOLCK, "No locks"))
    errors = ""
    with comm.split(comm.rank) as job:
        if comm.rank == 1:
            comm.barrier()
            try:
                checkpoint.save(folder, {"step": 9}, comm=job)
            except commlayer.CheckpointError as error:
                errors = str(error)
            comm.barrier()
        else:
            with held_back(release := threading.Event()), mock.patch.dict({}) if has_locks else no_locks:
                work = checkpoint.save(folder, {"step": 1}, comm=job, async_op=True)
                assert eventually(lambda: list(folder.glob("*/manifest.json")))
                with job.split(0) as other, pytest.raises(commlayer.CheckpointError, match="Another job is saving"):
                    checkpoint.save(folder, {"step": 2}, comm=other)
                comm.barrier()
                comm.barrier()
                release.set()
                try:
                    work.wait()
                except commlayer.CheckpointError:
                    assert not has_locks
    comm.barrier()
    return "Another job is saving" in errors, checkpoint.read(folder, "step")


@pytest.mark.parametrize(("has_locks", "outcome"), [(True, (True, 1)), (False, (False, 9))])
def test_of_two_savers_one_is_refused(tmp_path, has_locks, outcome):
    assert pool(2, "shm").run(meets_another_saver, tmp_path, has_locks)[1] == outcome


def loads_while_replaced(comm, folder, moment):
    checkpoint.save(folder, state := state_at(1))
    saved, original = state["head"].weight.clone(), getattr(loading, moment)
    replacements = iter([state_at(2)])

    def replacing(*arguments):
        result = original(*arguments)
        for replacement in replacements:
            checkpoint.save(folder, replacement)
        return result

    with mock.patch.object(loading, moment, replacing):
        state = checkpoint.load(folder, state_at(0))
    return state["step"], torch.equal(state["head"].weight, saved)


@pytest.mark.parametrize(("moment", "outcome"), [("inspect", (2, False)), ("_plan", (1, True))])
def test_a_load_beside_a_save_gets_one_whole_checkpoint(tmp_path, moment, outcome):
    assert pool(1, "shm").run(loads_while_replaced, tmp_path, moment) == [outcome]


@pytest.mark.slow
def test_a_process_that_exits_finishes_its_async_save(script, tmp_path):
    program = script("commlayer.init(); commlayer.checkpoint.save(sys.argv[1], {'step': 1}, async_op=True)")
    succeeds(sys.executable, program, tmp_path / "run")
    assert checkpoint.read(tmp_path / "run", "step") == 1


@pytest.mark.slow
@pytest.mark.parametrize("async_op", [False, True])
def test_killing_any_rank_at_each_file_operation_leaves_one_whole_checkpoint(script, tmp_path, async_op):
    """Two forked ranks save twice. One of them kills itself at its n-th file operation of the second save."""
    program = script(f"""
        import itertools, pathlib
        from commlayer import checkpoint, nn
        from commlayer.checkpoint import pieces

        def rank(index, victim, moment, folder):
            commlayer.init("shm", rank=index, world_size=2, init_method=f"file://{{folder}}.store", timeout=20)
            events = itertools.count()

            def kill(event, arguments=()):
                is_file = event.startswith(("open", "os.", "shutil.", "fcntl.")) and event != "os.kill"
                if is_file and index == victim and next(events) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)

            for step in (1, 2):
                state = {{"step": step, "head": nn.PartialFC(4, 5), "steps": torch.full((3,), step)}}
                work = checkpoint.save(folder, state, async_op={async_op})
                work and work.wait()
                if step == 1:
                    sys.addaudithook(kill)
                    os.fsync = lambda *_, sync=os.fsync: (kill("os.fsync"), sync(*_))
            os._exit(0)

        for victim in range(2):
            for moment in itertools.count():
                folder, pids = pathlib.Path(sys.argv[1], f"{{victim}}-{{moment:03}}"), []
                for index in range(2):
                    pids.append(os.fork() or rank(index, victim, moment, folder))
                status = os.waitpid(pids[victim], 0)[1]
                os.kill(pids[1 - victim], signal.SIGKILL)
                os.waitpid(pids[1 - victim], 0)
                if status == 0:
                    break
                assert os.WTERMSIG(status) == signal.SIGKILL
        """)
    (kills := tmp_path / "kills").mkdir()
    done = run(sys.executable, program, kills, deadline=280)
    assert done.returncode == 0, done.stderr
    for victim, least in ((0, 10), (1, 2)):
        found = [pool(3, "gloo").run(step_in, folder)[0] for folder in sorted(kills.glob(f"{victim}-???"))]
        assert found == sorted(found)
        assert set(found) == {(1,) * 4, (2,) * 4}
        assert found.count((1,) * 4) >= least
    pool(1, "shm").run(changes_during_a_save, crashed := kills / "1-001")
    assert len(list(crashed.iterdir())) == 2
