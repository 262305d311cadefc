import copy
import pickle

import pytest
import torch
import torch.distributed as dist

from commlayer import nn
from tests.support.backends import pool

CASES = {
    "uneven": ((5, 1, 3), (4,), {}),
    "a rank with none": ((0, 4, 2), (4, 3, 2), {}),
    "one row each": ((1, 1, 1), (4, 2), {"momentum": None}),
    "bare": ((2, 3, 2), (4, 2, 2, 2), {"affine": False, "track_running_stats": False}),
}


def three_steps(layer, shape, total, rows, dtype=torch.float64):
    torch.manual_seed(0)
    layer.to(dtype)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    for _ in range(3):
        x, weights = (torch.randn(total, *shape, dtype=dtype)[rows] for _ in range(2))
        x = (3 * x + 5).requires_grad_()
        y = layer(x)
        (torch.relu_(y) * weights).sum().backward()
    return y.detach(), x.grad, [parameter.grad for parameter in layer.parameters()], layer.state_dict()


def on_a_rank(comm, sizes, shape, options, through_torch=False):
    start = sum(sizes[: comm.rank])
    layer = nn.SyncBatchNorm(shape[0], **options, process_group=dist.group.WORLD if through_torch else None)
    return three_steps(layer, shape, sum(sizes), slice(start, start + sizes[comm.rank]))


def assert_equals_one_process(results, sizes, shape, options):
    kind = {1: torch.nn.BatchNorm1d, 2: torch.nn.BatchNorm1d, 3: torch.nn.BatchNorm2d, 4: torch.nn.BatchNorm3d}
    y, grad, grads, state = three_steps(kind[len(shape)](shape[0], **options), shape, sum(sizes), slice(None))
    ys, input_grads, parameter_grads, states = zip(*results, strict=True)
    torch.testing.assert_close((torch.cat(ys), torch.cat(input_grads)), (y, grad))
    torch.testing.assert_close([sum(parts) for parts in zip(*parameter_grads, strict=True)], grads)
    torch.testing.assert_close(list(states), [state] * len(sizes))


@pytest.mark.parametrize("case", CASES)
def test_it_equals_batch_norm_on_the_joined_batch(three_ranks, case):
    assert_equals_one_process(three_ranks.run(on_a_rank, *CASES[case]), *CASES[case])


def test_it_takes_one_of_torchs_groups(three_ranks):
    assert_equals_one_process(three_ranks.run(on_a_rank, *CASES["uneven"], True), *CASES["uneven"])


def far_from_zero(dtype):
    return (torch.randn(6, 2, 8, 8, generator=torch.Generator().manual_seed(0)) + 200).to(dtype)


def normalised(comm, dtype):
    x = far_from_zero(dtype).chunk(3)[comm.rank].contiguous(memory_format=torch.channels_last).requires_grad_()
    y = nn.SyncBatchNorm(2)(x)
    y.float().square().sum().backward()
    assert (y.dtype, x.grad.dtype, y.stride()) == (dtype, dtype, x.stride())
    return y.detach().double()


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
def test_a_large_mean_costs_no_precision(dtype, error):
    expected = torch.nn.functional.batch_norm(far_from_zero(dtype).double(), None, None, training=True)
    torch.testing.assert_close(torch.cat(pool(3, "mpi").run(normalised, dtype)), expected, rtol=0, atol=error)


def with_next_to_nothing(comm):
    layer = nn.SyncBatchNorm(2)
    with pytest.raises(ValueError, match="1 value for each channel"):
        layer(torch.ones(int(comm.rank == 1), 2))
    layer(torch.ones(0, 2, requires_grad=True)).sum().backward()
    if comm.rank == 0:  # This makes no call, so the others need not join.
        layer.eval()(torch.ones(1, 2))
    return layer.running_mean.tolist(), layer.running_var.tolist(), layer.weight.grad.tolist()


def test_too_few_values_leave_the_statistics_alone():
    assert pool(3, "mpi").run(with_next_to_nothing) == [([0, 0], [1, 1], [0, 0])] * 3


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Tanh(), torch.nn.Linear(4, 1))


def state_after_training(comm):
    model = network()
    wrapped = nn.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model)) if comm else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.randn(3, 6, 3):
        optimizer.zero_grad()
        wrapped(batch.chunk(3)[comm.rank] if comm else batch).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def test_data_parallel_training_equals_one_process(three_ranks):
    torch.testing.assert_close(three_ranks.run(state_after_training), [state_after_training(None)] * 3)


def test_conversion_keeps_parameters_modes_and_sharing():
    model = network()
    model.append(model[1].eval()).append(torch.nn.SyncBatchNorm(1, affine=False))
    before, keys = list(model.parameters()), list(model.state_dict())
    assert nn.SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert [isinstance(layer, nn.SyncBatchNorm) for layer in model] == [False, True, False, False, True, True]
    assert model[1] is model[4]
    assert (model[1].training, model[5].training, list(model.state_dict())) == (False, True, keys)
    assert all(new is old for new, old in zip(model.parameters(), before, strict=True))


def test_without_a_communicator_it_is_batch_norm_and_can_be_copied():
    x, layer = torch.randn(5, 3), pickle.loads(pickle.dumps(copy.deepcopy(nn.SyncBatchNorm(3))))
    torch.testing.assert_close(layer(x), torch.nn.BatchNorm1d(3)(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(torch.nn.Sequential(layer.eval()))(x), layer(x))
    nn.SyncBatchNorm(3, bias=False).reset_parameters()
    with pytest.raises(ValueError, match=r"shape \[3, 5\], not \[N, 3, ...\]"):
        layer(x.T)


def gradient_beside_a_placeholder(comm):
    x = far_from_zero(torch.float64).requires_grad_() if comm.rank == 0 else torch.empty(0, 2, 8, 8)
    nn.SyncBatchNorm(2)(x).sin().sum().backward()
    comm.barrier()
    return x.grad


def test_a_rank_with_a_plain_placeholder_joins_the_backward_pass(three_ranks):
    x = far_from_zero(torch.float64).requires_grad_()
    torch.nn.functional.batch_norm(x, None, None, training=True).sin().sum().backward()
    torch.testing.assert_close(three_ranks.run(gradient_beside_a_placeholder, deadline=30)[0], x.grad)
