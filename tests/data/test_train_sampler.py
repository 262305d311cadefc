import itertools
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader, DistributedSampler

from commlayer.data import TrainSampler


def samplers(length, world_size, **options):
    places = (SimpleNamespace(rank=rank, world_size=world_size) for rank in range(world_size))
    return [TrainSampler(range(length), 7, comm=place, **options) for place in places]


@pytest.mark.parametrize(("length", "world_size"), [(10, 1), (10, 3), (12, 3), (1, 3), (0, 2)])
@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"shuffle": False}])
def test_it_shuffles_and_divides_as_torchs_sampler(length, world_size, options):
    for rank, ours in enumerate(samplers(length, world_size, **options)):
        torchs = DistributedSampler(range(length), world_size, rank, seed=7, **options)
        for epoch in (0, 3, 3):
            ours.set_epoch(epoch)
            torchs.set_epoch(epoch)
            assert (len(ours), list(ours)) == (len(torchs), list(torchs))


def global_batches(each_rank, steps=None, **options):
    loaders = [DataLoader(sampler.dataset, 6 // len(each_rank), sampler=sampler, **options) for sampler in each_rank]
    by_rank = [[batch.tolist() for batch in itertools.islice(loader, steps)] for loader in loaders]
    return [sorted(itertools.chain(*batches)) for batches in zip(*by_rank, strict=True)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("steps", [2, 9, 10])
def test_stopped_on_three_ranks_it_goes_on_on_two_whatever_workers_have_read_ahead(steps, options):
    unbroken, before, after = samplers(60, 1), samplers(60, 3), samplers(60, 2)
    for sampler in (*unbroken, *before):
        sampler.set_epoch(4)
    first = global_batches(before, steps, **options)
    for sampler in after:
        sampler.load_state_dict(before[0].state_dict())
        sampler.set_epoch(4)
        assert (len(sampler), sampler.state_dict()) == (30 - 3 * steps, before[0].state_dict())
    assert first + global_batches(after, **options) == global_batches(unbroken)
    assert (len(after[0]), after[0].state_dict()["position"]) == (30 - 3 * steps, 60)
    assert global_batches(after) == global_batches(unbroken)


def test_another_epoch_starts_from_its_beginning_and_another_dataset_is_refused():
    (sampler,) = samplers(10, 1)
    sampler.load_state_dict({"seed": 1, "epoch": 2, "position": 4, "length": 10})
    sampler.set_epoch(3)
    assert (sampler.state_dict()["position"], len(list(sampler))) == (0, 10)
    with pytest.raises(ValueError, match="dataset of 10 samples, but this one has 11"):
        samplers(11, 1)[0].load_state_dict(sampler.state_dict())
