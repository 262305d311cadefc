"""How the NCCL adapter ends, with a stand-in for torch's NCCL group that notes what it is asked to do."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import commlayer
from commlayer.backend import Group
from commlayer_torch import Nccl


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


def test_on_older_torch_closing_first_lets_the_kernels_end(monkeypatch, calls):
    communicator(monkeypatch, calls, []).close()
    assert calls == ["synchronize"]
