"""The compiled core by itself, with a thread for each rank. That works since every call releases the GIL."""

import contextlib
import itertools
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from commlayer.backend import ReduceOp
from commlayer.testing.cases import ops_for
from commlayer_shm import _core, segment
from commlayer_shm.adapter import _NUMBERS, _codes

SMALL = segment.Layout(slot_bytes=1024, ring_bytes=128)
COMBINE = {"sum": torch.add, "avg": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}


class Different(Exception):
    pass


@contextlib.contextmanager
def team(size, kernels=None, layout=SMALL, check=None):
    """Yield a function that runs ``fn(rank, channel)`` on every rank."""
    deadline = time.monotonic() + 60

    def within_the_deadline():
        assert time.monotonic() < deadline

    with tempfile.TemporaryFile() as file, ThreadPoolExecutor(size) as threads:
        file.truncate(_core.segment_bytes(size, *layout))
        settings = (size, *layout, kernels or _core.kernels()[0], check or within_the_deadline, Different, RuntimeError)
        channels = [_core.Channel(file.fileno(), rank, *settings) for rank in range(size)]
        yield lambda fn: list(threads.map(fn, range(size), channels))


def all_reduced(run, inputs, op):
    """Each rank's tensor starts one byte off its alignment."""

    def reduce(rank, channel):
        t = inputs[rank]
        memory = torch.cat([torch.zeros(1, dtype=torch.uint8), t.view(torch.uint8)])
        channel.reduce(0, *_codes(t, ReduceOp(op)), t.nbytes, _core.EVERY_RANK, memory.data_ptr() + 1)
        return memory[1:].clone().view(t.dtype)

    return run(reduce)


def in_rank_order(inputs, op):
    dtype = inputs[0].dtype
    is_half = dtype in (torch.float16, torch.bfloat16)
    parts = [t.float() / (len(inputs) if op == "avg" else 1) for t in inputs] if is_half else inputs
    *_, total = itertools.accumulate(parts, COMBINE[op])
    return (total / len(inputs) if op == "avg" and not is_half else total).to(dtype)


def every_kind_of_value(dtype, rank):
    """All bit patterns of a half type, and random ones of the others. No vector's width divides the length."""
    generator = torch.Generator().manual_seed(rank)
    if dtype.itemsize == 2:
        return (torch.randperm(2**16 + 13, generator=generator) % 2**16).to(torch.int16).view(dtype)
    return torch.randint(256, (5003 * dtype.itemsize,), generator=generator, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kernels", _core.kernels())
def test_each_instruction_set_rounds_exactly_as_torch(kernels, size):
    with team(size, kernels, segment.Layout(64 << 10, 128)) as run:
        for dtype in _NUMBERS:
            inputs = [every_kind_of_value(dtype, rank) for rank in range(size)]
            for op in ops_for(dtype):
                for result in all_reduced(run, inputs, op):
                    expected = in_rank_order(inputs, op)
                    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True, msg=f"{dtype} {op}")


@pytest.mark.parametrize(("dtype", "large"), [(torch.float16, 2048), (torch.bfloat16, 256)], ids=str)
def test_half_types_are_accumulated_in_float32(dtype, large):
    with team(3) as run:
        results = all_reduced(run, [torch.tensor([value], dtype=dtype) for value in (large, 1, 1)], "sum")
    assert [t.item() for t in results] == [large + 2] * 3


def test_the_processors_own_instructions_come_first():
    flags = Path("/proc/cpuinfo").read_text().split()
    assert _core.kernels() == [*["avx512"] * ("avx512bw" in flags), *["avx2"] * ("avx2" in flags), "portable"]


@pytest.mark.parametrize("differs", ["signature", "size", "counts"])
def test_a_mismatch_writes_nothing_and_leaves_the_ranks_in_step(differs):
    def call(rank, channel):
        t, out, odd = torch.full((3000,), rank, dtype=torch.uint8), torch.full((3000,), 9, dtype=torch.uint8), rank == 2
        counts = [1000, 999, 1001] if odd else [1000] * 3
        calls = {
            "signature": lambda: channel.broadcast(7 + odd, 3000, 0, out.data_ptr() if rank else t.data_ptr()),
            "size": lambda: channel.all_gather(7, out.data_ptr(), t.data_ptr(), counts),
            "counts": lambda: channel.all_to_all(7, out.data_ptr(), t.data_ptr(), [1000] * 3, counts),
        }
        with pytest.raises(BufferError if differs == "counts" else Different):
            calls[differs]()
        assert out.eq(9).all()
        channel.all_to_all(7, out.data_ptr(), t.data_ptr(), [1000] * 3, [1000] * 3)
        return out.unique_consecutive().tolist()

    with team(3) as run:
        assert run(call) == [[0, 1, 2]] * 3


def test_a_waiting_rank_sleeps():
    def wait(rank, channel):
        time.sleep(0.5 * rank)
        before = time.thread_time()
        channel.broadcast(0, 0, 0, 0)
        return time.thread_time() - before

    with team(2) as run:
        assert run(wait)[0] < 0.25


def test_a_collective_inside_another_is_refused():
    channels = []

    def wait(rank, channel):
        if rank == 0:
            channels.append(channel)
            with pytest.raises(RuntimeError, match="signal handler began a collective during another"):
                channel.broadcast(0, 0, 0, 0)

    with team(2, check=lambda: channels[0].broadcast(0, 0, 0, 0)) as run:
        run(wait)


def test_a_pipe_goes_on_past_4_gib(tmp_path):
    """The two pipes come last, and each starts with two counters of 128 bytes."""
    with (tmp_path / "segment").open("w+b") as file:
        file.truncate(nbytes := _core.segment_bytes(2, *SMALL))
        for start in (0, 128):
            os.pwrite(file.fileno(), (2**32 - 100).to_bytes(4, "little"), nbytes - 2 * (256 + 128) + start)
        writer, reader = (
            _core.Channel(file.fileno(), rank, 2, *SMALL, "portable", int, Different, RuntimeError) for rank in (0, 1)
        )
    sent, received = torch.arange(1000), torch.zeros(1000, dtype=torch.int64)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(writer.write, 1, sent.data_ptr(), sent.nbytes)
        reader.read(0, received.data_ptr(), received.nbytes)
    assert torch.equal(received, sent)


@pytest.mark.parametrize(("size", "pairs"), [(1, 0), (2, 2), (3, 6), (16, 240), (33, 0), (64, 0), (128, 0)])
def test_a_job_fits_into_64_mb_with_room_to_spare(size, pairs):
    free = 64 << 20
    for ranks in [size, size] + [2] * pairs:
        layout = segment.choose_layout(ranks, free, _core.segment_bytes)
        free -= _core.segment_bytes(ranks, *layout)
        with tempfile.TemporaryFile() as file:
            _core.Channel(file.fileno(), 0, ranks, *layout, "portable", int, Different, RuntimeError)
    assert free > 8 << 20


def test_no_macro_whose_meaning_depends_on_the_headers_version():
    """From Python 3.12 these take no reference, and a core that is built there would crash an older Python."""
    assert "Py_RETURN_" not in Path(segment.__file__).with_name("native").joinpath("module.c").read_text()
