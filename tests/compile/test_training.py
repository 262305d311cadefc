"""Compiled losses and models give eager's values and gradients."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy, normalize
from torch.utils.checkpoint import checkpoint

from commlayer import nn
from commlayer.nn import functional
from tests.compile.compiling import COMPILE_SECONDS, HAS_OPS, compiled, on_two_ranks, values
from tests.nn.test_functional import CASES
from tests.support.backends import pool

pytestmark = pytest.mark.slow

COMPILERS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.matrix)]


def outcome(function, *inputs):
    inputs = [t.detach().requires_grad_(t.requires_grad) for t in inputs]
    (loss := function(*inputs)).backward()
    return loss, [t.grad for t in inputs]


def differentiates(comm, name):
    shape, collective, _ = CASES[name]

    def loss(x):
        return collective(x * 2, comm.rank, comm.world_size).sin().sum()

    x = values(comm, *shape(comm.rank, comm.world_size)).requires_grad_()
    torch.testing.assert_close(outcome(compiled(loss) if comm.rank != 1 else loss, x), outcome(loss, x))
    comm.barrier()


@pytest.mark.parametrize("name", CASES)
def test_a_differentiable_collective_on_one_compiled_rank(name):
    pool(3, "shm").run(differentiates, name)


PLACEHOLDERS = {
    "broadcast": ([2, 2, 2], lambda x: functional.broadcast(x, 0)),
    "broadcast, then more": ([2, 2, 2], lambda x: functional.all_reduce(functional.broadcast(x, 0) * 2)),
    "uneven": ([2, 0, 0], lambda x: functional.all_gather(x, uneven=True)),
    "splits": ([2, 0, 0], lambda x: functional.all_gather(x, splits=[2, 0, 0])),
}


def passes_a_placeholder(comm, name, peers_need_gradients):
    rows, collective = PLACEHOLDERS[name]

    def loss(x, weight):
        return (collective(x) * weight).sum()

    x = values(comm, rows[comm.rank], 2).requires_grad_(comm.rank == 0 and peers_need_gradients)
    weight = values(comm, 2).requires_grad_()
    torch.testing.assert_close(outcome(compiled(loss), x, weight), outcome(loss, x, weight))
    comm.barrier()


@pytest.mark.parametrize("peers_need_gradients", [True, False])
@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_a_placeholder_joins_the_backward_pass_only_if_there_is_one(name, peers_need_gradients):
    pool(3, "shm").run(passes_a_placeholder, name, peers_need_gradients)


def lacks_a_backward_pass(comm, layer):
    x = values(comm, 3, 2).requires_grad_(comm.rank == 0)
    function = compiled(lambda x: layer(x))
    if comm.rank == 0 or not HAS_OPS:
        assert function(x).requires_grad
    else:
        with pytest.raises(Exception, match=r"Call requires_grad_\(\) on the input"):
            function(x)
        if layer is functional.all_reduce:  # Rank 0 waits in this call.
            comm.all_reduce(x)
    comm.barrier()


@pytest.mark.parametrize("layer", [functional.all_reduce, nn.SyncBatchNorm(2)])
def test_a_graph_without_the_backward_pass_that_a_peer_needs_gives_the_cure(layer):
    pool(2, "gloo").run(lacks_a_backward_pass, layer)


def partial_fc_loss(comm, embeddings, labels, centres):
    embeddings, labels = functional.all_gather(embeddings), comm.all_gather(labels)
    is_target = labels[:, None] == torch.arange(len(centres), device=labels.device) + comm.rank * len(centres)
    logits = 16 * (normalize(embeddings) @ normalize(centres).T - 0.4 * is_target)
    logits = logits - comm.all_reduce(logits.detach().amax(1, keepdim=True), "max")
    total = functional.all_reduce(logits.exp().sum(1))
    return (total.log() - functional.all_reduce((logits * is_target).sum(1))).mean()


def compiles_the_loss(comm, compiler):
    def loss(*inputs):
        return partial_fc_loss(comm, *inputs)

    function = compiled(loss, compiler)
    for batch in (4, 6, 7):
        labels = (torch.arange(batch, device=comm.device) * 3 + comm.rank) % 10
        inputs = values(comm, batch, 8).requires_grad_(), labels, values(comm, 5, 8).flip(0).requires_grad_()
        torch.testing.assert_close(outcome(function, *inputs), outcome(loss, *inputs))


@on_two_ranks
@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_hand_written_partial_fc_loss_is_one_graph(ranks, compiler):
    ranks.run(compiles_the_loss, compiler, deadline=COMPILE_SECONDS)


def checkpoints(comm, name):
    layer = {"functional": functional.all_gather, "SyncBatchNorm": nn.SyncBatchNorm(2)}[name]

    def loss(x):
        return checkpoint(lambda x: layer(x.sin()).cos(), x, use_reentrant=False).square().sum()

    x = values(comm, 2, 2).requires_grad_()
    torch.testing.assert_close(outcome(compiled(loss, fullgraph=False), x), outcome(loss, x))
    comm.barrier()


@pytest.mark.parametrize("name", ["functional", "SyncBatchNorm"])
def test_a_checkpointed_collective(name):
    pool(3, "shm").run(checkpoints, name)


def normalises(comm, rows, momentum):
    torch.manual_seed(0)
    model = torch.nn.Sequential(nn.SyncBatchNorm(4), torch.nn.Linear(4, 4), nn.SyncBatchNorm(4, momentum=momentum))
    twin, x = copy.deepcopy(model), values(comm, rows[comm.rank], 4)
    for each in (compiled(model, fullgraph=HAS_OPS and len(x) > 0), twin):
        for times in (1, 2, 3):
            each(x.repeat(times, 1)).sin().sum().backward()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)))


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("rows", [(3, 1, 2), (3, 0, 2)])
def test_sync_batch_norm(rows, momentum):
    pool(3, "shm").run(normalises, rows, momentum)


class Recogniser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = (torch.nn.Linear(6, 400), nn.SyncBatchNorm(400), torch.nn.Linear(400, 800), nn.SyncBatchNorm(800))
        self.backbone = torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.Linear(800, 8))
        self.head = nn.PartialFC(8, 11, margin=nn.CosFace(scale=8))

    def forward(self, x, labels):
        embeddings = self.backbone(x)
        return self.head(embeddings, labels) + cross_entropy(embeddings, labels % 8)


def trains(comm, compiled_part, compiler):
    models = [Recogniser().to(comm.device) for _ in range(2)]
    options = {"bucket_cap_mb": 1}  # torch cuts the graph at the buckets' ends.
    if compiled_part == "outside":
        fast = compiled(nn.DistributedDataParallel(models[0], **options), compiler, fullgraph=False)
    else:
        fast = nn.DistributedDataParallel(compiled(models[0], compiler, fullgraph=False), **options)
    x, labels = values(comm, 5, 6), torch.arange(5, device=comm.device) * 2 + comm.rank
    for wrapped in (fast, nn.DistributedDataParallel(models[1], **options)):
        for step in range(3):
            wrapped(x + step, labels).backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in models), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*(list(each.buffers()) for each in models), atol=1e-4, rtol=1e-4)


@on_two_ranks
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("compiled_part", ["outside", "inside"])
def test_a_model_with_ddp_sync_batch_norm_and_the_head(ranks, compiled_part, compiler):
    ranks.run(trains, compiled_part, compiler, deadline=COMPILE_SECONDS)


def compiles_a_whole_step(comm):
    models = [Recogniser().to(comm.device) for _ in range(2)]
    x, labels = values(comm, 5, 6), torch.arange(5, device=comm.device)

    def step(model, optimizer):
        model(x, labels).backward()
        nn.average_gradients(model)
        nn.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return comm.all_reduce(model.head.weight.sum().detach())

    steps = compiled(step, fullgraph=False), step
    results = [run(m, torch.optim.SGD(m.parameters(), 0.1)) for run, m in zip(steps, models, strict=True)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(list(each.parameters()) for each in models))


def test_a_compiled_function_may_hold_the_backward_pass_and_the_update():
    pool(2, "shm").run(compiles_a_whole_step)


def with_rows_that_differ(comm, name):
    def loss(x):
        rows = functional.all_gather(x, uneven=True) if name == "all_gather" else functional.all_to_all(x)
        return rows.square().sum()

    x = values(comm, 5 + comm.rank, 4).requires_grad_()
    torch.testing.assert_close(outcome(compiled(loss, "inductor"), x), outcome(loss, x))


@pytest.mark.parametrize("name", ["all_gather", "all_to_all"])
def test_the_default_compiler_takes_a_data_dependent_row_count(name):
    pool(2, "gloo").run(with_rows_that_differ, name, deadline=COMPILE_SECONDS)
