"""What programs do with PyTorch's loader besides iterating it once an epoch."""

import pickle
import random

import datasets
import numpy as np
import pytest
import torch
from torch.utils import data

import evenfeed
from evenfeed import EvenfeedWarning, SampleError, StateError
from evenfeed.torch import DataLoader
from tests.support import Calls, Logged, flat, lists, take, through_json
from tests.torch.multi_epochs import MultiEpochs

TEN = range(10)


def noise(_):
    return torch.rand((), dtype=torch.float64)


class TestClass:
    def test_what_pytorch_lets_one_assign_takes_effect(self):
        loader = DataLoader(TEN, 5, num_workers=1)
        loader.collate_fn = lambda rows: (rows, data.get_worker_info() is None)
        assert next(iter(loader)) == ([0, 1, 2, 3, 4], False)
        loader.num_workers = 0
        assert list(loader) == [([0, 1, 2, 3, 4], True), ([5, 6, 7, 8, 9], True)]
        loader.epoch = loader.name = "mine"
        assert (loader.epoch, loader.in_order) == ("mine", True)
        loader.batch_sampler.batch_size = 8
        assert [len(rows) for rows, _ in loader] == [8, 2]

    @pytest.mark.parametrize("name", ["batch_size", "sampler", "drop_last", "dataset"])
    def test_what_pytorch_refuses_to_assign_is_refused(self, name):
        with pytest.raises(ValueError, match="should not be set"):
            setattr(DataLoader(TEN), name, None)

    def test_a_subclass_may_keep_its_dataset_and_wrap_the_batches(self):
        class Doubles(DataLoader):
            def __init__(self, dataset):
                self.dataset = dataset
                self.step = 2
                super().__init__(dataset, 5)

            def __iter__(self):
                return (batch * self.step for batch in super().__iter__())

        assert flat(lists(Doubles(TEN))) == list(range(0, 20, 2))

    def test_flags_may_be_any_value(self):
        assert len(list(DataLoader(TEN, 5, persistent_workers=None, pin_memory=0))) == 2

    def test_a_pickled_loader_has_the_same_batches(self):
        loader = DataLoader(TEN, 3, shuffle=True)
        copy = pickle.loads(pickle.dumps(loader))
        assert list(copy.sampler) == list(loader.sampler)
        assert lists(copy) == lists(loader)

    @pytest.mark.parametrize("workers", [0, 1])
    def test_an_empty_loader_has_no_batches(self, workers):
        for dataset, options in (([], {}), ([1, 2], {"drop_last": True}), (TEN, {"sampler": []})):
            loader = DataLoader(dataset, 4, num_workers=workers, **options)
            assert (len(loader), list(loader), list(loader), bool(loader)) == (0, [], [], False)


class TestSeveralRanks:
    @pytest.fixture(autouse=True)
    def rank_one_of_two(self, monkeypatch):
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")

    def test_batch_size_alone_reads_everything(self):
        loader = DataLoader(TEN, 4)
        assert (len(loader), flat(lists(loader))) == (3, list(TEN))

    def test_and_warns_once_if_it_shuffles(self):
        loader = DataLoader(TEN, 4, shuffle=True)
        assert len(loader) == 3
        with pytest.warns(EvenfeedWarning, match="distributed=True"):
            assert sorted(flat(lists(loader))) == list(TEN)
        list(loader)
        list(DataLoader(TEN, 4, shuffle=True, distributed=False))

    def test_a_failed_batch_is_never_given_up_since_the_ranks_would_drift(self):
        loader = DataLoader(Calls(8, lambda id: 1 // (id - 2)), global_batch_size=4)
        for _ in range(6):
            with pytest.raises(ZeroDivisionError):
                list(loader)
        assert (loader.epoch, loader.index) == (0, 0)


class TestPasses:
    @pytest.mark.parametrize("workers", [0, 2])
    @pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": [*reversed(TEN)]}])
    def test_a_pass_inside_a_pass_is_whole_and_the_outer_one_goes_on(self, options, workers):
        def make():
            return DataLoader(TEN, 2, seed=0, num_workers=workers, **options)

        loader, resumed, outer = make(), make(), []
        for number, batch in enumerate(loader):
            outer.append(batch.tolist())
            if number in (0, 2):
                assert len(next(iter(loader))) == 2
                assert sorted(flat(lists(loader))) == list(TEN)
            if number == 2:
                resumed.load_state_dict(loader.state_dict())
        assert outer == lists(make())
        assert lists(resumed) == outer[3:]
        assert (loader.epoch, loader.index) == (1, 0)

    def test_the_length_follows_a_dataset_that_grows_after_a_break(self):
        dataset = list(range(6))
        loader = DataLoader(dataset, 2)
        take(loader, 2)
        dataset += range(6)
        assert len(loader) == len(list(loader)) == 6

    def test_two_iterators_at_once_are_each_whole(self):
        loader = DataLoader(TEN, 2, shuffle=True)
        first, second = zip(*zip(loader, loader, strict=True), strict=True)
        assert sorted(flat(lists(first))) == sorted(flat(lists(second))) == list(TEN)

    @pytest.mark.parametrize("shuffle", [False, True])
    def test_one_batch_passes_repeat_three_times_and_then_move_on(self, shuffle):
        loader = DataLoader(Calls(400, noise), 4, shuffle=shuffle)
        with pytest.warns(EvenfeedWarning, match="forever") as caught:
            batches = [tuple(next(iter(loader)).tolist()) for _ in range(50)]
        assert (len(set(batches[:4])), len(set(batches)), len(caught)) == (1, 47, 1)

    def test_a_loop_that_swallows_errors_gets_past_a_bad_sample(self):
        loader = DataLoader(Calls(6, lambda id: id + 0 // (id - 2)), 2)
        batches, seen = iter(loader), []
        with pytest.warns(EvenfeedWarning, match="moves on"):  # noqa: PT031
            for _ in range(6):
                try:
                    seen.append(next(batches).tolist())
                except ZeroDivisionError:
                    seen.append(None)
        assert seen == [[0, 1], None, None, None, None, [4, 5]]

    def test_after_that_further_failures_in_a_row_are_not_tried_again(self):
        batches, errors = iter(DataLoader(raising(OSError()), sampler=[0] * 9)), 0
        with pytest.warns(EvenfeedWarning, match="moves on"):  # noqa: PT031
            while True:
                try:
                    next(batches)
                except OSError:
                    errors += 1
                except StopIteration:
                    break
        assert errors == 3 + 9

    def test_a_pass_reads_nothing_of_the_next_epoch(self):
        dataset = Logged(8)
        options = {"num_workers": 2, "worker_type": "thread", "persistent_workers": True}
        with DataLoader(dataset, 2, **options) as loader:
            list(loader)
        assert sorted(dataset.reads) == list(range(8))


class Detailed(Exception):
    def __init__(self, path, reason):
        super().__init__(f"{path}: {reason}")
        self.path = path


def raising(error):
    def read(_):
        raise error

    return Calls(2, read)


class TestErrors:
    @pytest.mark.parametrize("workers", [0, 1])
    @pytest.mark.parametrize("error", [FileNotFoundError(2, "gone", "a.png"), KeyError("label")])
    def test_a_datasets_error_is_also_of_its_own_type(self, error, workers):
        with pytest.raises(type(error), match="sample 0") as caught:
            list(DataLoader(raising(error), num_workers=workers))
        assert isinstance(caught.value, SampleError)
        assert caught.value.ids == (0,)
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), type(error))

    def test_it_keeps_its_attributes(self):
        with pytest.raises(Detailed) as caught:
            list(DataLoader(raising(Detailed("a.png", "cut short"))))
        assert caught.value.path == "a.png"

    def test_it_never_ends_the_loop_silently(self):
        with pytest.raises(SampleError, match="StopIteration"):
            list(DataLoader(raising(StopIteration())))


class Staged(data.Dataset):
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, id):
        return self.epoch


WRAPPERS = {
    "none": lambda dataset: dataset,
    "Subset": lambda dataset: data.Subset(dataset, range(3)),
    "nested": lambda dataset: data.ConcatDataset([data.Subset(dataset, [0]), dataset]),
    "StackDataset": lambda dataset: data.StackDataset(dataset),
    "Ranges": lambda dataset: evenfeed.Ranges(dataset, [0], [3]),
    "Weighted": lambda dataset: evenfeed.Weighted(dataset, [1] * 4, 3),
}


def epochs_seen(loader):
    return set(flat(torch.as_tensor(batch[0]).reshape(-1).tolist() for batch in loader))


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("wrapper", WRAPPERS)
class TestDatasetEpoch:
    def test_the_loaders_reaches_through_wrappers(self, wrapper, workers):
        with DataLoader(WRAPPERS[wrapper](Staged()), 2, calls_set_epoch=True, **workers) as loader:
            assert [epochs_seen(loader) for _ in range(3)] == [{0}, {1}, {2}]

    def test_the_scripts_own_holds(self, wrapper, workers):
        dataset, seen = Staged(), []
        with DataLoader(WRAPPERS[wrapper](dataset), 2, **workers) as loader:
            for epoch in (40, 41, 7):
                dataset.set_epoch(epoch)
                seen.append(epochs_seen(loader))
        assert seen == [{40}, {41}, {7}]

    def test_so_does_an_assignment(self, wrapper, workers):
        dataset, seen = Staged(), []
        with DataLoader(WRAPPERS[wrapper](dataset), 2, **workers) as loader:
            for epoch in (0, 7, 8):
                dataset.epoch = epoch
                seen.append(epochs_seen(loader))
        assert seen == [{0}, {7}, {8}]


def test_a_call_from_before_the_first_loader_holds():
    class Private(Calls):
        def set_epoch(self, epoch):
            self._epoch = epoch

        def __getitem__(self, id):
            return self._epoch

    dataset = Private(2, None)
    dataset.set_epoch(3)
    assert lists(DataLoader(dataset, 2)) == [[3, 3]]


class Curriculum(Staged):
    def __getitem__(self, id):
        return self.level

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


def test_a_datasets_state_is_saved_with_the_loaders():
    dataset = Curriculum()
    dataset.level = 5
    loader, resumed = DataLoader(dataset, 2), DataLoader(Curriculum(), 2, num_workers=1)
    next(iter(loader))
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert lists(resumed) == [[5, 5]]


def test_a_datasets_state_that_cannot_be_saved_is_not_left_out():
    dataset = Curriculum()
    dataset.level = range(5)
    with pytest.raises(StateError, match="dataset's own state_dict"):
        DataLoader(dataset, 2).state_dict()


def test_an_epoch_in_that_state_is_not_taken_for_the_scripts():
    class SavesEpoch(Staged):
        def state_dict(self):
            return {"epoch": self.epoch}

        def load_state_dict(self, state):
            self.epoch = state["epoch"]

    loader, resumed = DataLoader(SavesEpoch(), 2), DataLoader(SavesEpoch(), 2)
    take(loader.forever(), 3)
    resumed.load_state_dict(loader.state_dict())
    assert [epochs_seen(resumed) for _ in range(2)] == [{1}, {2}]


class TestRandomness:
    def draws(self, *, run_seed=None, shuffle=True, **options):
        if run_seed is not None:
            torch.manual_seed(run_seed)
        dataset = Calls(8, noise)
        sampler = data.DistributedSampler(dataset, 2, 0, shuffle)
        return set(flat(lists(DataLoader(dataset, 4, sampler=sampler, **options))))

    def test_the_runs_seed_reaches_augmentation_under_a_distributed_sampler(self):
        assert self.draws(run_seed=1) == self.draws(run_seed=1)
        assert self.draws(run_seed=1).isdisjoint(self.draws(run_seed=2))
        seeded = [self.draws(generator=torch.Generator().manual_seed(seed)) for seed in (1, 1, 2)]
        assert seeded[0] == seeded[1] != seeded[2]

    def test_two_loaders_do_not_share_draws(self):
        assert self.draws().isdisjoint(self.draws())
        assert self.draws(augmentation_seed=3) == self.draws(augmentation_seed=3)

    def test_a_new_loader_each_epoch_has_new_draws_on_several_ranks(self):
        options = {"global_batch_size": 8, "rank": 0, "world_size": 2}
        runs = [tuple(flat(lists(DataLoader(Calls(8, noise), **options)))) for _ in range(4)]
        assert len(set(runs)) == 4

    def test_the_augmentation_seed_leaves_the_order_alone(self):
        def run(seed):
            dataset = Calls(8, lambda id: (id, random.random()))
            return next(iter(DataLoader(dataset, 8, True, seed=0, augmentation_seed=seed)))

        (ids, noises), (same_ids, other_noises) = run(1), run(2)
        assert ids.tolist() == same_ids.tolist()
        assert set(noises.tolist()).isdisjoint(other_noises.tolist())

    def test_a_dataset_that_edits_in_place_is_read_once(self):
        pixels = np.full(16, 200.0)

        def normalise(id):
            pixels[id] -= 100
            return pixels[id] + 0 * np.random.rand()

        loader = DataLoader(Calls(16, normalise), 4, shuffle=True, num_workers=2)
        assert {value for _ in range(3) for value in flat(lists(loader))} == {100}

    def test_a_hugging_face_transform_that_draws_gets_whole_batches(self):
        def negatives(batch):
            shift = random.randrange(1, len(batch["id"]))
            return {"id": batch["id"], "negative": batch["id"][shift:] + batch["id"][:shift]}

        rows = datasets.Dataset.from_dict({"id": range(32)}).with_transform(negatives)
        for batch in DataLoader(rows, 8, shuffle=True):
            assert (batch["id"] != batch["negative"]).all()


def test_timms_loader_that_keeps_one_iterator_for_all_epochs():
    with MultiEpochs(TEN, 4, shuffle=True, num_workers=2) as loader:
        epochs = [lists(loader) for _ in range(3)]
    assert [list(map(len, batches)) for batches in epochs] == [[4, 4, 2]] * 3
    assert [sorted(flat(batches)) for batches in epochs] == [list(TEN)] * 3
    assert epochs[0] != epochs[1] != epochs[2]
