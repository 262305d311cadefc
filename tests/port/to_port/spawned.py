"""A trainer that starts its own ranks, on the GPUs from an offset on."""

import argparse
import os

import torch
import torch.multiprocessing as mp
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def setup(rank, world_size, args):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ["MASTER_PORT"] = str(args.port)
    distributed.init_process_group(args.backend, rank=rank, world_size=world_size)


def train(rank, args):
    setup(rank, args.gpus, args)
    gpu = rank + args.first_gpu
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(48, 5), torch.randint(3, (48,)))
    model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 3))
    if args.backend == "nccl":
        torch.cuda.set_device(gpu)
        model = DDP(model.cuda(gpu), device_ids=[gpu], output_device=gpu)
    else:
        model = DDP(model)
    sampler = DistributedSampler(data, num_replicas=args.gpus, rank=rank)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(data, batch_size=8, sampler=sampler):
            if args.backend == "nccl":
                x, y = x.cuda(gpu, non_blocking=True), y.cuda(gpu, non_blocking=True)
            loss = nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total = loss.detach().clone()
            distributed.reduce(total, dst=0)
            if rank == 0:
                print("loss", total.item() / args.gpus, flush=True)
    distributed.barrier()  # Else bare gloo's thread may still hold a tensor when Python exits, and abort.
    distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", default="nccl", choices=["nccl", "gloo"])
    parser.add_argument("--gpus", type=int, default=2)
    parser.add_argument("--first-gpu", type=int, default=2)
    parser.add_argument("--port", type=int, default=29500)
    args = parser.parse_args()
    mp.spawn(train, args=(args,), nprocs=args.gpus, join=True)
