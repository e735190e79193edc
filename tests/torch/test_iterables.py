"""An `IterableDataset` without a wrapper is read as PyTorch reads it."""

import datasets
import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata.stateful_dataloader import StatefulDataLoader

from evenfeed import EvenfeedWarning, StateError, Stream
from evenfeed.torch import DataLoader
from tests.support import flat, lists, take, through_json


def share(length):
    worker = data.get_worker_info()
    return range(length) if worker is None else range(worker.id, length, worker.num_workers)


class Whole(data.IterableDataset):
    def __iter__(self):
        return iter(range(7))

    def __len__(self):
        return 7


class ByWorker(data.IterableDataset):
    def __iter__(self):
        return iter(share(23))


class Lopsided(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return iter(range(9 * (1 if worker is None else worker.id)))


class Rewinds(data.IterableDataset):
    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        rows = share(11)
        if self.place == len(rows):
            raise StopIteration
        self.place += 1
        return rows[self.place - 1]


class RewindsWithState(Rewinds):
    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class CountsEpochs(data.IterableDataset):
    """Its state carries over from one epoch to the next."""

    epoch = place = 0

    def __iter__(self):
        for row in share(11)[self.place :]:
            self.place += 1
            yield 100 * self.epoch + row
        self.place = 0
        self.epoch += 1

    def state_dict(self):
        return {"epoch": self.epoch, "place": self.place}

    def load_state_dict(self, state):
        vars(self).update(state)


class Empty(data.IterableDataset):
    def __iter__(self):
        return iter(())


KINDS = {
    **{kind.__name__: kind for kind in (Whole, ByWorker, Lopsided, Rewinds, CountsEpochs, Empty)},
    "RewindsWithState": RewindsWithState,
    "ChainDataset": lambda: data.ChainDataset([ByWorker(), Whole()]),
    "DataPipe": lambda: IterableWrapper(range(11)).sharding_filter(),
}
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
@pytest.mark.parametrize("workers", WORKERS, ids=["none", "workers", "persistent"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_batches_are_pytorchs(kind, workers):
    for sizes in ({"batch_size": 3}, {"batch_size": 3, "drop_last": True}):
        theirs = data.DataLoader(KINDS[kind](), **sizes, **workers)
        with DataLoader(KINDS[kind](), **sizes, **workers) as ours:
            assert [lists(ours), lists(ours)] == [lists(theirs), lists(theirs)]


def test_samples_may_come_unbatched():
    assert list(DataLoader(ByWorker(), batch_size=None, num_workers=2)) == list(range(23))


def test_it_has_a_length_if_the_dataset_has():
    assert [len(DataLoader(Whole(), 3, drop_last=drops)) for drops in (False, True)] == [3, 2]
    assert len(DataLoader(Stream(Whole()), 3)) == 3
    with pytest.raises(TypeError):
        len(DataLoader(ByWorker(), 3))


def test_several_ranks_each_read_all_and_need_no_group(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert flat(lists(DataLoader(ByWorker(), 3))) == list(range(23))


@pytest.mark.parametrize("workers", WORKERS, ids=["none", "workers", "persistent"])
@pytest.mark.parametrize("kind", [RewindsWithState, CountsEpochs])
def test_a_state_resumes_from_any_batch(kind, workers):
    whole, states = [], []
    with DataLoader(kind(), 3, **workers) as loader:
        for _ in range(2):
            for batch in loader:
                whole.append(batch.tolist())
                states.append(through_json(loader.state_dict()))
    theirs = StatefulDataLoader(kind(), 3, **workers)
    assert whole == lists(theirs) + lists(theirs)
    for taken, state in enumerate(states[:-1], 1):
        with DataLoader(kind(), 3, **workers) as resumed:
            resumed.load_state_dict(state)
            assert flat(lists(resumed) for _ in range(resumed.epoch, 2)) == whole[taken:]


@pytest.mark.parametrize("workers", WORKERS, ids=["none", "workers", "persistent"])
def test_a_state_from_before_the_first_batch_goes_back_there(workers):
    with DataLoader(CountsEpochs(), 3, **workers) as loader:
        state = through_json(loader.state_dict())
        first = lists(loader)
        take(loader, 2)
        loader.load_state_dict(state)
        assert lists(loader) == first


def test_such_a_state_may_hold_the_global_generator():
    class SavesGenerator(data.IterableDataset):
        def __iter__(self):
            return (torch.rand(()) for _ in range(4))

        def state_dict(self):
            return {"generator": torch.get_rng_state()}

        def load_state_dict(self, state):
            torch.set_rng_state(state["generator"])

    loader, resumed = (DataLoader(SavesGenerator(), 2) for _ in range(2))
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed) == lists(loader)


class MakesItsCursorLate(Rewinds):
    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place += state["place"]


def test_its_own_iterator_gets_its_state_once_it_has_been_opened():
    loader, resumed = (DataLoader(MakesItsCursorLate(), 3) for _ in range(2))
    batches = iter(loader)
    take(batches, 2)
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed) == lists(batches) == [[6, 7, 8], [9, 10]]


class PicksAtRandom(data.IterableDataset):
    place = 0

    def __iter__(self):
        while self.place < 4:
            self.place += 1
            yield np.random.randint(2**30)
        self.place = 0


class PicksAtRandomWithState(PicksAtRandom):
    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("kind", [PicksAtRandom, PicksAtRandomWithState])
def test_seeding_by_rank_in_worker_init_fn_holds_in_every_epoch_and_after_a_resume(kind):
    def of_rank(rank):
        torch.manual_seed(0)

        def seed_worker(_):
            np.random.seed((torch.initial_seed() + rank) % 2**32)

        workers = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": seed_worker}
        return DataLoader(kind(), 2, **workers)

    with of_rank(0) as first, of_rank(1) as second, of_rank(1) as resumed:
        draws = lists(first) + lists(first) + lists(second)
        resumed.load_state_dict(second.state_dict())
        last_epoch = lists(second)
        assert len(set(flat(draws + last_epoch))) == 16
        assert lists(resumed) == last_epoch
        resumed.set_epoch(1)
        assert lists(resumed) == last_epoch


def test_one_without_a_state_is_replayed():
    loader, resumed = DataLoader(ByWorker(), 3), DataLoader(ByWorker(), 3)
    batches = iter(loader)
    take(batches, 2)
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(EvenfeedWarning, match="replayed"):
        assert lists(resumed) == lists(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_hugging_face_stream_follows_the_scripts_epoch_and_resumes(workers):
    def make(kind):
        rows = datasets.Dataset.from_dict({"x": range(20)}).to_iterable_dataset(num_shards=4)
        rows.set_epoch(3)
        return kind(rows, 3, num_workers=workers)

    expected = [batch["x"].tolist() for batch in make(data.DataLoader)]
    loader, resumed = make(DataLoader), make(DataLoader)
    first = take(loader, 3)
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert [batch["x"].tolist() for batch in [*first, *resumed]] == expected


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Rewinds, RewindsWithState])
def test_a_stream_takes_a_dataset_that_is_its_own_iterator(kind, workers):
    loader = DataLoader(Stream(kind()), 3, num_workers=workers)
    assert flat(lists(take(loader, 6))) == flat(lists(take(loader, 6))) == list(range(11))


def test_asking_for_a_split_makes_it_a_stream():
    loader = DataLoader(Whole(), global_batch_size=2, num_workers=2)
    assert sorted(flat(lists(loader))) == list(range(7))


@pytest.mark.filterwarnings("ignore:The dataset's state forgets the buffer")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_with_its_own_shuffle_resumes_only_in_the_order_that_it_had(workers):
    def build(seed, epoch):
        rows = datasets.Dataset.from_dict({"x": range(60)}).to_iterable_dataset(4)
        rows = rows.shuffle(seed=seed, buffer_size=10)
        rows.set_epoch(epoch)
        return DataLoader(rows, 4, num_workers=workers)

    def samples(batches):
        return flat(batch["x"].tolist() for batch in batches)

    with build(1, 3) as loader:
        seen = samples(take(loader, 5))
        state = through_json(loader.state_dict())
    with build(1, 3) as resumed:
        resumed.load_state_dict(state)
        assert sorted(seen + samples(resumed)) == list(range(60))
    for seed, epoch in [(None, 3), (1, 0)]:
        with build(seed, epoch) as other:
            other.load_state_dict(state)
            with pytest.raises(StateError, match=r"a seed and the same epoch.*epoch \+ 1"):
                next(iter(other))
            with pytest.warns(EvenfeedWarning, match="throws away the position"):
                other.set_epoch(other.epoch + 1)
            assert sorted(samples(other)) == list(range(60))
