"""A program written against a release keeps working: no public name, argument or flag goes or changes."""

import json
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch

import commlayer
from commlayer import nn
from tests.released import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


def breaks(old, new):
    """Name the released parameters that a caller can no longer pass as before, and new ones that it must pass."""
    if old is None:
        return []
    by_name = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new or [])}
    broken = []
    for index, (name, kind, default) in enumerate(old):
        new_index, new_kind, new_default = by_name.pop(name, (None, None, None))
        may_be_passed = new_kind == kind or (new_kind == "POSITIONAL_OR_KEYWORD" and "VAR" not in kind)
        if not may_be_passed or (kind in POSITIONAL and new_index != index) or default not in (None, new_default):
            broken.append(name)
    return broken + [name for name, (_, kind, default) in by_name.items() if default is None and "VAR" not in kind]


def test_every_name_is_there_and_takes_its_arguments():
    now = surface.names()
    assert sorted(RELEASED["names"].keys() - now.keys()) == []
    assert {name: broken for name, old in RELEASED["names"].items() if (broken := breaks(old, now[name]))} == {}


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        (lambda t, op="sum", extra=1, *, out=None, more=None: None, []),
        (lambda t=None, op="sum", out=None: None, []),
        (lambda t, op="max", *, out=None: None, ["op"]),
        (lambda t, extra=1, op="sum", *, out=None: None, ["op"]),
        (lambda t, *, op="sum", out=None: None, ["op"]),
        (lambda tensor, op="sum": None, ["t", "out", "tensor"]),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(changed, broken):
    old = surface.parameters(lambda t, op="sum", *, out=None: None)
    assert breaks(old, surface.parameters(changed)) == broken


def test_every_command_and_flag_is_there():
    now = surface.flags()
    assert {flag: now.get(flag) for flag in RELEASED["flags"]} == RELEASED["flags"]


def test_an_adapter_has_no_new_method_to_define():
    assert commlayer.backend.Backend.__abstractmethods__ <= {"probe", "broadcast", "all_gather", "all_to_all"}


def test_the_backends_keep_their_names():
    assert entry_points(group="commlayer.backends").names >= {"gloo", "nccl", "mpi", "horovod", "bagua", "shm"}


def test_instances_keep_their_attributes():
    with commlayer.init("gloo", device="cpu") as comm:
        head = nn.PartialFC(4, 6, nn.CosFace(), 0.5, True, ignore_index=-1, max_logits_bytes=None)
        place = comm.rank, comm.world_size, comm.local_rank, comm.local_world_size, comm.device, comm.backend
        assert place == (0, 1, 0, 1, torch.device("cpu"), "gloo")
        assert (head.embedding_size, head.num_classes, head.margin, head.sample_rate) == (4, 6, nn.CosFace(), 0.5)
        assert (head.sparse, head.ignore_index, head.max_logits_bytes, head.comm) == (True, -1, None, comm)
        assert (head.class_range, list(head.state_dict())) == (range(6), ["weight", "class_range"])
