"""A CLIP-style loss whose negatives come from all ranks.

    commlayer run -n 2 examples/contrastive.py

It trains two encoders to match made-up pairs. The result is the same on any number of ranks and any backend.
"""

import math

import torch
from torch.nn.functional import cross_entropy, normalize

import commlayer
from commlayer.nn import DistributedDataParallel, functional

PAIRS, HELD_OUT, BATCH, EPOCHS = 2000, 200, 100, 5


def clip_loss(images, texts, scale, comm=None):
    """Return the symmetric cross-entropy of the joined batch, on every rank. Batch sizes may differ, or be 0.

    Each rank scores only its own pairs against everyone's, so it holds its share of the logits and no more.
    """
    comm = comm or commlayer.current()
    sizes = comm.all_gather(torch.tensor(len(images))).tolist()
    images, texts = normalize(images), normalize(texts)
    # This all_gather has a gradient, which tells each rank how its pairs served the others as negatives.
    all_images, all_texts = functional.all_gather(torch.stack([images, texts], 1), splits=sizes, comm=comm).unbind(1)
    partners = torch.arange(len(images), device=images.device) + sum(sizes[: comm.rank])
    mine = cross_entropy(scale * images @ all_texts.T, partners, reduction="sum")
    mine = mine + cross_entropy(scale * texts @ all_images.T, partners, reduction="sum")
    # Every rank now backpropagates the whole loss, and data parallelism's average undoes that factor.
    return functional.all_reduce(mine, comm=comm) / (2 * max(sum(sizes), 1))


class Encoders(torch.nn.Module):
    def __init__(self, image_size=48, text_size=32, embedding_size=16):
        super().__init__()
        self.image, self.text = (
            torch.nn.Sequential(torch.nn.Linear(size, 64), torch.nn.GELU(), torch.nn.Linear(64, embedding_size))
            for size in (image_size, text_size)
        )
        self.log_scale = torch.nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def forward(self, images, texts):
        return self.image(images), self.text(texts), self.log_scale.exp().clamp(max=100)


def made_up_pairs(count, device):
    """Return two noisy views of the same hidden meanings."""
    meanings = torch.randn(count, 8)
    views = ((meanings @ torch.randn(8, size)).tanh() + 0.1 * torch.randn(count, size) for size in (48, 32))
    return [view.to(device) for view in views]


def main():
    with commlayer.init() as comm:
        torch.manual_seed(0)
        images, texts = made_up_pairs(PAIRS + HELD_OUT, comm.device)
        model = DistributedDataParallel(Encoders().to(comm.device))
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        for _ in range(EPOCHS):
            for batch in torch.randperm(PAIRS).split(BATCH):
                share = batch.tensor_split(comm.world_size)[comm.rank]
                optimizer.zero_grad()
                loss = clip_loss(*model(images[share], texts[share]))
                loss.backward()
                optimizer.step()
        if comm.rank == 0:
            with torch.no_grad():
                seen, read, _ = model.module(images[PAIRS:], texts[PAIRS:])
            found = (normalize(seen) @ normalize(read).T).argmax(1).cpu() == torch.arange(HELD_OUT)
            print(f"loss {loss.item():.4f}; {found.float().mean():.1%} of {HELD_OUT} held-out images find their text")


if __name__ == "__main__":
    main()
