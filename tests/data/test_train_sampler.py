import itertools
from types import SimpleNamespace

import pytest
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from commlayer import UnsupportedError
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
        assert (len(sampler), sampler.state_dict()) == (30, before[0].state_dict())
    assert first + global_batches(after, **options) == global_batches(unbroken)
    assert (len(after[0]), after[0].state_dict()["position"]) == (30, 60)
    for sampler in (*unbroken, *after):
        sampler.set_epoch(5)
    assert global_batches(after) == global_batches(unbroken)


def test_another_epoch_starts_from_its_beginning_and_another_dataset_is_refused():
    (sampler,) = samplers(10, 1)
    sampler.load_state_dict({"seed": 1, "epoch": 2, "position": 4, "length": 10})
    sampler.set_epoch(3)
    assert (sampler.state_dict()["position"], len(list(sampler))) == (0, 10)
    with pytest.raises(ValueError, match="dataset of 10 samples, but this one has 11"):
        samplers(11, 1)[0].load_state_dict(sampler.state_dict())


def loaded_at(position, length=20):
    (sampler,) = samplers(length, 1, shuffle=False)
    sampler.load_state_dict(sampler.state_dict() | {"position": position})
    return sampler


WORKERS = [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]


@pytest.mark.parametrize("options", WORKERS, ids=str)
@pytest.mark.parametrize("position", [4, 12, 16])
def test_a_look_at_one_batch_keeps_a_loaded_position(position, options):
    loader = DataLoader(range(20), 4, sampler=(sampler := loaded_at(position)), **options)
    next(iter(loader))
    sampler.set_epoch(0)
    assert (len(loader), [int(i) for batch in loader for i in batch]) == (5, list(range(position, 20)))


@pytest.mark.parametrize("options", [*WORKERS, {"drop_last": True}], ids=str)
def test_without_set_epoch_the_pass_after_the_rest_is_whole(options):
    loader = DataLoader(range(22), 4, sampler=loaded_at(12, 22), **options)
    assert [int(next(iter(batches))[0]) for batches in (list(loader), list(loader))] == [12, 0]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("form", ["single", "batches as the sampler", "torch's batch sampler"])
def test_the_position_is_right_under_each_of_torchs_forms(form, workers):
    class Rows:
        def __getitem__(self, index):
            return index

    batches = BatchSampler(sampler := loaded_at(0), 3, False)
    options = {"sampler": sampler if form == "single" else batches, "batch_size": None}
    options = {"batch_sampler": batches} if form == "torch's batch sampler" else options
    taken = list(itertools.islice(DataLoader(Rows(), num_workers=workers, **options), 2))
    assert sampler.state_dict()["position"] == len(taken) * (1 if form == "single" else 3)


class Reversed:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return ([index] for index in reversed(list(self.sampler)))

    def __len__(self):
        return len(self.sampler)


def test_behind_another_batch_sampler_it_refuses_within_an_epoch():
    batches = iter(DataLoader(range(20), batch_sampler=Reversed(sampler := loaded_at(0))))
    next(batches)
    with pytest.raises(UnsupportedError, match=r"batch sampler of your own.*set_epoch\(epoch \+ 1\)"):
        sampler.state_dict()
    list(batches)
    assert sampler.state_dict()["position"] == 20


@pytest.mark.parametrize(("position", "lengths"), [(12, [2, 5, 5]), (16, [1, 1, 5]), (20, [0, 0, 5])])
def test_a_program_that_sets_the_epoch_once_gets_whole_passes_again(position, lengths):
    loader = DataLoader(range(20), 4, sampler=(sampler := loaded_at(position)))
    sampler.set_epoch(0)
    assert [len(list(loader)) for _ in lengths] == lengths


@pytest.mark.parametrize("workers", [0, 1])
def test_a_look_within_an_epoch_does_not_move_the_position(workers):
    loader, positions = DataLoader(range(20), 4, sampler=(sampler := loaded_at(0)), num_workers=workers), []
    for step, _ in enumerate(loader):
        if step in (0, 3):
            next(iter(loader))
        positions.append(sampler.state_dict()["position"])
    assert positions == [4, 8, 12, 16, 20]
