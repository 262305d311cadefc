"""What a save accepts comes back equal. It refuses the rest, and then replaces nothing."""

import collections
import functools
import os
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import commlayer
from commlayer import checkpoint
from commlayer.checkpoint import pieces
from tests.support.backends import pool

DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.complex128, torch.float8_e5m2]
SCALARS = [None, True, 1, 1.0, -0.0, 2**80, float("nan"), "", "é\n", "\udce9", b"\0", 1j, Path("a"), torch.half]
SCALARS += [np.str_(""), np.float16(2), np.datetime64("2020-01-01"), torch.Size([2]), frozenset("abc"), {1, "a"}]
VIEWS = [lambda t: t, lambda t: t.transpose(0, -1), lambda t: t.expand(2, *t.shape), lambda t: t[None][:, ..., None]]
VIEWS += [lambda t: t[..., ::2] if t.dim() else t, torch.conj, lambda t: t.conj().imag if t.is_complex() else t]


def drawn(source, depth=0):
    kind, generator = source.randrange(8 if depth < 3 else 5), torch.Generator().manual_seed(source.randrange(99))
    shape = [source.choice([0, 1, 3, 9]) for _ in range(source.randrange(4))]
    if kind == 0:
        return source.choice(SCALARS)
    if kind == 1:
        return source.choice(VIEWS)((torch.rand(shape, generator=generator) * 9).to(source.choice(DTYPES)))
    if kind == 2:
        return torch.nn.Parameter(torch.rand(shape, generator=generator), source.random() < 0.5)
    if kind == 3:
        return torch.randint(99, shape, generator=generator).numpy().astype(source.choice([">i2", "U3", "c8", "?"])).T
    if kind == 4:
        dense = torch.rand(4, 6, generator=generator).round()
        layout = source.choice([torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr])
        return dense.to_sparse(layout=layout, blocksize=(2, 2) if layout is torch.sparse_bsr else None)
    items = [drawn(source, depth + 1) for _ in range(source.randrange(4))]
    if kind == 5:
        return source.choice([list, tuple])(items)
    keys = source.sample(["tensor", "ranks", 1, (2, 3), None, 2.5], len(items))
    return source.choice([dict, collections.OrderedDict])(zip(keys, items, strict=True))


def outline(value):
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().resolve_conj().resolve_neg().to(torch.complex128)
        return type(value), value.dtype, value.layout, value.requires_grad, value.shape, dense.tolist()
    if isinstance(value, dict):
        return type(value), [(key, outline(item)) for key, item in value.items()]
    if type(value) in (list, tuple):
        return type(value), [outline(item) for item in value]
    return type(value), value if isinstance(value, set | frozenset) else repr(value)


def round_trips(comm, folder, seed):
    """Some values are the same on all ranks, and some differ in any way."""
    sources = random.Random(seed), random.Random(seed + 1000 * comm.rank)
    state = {f"{index}": [drawn(sources[0]), drawn(sources[index % 2])] for index in range(8)}
    with mock.patch.object(pieces, "_PIECE_BYTES", 48):
        checkpoint.save(folder, state)
    assert outline(checkpoint.load(folder, dict.fromkeys(state))) == outline(state)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("seed", range(20))
def test_random_states(tmp_path, seed):
    pool(3, "shm").run(round_trips, tmp_path / os.fsdecode(b"caf\xe9"), seed)


def refuses(comm, folder):
    checkpoint.save(folder, {"x": "earlier"})
    (circle := []).append(circle)
    values = [np.ma.array([1.0], mask=[1]), np.array([None]), torch.empty(1, device="meta"), circle, 10**5000]
    for value in (*values, functools.reduce(lambda inner, _: {"a": inner}, range(200), {})):
        with pytest.raises(commlayer.CheckpointError):
            checkpoint.save(folder, {"x": value if comm.rank else 0})
    assert checkpoint.read(folder, "x") == "earlier"
    deepest = functools.reduce(lambda inner, _: {"a": inner}, range(45), comm.rank)
    checkpoint.save(folder, {"x": deepest})
    assert checkpoint.load(folder, {"x": None})["x"] == deepest


def test_what_could_not_be_loaded_is_refused(tmp_path):
    pool(2, "shm").run(refuses, tmp_path)
