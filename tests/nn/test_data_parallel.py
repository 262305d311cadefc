"""DistributedDataParallel equals one process on every backend, Bagua's engine included."""

import contextlib
import copy
import logging
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import commlayer
from commlayer import nn
from commlayer.testing import RankPool
from tests.support import reference
from tests.support.backends import pool

STEPS, ROWS = 4, 2


class Awkward(torch.nn.Module):
    """A root-level parameter, tied weights, a frozen one and a buffer."""

    def __init__(self, seed, reentrant=False):
        super().__init__()
        torch.manual_seed(seed)
        self.gain = torch.nn.Parameter(torch.randn(4))
        self.frozen = torch.nn.Parameter(torch.randn(4), requires_grad=False)
        self.first, self.second, self.last = (torch.nn.Linear(4, 4) for _ in range(3))
        self.second.weight = self.first.weight
        self.register_buffer("shift", torch.randn(4, dtype=torch.float64))
        self.reentrant = reentrant

    def forward(self, x):
        x = self.second(self.first(x * self.gain + self.frozen + self.shift.float()).tanh())
        return checkpoint(self.last, x, use_reentrant=True) if self.reentrant else self.last(x)


def data(size):
    generator = torch.Generator().manual_seed(5)
    return torch.randn(STEPS, size * ROWS, 4, generator=generator), torch.randint(
        7, (STEPS, size * ROWS), generator=generator
    )


def make_optimizer(name, parameters):
    return (
        torch.optim.SGD(parameters, lr=0.05, momentum=0.9) if name == "sgd" else torch.optim.Adam(parameters, lr=0.01)
    )


def centres():
    return torch.randn(7, 4, generator=torch.Generator().manual_seed(9))


def in_one_process(size, optimizer_name):
    model, weight = Awkward(0), centres().requires_grad_()
    optimizer = make_optimizer(optimizer_name, [*model.parameters(), weight])
    for inputs, labels in zip(*data(size), strict=True):
        optimizer.zero_grad()
        reference.loss(model(inputs), weight, labels, nn.CosFace(8)).backward()
        optimizer.step()
    return {f"module.{name}": value for name, value in model.state_dict().items()}, weight.detach()


def resumed_half_way(comm, optimizer_name, reentrant):
    """The second half starts from new objects that load the first half's state before they are wrapped."""
    saved = None
    for steps in (range(2), range(2, STEPS)):
        backbone, head = Awkward(comm.rank, reentrant), nn.PartialFC(4, 7, nn.CosFace(8))
        head.load_full_weight(centres())
        optimizer = make_optimizer(optimizer_name, [*backbone.parameters(), *head.parameters()])
        for part, state in zip((backbone, head, optimizer), saved or (), strict=False):
            part.load_state_dict(state)
        model = nn.DistributedDataParallel(
            backbone, device_ids=[0], output_device=0, bucket_cap_mb=1e-5, optimizers=[optimizer]
        )
        for step in steps:
            inputs, labels = (t[step].split(ROWS)[comm.rank] for t in data(comm.world_size))
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            head(model(inputs), labels).backward()
            optimizer.step()
        saved = copy.deepcopy([part.state_dict() for part in (backbone, head, optimizer)])
    assert model.module is backbone
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    assert hasattr(model, "bagua_algorithm") == (comm.backend == "bagua")
    return {name: value.tolist() for name, value in model.state_dict().items()}, head.full_weight().tolist()


@pytest.mark.parametrize(("optimizer", "reentrant"), [("sgd", False), ("adam", False), ("sgd", True)])
def test_an_awkward_model_with_a_head_and_resumed_optimizer_state(ranks, optimizer, reentrant):
    expected = in_one_process(ranks.nprocs, optimizer)
    for state, weight in ranks.run(resumed_half_way, optimizer, reentrant):
        actual = {name: torch.tensor(value) for name, value in state.items()}, torch.tensor(weight)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_dtype=False)


def buffers_seen(comm, broadcast_buffers):
    model = nn.DistributedDataParallel(Awkward(0), broadcast_buffers=broadcast_buffers)
    model.module.shift.fill_(comm.rank)
    model(torch.ones(1, 4)).sum().backward()
    assert hasattr(model, "bagua_algorithm") == (comm.backend == "bagua")
    return model.module.shift[0].item()


@pytest.mark.parametrize(("broadcast", "expected"), [(True, [0, 0, 0]), (False, [0, 1, 2])])
def test_buffers_follow_rank_0_unless_told_not_to(three_ranks, broadcast, expected):
    assert three_ranks.run(buffers_seen, broadcast) == expected


def accumulated(comm):
    layer = torch.nn.Linear(1, 1, bias=False)
    nn.DistributedDataParallel(layer)(torch.zeros(1)).backward()  # An earlier wrapper must leave no trace.
    model, seen = nn.DistributedDataParallel(layer), []
    for context in (model.no_sync, contextlib.nullcontext):
        with context():
            model(torch.tensor([comm.rank + 1.0])).backward()
        seen.append(layer.weight.grad.item())
    return seen


def test_no_sync(three_ranks):
    assert three_ranks.run(accumulated) == [[1, 4], [2, 4], [3, 4]]


def spans_that_synchronise(comm):
    layer, x = torch.nn.Linear(1, 1, bias=False), torch.tensor([comm.rank + 1.0])
    model, seen = nn.DistributedDataParallel(layer), []

    def record(output):
        output.backward()
        seen.append(layer.weight.grad.item())
        layer.zero_grad()

    record(layer(x))
    first = model(x)
    with model.no_sync():
        second = model(x)
    record(first + second)
    record(layer(x))
    record(model.eval()(x))
    return seen


def test_a_backward_pass_synchronises_if_any_of_its_forward_passes_asked_for_it(three_ranks):
    assert three_ranks.run(spans_that_synchronise) == [[own, 4, own, 2] for own in (1, 2, 3)]


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = (torch.nn.Linear(1, 1, bias=False) for _ in range(2))

    def forward(self, x, both):
        return self.always(x) + (self.sometimes(x) if both else 0)


def with_unused_parameters(comm):
    nn.parallel._log_once.cache_clear()  # These ranks have run other tests.
    with mock.patch.object(logging.getLogger("commlayer"), "warning") as warning:
        for _ in range(2):
            model = nn.DistributedDataParallel(Branching(), find_unused_parameters=True)
            model(torch.tensor([3.0]), both=comm.rank == 1).backward()
    return [p.grad.item() for p in model.parameters()], [call.args[0] for call in warning.call_args_list]


def test_declared_unused_parameters_work_and_a_fallback_is_logged_once(three_ranks, backend):
    gradients, logs = zip(*three_ranks.run(with_unused_parameters), strict=True)
    assert gradients == ([3, 1],) * 3
    assert [["find_unused_parameters" in line for line in log] for log in logs] == [
        [True] * (backend == "bagua"),
        [],
        [],
    ]


def with_an_undeclared_one(comm):
    model = nn.DistributedDataParallel(Branching())
    model(torch.ones(1), both=False).backward()
    with pytest.raises(RuntimeError, match="find_unused_parameters") as raised:
        model(torch.ones(1), both=False)
    return "sometimes.weight" in str(raised.value)


def test_an_undeclared_unused_parameter_raises_at_the_next_forward_pass(three_ranks, backend):
    assert three_ranks.run(with_an_undeclared_one) == [backend == "bagua"] * 3


def ask_for_an_algorithm(comm):
    with pytest.raises(commlayer.UnsupportedError) as raised:
        nn.DistributedDataParallel(torch.nn.Linear(1, 1), algorithm="qadam")
    return str(raised.value)


def test_an_algorithm_is_not_silently_ignored():
    assert "'gloo' has no algorithm 'qadam'" in pool(1, "gloo").run(ask_for_an_algorithm)[0]


def one_decentralized_step(comm):
    model = nn.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.constant_(model.module.weight, comm.rank)
    if comm.rank == 0:  # One rank's evaluation must start no exchange.
        with torch.no_grad():
            model(torch.ones(1))
        model.eval()(torch.ones(1))
        model.train()
    seen = []
    for _ in range(2):
        model.zero_grad()
        model(torch.tensor([comm.rank + 1.0])).backward()
        seen.append((model.module.weight.item(), model.module.weight.grad.item()))
        torch.nn.init.constant_(model.module.weight, comm.rank)
    return seen


@pytest.mark.bagua
def test_settings_choose_decentralized_which_averages_weights_at_its_interval():
    options = {"algorithm": "Decentralized", "hierarchical": False, "communication_interval": 2}
    with RankPool(2, backend="bagua", device="cuda", bagua=options) as ranks:
        assert ranks.run(one_decentralized_step) == [[(0.5, 1), (0, 1)], [(0.5, 2), (1, 2)]]


def wrapped_with(comm, name):
    """Return the gradient after a step, where that runs without a CUDA kernel."""
    from bagua.torch_api.algorithms import async_model_average, decentralized, gradient_allreduce, q_adam

    layer = torch.nn.Linear(1, 1, bias=False)
    optimizer = (q_adam.QAdamOptimizer if name == "qadam" else torch.optim.SGD)(layer.parameters(), lr=0.1)
    algorithm = {
        "sum": lambda: gradient_allreduce.GradientAllReduceAlgorithm(average=False),
        "hierarchical": lambda: gradient_allreduce.GradientAllReduceAlgorithm(hierarchical=True),
        "bytegrad": lambda: "bytegrad",
        "low_precision_decentralized": decentralized.LowPrecisionDecentralizedAlgorithm,
        "qadam": lambda: q_adam.QAdamAlgorithm(optimizer),
        "async": lambda: async_model_average.AsyncModelAverageAlgorithm(warmup_steps=5),
    }[name]()
    model = nn.DistributedDataParallel(layer, algorithm=algorithm, optimizers=[optimizer])
    if name in ("bytegrad", "low_precision_decentralized"):
        return type(model.bagua_algorithm).__name__
    model(torch.tensor([comm.rank + 1.0])).backward()
    optimizer.step()
    if name == "async":
        model.bagua_algorithm.abort(model)
    return layer.weight.grad.item()


@pytest.mark.bagua
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sum", 3),
        ("hierarchical", 1.5),
        ("qadam", 1.5),
        ("async", 1.5),
        ("bytegrad", "ByteGradAlgorithmImpl"),
        ("low_precision_decentralized", "LowPrecisionDecentralizedAlgorithmImpl"),
    ],
)
def test_algorithms_passed_as_arguments(name, expected):
    assert pool(2, "bagua").run(wrapped_with, name) == [expected] * 2


def misuse_the_engine(comm):
    from bagua.torch_api.algorithms.gradient_allreduce import GradientAllReduceAlgorithm
    from bagua.torch_api.algorithms.q_adam import QAdamAlgorithm

    with pytest.raises(commlayer.MismatchError, match=r"\[1, 1\] on rank 0, but weight .*\[2, 1\] on rank 1"):
        nn.DistributedDataParallel(torch.nn.Linear(1, comm.rank + 1))
    with pytest.raises(commlayer.UnsupportedError, match="comm hooks"):
        nn.DistributedDataParallel(torch.nn.Linear(1, 1)).register_comm_hook(None, lambda state, bucket: None)
    with pytest.raises(TypeError, match=r"Deep-copy \.module"):
        copy.deepcopy(nn.DistributedDataParallel(torch.nn.Linear(1, 1)))
    for algorithm in (GradientAllReduceAlgorithm(average=False), QAdamAlgorithm(None)):
        with pytest.raises(commlayer.ConfigError, match="wrong results"):
            nn.DistributedDataParallel(Branching(), find_unused_parameters=True, algorithm=algorithm)
    with pytest.raises(ValueError, match="one of gradient_allreduce"):
        nn.DistributedDataParallel(torch.nn.Linear(1, 1), algorithm="fast")
    return comm.all_gather_object(comm.rank)


@pytest.mark.bagua
def test_the_engine_names_what_it_cannot_do():
    assert pool(2, "bagua").run(misuse_the_engine) == [[0, 1]] * 2
