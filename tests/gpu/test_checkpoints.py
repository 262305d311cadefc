"""A training on GPUs is saved in the background, and restored where it lies."""

import pytest
import torch

from commlayer import checkpoint, nn
from tests.gpu.jobs import gpu_pool

pytestmark = pytest.mark.gpu


def resumes(comm, folder):
    def build():
        model = nn.DistributedDataParallel(torch.nn.Linear(16, 16).to(comm.device))
        head = nn.PartialFC(16, 9)
        return {"model": model, "head": head, "optimizer": torch.optim.Adam([*model.parameters(), head.weight])}

    def step(state):
        state["optimizer"].zero_grad()
        state["head"](state["model"](torch.ones(2, 16, device=comm.device)), torch.arange(2)).backward()
        state["optimizer"].step()
        return [p.detach().cpu() for p in state["optimizer"].param_groups[0]["params"]]

    step(state := build())
    checkpoint.save(folder, state, async_op=True)
    expected = step(state)
    for target in (state, build()):
        checkpoint.load(folder, target)
        torch.testing.assert_close(step(target), expected)


@pytest.mark.parametrize("name", ["nccl", "shm"])
def test_an_async_save_beside_a_step_resumes_it(name, tmp_path):
    gpu_pool(name, 2).run(resumes, tmp_path)
