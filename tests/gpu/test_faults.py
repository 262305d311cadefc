"""A rank goes wrong on NCCL, whose calls return before they have run."""

import re

import pytest

from tests.gpu.jobs import run_on_gpus

pytestmark = pytest.mark.gpu

START = """
comm = commlayer.init(timeout=8)
t, peer = torch.ones(3, device=comm.device), 1 - comm.rank
model = commlayer.nn.DistributedDataParallel(torch.nn.Linear(3, 1).to(comm.device)) if sys.argv[1:] == ["ddp"] else None
comm.all_reduce(t).tolist(), comm.sendrecv(t, peer, t, peer).tolist()
def load_batch():
    time.sleep(60 * comm.rank)
"""
STACK = r'Stack of rank 1 \(pid \d+ on .*\n(  .*\n)*  File ".*program.py", .* in load_batch\n'


@pytest.mark.parametrize(
    ("then", "call", "missed"),
    [
        ("comm.all_reduce(t); comm.broadcast(t).tolist()", "all_reduce(float32[3], sum)", "call #2, all_reduce"),
        (
            "comm.all_reduce(t, 'max', async_op=True); comm.close()",
            "all_reduce(float32[3], max)",
            "call #2, all_reduce",
        ),
        ("comm.recv(t, peer).tolist()", "recv(float32[3], rank 1)", "this call"),
    ],
    ids=["blocking", "async", "message"],
)
def test_a_late_rank_on_nccl_is_named_with_its_stack(script, then, call, missed):
    done = run_on_gpus("nccl", script(f"{START}load_batch()\n{then}"), deadline=55)
    assert (
        f"CommTimeoutError: {call} failed on rank 0 (nccl): after 8 s, rank 1 never arrived at {missed}" in done.stderr
    )
    assert re.search(STACK, done.stderr)
    assert "rank 0 exited with status 1" in done.stderr


def test_a_hanging_call_on_nccl_stays_timed_while_the_host_enqueues_more(script):
    then = "comm.all_reduce(t)\nwhile True: time.sleep(0.1); comm.broadcast(t)"
    done = run_on_gpus("nccl", script(f"{START}load_batch()\n{then}"), deadline=55)
    assert "all_reduce(float32[3], sum) failed on rank 0 (nccl): after 8 s, rank 1 never arrived" in done.stderr


def test_a_late_rank_in_torchs_own_nccl_group_is_named_before_torch_gives_up(script):
    program = script(f"""{START}
import threading
for step in range(4):
    if step == 3:
        threading.Timer(13, os._exit, [7]).start()  # torch's timeout is 18 s.
        load_batch()
    model(t).sum().backward()
    model.module.weight.grad.tolist()
""")
    done = run_on_gpus("nccl", program, "ddp", deadline=55)
    assert re.search(
        r"call #\d+ of torch's process group failed on rank 0 \(nccl\): after 8 s, rank 1 never", done.stderr
    )
    assert re.search(STACK, done.stderr)


def test_an_idle_job_on_nccl_gets_no_report(script):
    done = run_on_gpus("nccl", script(f"{START}model(t).sum().backward()\ntime.sleep(10)"), "ddp")
    assert (done.returncode, "commlayer." in done.stderr) == (0, False), done.stderr


@pytest.mark.simulated
def test_a_receive_behind_a_long_kernel_outlasts_a_sender_that_has_closed(script):
    """NCCL would have buffered the message. The simulator does not, so the receive stays pending for good."""
    program = script(f"""{START}
if comm.rank == 0:
    comm.recv(t, 1)
    time.sleep(5)
    print("alive", flush=True)
    os._exit(0)
""")
    assert run_on_gpus("nccl", program, deadline=55).stdout == "alive\n"


def test_sizes_that_differ_on_nccl_are_a_mismatch(script):
    program = script(f"{START}comm.all_reduce(t.repeat(1 + 100_000 * comm.rank)).tolist()\ncomm.barrier()")
    done = run_on_gpus("nccl", program, deadline=55)
    assert done.returncode != 0
    assert re.search(
        r"MismatchError: .*call #2 differs between ranks:\n  rank 0: all_reduce\(float32\[3\]", done.stderr
    )


def test_a_rank_that_leaves_nccl_without_the_call_is_named(script):
    program = script(f"{START}os._exit(0) if comm.rank else comm.all_reduce(t).tolist()")
    done = run_on_gpus("nccl", program, deadline=55)
    assert done.returncode != 0
    assert re.search("rank 1 died|remote process exited", done.stderr)  # NCCL itself may notice first.


def test_an_error_ends_pending_calls_on_every_nccl_communicator_without_the_peer(script):
    """Rank 1 stays until rank 0 has left its block."""
    program = script(f"""{START}
left, part = os.path.join(os.path.dirname(__file__), "left"), comm.split(0)
# Launch each kernel once. CUDA loads it then, and that would wait for the pending calls.
part.all_reduce(t * 1, "max"), torch.distributed.all_reduce(t), comm.barrier()
try:
    with comm:
        if comm.rank == 0:
            comm.all_reduce(t, async_op=True), part.all_reduce(t * 1, "max", async_op=True)
            torch.distributed.all_reduce(t * 1, async_op=True), comm.recv(t * 1, 1, async_op=True)
        while comm.rank and not os.path.exists(left):
            time.sleep(0.05)
        raise KeyError
except KeyError:
    open(left, "w").close()
    print("left")
""")
    done = run_on_gpus("nccl", program, deadline=55)
    assert (done.returncode, done.stdout.split(), "Timeout" in done.stderr) == (0, ["left"] * 2, False), done.stderr
