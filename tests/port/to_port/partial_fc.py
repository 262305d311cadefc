"""A Partial FC loop with its collectives written out, for torch.distributed.launch."""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

CLASSES, WIDTH, BATCH = 12, 8, 4


class Shard:
    def __init__(self, rank, local_rank, world_size):
        self.device = torch.device(f"cuda:{local_rank}" if torch.cuda.is_available() else "cpu")
        self.count = CLASSES // world_size
        self.start = rank * self.count
        generator = torch.Generator().manual_seed(rank)
        self.weight = nn.Parameter(torch.randn(self.count, WIDTH, generator=generator).to(self.device))
        self.world_size = world_size

    def gathered(self, t):
        total = torch.zeros(len(t) * self.world_size, *t.shape[1:], dtype=t.dtype, device=self.device)
        dist.all_gather(list(total.chunk(self.world_size, dim=0)), t.detach())
        return total

    def loss_and_gradient(self, features, labels):
        total_features, total_labels = self.gathered(features).requires_grad_(), self.gathered(labels) - self.start
        logits = 8 * F.linear(total_features, F.normalize(self.weight))
        with torch.no_grad():
            largest = logits.max(dim=1, keepdim=True).values
            dist.all_reduce(largest, dist.ReduceOp.MAX)
            probabilities = (logits - largest).exp()
            norm = probabilities.sum(dim=1, keepdim=True)
            dist.all_reduce(norm, dist.ReduceOp.SUM)
            probabilities /= norm
            rows = torch.where((total_labels >= 0) & (total_labels < self.count))[0]
            own = torch.zeros(len(logits), device=self.device)
            own[rows] = probabilities[rows, total_labels[rows]]
            dist.all_reduce(own, dist.ReduceOp.SUM)
            probabilities[rows, total_labels[rows]] -= 1
        logits.backward(probabilities / len(logits))
        gradient = torch.zeros_like(features)
        dist.reduce_scatter(gradient, list(total_features.grad.chunk(self.world_size, dim=0)))
        return -own.log().mean(), gradient * self.world_size


def main(local_rank):
    use_cuda = torch.cuda.is_available()
    dist.init_process_group(backend="nccl" if use_cuda else "gloo", init_method="env://")
    if use_cuda:
        torch.cuda.set_device(local_rank)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    device = local_rank if use_cuda else "cpu"

    torch.manual_seed(rank)
    backbone = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, WIDTH)).to(device)
    for parameter in backbone.parameters():
        dist.broadcast(parameter.data, 0)
    backbone = nn.parallel.DistributedDataParallel(
        module=backbone, broadcast_buffers=False, device_ids=[local_rank] if use_cuda else None
    )
    shard = Shard(rank, local_rank, world_size)
    optimizer = torch.optim.SGD([*backbone.parameters(), shard.weight], lr=0.1, momentum=0.9)

    for _ in range(6):
        images, labels = torch.randn(BATCH, 6).to(device), torch.randint(CLASSES, (BATCH,)).to(device)
        features = F.normalize(backbone(images))
        loss, gradient = shard.loss_and_gradient(features, labels)
        features.backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
        if local_rank == 0:
            print("loss", loss.item())
    if rank == 0:
        torch.save(backbone.module.state_dict(), "backbone.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--local-rank", "--local_rank", type=int, default=0)
    main(parser.parse_args().local_rank)
