import torch.distributed as dist

from .cluster import hvd


def averaged(value, args):
    if args.backend == "horovod":
        return hvd.allreduce(value.detach()).item()
    total = value.detach().clone()
    dist.all_reduce(total)
    return total.item() / args.world_size
