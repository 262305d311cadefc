"""The contract's promises about values and arguments, as functions that every rank runs. Each is a test."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from commlayer.backend import ReduceOp
from commlayer.core.communicator import Communicator
from commlayer.errors import MismatchError
from commlayer.testing.cases import Case, raises, rank_sum, reduced, values
from commlayer.testing.layouts import LAYOUTS, Placed, on_host, same_bits

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def nan_on_any_rank_reaches_all(comm: Communicator) -> None:
    for dtype, op in itertools.product(_FLOATS, ("sum", "avg", "max", "min", "prod")):
        t = torch.full((comm.world_size + 1,), comm.rank + 1.0, dtype=dtype, device=comm.device)
        t[comm.rank] = math.nan
        expected = [True] * comm.world_size + [False]
        share = comm.reduce_scatter(t.repeat(comm.world_size), op)
        assert share.isnan().tolist() == expected, f"reduce_scatter, {op} of {dtype}: {share}"
        at_root = comm.reduce(t.clone(), 0, op)
        assert comm.rank or at_root.isnan().tolist() == expected, f"reduce, {op} of {dtype}: {at_root}"
        assert comm.all_reduce(t, op).isnan().tolist() == expected, f"all_reduce, {op} of {dtype}: {t}"


def infinities_survive_max_and_min(comm: Communicator) -> None:
    for dtype, (op, pick) in itertools.product(_FLOATS, (("max", max), ("min", min))):
        rows = [[-math.inf, math.inf, math.inf if rank else -math.inf] for rank in range(comm.world_size)]
        t = comm.all_reduce(torch.tensor(rows[comm.rank], dtype=dtype, device=comm.device), op)
        assert t.tolist() == [pick(column) for column in zip(*rows, strict=True)], f"{op} of {dtype}: {t}"


def a_large_max_is_exact_and_spreads_either_nan(comm: Communicator) -> None:
    """Large tensors take another route, on the values' bits."""
    for dtype, op in itertools.product(_FLOATS, ("max", "min")):
        limits, size = torch.finfo(dtype), comm.world_size
        odd = [math.nan, -math.nan, math.inf, -math.inf, limits.max, limits.min, limits.tiny / 2, -limits.tiny / 2]
        inputs = [values(Case("all_reduce", dtype), rank, (270_000 // dtype.itemsize,)) for rank in range(size)]
        for rank, t in enumerate(inputs):
            t[rank * len(odd) :][: len(odd)] = torch.tensor(odd, dtype=dtype)
        expected, mine = reduced(inputs, op), inputs[comm.rank].to(comm.device)
        results = comm.reduce_scatter(mine, op), comm.reduce(mine.clone(), 0, op), comm.all_reduce(mine.clone(), op)
        wanted = expected.tensor_split(size)[comm.rank], inputs[comm.rank] if comm.rank else expected, expected
        torch.testing.assert_close([t.cpu() for t in results], list(wanted), rtol=0, atol=0, equal_nan=True)


def unsigned_integers_reduce(comm: Communicator) -> None:
    folds = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
    for name, (op, fold) in itertools.product(("uint16", "uint32", "uint64"), folds.items()):
        rows = np.random.default_rng(0).integers(np.iinfo(name).max, size=(comm.world_size, 12), dtype=name)
        expected, mine = fold.reduce(rows, dtype=name), rows[comm.rank]
        assert comm.all_reduce(mine[::-1].copy()[::-1], op).tolist() == expected.tolist(), (name, op)
        share = comm.reduce_scatter(torch.from_numpy(mine).to(comm.device), op)
        assert share.dtype is getattr(torch, name)
        assert share.tolist() == np.array_split(expected, comm.world_size)[comm.rank].tolist(), (name, op)


def every_plain_dtype_moves(comm: Communicator) -> None:
    size = comm.world_size
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2, torch.uint32):
        rows = torch.arange(size * 16, dtype=torch.uint8, device=comm.device).view(size, 16)
        joined = comm.all_gather(rows[comm.rank, None].view(dtype), uneven=True)
        assert joined.dtype is dtype
        assert torch.equal(joined.view(torch.uint8), rows), dtype
        copies = comm.broadcast_many([rows[comm.rank].clone().view(dtype) for _ in range(2)], size - 1)
        assert all(torch.equal(t.view(torch.uint8), rows[-1]) for t in copies), dtype
    records = np.array([(rank, rank / 3, "é" * rank) for rank in range(2 * size)], "u1, >f8, U3")
    for array in (records, records["f2"], np.arange(2 * size).astype("datetime64[D]")):
        gathered = comm.all_gather(array[2 * comm.rank :][:2])
        assert (gathered.dtype, gathered.tolist()) == (array.dtype, array.tolist())
        assert comm.scatter(array).tolist() == array[2 * comm.rank :][:2].tolist()
        assert comm.all_gather(array[comm.rank, ...]).tolist() == array[:size].tolist()
        assert comm.broadcast(np.roll(array, comm.rank)[::-1]).tolist() == array[::-1].tolist()


def scalars_reduce_to_their_own_type(comm: Communicator) -> None:
    rank, size, total = comm.rank, comm.world_size, rank_sum(comm)
    cases: list[tuple[Any, str, Any]] = [
        (rank + 0.5, "sum", total + size / 2),
        (float(rank), "avg", total / size),
        (2**63 + rank, "sum", size * 2**63 + total),
        (-rank, "min", 1 - size),
        (rank == 0, "sum", True),
        (rank == 0, "prod", size == 1),
        (complex(rank, 1), "sum", complex(total, size)),
        (np.float32(rank + 2), "prod", np.float32(math.factorial(size + 1))),
        (np.float16(60000), "avg", np.float16(60000)),
        (np.uint8(200), "sum", np.uint8(200 * size % 256)),
        (np.int16(-3), "sum", np.int16(-3 * size)),
        (0 if rank else 0.5, "sum", 0.5),  # A rank without a batch still has the integer that it began with.
    ]
    for value, op, expected in cases:
        result = comm.all_reduce(value, op)
        assert (type(result), result) == (type(expected), expected), (value, op, result)
    assert math.isnan(comm.all_reduce(math.nan if rank == size - 1 else 1.0, "max", async_op=True).wait())
    with raises(MismatchError, "float32", "rank 1") if size > 1 else contextlib.nullcontext():
        comm.all_reduce(np.int32(1) if rank else np.float32(1))


def half_averages_do_not_overflow(comm: Communicator) -> None:
    for dtype in (torch.float16, torch.bfloat16):
        largest = torch.finfo(dtype).max
        t = torch.full((comm.world_size,), largest, dtype=dtype, device=comm.device)
        assert comm.reduce_scatter(t, "avg").tolist() == [largest], dtype
        assert comm.all_reduce(t, "avg").tolist() == [largest] * comm.world_size, dtype


def half_sums_of_unlike_magnitudes_are_right(comm: Communicator) -> None:
    t = torch.tensor([1.0, 15360.0] * 20, dtype=torch.float16, device=comm.device).roll(comm.rank)
    if comm.rank > 1:
        t.zero_()
    expected = [1.0, 15360.0] * 20 if comm.world_size == 1 else [15360.0] * 40
    assert comm.all_reduce(t).tolist() == expected, t


def no_dtype_is_narrowed(comm: Communicator) -> None:
    big = comm.all_reduce(torch.tensor(2**60 + comm.rank, device=comm.device))
    assert big.item() == (2**60 * comm.world_size + rank_sum(comm) + 2**63) % 2**64 - 2**63
    fine = comm.all_reduce(torch.tensor(1 + 2.0**-45 * comm.rank, dtype=torch.float64, device=comm.device))
    assert fine.item() == comm.world_size + 2.0**-45 * rank_sum(comm)


def ops_take_every_spelling(comm: Communicator) -> None:
    inputs = [torch.tensor([rank + 2.0]) for rank in range(comm.world_size)]
    for name in ("sum", "avg", "max", "min", "prod"):
        theirs = getattr(dist.ReduceOp, "PRODUCT" if name == "prod" else name.upper())
        for op in (name.upper(), name.title(), ReduceOp(name), theirs, dist.ReduceOp(theirs)):
            t = comm.allreduce(inputs[comm.rank].to(comm.device, copy=True), op)
            torch.testing.assert_close(t.cpu(), reduced(inputs, name), msg=f"op={op!r} gave {t}")


def bad_arguments_raise_before_anything_is_sent(comm: Communicator) -> None:
    """Only one rank makes the bad calls, so the last call would go wrong if any of them had sent something."""
    size = comm.world_size
    t = torch.ones(size, 2, device=comm.device)
    locked = np.ones(2)
    locked.flags.writeable = False
    bad: list[tuple[type[Exception], str, str, tuple[Any, ...], dict[str, Any]]] = [
        (TypeError, "list", "all_reduce", ([1.0],), {}),
        (TypeError, "avg", "all_reduce", (t.long(), "avg"), {}),
        (TypeError, "avg", "reduce_scatter", (t.bool(), "avg"), {}),
        (TypeError, "complex", "reduce", (t.to(torch.complex64), 0, "max"), {}),
        (TypeError, "complex", "all_reduce_many", ([t, t.to(torch.complex64)], "prod"), {}),
        (TypeError, "list of tensors", "all_reduce_many", (t,), {}),
        (TypeError, "sparse", "all_reduce", (t.to_sparse(),), {}),
        (TypeError, "dtype", "broadcast", (np.array([None]),), {}),
        (TypeError, "not reduced", "all_reduce", (t.to(torch.float8_e5m2),), {}),
        (TypeError, "not reduced", "all_reduce", (np.array(["text"]),), {}),
        (TypeError, "avg", "all_reduce", (3, "avg"), {}),
        (TypeError, "op", "all_reduce", (t, 0), {}),
        (TypeError, "src", "broadcast", (t, 0.0), {}),
        (TypeError, "dtype", "all_gather", (t,), {"out": t.repeat(size, 1).double()}),
        (TypeError, "pickled", "all_gather_object", (lambda: None,), {}),
        (TypeError, "color", "split", (1.5,), {}),
        (ValueError, "mean", "all_reduce", (t, "mean"), {}),
        (ValueError, "BAND", "all_reduce", (t, dist.ReduceOp.BAND), {}),
        (ValueError, "expanded", "all_reduce", (t[:1].expand(3, 2),), {}),
        (ValueError, "expanded", "broadcast", (t.new_ones(4).unfold(0, 2, 1),), {}),
        (ValueError, "expanded", "all_gather", (t,), {"out": t[:1, :1].expand(size * size, 2)}),
        (ValueError, "read-only", "all_reduce", (locked,), {}),
        (ValueError, "meta", "all_gather", (t.to("meta"),), {}),
        (ValueError, "src", "broadcast", (t, size), {}),
        (ValueError, "dst", "gather", (t, -1), {}),
        (ValueError, "itself", "send", (t, size - 1), {}),
        (ValueError, "src", "sendrecv", (t, 0, t, size), {}),
        (ValueError, "127", "all_reduce", (2**127,), {}),
        (ValueError, "shape", "all_gather", (t,), {"out": t.new_ones(1, 3)}),
        (ValueError, "splits", "all_gather", (t,), {"splits": [size + 1] * size}),
        (ValueError, "splits", "reduce_scatter", (t,), {"splits": [2] * size}),
        (ValueError, "splits", "all_to_all", (t, [size] + [0] * size), {}),
        (ValueError, "recv_splits", "all_to_all", (t,), {"recv_splits": [2] * size}),
        (ValueError, "0-d", "reduce_scatter", (t[0, 0],), {}),
        (ValueError, "0-d", "all_to_all", (t[0, 0],), {}),
    ]
    for kind, word, call, args, kwargs in bad if comm.rank == size - 1 else []:
        with raises(kind, call, f"rank {comm.rank}", word):
            getattr(comm, call)(*args, **kwargs)
    assert comm.all_reduce(t).eq(size).all()


def rows_of_different_width_are_refused_on_all_ranks(comm: Communicator) -> None:
    t = torch.ones(comm.world_size, 3 if comm.rank == 1 else 2, device=comm.device)
    for call, kwargs in (("all_gather", {"uneven": True}), ("all_to_all", {}), ("gather", {})):
        with raises(MismatchError, call, "rank 1") if comm.world_size > 1 else contextlib.nullcontext():
            getattr(comm, call)(t, **kwargs)
    with raises(ValueError, "out has 99 rows") if comm.rank == 0 else contextlib.nullcontext():
        comm.all_gather(t[:, 0], uneven=True, out=None if comm.rank else t.new_empty(99))
    assert comm.all_gather_object(comm.rank) == list(range(comm.world_size))


def autograd_sees_nothing(comm: Communicator) -> None:
    for op, dtype in (("sum", torch.float32), ("avg", torch.float32), ("max", torch.bfloat16)):
        parameter = torch.nn.Parameter(torch.ones(3, 2, dtype=dtype, device=comm.device).t())
        loss = parameter.square().sum()
        assert comm.all_reduce(parameter, op) is parameter
        assert comm.broadcast(parameter, async_op=True).wait() is parameter
        assert not comm.all_gather(parameter * 2).requires_grad
        assert parameter.is_leaf
        loss.backward()  # It raises if the parameter's version has changed.


def inference_mode_makes_no_difference(comm: Communicator) -> None:
    ranks = list(range(comm.world_size))
    with torch.inference_mode():
        t = torch.full((2, 3), float(comm.rank), device=comm.device)
        assert comm.all_gather(t[0, 0]).tolist() == ranks
        assert comm.all_gather(t[0, 0].short()).tolist() == ranks
        assert comm.all_gather(t[0, :1], uneven=True, async_op=True).wait().tolist() == ranks
        assert comm.all_reduce(t[:, 0], "max").tolist() == ranks[-1:] * 2
        assert comm.all_reduce_many([t[0, 1], t[1, 1]], "min", async_op=True).wait()[1].item() == 0
        assert comm.all_gather_object(comm.rank) == ranks
    assert comm.all_reduce(t[:, 2], "avg").tolist() == [rank_sum(comm) / comm.world_size] * 2


def out_may_overlap_the_input(comm: Communicator) -> None:
    out = torch.full((comm.world_size, 40_000), -1.0, device=comm.device)
    out[comm.rank] = comm.rank
    comm.all_gather(out[comm.rank : comm.rank + 1], out=out)
    assert out.eq(torch.arange(comm.world_size, device=comm.device)[:, None]).all()
    comm.reduce_scatter(out, out=out[:1])
    assert out[0].eq(comm.rank * comm.world_size).all()


def expanded_and_unusual_inputs_are_read(comm: Communicator) -> None:
    expected = [[rank] * 3 for rank in range(comm.world_size)]
    assert comm.all_gather(torch.tensor(comm.rank, device=comm.device).expand(1, 3)).tolist() == expected
    negated = torch.tensor([complex(0, -comm.rank)], device=comm.device).conj().imag
    assert comm.all_gather(negated).tolist() == list(range(comm.world_size))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert comm.all_gather(np.broadcast_to(np.int64(comm.rank), (1, 3))).tolist() == expected
    records = np.zeros(3, dtype=[("flag", "u1"), ("value", "f8")])
    records["flag"], records["value"] = 7, comm.rank
    comm.all_reduce(records["value"])
    assert records.tolist() == [(7, rank_sum(comm))] * 3
    assert comm.all_reduce(np.full(2, comm.rank, dtype=">i4")).tolist() == [rank_sum(comm)] * 2


def scatter_takes_a_meta_tensor(comm: Communicator) -> None:
    src = comm.world_size - 1
    whole = torch.arange(14.0, device=comm.device).view(7, 2)
    share = comm.scatter(whole if comm.rank == src else whole.to("meta"), src)
    assert torch.equal(share, whole.tensor_split(comm.world_size)[comm.rank])
    joined = comm.gather(share, src)
    assert torch.equal(joined, whole) if joined is not None else comm.rank != src


def many_tensors_equal_one_by_one(comm: Communicator) -> None:
    shapes = [(), (0, 2), (3, 2), (300_000,), (2, 3, 2, 2), (5,)]
    dtypes = (torch.float32, torch.int16, torch.bool, torch.bfloat16, torch.int64)
    inputs = [
        [values(Case("all_reduce", dtype, seed=seed), rank, shape) for rank in range(comm.world_size)]
        for seed, (shape, dtype) in enumerate(itertools.product(shapes, dtypes))
    ]
    for call, argument, async_op in (("all_reduce_many", "max", False), ("broadcast_many", comm.world_size - 1, True)):
        placed = [
            Placed(each[comm.rank], LAYOUTS[(index + comm.rank) % len(LAYOUTS)], "torch", comm.device)
            for index, each in enumerate(inputs)
        ]
        result = getattr(comm, call)((p.array for p in placed), argument, async_op=async_op)
        for each, p, returned in zip(inputs, placed, result.wait() if async_op else result, strict=True):
            assert returned is p.array
            assert same_bits(on_host(returned), reduced(each, "max") if call == "all_reduce_many" else each[-1]), call
            assert p.surroundings_intact()
    assert comm.all_reduce_many([]) == []
    for count in (2, 300_000):
        tied = torch.ones(count, device=comm.device)
        comm.all_reduce_many([tied, tied, tied.detach()])
        assert tied.eq(comm.world_size).all(), "a tensor that is listed twice was summed twice"
        square = torch.ones(int(count**0.5) + 1, int(count**0.5) + 1, device=comm.device)
        comm.all_reduce_many([square[0], square.T, square if comm.rank else square.clone(), square.view(-1)[1:]])
        assert square.eq(comm.world_size).all(), "memory that several tensors share was summed twice"
    plain = torch.empty(0, 3, dtype=torch.int32, device=comm.device)
    turned = torch.empty(3, 0, dtype=torch.int32, device=comm.device).T if comm.rank else plain
    mixed = comm.all_reduce_many([plain.new_ones(2), plain, torch.ones(2, device=comm.device), turned])
    assert all(t.eq(comm.world_size).all() for t in mixed), "an empty tensor's strides changed the buckets"


def objects_arrive_whole(comm: Communicator) -> None:
    def made_by(rank: int) -> Any:
        return {"rank": rank, "text": "é" * (400_000 if rank == 1 else rank), "none": None}

    assert comm.all_gather_object(made_by(comm.rank)) == [made_by(rank) for rank in range(comm.world_size)]
    for src in range(comm.world_size):
        assert comm.broadcast_object(made_by(src) if comm.rank == src else None, src) == made_by(src)
    assert comm.broadcast_object(None) is None


def stats_count_each_call_once(comm: Communicator) -> None:
    before = comm.stats().get("all_reduce", {"calls": 0, "bytes": 0, "seconds": 0.0})
    t = torch.ones(10, device=comm.device)
    comm.all_reduce(t)
    comm.all_reduce(t, async_op=True).wait()
    comm.all_reduce(t[::2], "max", async_op=True).wait()
    after = comm.stats()["all_reduce"]
    assert (after["calls"] - before["calls"], after["bytes"] - before["bytes"]) == (3, 100), after
    assert after["seconds"] > before["seconds"]
