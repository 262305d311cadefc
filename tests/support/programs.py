"""Runs real commands, each with a deadline."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from commlayer.jobs.mpiexec import DEFAULT_VARIABLES, find_mpiexec

ROOT = Path(__file__).parents[2]
COMMLAYER = [sys.executable, "-m", "commlayer"]


@contextlib.contextmanager
def started(*command, env=None, cwd=None):
    with subprocess.Popen(
        [str(part) for part in command],
        env={"COMMLAYER_DEVICE": "cpu", **os.environ, **(env or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            for signum in (signal.SIGTERM, signal.SIGKILL):
                if process.poll() is None:
                    os.killpg(process.pid, signum)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(5)


def finished(process, deadline=120):
    out, err = process.communicate(timeout=deadline)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*command, deadline=120, **options):
    with started(*command, **options) as process:
        return finished(process, deadline)


def succeeds(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def launcher(name, nprocs=2):
    """Return the words that go before a script."""
    if name == "mpiexec":
        variables = [f"{key}={value}" for key, value in DEFAULT_VARIABLES.items()]
        return ["env", *variables, find_mpiexec(), "-n", nprocs, sys.executable]
    if name == "horovodrun":
        return [Path(sys.executable).with_name(name), "--gloo", "-np", nprocs, sys.executable]
    if name == "bagua":
        address = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
        return [sys.executable, "-m", "bagua.distributed.launch", "--nproc_per_node", nprocs, *address]
    if name == "torchrun":
        address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", nprocs, *address]
    return [*COMMLAYER, "profile" if name == "profile" else "run", "-n", nprocs]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def is_running(pid):
    """A zombie counts as gone: in a container, nothing may be there to reap it."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")
