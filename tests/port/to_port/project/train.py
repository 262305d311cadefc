import argparse

import engine
import torch
from engine.metrics import averaged

parser = argparse.ArgumentParser()
parser.add_argument("--backend", default="nccl", choices=("nccl", "gloo", "horovod"))
parser.add_argument("--devices", default="", help="the GPUs, as in 2,3")


def main(args):
    engine.init_distributed(args)
    torch.manual_seed(args.rank)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 2)).to(args.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if args.backend == "horovod":
        import horovod.torch as hvd

        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    else:
        ids = [args.device.index] if args.device.type == "cuda" else None
        model = torch.nn.parallel.DistributedDataParallel(model, device_ids=ids)
    for _ in range(6):
        loss = model(torch.randn(8, 4).to(args.device)).sub(1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        mean = averaged(loss, args)
        if args.rank == 0:
            print("loss", mean)
    engine.shut_down(args)


if __name__ == "__main__":
    main(parser.parse_args())
