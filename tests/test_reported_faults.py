"""Faults that users of other loaders have reported, each as a small case with its right result.

Those that need a real process group are in distributed/.
"""

import os
import shutil
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
import torch

from evenfeed import Loader
from evenfeed.torch import DataLoader
from tests.support import (
    Calls,
    Counter,
    Logged,
    draws,
    flat,
    lists,
    on_ranks,
    run_script,
    take,
    through_json,
    updates,
    wait_until,
)


def resume(state, dataset, world_size, **options):
    loaders = on_ranks(dataset, world_size, **options)
    for loader in loaders:
        loader.load_state_dict(through_json(state), resize="batch_size" in options)
    return loaders


@pytest.mark.parametrize(("world_size", "steps_left"), [(2, 7), (4, 2)])
def test_no_batch_is_trained_twice_after_a_restore(world_size, steps_left):
    loaders = on_ranks(range(40), world_size, batch_size=2)
    before = updates(loaders, 3)
    after = updates(resume(loaders[0].state_dict(), range(40), world_size, batch_size=2))
    assert len(after) == steps_left
    assert flat(before + after) == list(range(40))


@pytest.mark.parametrize(
    "options", [{"prefetch_factor": 2}, {"prefetch_factor": 2, "device": "cpu"}, {}]
)
def test_prefetched_batches_are_not_counted_as_consumed(options):
    reads = Counter()
    dataset = Calls(100, lambda id: reads.add() or id)
    loader = DataLoader(dataset, 2, True, seed=0, num_workers=4, **options)
    batches = iter(loader)
    take(batches, 5)
    wait_until(lambda: reads.value >= 26)

    plain = DataLoader(range(100), 2, True, seed=0)
    expected = iter(plain)
    take(expected, 5)
    assert loader.state_dict() == plain.state_dict()
    resumed = DataLoader(dataset, 2, True, seed=0, num_workers=4, **options)
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed) == lists(expected)


@pytest.mark.parametrize("inside_loop", [True, False])
@pytest.mark.parametrize("sets_epoch", [True, False])
def test_a_checkpoint_at_an_epochs_end_keeps_the_next_epoch(inside_loop, sets_epoch):
    options = {"batch_size": 4, "shuffle": True}
    loader = on_ranks(range(64), 4, **options)[0]
    states = [loader.state_dict() for _ in loader]
    resumed = resume(states[-1] if inside_loop else loader.state_dict(), range(64), 4, **options)
    for loader in resumed if sets_epoch else ():
        loader.set_epoch(1)
    assert updates(resumed) == updates(on_ranks(range(64), 4, **options), epochs=2)[4:]


def test_an_iterator_made_before_a_load_starts_from_the_loaded_state():
    source, loader = (Loader(range(40), 4, shuffle=True, num_workers=1) for _ in range(2))
    take(source, 6)
    batches = iter(loader)
    loader.load_state_dict(source.state_dict())
    assert next(batches).tolist() == source.ids_at(6).tolist()
    assert loader.state_dict()["update"] == 7


@pytest.mark.parametrize("update", [10, 900_000])
def test_a_resume_reads_only_the_batch_that_it_returns(update):
    source, dataset = Loader(range(10**7), 10, shuffle=True), Logged(10**7)
    source.seek(update)
    [loader] = resume(source.state_dict(), dataset, 1, global_batch_size=10, shuffle=True)
    assert next(iter(loader)).tolist() == dataset.reads == source.ids_at(update).tolist()


@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_one_ranks_state_resumes_on_more_or_fewer_ranks(world_size):
    options = {"global_batch_size": 12, "shuffle": True}
    loaders = on_ranks(range(96), 2, **options)
    before = updates(loaders, 3)
    after = updates(resume(loaders[0].state_dict(), range(96), world_size, **options))
    assert len(after) == 5
    assert before + after == updates(on_ranks(range(96), 2, **options))
    assert sorted(flat(before + after)) == list(range(96))


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_state_resumes_with_another_number_of_workers(num_workers):
    loader = Loader(range(48), 4, shuffle=True, num_workers=4)
    batches = iter(loader)
    take(batches, 5)
    resumed = Loader(range(48), 4, shuffle=True, num_workers=num_workers)
    resumed.load_state_dict(loader.state_dict())
    rest = lists(resumed)
    assert len(rest) == 7
    assert rest == lists(batches)


def test_planning_takes_no_memory_per_sample():
    def peak(length):
        tracemalloc.start()
        next(iter(Loader(range(length), 32, shuffle=True, rank=3, world_size=8)))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(10**9) < 1.2 * peak(10**6) < 2 << 20


def test_memory_stays_near_one_copy_through_an_epoch_with_workers(tmp_path):
    source = """
        import re, sys, psutil, evenfeed
        from pathlib import Path

        def pss(process):
            # The share of the libraries' pages changes as other tests' processes come and go.
            totals = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            return 1024 * sum(map(int, re.findall("Pss_(?:Anon|Shmem): +([0-9]+)", totals)))

        dataset = evenfeed.SharedList(f"{i:0200}" for i in range(500_000))
        me = psutil.Process()
        loader = evenfeed.Loader(dataset, 256, shuffle=True, num_workers=int(sys.argv[1]))
        for index, _ in enumerate(loader):
            if index in (500, 1900):
                print(sum(map(pss, [me, *me.children()])))
    """
    _, alone = map(int, run_script(tmp_path, source, "0").split())
    early, late = map(int, run_script(tmp_path, source, "4").split())
    one_copy = 500_000 * 200
    assert alone > one_copy
    assert late - early < 0.15 * one_copy
    assert late - alone < 0.75 * one_copy


def test_each_epoch_has_a_new_order_with_or_without_set_epoch():
    def orders(sets_epoch):
        loaders = on_ranks(range(22), 2, batch_size=5, shuffle=True)
        for epoch in range(3):
            for loader in loaders if sets_epoch else ():
                loader.set_epoch(epoch)
            yield tuple(flat(updates(loaders)))

    assert list(orders(True)) == list(orders(False))
    assert len(set(orders(True))) == 3


class KnowsEpoch(Logged):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, id):
        time.sleep(0.001)
        return self.epoch


@pytest.mark.parametrize(
    "engine", [{}, {"num_workers": 2}, {"num_workers": 2, "worker_type": "thread"}]
)
@pytest.mark.parametrize("leaves_early", [0, 1])
def test_persistent_workers_see_each_new_epoch(engine, leaves_early):
    loader = Loader(
        KnowsEpoch(32), 4, transform=lambda seen, c: np.array([seen, c.epoch]), **engine
    )
    for epoch in range(3):
        loader.set_epoch(epoch)
        batches = take(loader, 3 if epoch == leaves_early else 8)
        assert np.unique(batches).tolist() == [epoch]


def test_random_numbers_differ_by_sample_and_epoch_and_by_nothing_else():
    def run(world_size, num_workers):
        options = {"global_batch_size": 4, "shuffle": True, "num_workers": num_workers}
        return flat(updates(on_ranks(Calls(20, draws), world_size, **options), epochs=2))

    rows = run(2, 4)
    assert len(np.unique(np.array(rows)[:, 1:])) == 2 * 20 * 3
    assert rows == run(2, 4) == run(1, 0) == run(4, 1)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_augmentation_after_a_resume_matches_an_unbroken_run(num_workers):
    options = {"global_batch_size": 4, "shuffle": True, "num_workers": num_workers}
    loader = Loader(Calls(32, draws), **options)
    batches = iter(loader)
    take(batches, 3)
    models_stream = torch.get_rng_state()
    assert updates(resume(loader.state_dict(), Calls(32, draws), 1, **options)) == lists(batches)
    assert torch.equal(torch.get_rng_state(), models_stream)


def test_a_small_dev_shm_does_not_matter():
    source = """if True:
        import numpy as np, evenfeed
        loader = evenfeed.Loader([np.ones(4 << 20, np.uint8)] * 64, 8, num_workers=4)
        print(sum(int(batch.sum()) for batch in loader) >> 22)
    """
    contained = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    if not shutil.which("unshare") or subprocess.run([*contained, mount]).returncode:
        pytest.skip("needs a mount namespace")
    command = [*contained, f'{mount} && exec "$0" -c "$1"', sys.executable, source]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "64\n"


def test_each_worker_has_its_own_offset_in_a_file_that_the_parent_opened(tmp_path):
    class Records(Logged):
        file = None

        def __getitem__(self, id):
            self.file = self.file or open(tmp_path / "records", "rb", buffering=0)  # noqa: SIM115
            self.file.seek(id)
            time.sleep(0.002)
            return self.file.read(1)[0]

    (tmp_path / "records").write_bytes(bytes(range(64)))
    dataset = Records(64)
    assert dataset[0] == 0
    with dataset.file:
        for batch, step in Loader(dataset, 4, shuffle=True, num_workers=2).steps():
            assert batch.tolist() == step.ids.tolist()
        assert dataset.file.tell() == 1


@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_distributed_evaluation_counts_each_sample_once(world_size):
    values = flat(updates(on_ranks(range(10), world_size, batch_size=2)))
    assert (len(values), np.mean(values)) == (10, 4.5)


def test_workers_set_up_once_for_all_epochs():
    set_ups, pids = Counter(), set()

    def read(id):
        if os.getpid() not in pids:
            pids.add(os.getpid())
            set_ups.add()
            time.sleep(1)
        return id

    loader = Loader(Calls(64, read), 4, shuffle=True, num_workers=2)
    assert [len(list(loader)) for _ in range(5)] == [16] * 5
    assert set_ups.value == 2
