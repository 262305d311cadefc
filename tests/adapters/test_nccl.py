"""How the NCCL adapter orders its calls and ends, with stand-ins for torch's NCCL group and for the GPU."""

import dataclasses
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import commlayer
from commlayer.backend import Group
from commlayer.testing import RankPool
from commlayer_torch import Nccl
from tests.support import fake_cuda


@pytest.fixture
def calls(monkeypatch):
    noted = []
    stream = mock.Mock(synchronize=lambda: noted.append("synchronize"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    return noted


def communicator(monkeypatch, calls, methods):
    def connect(adapter, store):
        note = {name: lambda name=name: calls.append(f"{name} {adapter.group.name}") for name in methods}
        return mock.Mock(spec=methods, **note)

    monkeypatch.setattr(Nccl, "_connect", connect)
    group = Group(0, (0,), 0, 1, True, torch.device("cpu"), dist.HashStore(), timedelta(seconds=5))
    return commlayer.Communicator(Nccl(group), "nccl")


def test_after_an_error_all_communicators_are_aborted_as_one_group(monkeypatch, calls):
    comm = communicator(monkeypatch, calls, ["abort", "shutdown", "_group_start", "_group_end"])
    comm.context.subgroup([0], "part")
    with pytest.raises(KeyError), comm:
        raise KeyError
    assert calls[:4] == ["_group_start world", "abort world", "abort world/part", "_group_end world"]


class OverGloo:
    """Takes device memory as NCCL does, after what the current stream holds, and notes where each call comes from."""

    def __init__(self):
        self.origins = []

    def __getattr__(self, name):
        def call(*arguments):
            self.origins.append((threading.get_ident(), fake_cuda.current_stream()))
            fake_cuda.current_stream().synchronize()
            return getattr(dist.group.WORLD, name)(*tree_map_only(torch.Tensor, fake_cuda.peek, arguments))

        return (lambda: None) if name == "shutdown" else call


def derived_then_native(world):
    fake_cuda.install()
    library, stream = OverGloo(), fake_cuda.current_stream()
    with mock.patch.object(Nccl, "_connect", return_value=library):
        adapter = Nccl(dataclasses.replace(world.context.group, device=fake_cuda.DEVICE))
    with commlayer.Communicator(adapter, "nccl") as comm:
        t = fake_cuda.on_device(host := torch.zeros(3))
        stream.later(lambda: host.fill_(comm.rank + 1))
        works = [comm.all_reduce(t, op, async_op=True) for op in ("max", "sum")]  # NCCL's own max may drop a NaN.
        origins = list(library.origins)
        works[-1].wait()
        stream.synchronize()
    return host.tolist(), [(thread == threading.get_ident(), used is stream) for thread, used in origins]


def test_an_async_route_is_queued_by_the_callers_thread_on_a_side_stream():
    """Calls from another thread would reach NCCL in a different order on each rank."""
    with RankPool(2, backend="gloo", device="cpu") as ranks:
        assert ranks.run(derived_then_native) == [([4, 4, 4], [(True, False)] * 2)] * 2
