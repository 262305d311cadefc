"""A trainer class for torchrun, which goes on from its last snapshot."""

import sys
from os import environ
from pathlib import Path

import torch
from torch.distributed import barrier, destroy_process_group, init_process_group
from torch.nn.parallel.distributed import DistributedDataParallel
from torch.utils.data.distributed import DistributedSampler

CUDA = torch.cuda.is_available()


class Trainer:
    def __init__(self, model, loader, snapshot):
        self.gpu_id = int(environ["LOCAL_RANK"])
        self.is_main = int(environ["RANK"]) == 0
        self.device = torch.device("cuda", self.gpu_id) if CUDA else torch.device("cpu")
        self.loader, self.snapshot, self.epoch = loader, snapshot, 0
        self.model = model.to(self.device)
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        if snapshot.exists():
            self.load()
        self.model = DistributedDataParallel(self.model, device_ids=[self.gpu_id] if CUDA else None)

    def load(self):
        state = torch.load(self.snapshot, map_location=f"cuda:{self.gpu_id}" if CUDA else "cpu")
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.epoch = state["epoch"]

    def save(self):
        state = {"model": self.model.module.state_dict(), "optimizer": self.optimizer.state_dict(), "epoch": self.epoch}
        torch.save(state, self.snapshot)

    def train(self, epochs):
        while self.epoch < epochs:
            self.loader.sampler.set_epoch(self.epoch)
            for x, y in self.loader:
                loss = torch.nn.functional.mse_loss(self.model(x.to(self.device)), y.to(self.device))
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                if self.is_main:
                    print("loss", loss.item())
            self.epoch += 1
            if self.is_main:
                self.save()
            barrier()


def trainer():
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(32, 4), torch.randn(32, 1))
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
    return Trainer(model, torch.utils.data.DataLoader(data, 8, sampler=DistributedSampler(data)), Path(sys.argv[1]))


if __name__ == "__main__":
    if CUDA:
        torch.cuda.set_device(int(environ["LOCAL_RANK"]))
    init_process_group(backend="nccl" if CUDA else "gloo")
    trainer().train(1)
    trainer().train(3)  # As after a restart.
    destroy_process_group()
