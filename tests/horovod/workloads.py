"""Programs against Horovod's interface. Each takes the module, and gives figures.

    mpiexec -n 3 python workloads.py FOLDER

runs them all on the real Horovod, and saves each rank's figures there.
"""

import functools
import inspect
import sys
import warnings
from pathlib import Path

import torch

WORKLOADS = {}


def workload(function):
    WORKLOADS[function.__name__] = function
    return function


def values(hvd, *shape, seed=0):
    """Return eighths, whose sum is the same in any order."""
    return torch.randint(-16, 16, shape, generator=torch.Generator().manual_seed(100 * seed + hvd.rank())) / 8


def with_gradient(call, x):
    result = call(x.requires_grad_())
    first = result[0] if isinstance(result, tuple) else result
    return result, torch.autograd.grad(first.sin().sum(), x)


@workload
def place(hvd):
    return hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()


@workload
def constants(hvd):
    return hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product, hvd.is_initialized()


@workload
def reductions(hvd):
    x, whole = values(hvd, 4, 2), torch.tensor([7, -7, 3]) * (hvd.rank() + 1) + hvd.rank() // 2
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        by_flag = hvd.allreduce(x, average=False), hvd.allreduce(x, True)
    ops = [hvd.allreduce(t, op=op) for t in (x, whole) for op in (None, hvd.Sum, hvd.Min, hvd.Max, hvd.Product)]
    scaled = hvd.allreduce(x, prescale_factor=0.5, postscale_factor=3), hvd.allreduce(whole, prescale_factor=2.0)
    return by_flag, ops, scaled, hvd.allreduce(x.sum()), x, hvd.allreduce_(own := x.clone()) is own, own


@workload
def groups(hvd):
    xs = [values(hvd, 3).requires_grad_(), values(hvd, 2, 2, seed=1).requires_grad_()]
    totals = hvd.grouped_allreduce(xs, op=hvd.Sum, postscale_factor=2)
    gradients = torch.autograd.grad(sum(total.sin().sum() for total in totals), xs)
    own = [x.detach().clone() for x in xs]
    return totals, gradients, hvd.grouped_allreduce_(own), own, hvd.synchronize(hvd.grouped_allreduce_async(own))


@workload
def gradients(hvd):
    splits = [(hvd.rank() + peer) % 3 for peer in range(hvd.size())]
    calls = [
        (hvd.allreduce, 3),
        (functools.partial(hvd.allreduce, op=hvd.Sum, prescale_factor=2), 3),
        (hvd.allgather, hvd.rank()),
        (functools.partial(hvd.broadcast, root_rank=1), 3),
        (hvd.alltoall, 2 * hvd.size()),
        (functools.partial(hvd.alltoall, splits=splits), sum(splits)),
        (functools.partial(hvd.alltoall, splits=torch.tensor(splits, dtype=torch.int32)), sum(splits)),
        (hvd.reducescatter, 5),
        (functools.partial(hvd.reducescatter, op=hvd.Sum, prescale_factor=2, postscale_factor=3), 5),
    ]
    return [with_gradient(call, values(hvd, rows, 2)) for call, rows in calls]


@workload
def calls_in_another_order_on_each_rank(hvd):
    x = values(hvd, hvd.size(), 2)
    calls = [
        lambda: hvd.allreduce_async(x, name="a"),
        lambda: hvd.allreduce_async_(x * 2, name="b"),
        lambda: hvd.allgather_async(x[: hvd.rank()], name="a"),
        lambda: hvd.broadcast_async(x, 0, name="c"),
        lambda: hvd.broadcast_async_(x + 1, 1, name="d"),
        lambda: hvd.alltoall_async(x, name="e"),
        lambda: hvd.reducescatter_async(x, name="f"),
        lambda: hvd.grouped_allreduce_async_([x * 3, x * 4], name="g"),
    ]
    order = torch.randperm(len(calls), generator=torch.Generator().manual_seed(hvd.rank())).tolist()
    handles = {index: calls[index]() for index in order}
    while not hvd.poll(handles[order[-1]]):
        pass
    return [hvd.synchronize(handles[index]) for index in sorted(handles)]


@workload
def a_call_that_others_make_only_after_a_later_one(hvd):
    x = values(hvd, 2)
    early = hvd.allreduce_async(x, name="early") if hvd.rank() == 0 else None
    later = hvd.allreduce(x * 2, name="later")
    return later, hvd.synchronize(hvd.allreduce_async(x, name="early") if early is None else early)


@workload
def objects(hvd):
    rank = hvd.rank()
    hvd.barrier()
    return hvd.broadcast_object(lambda: rank, 1)(), hvd.allgather_object({"rows": [rank] * rank}, name="rows")


class Model(torch.nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.words = torch.nn.Embedding(7, 4, sparse=sparse)
        self.body, self.seldom = torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)

    def forward(self, words, is_seldom):
        x = self.words(words)
        return (self.body(x) + self.seldom(x) if is_seldom else self.body(x)).square().mean()


def train(hvd, kind=torch.optim.SGD, settings=None, *, sparse=False, clips=False, named=True, **options):
    torch.manual_seed(hvd.rank())
    model = Model(sparse)
    optimizer = kind(model.parameters(), lr=0.05, **settings or {})
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters() if named else None, **options)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0, model=model)
    for step in range(4):
        optimizer.zero_grad()
        for _ in range(options.get("backward_passes_per_step", 1)):
            model(torch.randint(7, (5,)), is_seldom=step == hvd.rank()).backward()
        if clips:
            optimizer.synchronize()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with optimizer.skip_synchronize():
                optimizer.step()
        else:
            optimizer.step()
        scheduler.step()
    return model.state_dict(), isinstance(optimizer, kind)


WORKLOADS |= {
    "plain SGD": lambda hvd: train(hvd, named=False),
    "momentum and decay": lambda hvd: train(hvd, settings={"momentum": 0.9, "weight_decay": 0.1}),
    "AdamW": lambda hvd: train(hvd, torch.optim.AdamW),
    "backward_passes_per_step": lambda hvd: train(hvd, backward_passes_per_step=3),
    "fp16": lambda hvd: train(hvd, compression=hvd.Compression.fp16),
    "gradient_predivide_factor": lambda hvd: train(hvd, gradient_predivide_factor=4.0),
    "skip_synchronize": lambda hvd: train(hvd, clips=True),
    "a sum": lambda hvd: train(hvd, op=hvd.Sum),
    "sparse": lambda hvd: train(hvd, sparse=True),
    "sparse_as_dense": lambda hvd: train(hvd, sparse=True, sparse_as_dense=True),
}


@workload
def resumed_on_one_rank(hvd):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam([weight], lr=0.1))
    if hvd.rank() == 1:
        earlier = torch.optim.Adam([other := torch.nn.Parameter(torch.ones(3))], lr=0.3, betas=(0.5, 0.6))
        other.grad = torch.arange(3.0)
        earlier.step()
        optimizer.load_state_dict(earlier.state_dict())
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    return optimizer.state_dict()["state"], optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]


def signatures(hvd):
    """Return each function's parameters, with the defaults that are plain values."""
    functions = {name: f for name, f in vars(hvd).items() if inspect.isfunction(f)}
    return {
        name: [(p.name, p.default if isinstance(p.default, int | float | None) else "") for p in parameters]
        for name, f in functions.items()
        for parameters in [inspect.signature(f).parameters.values()]
    }


if __name__ == "__main__":
    import horovod.torch as real
    from mpi4py import MPI

    real.init(MPI.COMM_WORLD)
    figures = {name: function(real) for name, function in WORKLOADS.items()}
    torch.save(figures | {"signatures": signatures(real)}, Path(sys.argv[1]) / f"{real.rank()}.pt")
    real.shutdown()
