"""An eager program pays nothing for torch.compile, and a later compile still finds commlayer's marks."""

import sys

import pytest

from tests.support.programs import succeeds

pytestmark = pytest.mark.slow

# torch's own optimizers and DDP import the compiler, so the step uses neither.
PROGRAM = """
import sys, torch

private, used = torch._C._dynamo, []

class Watched:
    def __getattr__(self, name):
        used.append(name)
        return getattr(private, name)

def compiler_modules():
    return {name for name in sys.modules if name.startswith(("torch._dynamo", "torch._inductor"))}

before, torch._C._dynamo = compiler_modules(), Watched()
import commlayer
import commlayer.horovod as hvd
from commlayer import dynamo, nn

with commlayer.init() as comm:
    hvd.init()
    model = torch.nn.ModuleList([torch.nn.Linear(4, 4), nn.SyncBatchNorm(4), nn.PartialFC(4, 6)])
    nn.broadcast_parameters(model)
    x = nn.functional.all_gather(model[1](model[0](torch.randn(3, 4))))
    model[2](hvd.allreduce(x), torch.arange(3)).backward()
    nn.average_gradients(model)
    nn.clip_grad_norm_(model.parameters(), 1.0)
    assert compiler_modules() == before, compiler_modules() - before
    assert not used, used
    assert not hasattr(torch.ops.commlayer, "all_reduce")

    torch._C._dynamo = private
    graphs = []
    def record(graph, _inputs):
        graphs.append(graph.code)
        return graph
    assert torch.compile(lambda t: comm.all_reduce(t + 1) * 2, backend=record)(torch.ones(())) == 4
    assert len(graphs) == (1 if dynamo.has_ops() else 2), graphs
    assert ("commlayer.all_reduce" in graphs[0]) == dynamo.has_ops()
"""


def test_the_compiler_and_its_private_names_are_left_alone_until_something_compiles():
    succeeds(sys.executable, "-c", PROGRAM)
