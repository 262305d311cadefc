"""What the shm backend promises beyond the contract. `test_shm_core` has its arithmetic."""

import json
import os
import re
import shutil
import signal
import site
import stat
import sys
import sysconfig
import threading
import zipfile
from pathlib import Path

import pytest
import torch

import commlayer
from tests.core.test_check import MISMATCHES, mismatch
from tests.support import clusters
from tests.support.backends import pool
from tests.support.programs import COMMLAYER, ROOT, finished, launcher, run, started, succeeds

PACKAGE = ROOT / "backends" / "commlayer_shm"


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch_is_caught_without_the_check_setting(name):
    (message,) = set(pool(3, "shm").run(mismatch, name))
    for line, who, call in zip(
        message.splitlines()[1:3], ("ranks 0, 1:", "rank 2:"), MISMATCHES[name][1:], strict=True
    ):
        assert who in line
        assert call in line
        assert ("test_check.py:" in line) == (name != "async")


def differing_in_a_repeated_call(comm, dtype):
    for shape in ((2, 3), (3, 2)) * 2:
        comm.all_reduce(torch.zeros(shape, dtype=dtype))
    t = torch.full((3, 2) if comm.rank else (2, 3), comm.rank, dtype=dtype)
    with pytest.raises(commlayer.MismatchError, match=r"rank 0: all_reduce\(\w+\[2, 3\], sum\) at test_shm.py"):
        comm.all_reduce(t)
    return t.count_nonzero().item(), comm.all_reduce(t.view(6).int()).count_nonzero().item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool], ids=str)
def test_a_repeated_call_is_compared_too_and_writes_nothing(dtype):
    assert pool(2, "shm").run(differing_in_a_repeated_call, dtype) == [(0, 6), (6, 6)]


def with_nothing_on_one_rank(comm):
    with pytest.raises(commlayer.MismatchError, match=r"rank 0: broadcast\(float32\[0\]"):
        comm.broadcast(torch.ones(comm.rank))
    with pytest.raises(commlayer.MismatchError, match=r"rank 0: all_reduce_many\(\[\]"):
        comm.all_reduce_many([torch.ones(1)] * comm.rank)
    comm.barrier()


def test_an_empty_call_is_compared_too():
    pool(2, "shm").run(with_nothing_on_one_rank)


def with_wrong_recv_splits(comm):
    with pytest.raises(commlayer.MismatchError) as raised:
        comm.all_to_all(torch.ones(3, 2), recv_splits=[3, 1, 1] if comm.rank == 1 else [1, 1, 1])
    comm.barrier()
    return str(raised.value)


def test_wrong_recv_splits_are_caught():
    (message,) = set(pool(3, "shm").run(with_wrong_recv_splits))
    assert "rank 1 expects 6 elements from rank 0, which sends 2. Correct recv_splits" in message


def with_a_wrong_buffer(comm, sent, buffer):
    with comm.split(0) as pair:
        if comm.rank == 0:
            pair.send(sent, 1)
            return None
        with pytest.raises(commlayer.MismatchError) as raised:
            pair.recv(buffer, 0)
        return str(raised.value)


@pytest.mark.parametrize("buffer", [torch.ones(3), torch.ones(0), torch.ones(2, dtype=torch.int32)], ids=str)
def test_a_message_that_does_not_fit_is_caught(buffer):
    message = pool(2, "shm").run(with_a_wrong_buffer, torch.ones(2), buffer)[1]
    assert f"holds {len(buffer)} x {buffer.dtype}, but rank 0 sent 2 x torch.float32" in message


def interrupted(comm, call):
    with comm.split(0) as pair:
        if comm.rank == 0:
            # To another thread than the waiting one, which the kernel may also choose.
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                pair.recv(torch.ones(1), 1) if call == "recv" else pair.all_reduce(torch.ones(1))
        comm.barrier()


@pytest.mark.parametrize("call", ["all_reduce", "recv"])
def test_ctrl_c_gets_through_a_waiting_call(call):
    pool(2, "shm").run(interrupted, call, deadline=30)


def forked(comm):
    comm.all_reduce(torch.ones(1))
    if (child := os.fork()) == 0:
        try:
            comm.all_reduce(torch.ones(1))
        except commlayer.CommError as error:
            os._exit(0 if "forked process" in str(error) and not segments() else 1)
        os._exit(2)
    return os.waitpid(child, 0)[1], comm.all_reduce(torch.ones(1)).item()


def test_a_forked_child_has_no_segment_and_cannot_disturb_the_ranks():
    assert pool(2, "shm").run(forked, deadline=30) == [(0, 2)] * 2


def segments():
    """Return this process's mappings of our nameless files, without the semaphores and tensors of other tests."""
    return re.findall(r"(?m)^.* /dev/shm/(?:#|commlayer-).*", Path("/proc/self/maps").read_text())


def new_segments(comm):
    before = set(segments())
    with comm.split(0) as part:
        for _ in range(2):
            part.all_reduce(torch.ones(1))
        during = set(segments())
    return len(during - before), len(set(segments()) - before)


def test_closing_unmaps_the_segment():
    assert pool(2, "shm").run(new_segments) == [(1, 0)] * 2


def with_dev_shm_of(size, then='exec "$@"'):
    """Return the words that go before a command, which then has a /dev/shm of its own."""
    clusters.require_root("unshare", "mount", packages="util-linux mount")
    return ["unshare", "--mount", "sh", "-c", f"mount -t tmpfs -o size={size} tmpfs /dev/shm && {then}", "sh"]


@pytest.mark.root
def test_in_64_mb_segments_are_private_and_vanish_after_kill_9(script):
    program = script("""
        import shutil
        comm = commlayer.init("shm")
        assert comm.all_reduce(torch.ones(20 << 20)).eq(2).all()
        parts = [comm.split(0) for _ in range(100)]
        assert parts[-1].all_reduce(torch.ones(1 << 20)).eq(2).all()
        places = [line.split()[0] for line in open("/proc/self/maps") if " /dev/shm/" in line]
        modes = {os.stat(f"/proc/self/map_files/{place}").st_mode for place in places}
        comm.rank or print(*modes, os.listdir("/dev/shm"), shutil.disk_usage("/dev/shm").used > 0, flush=True)
        comm.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    done = run(*with_dev_shm_of("64m", '{ "$@"; df --output=used /dev/shm | tail -1; }'), *launcher("run"), program)
    assert done.stdout.split() == [str(stat.S_IFREG | 0o600), "[]", "True", "0"], done.stderr


@pytest.mark.root
@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("head -c 1020K /dev/zero >/dev/shm/full", "KiB in /dev/shm, which has 4 KiB free (No space left on device)"),
        ("mount -o remount,ro /dev/shm", "no file can be made in /dev/shm (Read-only file system)"),
    ],
)
def test_no_room_is_an_error_at_start_up_on_every_rank(script, setup, cause):
    program = script("""
        try:
            commlayer.init("shm")
        except commlayer.LaunchError as error:
            print(error)
    """)
    done = succeeds(*with_dev_shm_of("1m", f'{setup} && exec "$@"'), *launcher("run"), program)
    assert [cause in line for line in done.stdout.splitlines()] == [True, True], done.stdout


@pytest.mark.root
def test_a_split_that_finds_no_room_leaves_its_parent_usable(script):
    program = script("""
        comm = commlayer.init("shm")
        comm.rank or os.system("cat /dev/zero >/dev/shm/full")
        try:
            comm.split(0)
        except commlayer.LaunchError as error:
            print("No space left" in str(error), comm.all_reduce(torch.ones(())).item())
        comm.rank or os.remove("/dev/shm/full")
        print(comm.split(0).world_size)
    """)
    done = succeeds(*with_dev_shm_of("4m"), *launcher("run"), program)
    assert sorted(done.stdout.splitlines()) == ["2", "2", "True 2.0", "True 2.0"]


@pytest.mark.root
def test_across_hosts_it_names_the_backends_that_can(script, tmp_path):
    program = script("commlayer.init('shm')")
    with clusters.two_hosts(tmp_path) as hosts:
        command = (*COMMLAYER, "run", "--nnodes", 2, "--master-addr", hosts.addresses[0], "--node-rank")
        with started(*hosts.on(0), *command, 0, program) as first, started(*hosts.on(1), *command, 1, program) as last:
            for done in (finished(first), finished(last)):
                assert done.returncode == 1
                assert (
                    "this job has several hosts. To fix it: choose a backend that crosses hosts: shm+gloo"
                    in done.stderr
                )


@pytest.mark.matrix
@pytest.mark.timeout(900)
def test_a_random_run_on_2_to_8_ranks_under_the_sanitizers(tmp_path):
    folder = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=shutil.ignore_patterns("*.so"))
    flags = ["-std=gnu11", "-O2", "-g", "-fopenmp-simd", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags += ["-Wall", "-Wextra", "-Wconversion", "-Werror", "-isystem", sysconfig.get_path("include")]
    succeeds("gcc", "-shared", "-fPIC", *flags, *folder.glob("native/*.c"), "-o", folder / "_core.abi3.so")
    runtimes = [succeeds("gcc", f"-print-file-name={name}.so").stdout.strip() for name in ("libasan", "libstdc++")]
    env = {"PYTHONPATH": str(tmp_path), "LD_PRELOAD": " ".join(runtimes)}
    env["ASAN_OPTIONS"] = "detect_leaks=0:quarantine_size_mb=16:malloc_context_size=0"  # Python frees little at exit.
    done = succeeds(*launcher("run", 8), ROOT / "tests" / "adapters" / "shm_stress.py", 0, 100, env=env, deadline=800)
    assert done.stdout.splitlines() == [f"passed with {folder / '_core.abi3.so'}"] * 8


@pytest.mark.install
@pytest.mark.parametrize(
    ("variables", "reason"),
    [({"CC": "no-such-compiler"}, "no-such-compiler"), ({"CFLAGS": "-nostdinc"}, "No such file or directory")],
)
def test_without_a_compiler_the_package_installs_and_doctor_says_why(tmp_path, variables, reason):
    succeeds(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT, env=variables, deadline=250)
    zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).extractall(tmp_path / "site")
    # Without -S, the editable install would supply the checkout's core.
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *site.getsitepackages()])}
    done = succeeds(sys.executable, "-S", *COMMLAYER[1:], "doctor", "--json", cwd=tmp_path, env=env)
    backends = json.loads(done.stdout)["backends"]
    assert (backends["gloo"]["usable"], backends["shm"]["usable"]) == (True, False)
    assert reason in backends["shm"]["detail"]
    assert "install a C compiler" in backends["shm"]["fix"]
