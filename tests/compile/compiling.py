import pytest
import torch

from commlayer import dynamo

HAS_OPS = dynamo.has_ops()
#: A deadline for inductor, which runs the C++ compiler many times while its cache is empty.
COMPILE_SECONDS = 280
#: Shared ranks, which a Horovod job needs to live on from one test to the next.
on_two_ranks = pytest.mark.parametrize("ranks", [2], indirect=True)


def compiled(function, backend="aot_eager", **options):
    """aot_eager traces, functionalises and prunes as the default compiler does, and generates no code."""
    torch.compiler.reset()
    return torch.compile(function, backend=backend, **{"fullgraph": HAS_OPS, **options})


def values(comm, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(comm.rank), dtype=dtype).to(comm.device)
