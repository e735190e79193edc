"""`on_error="skip"`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenfeed import (
    Buckets,
    ConfigError,
    FileError,
    Loader,
    Pad,
    Partitioned,
    SampleError,
    Stream,
    TokenBudget,
)
from evenfeed.torch import DataLoader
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


# Each of these gives a loader with another fetcher, or another way to read.
SOURCES = {
    "indexed": lambda samples, size, **options: Loader(samples, size, **options),
    "many": lambda samples, size, **options: Loader(
        Many(len(samples), samples.__getitem__), size, **options
    ),
    "sampled": lambda samples, size, **options: DataLoader(
        samples, size, sampler=list(range(len(samples))), **options
    ),
    "stream": lambda samples, size, **options: Loader(Stream(samples), size, **options),
    "worker": lambda samples, size, **options: DataLoader(samples, size, num_workers=1, **options),
}
every_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def real_values(loader, key="id"):
    return flat(batch[key][np.asarray(step.mask)].tolist() for batch, step in loader.steps())


def samples_with(changes):
    return [changes.get(id, {"id": id, "x": np.ones(3), "label": 1}) for id in range(12)]


@every_source
@pytest.mark.parametrize("collate_fn", [None, Pad(to=4)])
def test_samples_that_do_not_go_with_most_others_are_skipped(source, collate_fn):
    changes = {
        0: {"id": 0, "x": np.ones((3, 2)), "label": 1},
        3: {"id": 3, "x": np.ones(3), "label": None},
        6: {"id": 6, "x": np.ones(3)},
        11: {"id": 11, "x": np.ones(5), "label": 1},
    }
    loader = source(samples_with(changes), 6, collate_fn=collate_fn, **SKIP)
    assert real_values(loader) == [id for id in range(12) if id not in changes]
    reasons = list(loader.stats().skipped.values())
    assert len(reasons) == 4
    assert sum("sample['label']" in reason for reason in reasons) == 1


@every_source
@pytest.mark.parametrize("size", [1, 2, 4])
def test_samples_that_a_collate_fn_fails_on_are_skipped_and_no_other_is_edited_twice(source, size):
    def collate_fn(samples):
        for sample in samples:
            sample["x"] *= 2
            sample["x"][0] += 0 // sample.pop("divisor")
        return {"x": np.stack([sample["x"] for sample in samples])}

    class Fresh(list):
        def __getitem__(self, id):
            return {"x": np.array([id]), "divisor": int(id not in (0, 1, 6))}

        def __iter__(self):
            return map(self.__getitem__, range(8))

    loader = source(Fresh(range(8)), size, collate_fn=collate_fn, **SKIP)
    assert flat(real_values(loader, "x")) == [4, 6, 8, 10, 14]


@every_source
def test_a_collate_fn_that_fails_on_everything_is_an_error(source):
    with pytest.raises(ZeroDivisionError):
        list(source(list(range(8)), 4, collate_fn=lambda _: 1 / 0, **SKIP))


@every_source
def test_a_function_that_needs_a_full_batch_does_not_lose_it(source):
    def collate_fn(samples):
        return np.array([1 // (sample - 1) for sample in samples]).reshape(2, 2)

    with pytest.raises(ZeroDivisionError):
        list(source(list(range(8)), 4, collate_fn=collate_fn, **SKIP))


@every_source
def test_a_sample_that_fails_only_without_company_is_not_skipped(source):
    def collate_fn(samples):
        boxes = np.concatenate([[[1 // (id - 1)]] for id in samples if id % 2])
        return {"id": np.array(samples), "boxes": boxes}

    loader = source(list(range(6)), 6, collate_fn=collate_fn, **SKIP)
    assert real_values(loader) == [0, 2, 3, 4, 5]


@every_source
@pytest.mark.parametrize("lengths", [(3, 2), (3, 3, 3, 3, 3, 1, 2, 2)])
def test_data_of_several_forms_is_an_error_and_not_thinned_out(source, lengths):
    samples = [{"x": np.ones(length)} for length in lengths]
    with pytest.raises(SampleError, match="cannot be stacked"):
        list(source(samples, len(samples), **SKIP))


def test_a_sample_that_is_longer_than_its_listed_length_is_skipped():
    lengths = [8] * 16 + [16] * 16
    clips = [{"id": id, "x": np.zeros(length + (id == 3))} for id, length in enumerate(lengths)]
    loader = Loader(clips, batching=TokenBudget(lengths, 128), collate_fn=Pad(), **SKIP)
    assert sorted(real_values(loader)) == [id for id in range(32) if id != 3]
    assert loader.stats().skipped[3].startswith("Sample 3 has 9 tokens")


def test_a_sample_that_a_batch_transform_fails_on_is_skipped():
    def check(batch, _):
        assert (batch["id"] != 2).all()
        return batch

    loader = Loader({"id": np.arange(8)}, 4, batch_transform=check, **SKIP)
    assert real_values(loader) == [0, 1, 3, 4, 5, 6, 7]


def test_a_cell_of_a_column_and_a_sample_that_getitems_leaves_out_are_skipped():
    assert real_values(Loader({"id": [None, 1, 2, 3]}, 4, **SKIP)) == [1, 2, 3]

    class Filters(Calls):
        def __getitems__(self, ids):
            return [{"id": id} for id in ids if id != 1]

    assert real_values(Loader(Filters(4, None), 4, **SKIP)) == [0, 2, 3]


@every_source
def test_a_store_that_fails_in_a_transform_is_not_skipped(source):
    def transform(id, _):
        if id == 2:
            raise FileError("The store is out of reach.")
        return id

    with pytest.raises(FileError, match="out of reach"):
        list(source(list(range(8)), 4, transform=transform, **SKIP))


def broken_stream():
    return type("Broken", (), {"__iter__": lambda _: (1 / x for x in (1, 0))})()


def test_what_no_single_sample_is_to_blame_for_is_still_an_error():
    with pytest.raises(SampleError, match="cannot be stacked"):
        Loader([np.zeros(1), np.zeros(2)], 2, **SKIP).peek()
    with pytest.raises(SampleError, match="may have lost any number of samples"):
        Loader(Stream(broken_stream()), 2, **SKIP).peek()
    with pytest.raises(ConfigError, match="max_skipped"):
        Loader(range(4), 2, max_skipped=1.5)
