"""Any sampler means what it means to PyTorch, and resumes without reading a consumed sample."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader import sampler as stateful

from evenfeed import ConfigError, Schedule, StateError
from evenfeed.torch import DataLoader
from tests.support import Calls, Logged, draws, flat, lists, on_ranks, take, through_json, updates
from tests.torch import samplers

LENGTH = 23
ALL = range(LENGTH)
REPEATABLE = {
    "set_epoch": lambda: {"batch_size": 4, "sampler": samplers.Shuffles(LENGTH)},
    "dropping": lambda: {"batch_size": 4, "sampler": samplers.Shuffles(LENGTH), "drop_last": True},
    "own generator": lambda: {"batch_size": 4, "sampler": samplers.CarriesGenerator(LENGTH)},
    "one rank's": lambda: {"batch_size": 2, "sampler": samplers.OfRank(LENGTH, 1, 2)},
    "no length": lambda: {"batch_size": 4, "sampler": samplers.Unsized(LENGTH)},
    "state": lambda: {"batch_size": 4, "sampler": samplers.KeepsItsPlace(LENGTH)},
    "list": lambda: {"batch_size": 2, "sampler": [3, 1, 1, 22, 0, 9, 3]},
    "array": lambda: {"batch_size": 2, "sampler": np.arange(LENGTH)[::-3]},
    "batches": lambda: {"batch_sampler": samplers.Ragged(LENGTH)},
    "list of batches": lambda: {"batch_sampler": [[0, 1], [2], [5, 4, 3], [2]]},
    "BatchSampler": lambda: {
        "batch_sampler": data.BatchSampler(samplers.CarriesGenerator(LENGTH), 5, False)
    },
}
RANDOM = {
    "random": lambda: {"batch_size": 4, "sampler": samplers.FromGlobals(LENGTH, "random")},
    "numpy": lambda: {"batch_size": 4, "sampler": samplers.FromGlobals(LENGTH, "numpy")},
    "torch": lambda: {"batch_size": 4, "sampler": samplers.FromGlobals(LENGTH, "torch")},
    "subset": lambda: {"batch_size": 2, "sampler": data.SubsetRandomSampler([3, 1, 8, 9, 20])},
    "replacement": lambda: {"batch_size": 4, "sampler": data.RandomSampler(ALL, True, 30)},
    "num_samples": lambda: {"batch_size": 4, "sampler": data.RandomSampler(ALL, num_samples=30)},
    "torchdata's RandomSampler": lambda: {"batch_size": 4, "sampler": stateful.RandomSampler(ALL)},
    "torchdata's BatchSampler": lambda: {
        "batch_sampler": stateful.BatchSampler(stateful.RandomSampler(ALL), 4, False)
    },
    "StatefulDistributedSampler": lambda: {
        "batch_size": 4,
        "sampler": stateful.StatefulDistributedSampler(ALL, 1, 0),
    },
}


def epochs_of(loader, options, first=0, stop=3):
    sampler = options.get("sampler", options.get("batch_sampler"))
    for epoch in range(first, stop):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        yield from (batch.tolist() for batch in loader)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", REPEATABLE)
def test_a_repeatable_sampler_gives_pytorchs_batches(name, workers):
    theirs, ours = REPEATABLE[name](), REPEATABLE[name]()
    expected = list(epochs_of(data.DataLoader(ALL, **theirs), theirs))
    assert list(epochs_of(DataLoader(ALL, **ours, num_workers=workers), ours)) == expected


@pytest.mark.parametrize("name", REPEATABLE | RANDOM)
def test_every_state_resumes_with_the_same_draws_and_reads_nothing_twice(name):
    make = (REPEATABLE | RANDOM)[name]
    options = make()
    loader = DataLoader(Calls(LENGTH, draws), **options)
    whole, states = [], []
    for batch in epochs_of(loader, options):
        whole.append(batch)
        states.append(through_json(loader.state_dict()))

    for taken, state in enumerate(states, 1):
        reads, options = [], make()
        dataset = Calls(LENGTH, lambda id, reads=reads: reads.append(int(id)) or draws(id))
        resumed = DataLoader(dataset, **options)
        resumed.load_state_dict(state)
        assert list(epochs_of(resumed, options, resumed.epoch)) == whole[taken:], taken
        assert reads == [row[0] for row in flat(whole[taken:])]


@pytest.mark.parametrize("name", RANDOM)
def test_a_random_sampler_has_pytorchs_lengths_and_follows_the_runs_seed(name):
    def run(seed):
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        loader = DataLoader(ALL, **RANDOM[name]())
        return len(loader), lists(loader), lists(loader)

    theirs = data.DataLoader(ALL, **RANDOM[name]())
    length, first, second = run(1)
    assert (length, list(map(len, first))) == (len(theirs), list(map(len, theirs)))
    assert first != second
    assert run(1) == (length, first, second)
    assert name == "StatefulDistributedSampler" or run(2)[1] != first
    if name not in ("replacement", "num_samples"):
        assert sorted(flat(first)) == sorted(flat(lists(theirs)))


def test_num_samples_without_replacement_is_one_shuffle_after_another():
    keys = flat(lists(DataLoader(ALL, 4, sampler=data.RandomSampler(ALL, num_samples=50))))
    assert sorted(keys[:23]) == sorted(keys[23:46]) == list(ALL)
    assert len(set(keys[46:])) == 4


def test_a_sampler_is_listed_once_an_epoch_and_gets_the_loaders_epoch():
    sampler = samplers.Shuffles(LENGTH)
    loader = DataLoader(ALL, 4, sampler=sampler, num_workers=2)
    first, second = lists(loader), lists(loader)
    assert first != second
    assert (sampler.iterations, sampler.epoch) == (2, 2)
    assert loader.sampler is sampler


@pytest.mark.parametrize("known", [False, True])
def test_an_assignment_to_its_epoch_acts_as_a_call(known):
    sampler = data.DistributedSampler(ALL, 1, 0) if known else samplers.Shuffles(LENGTH)
    loader = DataLoader(ALL, 4, sampler=sampler)
    for epoch in (5, 6, 2):
        sampler.epoch = epoch
        assert {step.epoch for _, step in loader.steps()} == {epoch}
        assert sampler.epoch == loader.epoch == epoch + 1


def test_a_sampler_that_counts_its_own_epochs_does_not_move_the_loader():
    class Counts(samplers.Shuffles):
        def __iter__(self):
            keys = super().__iter__()
            self.epoch += 1
            return keys

    loader, theirs = (
        kind(ALL, 4, sampler=Counts(LENGTH)) for kind in (DataLoader, data.DataLoader)
    )
    assert lists(loader) + lists(take(loader, 2)) == lists(theirs) + lists(take(theirs, 2))
    assert (loader.epoch, loader.index) == (1, 2)


def test_a_set_epoch_that_needs_more_arguments_is_left_to_the_script():
    class Starts(samplers.Shuffles):
        def set_epoch(self, epoch, start):
            self.epoch = epoch

    loader = DataLoader(ALL, 4, sampler=Starts(LENGTH))
    assert lists(loader) == lists(loader)


def test_a_samplers_state_may_be_all_its_attributes():
    class SavesAll(samplers.Shuffles):
        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, state):
            vars(self).update(state)

    loader, resumed = (DataLoader(ALL, 4, sampler=SavesAll(LENGTH)) for _ in range(2))
    batches = iter(loader)
    take(batches, 2)
    resumed.load_state_dict(through_json(batches.state_dict()))
    assert lists(resumed) == lists(batches)


def test_a_samplers_length_is_not_asked_for_at_each_batch():
    class CountsLengths(samplers.Shuffles):
        asked = 0

        def __len__(self):
            self.asked += 1
            return self.length

    sampler = CountsLengths(100)
    batches = iter(DataLoader(range(100), sampler=sampler))
    next(batches)
    asked = sampler.asked
    assert sum(1 for _ in batches) == 99
    assert sampler.asked == asked


def test_listing_leaves_the_callers_generators_alone():
    loader = DataLoader(ALL, 4, sampler=samplers.FromGlobals(LENGTH, "torch"))
    before = torch.get_rng_state()
    list(loader)
    assert torch.equal(torch.get_rng_state(), before)


def test_repeated_keys_get_different_augmentation():
    rows = flat(lists(DataLoader(Calls(1, draws), 3, sampler=[0] * 8)))
    assert len({row[3] for row in rows}) == 8


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "keys",
    [list("cabbd"), [(0, 224), (1, 256), (0, 256)], [2**70, -1, 3], [1.5, None, b"x"]],
    ids=["strings", "tuples", "large", "mixed"],
)
def test_keys_may_be_any_value(keys, workers):
    def make():
        return DataLoader(Calls(0, repr), 2, sampler=keys, num_workers=workers)

    loader, resumed = make(), make()
    batches = iter(loader)
    assert next(batches) == list(map(repr, keys[:2]))
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert flat(resumed) == flat(batches) == list(map(repr, keys[2:]))


def test_a_dict_of_samples_is_read_by_its_keys():
    assert lists(DataLoader({"a": 1, "b": 2, "c": 3}, 2, sampler=list("cab"))) == [[3, 1], [2]]


def test_a_batch_sampler_as_the_sampler_reads_a_batch_in_one_call():
    rows = torch.arange(10)
    whole_batches = data.BatchSampler(data.SequentialSampler(rows), 4, False)
    loader = DataLoader(rows, batch_size=None, sampler=whole_batches)
    assert lists(loader) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert len(loader) == 3


def test_an_endless_sampler_has_no_length_and_resumes_far_in():
    def make(dataset):
        return DataLoader(dataset, 1000, sampler=samplers.Endless(LENGTH))

    loader, logged = make(np.arange(LENGTH)), Logged(LENGTH)
    with pytest.raises(TypeError):
        len(loader)
    batches = iter(loader)
    assert flat(lists(take(batches, 150))) == take(samplers.Endless(LENGTH), 150_000)
    resumed = make(logged)
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert lists(take(resumed, 2)) == lists(take(batches, 2))
    assert len(logged.reads) == 2000


def test_a_sampler_with_a_state_is_not_replayed():
    loader = DataLoader(range(1000), 10, sampler=samplers.KeepsItsPlace(1000), num_workers=2)
    batches = iter(loader)
    take(batches, 90)
    sampler = samplers.KeepsItsPlace(1000)
    resumed = DataLoader(range(1000), 10, sampler=sampler)
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert lists(resumed) == lists(batches)
    # The keys that are left may be drawn once more, to check them against the state.
    assert sampler.made <= 200


def test_a_state_is_refused_by_a_sampler_that_gives_other_keys():
    loader = DataLoader(ALL, 2, sampler=[5, 4, 3, 2, 1])
    next(iter(loader))
    other = DataLoader(ALL, 2, sampler=[5, 4, 3, 1, 2])
    with pytest.raises(StateError, match="other keys"):
        other.load_state_dict(loader.state_dict())
    assert lists(other) == [[5, 4], [3, 1], [2]]


def test_a_samplers_error_comes_where_pytorch_raises_it():
    class Fails:
        def __iter__(self):
            yield from range(5)
            raise KeyError("no more")

    batches = iter(DataLoader(ALL, 2, sampler=Fails()))
    assert lists(take(batches, 2)) == [[0, 1], [2, 3]]
    with pytest.raises(KeyError, match="no more"):
        next(batches)


def test_edits_of_a_sampler_arrive_in_the_next_pass():
    keys, weighted = [0, 1], data.WeightedRandomSampler([1, 0, 0], 2)
    listed, drawn = DataLoader(ALL, 4, sampler=keys), DataLoader(range(3), 4, sampler=weighted)
    assert lists(listed) + lists(drawn) == [[0, 1], [0, 0]]
    keys.append(7)
    weighted.weights, weighted.num_samples = torch.tensor([0, 0, 1.0]), 3
    assert lists(listed) + lists(drawn) == [[0, 1, 7], [2, 2, 2]]


def test_a_copy_of_a_loader_goes_on_with_the_same_keys():
    loader = DataLoader(ALL, 4, sampler=samplers.Shuffles(LENGTH))
    list(loader)
    assert lists(copy.deepcopy(loader)) == lists(loader)


def test_torchdatas_constructor_arguments_are_taken():
    make = {"batch_size": 4, "snapshot_every_n_steps": 10}
    assert lists(DataLoader(ALL, **make)) == lists(StatefulDataLoader(ALL, **make))


class TestOnRanks:
    def loaders(self, world_size, sampler, **options):
        return [
            DataLoader(ALL, sampler=sampler(), rank=rank, world_size=world_size, seed=0, **options)
            for rank in range(world_size)
        ]

    @pytest.mark.parametrize("kind", [samplers.Shuffles, samplers.Unsized])
    def test_a_shared_sampler_is_split_and_resumes_on_another_world_size(self, kind):
        make = partial(self.loaders, sampler=partial(kind, LENGTH), global_batch_size=6)
        expected = list(data.BatchSampler(kind(LENGTH), 6, False))
        assert updates(make(3)) == expected
        before, after = make(2), make(3)
        updates(before, count=2)
        for loader in after:
            loader.load_state_dict(through_json(before[0].state_dict()))
        assert updates(after) == expected[2:]

    def test_whole_batches_are_dealt_to_the_ranks(self):
        batches = [[0, 1, 2], [3], [4, 5]]
        loaders = on_ranks(ALL, 2, DataLoader, batch_sampler=batches, seed=0)
        assert updates(loaders) == [[0, 1, 2, 3], [4, 5]]

    def test_a_ranks_own_sampler_is_not_split_again(self):
        for rank in range(2):
            sampler = samplers.OfRank(24, rank, 2)
            loader = DataLoader(range(24), 4, sampler=sampler, rank=rank, world_size=2)
            assert flat(lists(loader)) == list(samplers.OfRank(24, rank, 2))

    def test_a_ranks_own_sampler_resumes_on_the_same_world_size_only(self):
        loader = DataLoader(ALL, 2, sampler=samplers.OfRank(LENGTH, 0, 2))
        next(iter(loader))
        other = DataLoader(ALL, 2, sampler=samplers.OfRank(LENGTH, 0, 4))
        with pytest.raises(StateError, match=r"2 ranks.*needs the same number of ranks"):
            other.load_state_dict(loader.state_dict())

    @pytest.mark.parametrize(("length", "world_size"), [(12, 2), (9, 4), (23, 3), (2, 4)])
    def test_an_unshuffled_distributed_sampler_gives_pytorchs_rows(self, length, world_size):
        for rank in range(world_size):
            sampler = data.DistributedSampler(range(length), world_size, rank, shuffle=False)
            ours = [
                (batch[step.mask].tolist(), len(batch))
                for batch, step in DataLoader(range(length), 3, sampler=sampler).steps()
            ]
            theirs = data.DataLoader(range(length), 3, sampler=sampler)
            assert flat(real for real, _ in ours) == list(range(rank, length, world_size))
            assert [rows for _, rows in ours] == list(map(len, theirs))


class TestAttribute:
    def test_passes_for_the_callers_sampler(self):
        sampler = data.DistributedSampler(ALL, 2, 1, seed=3)
        shown = DataLoader(ALL, 2, sampler=sampler).sampler
        assert isinstance(shown, data.DistributedSampler)
        assert (shown.num_samples, shown.num_replicas, shown.rank, shown.seed) == (12, 2, 1, 3)
        assert isinstance(DataLoader(ALL, shuffle=True).sampler, data.RandomSampler)
        assert not isinstance(DataLoader(ALL).sampler, data.DistributedSampler)

    def test_lists_the_keys_that_the_loader_reads(self):
        loader = DataLoader(ALL, 4, shuffle=True)
        assert list(loader.sampler) == flat(lists(loader))
        assert list(loader.batch_sampler) == lists(loader)

    def test_lists_them_after_the_pass_too_if_the_script_sets_the_epochs(self):
        loader = DataLoader(ALL, 4, sampler=data.DistributedSampler(ALL, 1, 0))
        for epoch in (0, 1, 5):
            loader.sampler.set_epoch(epoch)
            assert list(loader.sampler) == flat(lists(loader)) == list(loader.sampler)

    def test_serves_another_loader(self):
        sampler = DataLoader(ALL, shuffle=True).sampler
        for kind in (DataLoader, data.DataLoader):
            loader = kind(ALL, 4, sampler=sampler)
            first, second = flat(lists(loader)), flat(lists(loader))
            assert sorted(first) == sorted(second) == list(ALL)
            assert first != second


def test_a_batching_cannot_follow_a_sampler():
    with pytest.raises(ConfigError, match="Remove one"):
        DataLoader(ALL, sampler=[1, 2], batching=Schedule({1: 2}))
