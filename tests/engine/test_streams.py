"""What streams get from the engine: every kind of worker, replacement, skipping and statistics."""

import itertools
import os
import random
import signal
import time
import warnings
from functools import partial

import numpy as np
import pytest
import torch

from evenfeed import EvenfeedWarning, Loader, SampleError, Stream, WorkerError
from evenfeed.torch import DataLoader
from tests import streams
from tests.engine.engines import every_engine
from tests.support import Counter, flat, lists, run_script, take, through_json, updates, workers

DATASETS = {
    "stateless": streams.Plain,
    "stateful": streams.Stateful,
    "iterator": streams.StatefulIterator,
    "hugging face": partial(streams.hugging_face, shards=5),
}
every_dataset = pytest.mark.parametrize("kind", DATASETS)


def number(sample, context):
    return sample["x"] if isinstance(sample, dict) else sample


def augment(sample, context):
    return np.array([number(sample, context), context.rng.random()])


def make(kind, length, loader_type=Loader, **options):
    stream = Stream(DATASETS[kind](length), shuffle_buffer=10)
    return loader_type(stream, 4, **{"shuffle": True, "seed": 3, "transform": augment} | options)


@pytest.mark.parametrize(
    ("kind", "engine"),
    [
        *itertools.product(DATASETS, ["fork", "threads"]),
        ("stateful", "spawn"),
        ("hugging face", "spawn"),
    ],
    indirect=["engine"],
)
def test_every_loader_and_kind_of_worker_gives_the_same_batches(kind, engine):
    expected = updates([make(kind, 53, DataLoader, num_workers=2)], epochs=2)
    assert updates([make(kind, 53, **engine)], epochs=2) == expected


def test_hugging_faces_files_are_shared_out_as_it_does_itself():
    dataset = streams.hugging_face(53, 5)
    native = torch.utils.data.DataLoader(dataset, 4, num_workers=2)
    ours = Loader(Stream(dataset), 4, num_workers=2, worker_type="thread")
    assert [batch["x"].tolist() for batch in ours] == [batch["x"].tolist() for batch in native]


@every_dataset
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.filterwarnings("ignore:Worker")
def test_every_sample_comes_once_through_killed_workers(kind, persistent):
    options = {"num_workers": 2, "persistent_workers": persistent, "prefetch_factor": 2}
    with make(kind, 400, DataLoader, **options) as calm:
        expected = lists(take(calm.forever(), 150))
    rng = random.Random(0)
    seen = []
    with make(kind, 400, DataLoader, **options) as loader:
        for batch in itertools.islice(loader.forever(), 150):
            seen.append(batch.tolist())
            if len(seen) % 20 == 7:
                os.kill(rng.choice(workers()).pid, signal.SIGKILL)
        assert loader.stats().replaced_workers >= 5
    assert seen == expected


@pytest.mark.parametrize("loader_type", [Loader, DataLoader])
def test_concatenated_hugging_face_streams_resume_on_several_workers(loader_type):
    import datasets

    def build():
        parts = [streams.hugging_face(40, 4), streams.hugging_face(40, 4)]
        return loader_type(Stream(datasets.concatenate_datasets(parts)), 4, num_workers=2)

    loader, resumed = build(), build()
    batches = iter(loader)
    take(batches, 7)
    resumed.load_state_dict(loader.state_dict())
    assert lists(b["x"] for b in resumed) == lists(b["x"] for b in batches)


def own_pid(sample, context):
    return os.getpid()


class Unrepeatable:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(10**5).tolist())


def test_a_replacement_that_finds_another_stream_is_an_error():
    with Loader(Stream(Unrepeatable()), 4, num_workers=1, transform=own_pid) as loader:
        batches = iter(loader)
        os.kill(take(batches, 5)[0][0], signal.SIGKILL)
        with warnings.catch_warnings(), pytest.raises(WorkerError, match="found other samples"):  # noqa: PT012
            warnings.filterwarnings("ignore", ".*is replaced")
            list(batches)


class Slow(streams.Plain):
    delay = 0

    def sample(self, number):
        time.sleep(self.delay)
        return number


@pytest.mark.filterwarnings("ignore:The stream has no state")
def test_a_replay_that_takes_longer_than_the_timeout_is_no_hang():
    dataset = Slow(80)
    loader = Loader(Stream(dataset), 1)
    take(iter(loader), 75)
    dataset.delay = 0.02
    with Loader(Stream(dataset), 1, num_workers=1, timeout=1) as resumed:
        resumed.load_state_dict(loader.state_dict())
        assert flat(lists(resumed)) == list(range(75, 80))


def test_one_bad_sample_counts_once_however_the_stream_moves_it():
    options = {"transform": lambda x, _: 1 / x, "on_error": "skip", "max_skipped": 1}
    loader = Loader(Stream(streams.ShufflesItself(40)), 4, **options)
    assert sum(int(step.mask.sum()) for _, step in loader.steps(4)) == 4 * 39


class DiesOnce(streams.Stateful):
    def sample(self, number):
        if number == 300 and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().sample(number)


def test_a_replacement_goes_on_from_the_last_batch_and_not_from_the_start(tmp_path):
    reads = Counter()
    dataset = DiesOnce(320, reads)
    dataset.marker = tmp_path / "died"
    loader = DataLoader(Stream(dataset), 4, num_workers=1, prefetch_factor=2)
    with pytest.warns(EvenfeedWarning, match="SIGKILL.*replaced"):
        assert flat(lists(loader)) == list(range(320))
    assert reads.value < 320 + 40


def fail_on_sevens(sample, context):
    return sample + 0 // (sample % 7)


@every_engine
def test_a_failing_transform_is_skipped_and_resumes_exactly(engine):
    def build():
        return make("stateful", 60, transform=fail_on_sevens, on_error="skip", **engine)

    loader = build()
    resumed = build()
    run = [(batch[step.mask].tolist(), step) for batch, step in loader.steps()]
    assert sorted(flat(rows for rows, _ in run)) == [x for x in range(60) if x % 7]
    assert len(loader.stats().skipped) == 9
    resumed.load_state_dict(through_json(loader.state_dict(after=run[4][1])))
    assert updates([resumed]) == [rows for rows, _ in run[5:]]


def test_a_batch_whose_samples_all_fail_is_filler_and_too_many_are_an_error():
    def fail_early(sample, context):
        return sample + 0 // (sample >= 4)

    options = {"transform": fail_early, "on_error": "skip"}
    assert updates([Loader(Stream(range(10)), 4, **options)]) == [[], [4, 5, 6, 7], [8, 9]]
    with pytest.raises(SampleError, match="max_skipped"):
        updates([Loader(Stream(range(10)), 4, max_skipped=3, **options)])


def crash_on_five(sample, context):
    if sample == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return sample


@pytest.mark.filterwarnings("ignore:Worker")
def test_a_sample_that_kills_its_worker_is_skipped():
    loader = Loader(Stream(range(20)), 4, transform=crash_on_five, on_error="skip", num_workers=2)
    assert sorted(flat(updates([loader]))) == [x for x in range(20) if x != 5]


@pytest.mark.parametrize(("persistent", "processes"), [(True, 2), (False, 6)])
def test_persistent_workers_are_kept_between_epochs(persistent, processes):
    options = {"num_workers": 2, "persistent_workers": persistent}
    loader = Loader(Stream(range(16)), 4, transform=lambda *_: os.getpid(), **options)
    assert len({pid for _ in range(3) for pid in flat(lists(loader))}) == processes


def test_large_batches_arrive_in_shared_memory_and_stay_intact():
    rows = np.random.default_rng(0).random((60, 20_000))
    batches = list(Loader(Stream(list(rows)), 2, num_workers=2))
    assert np.array_equal(np.concatenate(batches), rows)
    assert not batches[0].flags.owndata


@every_engine
def test_stats_count_batches_and_time(engine):
    loader = make("stateful", 40, **engine)
    list(loader)
    stats = loader.stats()
    assert (stats.batches, stats.workers) == (10, engine.get("num_workers", 0))
    assert min(stats.read, stats.transform, stats.collate) > 0


def test_a_stream_needs_no_torch(tmp_path):
    source = """
        import json, sys
        sys.modules["torch"] = None
        import numpy as np
        from evenfeed import Loader, Stream

        class Numbers:
            at = 0
            def __iter__(self):
                while self.at < 50:
                    self.at += 1
                    yield self.at - 1
            def state_dict(self):
                return {"at": np.int64(self.at)}
            def load_state_dict(self, state):
                self.at = int(state["at"])

        def build():
            return Loader(Stream(Numbers(), shuffle_buffer=8), 4, shuffle=True, num_workers=2)

        first, second = build(), build()
        batches = iter(first)
        seen = [next(batches) for _ in range(5)]
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        print(sorted(np.concatenate([*seen, *second]).tolist()))
    """
    assert run_script(tmp_path, source).strip() == str(list(range(50)))
