"""`on_error="skip"`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenfeed import Buckets, ConfigError, Loader, Partitioned, SampleError, Stream
from tests.engine.engines import every_engine
from tests.support import Calls, Many, flat, on_ranks, updates, with_masks

SKIP = {"on_error": "skip"}


def broken(length, bad, kind=Calls, sample=lambda id: id + np.random.rand() / 2):
    def read(id):
        if id in bad:
            raise OSError(f"file {id} is damaged")
        return sample(id)

    return kind(length, read)


@given(
    st.integers(12, 50),
    st.sets(st.integers(0, 49), max_size=8),
    st.tuples(st.integers(1, 3), st.integers(1, 2)),
    st.sampled_from([Calls, Many]),
    st.sampled_from([{"global_batch_size": 6}, {"global_batch_size": 6, "last_batch": "pad"}]),
)
def test_good_samples_come_once_unchanged_and_ranks_stay_in_step(length, bad, split, kind, sizes):
    bad = {id for id in bad if id < length and id >= 6}  # so that every rank has a good one
    options = {"micro_batches": split[1], "uneven": True, **sizes}
    whole, loaders = (
        on_ranks(broken(length, b, kind), split[0], **options, **SKIP) for b in ((), bad)
    )
    for sound, loader in zip(whole, loaders, strict=True):
        for (expected, planned), (batch, step) in zip(
            with_masks(sound), with_masks(loader), strict=True
        ):
            kept = [row for row in expected[planned.mask].tolist() if int(row) not in bad]
            rows = batch[step.mask].tolist()
            if kind is Many:  # It draws for the whole batch, which now has other rows.
                rows, kept = list(map(int, rows)), list(map(int, kept))
            assert (rows, len(batch)) == (kept, len(expected))
            assert batch.astype(int).tolist() == step.ids.tolist()
            assert step.global_size == planned.global_size
    assert set(flat(loader.stats().skipped for loader in loaders)) == bad


@every_engine
@pytest.mark.parametrize("bad", [{5}, {4, 5}])
def test_a_damaged_file_or_a_whole_batch_of_them(engine, bad, caplog):
    dataset = broken(16, bad, sample=lambda id: {"id": id, "image": np.full(70_000, id, np.uint8)})
    with pytest.raises(SampleError, match=f"sample {min(bad)} raised OSError"):
        list(Loader(dataset, 2, rank=0, world_size=2, **engine))
    loaders = on_ranks(dataset, 2, batch_size=2, mask_key="real", **SKIP, **engine)
    passes = [list(loader) for loader in loaders]
    assert list(map(len, passes)) == [4, 4]
    assert all((batch["image"][:, -1] == batch["id"]).all() for batch in flat(passes))
    seen = flat(batch["id"][batch["real"]].tolist() for batch in flat(passes))
    assert sorted(seen) == sorted(set(range(16)) - bad)
    errors = {id: f"Reading sample {id} raised OSError: file {id} is damaged" for id in bad}
    assert loaders[0].stats().skipped == errors
    assert sorted(caplog.messages) == [f"Skipped: {errors[id]}" for id in sorted(bad)]


def test_every_stage_sees_the_mended_batch():
    from evenfeed.torch import DataLoader

    def collate_fn(samples):
        return np.array([sample.pop("id") for sample in samples])

    loader = DataLoader(
        range(4),
        4,
        transform=lambda id, _: {"id": id + 0 * (1 // (id - 1))},
        collate_fn=collate_fn,
        batch_transform=lambda batch, step: (batch.tolist(), step.ids.tolist(), step.weights),
        device="cpu",
        **SKIP,
    )
    ids, named, weights = loader.peek()
    assert (ids, named, weights.tolist()) == ([0, 2, 3, 0], [0, 2, 3, 0], [0.25, 0.25, 0.25, 0])


def test_a_dataset_that_builds_its_batches():
    class Builds(Calls):
        def __getitems__(self, ids):
            return {"ids": [self.function(id) for id in ids]}

    loader = Loader(broken(4, {0}, Builds, int), 4, collate_fn=lambda batch: batch, **SKIP)
    assert loader.peek() == {"ids": [1, 2, 3, 1]}


def test_filler_comes_from_the_same_bucket_and_from_open_groups():
    dataset = broken(12, {0, 2}, sample=lambda id: np.zeros(1 + id % 2))
    loader = Loader(dataset, batching=Buckets(np.arange(12) % 2, 2), **SKIP)
    assert all(batch.shape == (2, 1 + step.spec) for batch, step in with_masks(loader))

    def open_groups(groups):
        ids = flat(range(4 * group, 4 * group + 4) for group in groups)
        return Calls(len(ids), lambda index: broken(8, {4}, sample=int)[ids[index]])

    loaders = on_ranks(Partitioned(open_groups, [4, 4]), 2, batch_size=1, **SKIP)
    assert sorted(flat(updates(loaders))) == [0, 1, 2, 3, 5, 6, 7]


@pytest.mark.parametrize(
    ("bad", "limit", "match"),
    [
        (range(3000), {}, "none to make filler of.*file 0 is damaged"),
        ([id for id in range(3000) if id % 4], {}, "36 of this rank's last 48 .*max_skipped=0.5"),
        (range(2000, 3000), {}, r"50\d of this rank's last 1,000"),
        (range(0, 3000, 50), {"max_skipped": 0.01}, "32 of this rank's last"),
        (range(0, 3000, 50), {"max_skipped": 3}, r"4 sample\(s\) have failed"),
        ([7], {"max_skipped": 0.0}, "max_skipped=0 allows"),
    ],
)
def test_mostly_broken_data_stops_the_run_where_it_is(bad, limit, match):
    loader = Loader(broken(3000, set(bad), sample=int), 8, **SKIP, **limit)
    for _ in range(2):
        with pytest.raises(SampleError, match=match):
            with_masks(loader)
    assert loader.epoch == 0


def test_a_bad_stretch_and_the_same_few_samples_each_epoch_do_not():
    assert len(with_masks(Loader(broken(3000, range(1000, 1100)), 8, **SKIP))) == 375
    loader = Loader(broken(20, {3, 4}), 4, max_skipped=2, **SKIP)
    assert sum(step.mask.sum() for _, step in loader.steps(5)) == 90


def broken_stream():
    return type("Broken", (), {"__iter__": lambda _: (1 / x for x in (1, 0))})()


def test_what_no_single_sample_is_to_blame_for_is_still_an_error():
    with pytest.raises(SampleError, match="cannot be stacked"):
        Loader([np.zeros(1), np.zeros(2)], 2, **SKIP).peek()
    with pytest.raises(SampleError, match="may have lost any number of samples"):
        Loader(Stream(broken_stream()), 2, **SKIP).peek()
    with pytest.raises(ConfigError, match="max_skipped"):
        Loader(range(4), 2, max_skipped=1.5)
