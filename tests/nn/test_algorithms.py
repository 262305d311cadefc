"""Each algorithm equals a simulation of all ranks in one process."""

import contextlib
import copy
import dataclasses
from unittest import mock

import pytest
import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint as checkpointed

from commlayer import checkpoint, nn
from commlayer.core.settings import ALGORITHMS
from tests.support.backends import pool

NAMES = ALGORITHMS[1:]
STEPS, LR, INTERVAL, START = 7, 0.1, 3, 2
SETTINGS = {"communication_interval": None, "powersgd_rank": 1, "powersgd_start": START}


def network(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(9, 7), torch.nn.Tanh(), torch.nn.Linear(7, 5))


def loss_of(model, rank, step, part=0):
    x = torch.randn(4, 9, generator=torch.Generator().manual_seed(1000 * rank + 10 * step + part))
    return model(x.to(next(model.parameters()).device)).sin().mean()


def wrapped(comm, module, name, interval=None, **options):
    interval = interval or (INTERVAL if name == "local_sgd" else None)
    with mock.patch.dict(comm.context.settings, SETTINGS, algorithm=name, communication_interval=interval):
        return nn.DistributedDataParallel(module.to(comm.device), **options)


def train(comm, name, parts=1, interval=None, options=None):
    model = wrapped(comm, network(comm.rank), name, interval, **options or {})
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    for step in range(STEPS):
        optimizer.zero_grad()
        for part in range(parts):
            with model.no_sync() if part + 1 < parts else contextlib.nullcontext():
                loss_of(model, comm.rank, step, part).backward()
        optimizer.step()
    return [p.detach().clone() for p in model.parameters()]


def in_bytes(chunk):
    """Bagua's formula, without the small number that it adds to the range."""
    scale = 255 / (chunk.max() - chunk.min())
    return (chunk * scale).round().clamp(min=(chunk.max() * scale).round() - 255) / scale


def through_blocks(gradients, rounded):
    """Each gradient has a block of its own, padded with zeros."""
    means = []
    for same in zip(*gradients, strict=True):
        blocks = [rounded(torch.nn.functional.pad(t.flatten(), (0, 1024 - t.numel()))) for t in same]
        means.append(rounded(sum(blocks) / len(same))[: same[0].numel()].view_as(same[0]))
    return means


class PowerIteration:
    """One step of rank 1 with error feedback, from the paper. A parameter's index seeds its first vector."""

    def __init__(self):
        drawn = {i: torch.randn(2, n, 1, generator=torch.Generator().manual_seed(i)) for i, n in ((2, 7), (0, 9))}
        self.qs, self.errors = {index: both[0] for index, both in drawn.items()}, {}

    def average(self, index, matrices):
        if index not in self.qs:
            return sum(matrices) / len(matrices)
        matrices = [m + self.errors.get((index, rank), 0) for rank, m in enumerate(matrices)]
        mean = sum(matrices) / len(matrices)
        p = torch.nn.functional.normalize(mean @ self.qs[index], dim=0)
        self.qs[index] = mean.T @ p
        self.errors |= {(index, rank): m - p @ self.qs[index].T for rank, m in enumerate(matrices)}
        return p @ self.qs[index].T


#: By turn, the ranks that Bagua's shift_one pairs. With three ranks, the fourth's partner stays alone.
PAIRS = {1: [[]], 2: [[(0, 1)]], 3: [[(0, 2)], [(1, 2)]], 4: [[(0, 2), (1, 3)], [(0, 3), (1, 2)]]}


@torch.no_grad()
def average(models):
    for same in zip(*(model.parameters() for model in models), strict=True):
        mean = sum(same) / len(same)
        for p in same:
            p.copy_(mean)


def simulate(name, size, parts=1, interval=1):
    models, power = [network() for _ in range(size)], PowerIteration()
    for step in range(STEPS):
        losses = [sum(loss_of(model, rank, step, part) for part in range(parts)) for rank, model in enumerate(models)]
        gradients = [torch.autograd.grad(loss, list(m.parameters())) for loss, m in zip(losses, models, strict=True)]
        if name in ("half", "bytegrad"):
            gradients = [
                through_blocks(gradients, in_bytes if name == "bytegrad" else lambda t: t.half().float())
            ] * size
        elif name == "powersgd":
            columns = enumerate(zip(*gradients, strict=True))
            gradients = [[power.average(index if step >= START else None, each) for index, each in columns]] * size
        elif name == "decentralized" and step % interval == 0:
            for pair in PAIRS[size][step // interval % len(PAIRS[size])]:
                average([models[rank] for rank in pair])
        for model, mine in zip(models, gradients, strict=True):
            for p, gradient in zip(model.parameters(), mine, strict=True):
                p.data -= LR * gradient
        if name == "local_sgd" and (step + 1) % INTERVAL == 0:
            average(models)
    return [[p.detach() for p in model.parameters()] for model in models]


def assert_as_simulated(results, *arguments, **options):
    torch.testing.assert_close(results, simulate(*arguments, **options), atol=2e-6, rtol=0, check_device=False)


@pytest.mark.parametrize("name", NAMES)
def test_an_algorithm_equals_its_simulation(three_ranks, backend, name):
    # The stand-in lacks the kernels of Bagua's own bytegrad. Its engine leaves a model with this option to ours.
    options = {"find_unused_parameters": True} if (backend, name) == ("bagua", "bytegrad") else None
    if options:
        first, *others = three_ranks.run(train, name, 1, None, options)
        torch.testing.assert_close([first] * 3, simulate(name, 3), atol=2e-3, rtol=0, check_device=False)
        torch.testing.assert_close(others, [first] * 2, atol=0, rtol=0)
    else:
        assert_as_simulated(three_ranks.run(train, name), name, 3)


@pytest.mark.parametrize("nprocs", [1, 2])
@pytest.mark.parametrize("name", NAMES)
def test_gradients_accumulate(name, nprocs):
    assert_as_simulated(pool(nprocs, "shm").run(train, name, 3), name, nprocs, 3)


def trains_as_between_hosts(comm, name):
    with comm.split(0) as apart:
        apart.context.group = dataclasses.replace(apart.context.group, one_host=False)
        return train(apart, name)


@pytest.mark.parametrize("backend", ["gloo", "mpi"])
@pytest.mark.parametrize("name", ["bytegrad", "decentralized"])
def test_between_hosts_each_direction_goes_apart_with_the_same_result(three_ranks, name):
    assert_as_simulated(three_ranks.run(trains_as_between_hosts, name), name, 3)


@pytest.mark.slow
def test_four_ranks_pair_as_in_bagua_at_the_interval():
    assert_as_simulated(pool(4, "shm").run(train, "decentralized", 1, 2), "decentralized", 4, interval=2)


def runs_on_the_engine(comm, name):
    return hasattr(wrapped(comm, network(), name), "bagua_algorithm")


@pytest.mark.bagua
@pytest.mark.parametrize("interval", [1, 2])
def test_decentralized_equals_baguas_own_engine(interval):
    ranks = pool(2, "bagua")
    assert [ranks.run(runs_on_the_engine, name)[0] for name in NAMES] == [False, True, False, True, False]
    engine = ranks.run(train, "decentralized", 2, interval)
    ours = ranks.run(train, "decentralized", 2, interval, {"find_unused_parameters": True})
    torch.testing.assert_close(ours, engine, atol=1e-6, rtol=0)
    assert_as_simulated(engine, "decentralized", 2, 2, interval)


def overflows_on_one_rank(comm, name):
    """torch's own scaler decides on each rank alone."""
    model, skipped = wrapped(comm, network(), name), []
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), lr=LR)
    for step in range(STEPS):
        optimizer.zero_grad()
        overflows = comm.rank == 1 and step in (INTERVAL - 1, 4)
        scaler.scale(loss_of(model, comm.rank, step) * (torch.inf if overflows else 1)).backward()
        skipped.append(not all(p.grad.isfinite().all() for p in model.parameters()))
        scaler.step(optimizer) if scaler.is_enabled() else skipped[-1] or optimizer.step()
        scaler.update()
        comm.barrier()
    assert all(p.isfinite().all() for p in model.parameters())
    return [step for step, was in enumerate(skipped) if was]


@pytest.mark.parametrize("name", NAMES)
def test_an_overflow_on_one_rank_makes_all_skip_that_step_alone(name):
    assert pool(3, "shm").run(overflows_on_one_rank, name, deadline=60) == [[INTERVAL - 1, 4]] * 3


def skips_on_one_rank(comm):
    model = wrapped(comm, network(), "local_sgd", 1)
    model.module.register_buffer("mask", torch.tensor([torch.finfo().min, -torch.inf, 0.1]))
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0), copy.deepcopy(model.state_dict())
    for step in range(3):
        loss_of(model, comm.rank, step).backward()
        if (comm.rank, step) != (1, 1):
            optimizer.step()
    nn.average_parameters(model)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_weights_that_are_equal_stay_as_they_are_even_if_a_rank_skips_its_update():
    pool(2, "shm").run(skips_on_one_rank, deadline=60)


def extreme_gradients(comm, name, size):
    model = wrapped(comm, torch.nn.Linear(6, 1, bias=False), name)
    model(torch.tensor([0, 1, 1, 1, 1, 1.0]) * size).backward()
    torch.testing.assert_close(model.module.weight.grad, torch.tensor([[0, 1, 1, 1, 1, 1.0]]) * size, atol=0, rtol=1e-3)


@pytest.mark.parametrize("size", [0, 1e-20, -1e20])
@pytest.mark.parametrize("name", ["half", "bytegrad"])
def test_tiny_huge_zero_and_constant_gradients_survive(name, size):
    pool(2, "shm").run(extreme_gradients, name, size)


def small_gradients_beside_huge_ones(comm, name):
    model = wrapped(comm, torch.nn.Linear(8192, 1, bias=False), name)
    x = torch.linspace(1, 2, 8192) * torch.tensor([1e6, 1e-9]).repeat(4).repeat_interleave(1024)
    model(x.to(comm.device)).backward()
    torch.testing.assert_close(model.module.weight.grad[0].cpu(), x, atol=0, rtol=1e-3)


@pytest.mark.parametrize("name", ["half", "bytegrad"])
def test_each_block_has_a_scale_of_its_own(name):
    pool(2, "shm").run(small_gradients_beside_huge_ones, name)


def neighbours_of_other_scales(comm, sizes):
    module = torch.nn.Module()
    module.weights = torch.nn.ParameterList(torch.zeros(size) for size in sizes)
    wanted = [torch.linspace(1, 2, size) * 1e4 ** (index % 2) for index, size in enumerate(sizes)]
    module.forward = lambda _: sum(p @ t.to(p) for p, t in zip(module.weights, wanted, strict=True))
    model = wrapped(comm, module, "bytegrad")
    for _ in range(2):  # DDP orders its bucket anew for the second step.
        model.zero_grad()
        model(None).backward()
        torch.testing.assert_close([p.grad.cpu() for p in module.weights], wanted, atol=0, rtol=0.01)


@pytest.mark.parametrize("sizes", [(1500, 3, 1024, 2049, 7), (300_000, 1025, 2**21 + 5, 1)], ids=str)
def test_a_gradient_shares_no_block_with_its_neighbours(sizes):
    pool(3, "shm").run(neighbours_of_other_scales, sizes)


def nearly_equal_gradients(comm):
    model, value = wrapped(comm, torch.nn.Linear(2048, 1, bias=False), "bytegrad"), torch.tensor(7.97)
    model(x := torch.stack([value, value.nextafter(value + 1)] * 1024)).backward()
    torch.testing.assert_close(model.module.weight.grad[0], x, atol=0, rtol=2e-6)


def test_gradients_that_differ_in_the_last_bit_stay_finite():
    pool(2, "shm").run(nearly_equal_gradients)


def after_a_gradient_of_zeros(comm, dtype):
    module = torch.nn.Linear(16, 16).to(dtype)
    module.scale, module.nothing = torch.nn.Parameter(torch.ones(())), torch.nn.Parameter(torch.ones(0, 3))
    module.register_forward_hook(lambda module, _, y: y * module.scale + module.nothing.sum())
    model, norms, random_state = wrapped(comm, module, "powersgd"), [], torch.get_rng_state()
    for step in range(START + 3):
        model.zero_grad()
        (model(torch.ones(2, 16, dtype=dtype)).sum() * (step != START)).backward()
        norms.append(module.weight.grad.float().norm().item())
    assert torch.equal(torch.get_rng_state(), random_state)
    return norms


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_powersgd_recovers_from_zeros_and_takes_any_parameter(dtype):
    assert pool(2, "shm").run(after_a_gradient_of_zeros, dtype) == [pytest.approx([32, 32, 0, 32, 32], rel=1e-3)] * 2


def averages_several_segments(comm, name):
    with comm.split(0) as apart:
        apart.context.group = dataclasses.replace(apart.context.group, one_host=False)
        model = wrapped(apart, torch.nn.Linear(2**22 + 3, 1, bias=False), name)
        ramp = torch.linspace(-1, 1, 2**22 + 3)
        model(ramp * (1 + 2 * comm.rank)).backward()
        torch.testing.assert_close(model.module.weight.grad[0], 2 * ramp, atol=0.01, rtol=0)


@pytest.mark.parametrize("name", ["half", "bytegrad"])
def test_a_bucket_of_several_segments(name):
    pool(2, "gloo").run(averages_several_segments, name)


class Awkward(torch.nn.Module):
    """A sparse embedding, a half-precision layer, a checkpointed one, batch norm and a head."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.half_layer = torch.nn.Embedding(9, 300, sparse=True), torch.nn.Linear(300, 300).bfloat16()
        self.inner, self.norm, self.head = torch.nn.Linear(300, 4), torch.nn.BatchNorm1d(4), nn.PartialFC(4, 6)

    def forward(self, words):
        x = self.half_layer(self.words(words).bfloat16()).float()
        return self.head(self.norm(checkpointed(self.inner, x, use_reentrant=True)), words % 6)


def trains_an_awkward_model(comm, name):
    module, words = Awkward(), torch.arange(4) + 3 * comm.rank
    twin, model = copy.deepcopy(module), wrapped(comm, module, name, bucket_cap_mb=0.01)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for step in range(4):
        optimizer.zero_grad()
        twin.load_state_dict(module.state_dict())
        twin.zero_grad()
        twin(words + step % 2).backward()
        model(words + step % 2).backward()
        assert torch.equal(module.head.weight.grad, twin.head.weight.grad)
        optimizer.step()
    centres = module.head.full_weight()
    nn.average_parameters(model)
    assert torch.equal(module.head.full_weight(), centres)
    return {key: t for key, t in module.state_dict().items() if not key.startswith("head")}


@pytest.mark.parametrize("name", NAMES)
def test_a_head_is_never_compressed_or_averaged_and_average_parameters_makes_the_rest_equal(name):
    first, second = pool(2, "shm").run(trains_an_awkward_model, name, deadline=60)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert all(t.isfinite().all() for t in first.values())


def resumes(comm, name, folder, stop, is_resumed):
    model = wrapped(comm, network(is_resumed), name)
    state = {"model": model.module, "optimizer": torch.optim.Adam(model.parameters(), lr=0.01), "step": 0}
    state = checkpoint.load(folder, state) if is_resumed else state
    for step in range(state["step"], 9):
        state["optimizer"].zero_grad()
        loss_of(model, comm.rank, step).backward()
        state["optimizer"].step()
        if step + 1 == stop:
            checkpoint.save(folder, state | {"step": stop})
    return list(model.parameters())


@pytest.mark.parametrize("stop", [START, 5])
@pytest.mark.parametrize("name", NAMES)
def test_a_run_that_is_saved_between_two_averages_resumes_exactly(name, stop, tmp_path):
    unbroken, resumed = (pool(3, "shm").run(resumes, name, tmp_path, stop, flag) for flag in (False, True))
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


def replicas(comm, name, folder, saves):
    model = wrapped(comm, network(), name, 99)
    optimizer = torch.optim.SGD(model.parameters(), lr=LR, momentum=0.9)
    for step in range(3 if saves else 0):
        loss_of(model, comm.rank, step).backward()
        optimizer.step()
    (checkpoint.save if saves else checkpoint.load)(folder, {"model": model, "optimizer": optimizer})
    weight = model.module[0].weight
    return torch.stack([weight.detach(), optimizer.state[weight]["momentum_buffer"]])


@pytest.mark.parametrize(("nprocs", "name"), [(2, "local_sgd"), (3, "gradient_allreduce")])
def test_replicas_are_averaged_for_other_ranks_or_an_algorithm_that_keeps_them_equal(nprocs, name, tmp_path):
    saved = torch.stack(pool(3, "shm").run(replicas, "local_sgd", tmp_path, True))
    assert not torch.equal(saved[0], saved[1])
    torch.testing.assert_close(pool(nprocs, "shm").run(replicas, name, tmp_path, False), [saved.mean(0)] * nprocs)
    torch.testing.assert_close(checkpoint.read(tmp_path, "model")["0.weight"], saved.mean(0)[0])


def test_powersgd_starts_afresh_on_other_ranks(tmp_path):
    saved = pool(3, "shm").run(replicas, "powersgd", tmp_path, True)
    torch.testing.assert_close(pool(2, "shm").run(replicas, "powersgd", tmp_path, False), saved[:2], atol=0, rtol=0)


def digits_accuracy(comm, name):
    digits = load_digits()
    torch.manual_seed(0)
    order, x, y = torch.randperm(1797), torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    module = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    model = nn.DistributedDataParallel(module, algorithm=name)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(20):
        for batch in order[torch.randperm(1200)].split(60):
            optimizer.zero_grad()
            mine = batch.chunk(comm.world_size)[comm.rank]
            cross_entropy(model(x[mine]), y[mine]).backward()
            optimizer.step()
    nn.average_parameters(model)
    return (module(x[order[1200:]]).argmax(1) == y[order[1200:]]).float().mean().item()


@pytest.mark.matrix
def test_on_digits_each_ends_within_a_point_of_plain_ddp():
    plain, *others = accuracies = [pool(3, "shm").run(digits_accuracy, name)[0] for name in ALGORITHMS]
    print(accuracies)
    assert plain > 0.95
    assert others == pytest.approx([plain] * len(NAMES), abs=0.01)


def reads_the_setting(comm):
    with comm.split(0) as subgroup:
        model = nn.DistributedDataParallel(network(), comm=subgroup)
        with pytest.raises(TypeError, match="cannot be copied"):
            copy.deepcopy(model)
        return type(model.algorithm).__name__, nn.DistributedDataParallel(network(), algorithm=ALGORITHMS[0]).algorithm


def test_one_line_of_config_chooses_it():
    assert pool(1, "gloo", algorithm="Local-SGD").run(reads_the_setting) == [("LocalSGD", None)]
