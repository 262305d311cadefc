"""Trains a small transformer under Adam with each algorithm, and prints the loss on held-out text.

    commlayer run -n 2 --backend shm benchmarks/language_model.py

The text is the source of Python's standard library, byte by byte. "Unmoved" is the largest share of any attention
matrix that got a gradient of exactly 0 in all of the first 20 steps.
"""

import argparse
import statistics
import sysconfig
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

import commlayer
from commlayer import nn
from commlayer.core.settings import ALGORITHMS

WIDTH, CONTEXT, BATCH, FIRST_STEPS = 64, 64, 16, 20


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = torch.nn.Embedding(256, WIDTH), torch.nn.Embedding(CONTEXT, WIDTH)
        self.layers = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.out = torch.nn.Sequential(torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, 256))
        for p in self.parameters():
            if p.dim() == 2:
                torch.nn.init.normal_(p, std=0.02)

    def forward(self, text):
        x = self.tokens(text[:, :-1]) + self.places.weight
        mask = torch.nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=x.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return cross_entropy(self.out(x).flatten(0, 1), text[:, 1:].flatten())


def train(comm, algorithm, seed, steps, training, held_out):
    torch.manual_seed(seed)
    model = nn.DistributedDataParallel(Model().to(comm.device), algorithm=algorithm)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, pct_start=0.1, cycle_momentum=False)
    matrices = [layer.self_attn.in_proj_weight for layer in model.module.layers]
    moved = [torch.zeros_like(matrix, dtype=torch.bool) for matrix in matrices]
    for step in range(steps):
        optimizer.zero_grad()
        model(training[torch.randint(len(training), (comm.world_size, BATCH))[comm.rank]]).backward()
        for mask, matrix in zip(moved, matrices, strict=True) if step < FIRST_STEPS else ():
            mask |= matrix.grad != 0
        optimizer.step()
        schedule.step()
    nn.average_parameters(model)
    with torch.no_grad():
        return model.module(held_out).item(), max((~mask).float().mean().item() for mask in moved)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    with commlayer.init() as comm:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
        rows = text.unfold(0, CONTEXT + 1, CONTEXT + 1).long().to(comm.device)
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        for name in options.algorithms:
            runs = [train(comm, name, seed, options.steps, rows[1024:], rows[:1024]) for seed in range(options.seeds)]
            losses, unmoved = zip(*runs, strict=True)
            if comm.rank == 0:
                each = ", ".join(f"{loss:.3f}" for loss in losses)
                print(f"{name:20} loss {statistics.mean(losses):.3f} ({each})  unmoved {max(unmoved):.1%}")


if __name__ == "__main__":
    main()
