import multiprocessing
import os
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils import data

from evenfeed import ConfigError, EvenfeedWarning, StateError, Stream, Weighted, WorkerError
from evenfeed.torch import DataLoader
from tests.support import Calls, Counter, draws, flat, lists, take, updates, wait_until

TEN = range(10)


def distributed(dataset, world_size, batch_size, **options):
    samplers = [
        data.DistributedSampler(dataset, world_size, r, **options) for r in range(world_size)
    ]
    return samplers, [DataLoader(dataset, batch_size, sampler=sampler) for sampler in samplers]


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"sampler": 3}, "must be iterable"),
        ({"sampler": data.RandomSampler(TEN), "shuffle": True}, "exclusive with shuffle"),
        ({"sampler": data.DistributedSampler(TEN, 2, 0), "seed": 5}, "seed=5 contradicts"),
        ({"sampler": data.DistributedSampler(TEN, 2, 0), "rank": 1}, "rank=1 contradicts"),
        ({"batch_sampler": [[0, 1]], "global_batch_size": 2}, "excludes"),
        ({"batch_sampler": data.BatchSampler(TEN, 2, False), "batch_size": 2}, "exclusive"),
        ({"drop_last": True, "last_batch": "pad"}, "contradicts"),
        ({"batch_size": 2, "global_batch_size": 2}, "exactly one"),
        ({"dataset": Stream(TEN), "sampler": [0]}, "takes no sampler"),
        ({"dataset": Weighted(TEN, [1] * 10, 5), "sampler": [0]}, "cannot follow this list"),
        ({"dataset": {"train": 1}}, "dict of splits"),
        ({"device": "gpu"}, "not a device"),
        ({"device": "cuda:99"}, "does not exist"),
        ({"prefetch_factor": 0}, "prefetch_factor"),
        ({"multiprocessing_context": "clone"}, "multiprocessing_context"),
        ({"generator": 42}, "generator"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, match):
    with pytest.raises(ConfigError, match=match):
        DataLoader(**{"dataset": TEN} | options)


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        (4,),
        (4, False, data.SequentialSampler(TEN)),
        (1, None, None, data.BatchSampler(data.SequentialSampler(TEN), 3, True)),
        (4, False, None, None, 1, None, False, True, 0),
    ],
)
def test_positional_arguments_and_attributes_are_pytorchs(arguments):
    ours, theirs = DataLoader[int](TEN, *arguments), data.DataLoader(TEN, *arguments)
    assert isinstance(ours, data.DataLoader)
    assert list(ours.batch_sampler) == list(theirs.batch_sampler)
    assert ours.batch_size == theirs.batch_size
    assert (len(ours), len(ours.sampler)) == (len(theirs), len(theirs.sampler))
    assert (ours.dataset, ours.collate_fn) == (theirs.dataset, theirs.collate_fn)
    assert lists(ours) == lists(theirs)


class TestSeed:
    def order(self, **options):
        return lists(DataLoader(range(50), 50, **options))

    def test_follows_the_global_generator_by_one_draw(self):
        torch.manual_seed(1)
        first, second = self.order(shuffle=True), self.order(shuffle=True)
        torch.manual_seed(1)
        assert self.order(sampler=data.RandomSampler(range(50))) == first != second

    def test_follows_a_generator(self):
        def seeded(seed):
            return torch.Generator().manual_seed(seed)

        sampler = data.RandomSampler(range(50), generator=seeded(1))
        first = self.order(shuffle=True, generator=seeded(1))
        assert self.order(sampler=sampler) == first != self.order(shuffle=True, generator=seeded(2))

    def test_is_zero_with_a_warning_on_several_ranks(self):
        ranks = {"shuffle": True, "rank": 0, "world_size": 2}
        with pytest.warns(EvenfeedWarning, match="seed 0"):
            assert self.order(**ranks) == self.order(**ranks, seed=0)

    def test_is_adopted_from_a_state_only_if_none_was_given(self):
        loader, resumed = (DataLoader(Calls(20, draws), 4, True, num_workers=1) for _ in range(2))
        batches = iter(loader)
        take(batches, 2)
        resumed.peek()
        resumed.load_state_dict(loader.state_dict())
        with pytest.raises(StateError, match="seed"):
            DataLoader(range(20), 4, True, seed=1).load_state_dict(loader.state_dict())
        assert lists(resumed) == lists(batches)


class TestDistributedSampler:
    def test_is_understood_and_not_applied_on_top(self):
        _, loaders = distributed(range(23), 3, 2, seed=5)
        alone = DataLoader(range(23), 6, True, seed=5)
        assert updates(loaders) == lists(alone)

    def test_a_change_of_its_epoch_moves_the_loader(self):
        [sampler], [loader] = distributed(range(20), 1, 5)
        for epoch in (3, 4, 1):
            sampler.set_epoch(epoch)
            assert {step.epoch for _, step in loader.steps()} == {epoch}
        assert loader.epoch == 2
        loader.sampler.set_epoch(7)
        assert loader.epoch == 7

    def test_setting_the_epoch_that_it_has_moves_the_loader_too(self):
        [sampler], [loader] = distributed(range(20), 1, 5)
        first = lists(loader)
        sampler.set_epoch(0)
        assert lists(loader) == first

    def test_its_epoch_keeps_a_restored_position(self):
        _, [source] = distributed(range(20), 1, 5)
        source.seek(9)
        [sampler], [loader] = distributed(range(20), 1, 5)
        loader.load_state_dict(source.state_dict())
        sampler.set_epoch(2)
        assert [step.update for _, step in loader.steps()] == [9, 10, 11]

    def test_its_drop_last_drops_exactly_the_remainder(self):
        samplers, loaders = distributed(range(23), 3, 2, drop_last=True)
        epochs = [flat(flat(lists(loader)) for loader in loaders) for _ in range(2)]
        assert [len(set(seen)) for seen in epochs] == [len(seen) for seen in epochs] == [21, 21]
        assert set(epochs[0]) != set(epochs[1])
        assert len(loaders[0].sampler) == len(samplers[0])


def test_step_arrays_are_tensors_on_the_device():
    batch, step = next(DataLoader(torch.ones(3, 2), 4, last_batch="pad", device="meta").steps())
    arrays = [batch, step.ids, step.mask, step.weights, step.random(2, key=0)]
    assert {array.device.type for array in arrays} == {"meta"}
    assert [a.dtype for a in arrays[1:]] == [torch.int64, torch.bool, torch.float32, torch.float32]


def test_weights_are_never_narrower_than_float32():
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert next(DataLoader(TEN, 3).steps())[1].weights.dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("persistent", "second"), [(False, 1), (True, 0)])
def test_edits_between_epochs_reach_workers_unless_they_persist(persistent, second):
    dataset = [0] * 8
    loader = DataLoader(
        dataset, 2, num_workers=2, **{"persistent_workers": True} if persistent else {}
    )
    list(loader)
    dataset[:] = [1] * 8
    assert next(iter(loader)).tolist() == [second] * 2


def note_worker(id):
    info = data.get_worker_info()
    info.dataset.worker = [id, info.id, info.num_workers, info.seed == torch.initial_seed()]


class SeesWorker:
    def __len__(self):
        return 8

    def __getitem__(self, id):
        return torch.tensor([*self.worker, torch.get_num_threads()])


def test_workers_are_set_up_as_pytorchs_are():
    loader = DataLoader(SeesWorker(), num_workers=2, worker_init_fn=note_worker)
    assert torch.cat(list(loader)).unique(dim=0).tolist() == [[0, 0, 2, 1, 1], [1, 1, 2, 1, 1]]
    assert data.get_worker_info() is None


@pytest.mark.parametrize("worker_type", ["process", "thread"])
def test_a_failing_worker_init_fn_is_reported(worker_type):
    loader = DataLoader(
        TEN, num_workers=2, worker_init_fn=lambda id: 1 / (id - 1), worker_type=worker_type
    )
    with pytest.raises(WorkerError, match="Worker 1 could not start: ZeroDivisionError"):
        list(loader)


def test_prefetch_factor_bounds_the_batches_read_ahead():
    reads = Counter()
    batches = iter(
        DataLoader(Calls(999, lambda _: reads.add() or 0), num_workers=2, prefetch_factor=3)
    )
    take(batches, 100)
    wait_until(lambda: reads.value >= 106)
    time.sleep(0.2)
    assert reads.value == 106


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_start_clean_get_closures_shared_values_and_mapped_files(method, tmp_path):
    context = multiprocessing.get_context(method)
    np.save(tmp_path / "rows.npy", np.arange(20.0))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r+")[::-2]
    reads, shared, private = Counter(context), torch.zeros(()).share_memory_(), torch.arange(9000)

    sparse = torch.eye(2).to_sparse()

    def read(id):
        reads.add()
        assert sparse.sum() == 2
        return rows[id], shared.clone(), private[id], draws(id), os.getpid()

    loader = DataLoader(
        Calls(10, read),
        10,
        seed=0,
        num_workers=1,
        multiprocessing_context=context,
        persistent_workers=True,
        prefetch_factor=1,
    )
    loader.peek()
    rows += 100
    shared += 1
    loader.set_epoch(5)
    *ours, pids = loader.peek()
    assert reads.value >= 20
    inline = DataLoader(Calls(10, read), 10, seed=0)
    inline.set_epoch(5)
    assert lists(ours) == lists(inline.peek()[:-1])
    assert os.getpid() not in pids


def test_a_dataset_that_cannot_be_pickled_says_so():
    lock = threading.Lock()
    loader = DataLoader(Calls(2, lambda _: lock), num_workers=1, multiprocessing_context="spawn")
    with pytest.raises(WorkerError, match="can be pickled"):
        loader.peek()
