"""The loader leaves the caller's objects as they are, and takes their protocols at their word."""

import copy
import gc
import multiprocessing
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

from evenfeed import ConfigError, EvenfeedWarning, Loader, StateError, Stream
from evenfeed.torch import DataLoader
from tests.support import flat, lists, take, through_json
from tests.torch import samplers

WORKERS = [
    {},
    {"num_workers": 2, "persistent_workers": True},
    {"num_workers": 2, "persistent_workers": True, "worker_type": "thread"},
]


class Staged:
    stage = -1

    def set_epoch(self, epoch):
        self.stage = epoch

    def __len__(self):
        return 4

    def __getitem__(self, id):
        return self.stage


class StagedRows(data.IterableDataset):
    stage = -1
    set_epoch = Staged.set_epoch

    def __iter__(self):
        return iter([self.stage] * 4)


def stages(batches):
    return sorted(set(flat(lists(batches))))


class TestNothingIsPatched:
    @pytest.mark.parametrize(
        "sampler", [data.DistributedSampler(range(4), 1, 0), samplers.Shuffles(4)]
    )
    def test_classes_and_attributes_stay_as_they_were(self, sampler):
        dataset = Staged()
        before = dict(vars(Staged)), set(vars(sampler))
        list(DataLoader(dataset, 2, sampler=sampler).steps(epochs=2))
        assert (dict(vars(Staged)), set(vars(sampler))) == before
        assert vars(dataset) == {"stage": 1}
        assert b"evenfeed" not in pickle.dumps([dataset, sampler])
        copy.copy(sampler).set_epoch(7)
        assert sampler.epoch == 2

    def test_dropping_an_iterator_calls_nothing(self):
        sampler = samplers.Shuffles(8)
        batches = iter(DataLoader(range(8), 2, sampler=sampler))
        take(batches, 2)
        before = dict(vars(sampler))
        del batches
        gc.collect()
        assert vars(sampler) == before

    @pytest.mark.slow
    def test_a_program_that_ends_within_a_stream_prints_nothing(self):
        program = "import evenfeed as e; it = iter(e.Loader(e.Stream(range(99)), 9)); next(it)"
        run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize("workers", WORKERS)
class TestWhoCallsSetEpoch:
    @pytest.mark.parametrize(
        "build",
        [
            lambda dataset, **options: DataLoader(dataset, 2, **options),
            lambda dataset, **options: Loader(dataset, 2, calls_set_epoch=False, **options),
        ],
    )
    def test_the_scripts_calls_hold_wherever_they_are_made(self, build, workers):
        class Run:
            def __init__(self, dataset, epoch):
                dataset.set_epoch(epoch)

        dataset, seen = Staged(), []
        with build(dataset, **workers) as loader:
            for epoch in (40, 41, 7):
                Run(dataset, epoch)
                seen += stages(loader)
        assert seen == [40, 41, 7]

    @pytest.mark.parametrize("wrap", [Stream, lambda dataset: dataset], ids=["Stream", "bare"])
    def test_they_reach_the_workers_of_an_iterable_dataset(self, wrap, workers):
        dataset, seen = StagedRows(), []
        workers = {**workers, "num_workers": min(workers.get("num_workers", 0), 1)}
        with DataLoader(wrap(dataset), 2, **workers) as loader:
            for epoch in (40, 7):
                dataset.set_epoch(epoch)
                seen += stages(loader)
        assert seen == [40, 7]

    @pytest.mark.parametrize(
        ("choice", "expected"), [(None, [0, 1]), (True, [0, 1]), (False, [-1])]
    )
    def test_an_iterator_that_crosses_epochs_calls_unless_told(self, choice, expected, workers):
        with DataLoader(Staged(), 2, calls_set_epoch=choice, **workers) as loader:
            assert stages(take(loader.forever(), 4)) == expected

    def test_a_second_pass_warns_once_if_nobody_has(self, workers):
        with DataLoader(Staged(), 2, **workers) as loader:
            next(iter(loader))
            assert stages(loader) == [-1]
            with pytest.warns(EvenfeedWarning, match="calls_set_epoch=True"):
                assert stages(loader) == [-1]
            assert stages(loader) == [-1]

    def test_the_last_epoch_of_a_resumed_run_is_told_too(self, workers):
        with DataLoader(Staged(), 2, **workers) as first, DataLoader(Staged(), 2) as resumed:
            take(first.steps(epochs=3), 5)
            resumed.load_state_dict(first.state_dict())
            assert stages(batch for batch, _ in resumed.steps(3 - resumed.epoch)) == [2]


class Private:
    """Nothing shows its epoch."""

    offset = 0

    def set_epoch(self, epoch):
        self.offset = 100 * epoch

    def __len__(self):
        return 6

    def __iter__(self):
        return iter(range(self.offset, self.offset + 6))


class Shown(Private):
    @property
    def epoch(self):
        return self.offset // 100


class Growing(Shown):
    def __len__(self):
        return 6 + 2 * self.epoch

    def __iter__(self):
        return iter(range(len(self)))


class TestSamplersEpoch:
    def first_keys(self, loader, count):
        return lists(take(loader, count))[0][0]

    @pytest.mark.parametrize("count", [2, 3], ids=["left", "finished"])
    def test_the_loader_tells_the_next_and_a_later_call_wins(self, count):
        sampler = Private()
        loader = DataLoader(range(10_000), 2, sampler=sampler)
        assert [self.first_keys(loader, count) for _ in range(3)] == [0, 100, 200]
        for epoch in (40, 7):
            sampler.set_epoch(epoch)
            assert self.first_keys(loader, count) == 100 * epoch

    @pytest.mark.parametrize("script_calls", [False, True])
    def test_the_length_is_that_of_the_loops_epoch_up_to_its_last_batch(self, script_calls):
        loader = DataLoader(range(100), 2, sampler=Growing())
        for epoch, length in enumerate([3, 4, 5]):
            if script_calls:
                loader.sampler.set_epoch(epoch)
            assert len(loader) == length
            assert [len(loader) for _ in loader] == [length] * length

    def test_a_call_from_before_a_load_wins_too(self):
        loader, resumed = (DataLoader(range(10_000), 2, sampler=Private()) for _ in range(2))
        loader.sampler.set_epoch(40)
        resumed.sampler.set_epoch(40)
        take(loader, 2)
        resumed.load_state_dict(loader.state_dict())
        assert lists(resumed) == [[4004, 4005]]

    @pytest.mark.parametrize(
        "sampler", [data.DistributedSampler(range(9), 1, 0), samplers.Shuffles(9)]
    )
    def test_told_to_leave_it_alone_the_loader_repeats_its_order(self, sampler):
        loader = DataLoader(range(9), 2, sampler=sampler, calls_set_epoch=False)
        first = lists(loader)
        assert (lists(loader), sampler.epoch) == (first, 0)
        sampler.set_epoch(1)
        assert lists(loader) != first

    def test_told_to_leave_it_alone_a_pass_that_was_left_still_ends_its_epoch(self):
        loader = DataLoader(range(10_000), 2, sampler=Private(), calls_set_epoch=False)
        assert [take(loader.steps(), 2)[0][1].epoch for _ in range(3)] == [0, 1, 2]

    def test_a_call_after_a_peek_wins(self):
        loader = DataLoader(range(10_000), 2, sampler=Private())
        loader.peek()
        loader.sampler.set_epoch(5)
        assert self.first_keys(loader, 3) == 500

    @pytest.mark.parametrize("kind", [Private, Shown])
    @pytest.mark.parametrize("count", [1, 2])
    def test_a_call_wins_while_the_last_iterator_is_kept(self, kind, count):
        sampler = kind()
        loader = DataLoader(range(10_000), 2, sampler=sampler)
        kept = []
        for epoch in (3, 40, 7):
            sampler.set_epoch(epoch)
            kept.append(iter(loader))
            assert self.first_keys(kept[-1], count) == 100 * epoch

    def test_new_weights_hold_while_the_last_iterator_is_kept(self):
        sampler = data.WeightedRandomSampler([1, 0], 6)
        loader = DataLoader(range(2), 2, sampler=sampler)
        kept = iter(loader)
        take(kept, 2)
        sampler.weights = sampler.weights.flip(0)
        assert lists(loader) == [[1, 1]] * 3
        assert lists(kept) == [[0, 0]]

    def test_a_call_inside_a_loop_is_for_the_next_pass(self):
        sampler = Shown()
        loader = DataLoader(range(10_000), 2, sampler=sampler)
        batches = iter(loader)
        first = next(batches)
        sampler.set_epoch(5)
        assert (len(loader), loader.epoch) == (3, 0)
        assert flat(lists([first, *batches])) == list(range(6))
        assert self.first_keys(loader, 3) == 500

    @pytest.mark.parametrize("kind", [Private, Shown])
    def test_a_call_wins_after_a_look_at_an_epoch_of_one_batch(self, kind):
        sampler = kind()
        loader = DataLoader(range(10_000), 6, sampler=sampler)
        for epoch in range(3):
            sampler.set_epoch(epoch)
            assert self.first_keys(loader, 1) == 100 * epoch

    @pytest.mark.parametrize("kind", [Private, Shown])
    def test_an_epoch_of_one_batch_is_followed_by_the_next_unless_the_script_calls(self, kind):
        sampler = kind()
        loader = DataLoader(range(10_000), 6, sampler=sampler)
        assert [lists(loader)[0][0] for _ in range(2)] == [0, 100]
        sampler.set_epoch(1)
        assert lists(loader)[0][0] == 100


class Counting:
    """It is its own iterator, and each `iter` rewinds it."""

    def __init__(self, count):
        self.count = count
        self.loads = 0

    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        if self.place == self.count:
            raise StopIteration
        self.place += 1
        return self.place - 1


class CountingWithState(Counting):
    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state.pop("place")
        self.loads += 1


class CountingWithLength(Counting):
    def __len__(self):
        return self.count


class Steered:
    level = 0

    def __len__(self):
        return 8

    def __iter__(self):
        return (self.level for _ in range(8))


class TestProtocols:
    @pytest.mark.parametrize("workers", [0, 1])
    @pytest.mark.parametrize("kind", [Counting, CountingWithState, CountingWithLength])
    def test_a_sampler_that_is_its_own_iterator_is_begun_once_and_resumes(self, kind, workers):
        loader, resumed = (
            DataLoader(range(5000), 1000, sampler=kind(5000), num_workers=workers) for _ in range(2)
        )
        batches = iter(loader)
        seen = lists(take(batches, 2))
        resumed.load_state_dict(through_json(loader.state_dict()))
        assert flat(seen + lists(batches)) == flat(seen + lists(resumed)) == list(range(5000))
        assert resumed.sampler.loads == (kind is CountingWithState)

    @pytest.mark.parametrize("kind", [Counting, CountingWithState, CountingWithLength])
    def test_a_nested_pass_or_a_look_does_not_move_it_under_the_outer_one(self, kind):
        loader = DataLoader(range(9), 2, sampler=kind(9))
        next(iter(loader))
        outer = iter(loader)
        seen = lists(take(outer, 2))
        assert flat(lists(loader)) == flat(seen + lists(outer)) == list(range(9))

    def test_any_error_from_len_means_no_length(self):
        class Uncounted(samplers.Unsized):
            def __len__(self):
                raise ValueError("not known")

        loader = DataLoader(range(3), 2, sampler=Uncounted(3))
        assert lists(loader) == [[2, 1], [0]]
        with pytest.raises(TypeError, match="has no length"):
            len(loader)

    @pytest.mark.parametrize("saves", [False, True])
    def test_a_sampler_that_the_script_steers_decides_the_very_next_batch(self, saves):
        sampler, levels = Steered(), []
        loader = DataLoader(range(10), 2, sampler=sampler)
        for batch in loader:
            levels.append(int(batch[0]))
            if saves:
                loader.state_dict()
            sampler.level += 1
        assert levels == [0, 1, 2, 3]

    def test_where_it_cannot_the_loader_says_so(self):
        sampler = Steered()
        steps = DataLoader(range(10), 2, sampler=sampler).steps()
        next(steps)
        sampler.level += 1
        with pytest.warns(EvenfeedWarning, match="cannot follow"):
            next(steps)

    def test_a_subclass_may_finish_the_batches_in_get_iterator(self):
        class Scaled(DataLoader):
            def _get_iterator(self):
                return (batch * 10 for batch in super()._get_iterator())

        loader = Scaled(range(4), 2)
        assert lists(loader) == [[0, 10], [20, 30]]
        steps = [(batch.tolist(), step.update) for batch, step in loader.steps(epochs=2)]
        assert steps == [([0, 10], 2), ([20, 30], 3), ([0, 10], 4), ([20, 30], 5)]

    def test_a_context_of_threads_is_refused_at_once(self):
        class Threads(multiprocessing.context.SpawnContext):
            Process = threading.Thread

        with pytest.raises(ConfigError, match='worker_type="thread"'):
            DataLoader(range(8), num_workers=2, multiprocessing_context=Threads())


class KeepsOnlyItsPlace(samplers.KeepsItsPlace):
    def __init__(self, seed):
        super().__init__(23)
        self.order = np.random.default_rng(seed).permutation(23).tolist()

    def __iter__(self):
        return map(self.order.__getitem__, super().__iter__())


class TestResuming:
    def test_a_state_that_leads_to_other_keys_is_an_error_unless_that_is_accepted(self):
        loader = DataLoader(range(23), 4, sampler=KeepsOnlyItsPlace(1))
        take(loader, 2)
        refusing, accepting = (
            DataLoader(range(23), 4, sampler=KeepsOnlyItsPlace(2)) for _ in range(2)
        )
        refusing.load_state_dict(loader.state_dict())
        with pytest.raises(StateError, match="compare=False"):
            list(refusing)
        accepting.load_state_dict(loader.state_dict(), compare=False)
        assert len(flat(lists(accepting))) == 15

    def test_a_carried_generator_is_found_again_after_thousands_of_epochs(self):
        loader, resumed = (
            DataLoader(range(9), 9, sampler=samplers.CarriesGenerator(9)) for _ in range(2)
        )
        take(loader.forever(), 2100)
        state = loader.state_dict()
        resumed.load_state_dict(state)
        assert lists(resumed) == lists(loader)
        assert len(state["source"]) < 500

    def test_a_sampler_that_says_it_is_alone_has_its_processs_state(self, monkeypatch):
        def build(rank):
            monkeypatch.setenv("RANK", str(rank))
            sampler = samplers.KeepsItsPlace(9)
            sampler.rank, sampler.world_size = 0, 1
            return DataLoader(range(9), 2, sampler=sampler)

        monkeypatch.setenv("WORLD_SIZE", "2")
        loader, resumed = build(1), build(1)
        batches = iter(loader)
        take(batches, 2)
        state = loader.state_dict()
        resumed.load_state_dict(state)
        assert lists(resumed) == lists(batches)
        with pytest.raises(StateError, match="rank 1's sampler"):
            build(0).load_state_dict(state)

    @pytest.mark.parametrize("by_seed", [False, True])
    def test_a_run_that_resumes_by_torchs_generator_alone_is_warned(self, by_seed):
        torch.manual_seed(0)
        loader, other = (DataLoader(range(12), 4, shuffle=True) for _ in range(2))
        for _ in loader:
            torch.rand(9)
        saved = torch.get_rng_state()
        list(other)

        resumed, told = (DataLoader(range(12), 4, shuffle=True) for _ in range(2))
        told.set_epoch(1)
        if by_seed:
            torch.manual_seed(101)
        else:
            torch.set_rng_state(saved)
        with pytest.warns(EvenfeedWarning, match="this pass is epoch 0"):
            list(resumed)
        list(told)


def test_a_distributed_sampler_without_padding_is_not_padded():
    class Unpadded(data.DistributedSampler):
        def __init__(self, rank):
            super().__init__(range(9), 2, rank, shuffle=False)
            self.total_size = 9
            self.num_samples = len(range(rank, 9, 2))

    shares = [flat(lists(DataLoader(range(9), 2, sampler=Unpadded(r)))) for r in range(2)]
    assert shares == [[0, 2, 4, 6, 8], [1, 3, 5, 7]]
