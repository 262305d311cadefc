"""Loaders of large models make meta the default device. None of commlayer's own tensors may follow it."""

import contextlib

import numpy as np
import torch
import torch._dynamo  # torch 2.8 cannot import it under a default device, and an optimizer would try.
import torch.distributed as dist

import commlayer
from commlayer import nn
from commlayer.nn import functional


def use_everything(comm, folder, device):
    torch.manual_seed(comm.rank)
    x, weight, labels = torch.randn(3, 4, requires_grad=True), np.eye(6, 4, dtype=np.float32), torch.tensor([0, 2, 5])
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), nn.SyncBatchNorm(4))
    table, sparse = torch.nn.Embedding(3, 2, sparse=True), torch.eye(2).to_sparse()
    with torch.device(device) if device else contextlib.nullcontext():
        head, fresh = (nn.PartialFC(4, 6, sample_rate=0.9, sparse=True) for _ in range(2))
        head.load_full_weight(weight)
        optimizer = commlayer.optim.AdamW(head.parameters())
        nn.broadcast_parameters(model)
        rows = functional.all_to_all(functional.broadcast(functional.all_gather(model(x), uneven=True)))
        head(rows[:3], labels).backward()
        if comm.rank == 0:
            table(labels[:1]).sum().backward()
        nn.average_gradients(torch.nn.ModuleList([model, table]))
        norm = nn.clip_grad_norm_([*model.parameters(), head.weight], 1)
        optimizer.step()
        head.save(folder, optimizer)
        fresh.load(folder, commlayer.optim.AdamW(fresh.parameters()))
        dist.all_reduce(sparse)
        comm.barrier()
        rest = comm.all_gather_object(comm.rank), comm.gather(labels), comm.all_reduce_many([labels.clone(), x.data])
        return fresh.full_weight(), fresh.predict(x), norm, table.weight.grad.to_dense(), sparse.to_dense(), rest


def test_the_default_device_changes_nothing(three_ranks, tmp_path):
    under_meta, usual = (three_ranks.run(use_everything, tmp_path, device) for device in ("meta", None))
    torch.testing.assert_close(under_meta, usual, rtol=0, atol=0)
