"""A softmax over classes that are divided among the ranks, written by hand on five collectives. It runs on any backend.

    commlayer run -n 2 --backend mpi examples/handwritten_loss.py

Each rank holds a share of the samples and of the class centres. The last line compares the result with one process's.
"""

import torch
from torch.nn.functional import cross_entropy

import commlayer


def sharded_softmax(comm, features, labels, centres):
    """Return the global batch's loss, and its gradients for this rank's features and centres."""
    features, labels = comm.all_gather(features), comm.all_gather(labels)
    logits = features @ centres.T
    logits -= comm.all_reduce(logits.amax(1, keepdim=True), "max")
    log_probabilities = logits - comm.all_reduce(logits.exp().sum(1, keepdim=True), "sum").log()
    is_target = labels[:, None] == comm.rank * len(centres) + torch.arange(len(centres), device=comm.device)
    loss = -comm.all_reduce(log_probabilities[is_target].sum(), "sum") / len(labels)
    grad = (log_probabilities.exp() - is_target.float()) / len(labels)
    return loss, comm.reduce_scatter(grad @ centres), grad.T @ features


def main():
    with commlayer.init() as comm:
        torch.manual_seed(comm.rank)
        inputs, centres = torch.randn(32, 16, device=comm.device), torch.randn(50, 8, device=comm.device)
        labels = torch.randint(50 * comm.world_size, (32,), device=comm.device)
        backbone = comm.broadcast(torch.randn(16, 8, device=comm.device) / 4)
        whole = [t.clone().requires_grad_() for t in (backbone, comm.all_gather(centres))]
        all_inputs, all_labels = comm.all_gather(inputs), comm.all_gather(labels)

        for _ in range(100):
            loss, grad_features, grad_centres = sharded_softmax(comm, inputs @ backbone, labels, centres)
            backbone -= 0.2 * comm.all_reduce(inputs.T @ grad_features)
            centres -= 0.2 * grad_centres

            alone = cross_entropy(all_inputs @ whole[0] @ whole[1].T, all_labels)
            for t, grad in zip(whole, torch.autograd.grad(alone, whole), strict=True):
                t.detach().sub_(0.2 * grad)

        torch.testing.assert_close(loss, alone.detach(), rtol=1e-3, atol=0)
        if comm.rank == 0:
            print(f"loss {loss:.4f} on {comm.world_size} ranks of {comm.backend}, and {alone:.4f} in one process")


if __name__ == "__main__":
    main()
