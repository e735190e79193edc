"""Buckets that fill from an order of its own: files, mixtures and draws."""

import itertools
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evenfeed
from evenfeed import Buckets, ConfigError, Loader, Mix, StateError, TokenBudget, Weighted
from evenfeed.plan import filling, mixture
from tests.support import flat, on_ranks, through_json

# The key 2 is so rare that its samples wait for several stretches.
KEYS = np.random.default_rng(0).choice(3, 300, p=[0.6, 0.37, 0.03])
SIZES = {0: 8, 1: 4, 2: 6}


@pytest.fixture
def short_stretches(monkeypatch):
    monkeypatch.setattr(filling, "STRETCH", 64)


def parquet(folder, name, group=10, lanes=4, **columns):
    pq.write_table(pa.table(columns), folder / f"{name}.parquet", row_group_size=group)
    return evenfeed.Parquet(folder / f"{name}.parquet", lanes=lanes, cache_dir=folder / "cache")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filling")
    return {"a": parquet(folder, "a", key=KEYS[:200]), "b": parquet(folder, "b", key=KEYS[200:])}


def bucketed(data, keys=KEYS, **options):
    options = {"shuffle": True, "seed": 0, "collate_fn": len, **options}
    return Loader(data, batching=Buckets(keys, SIZES), **options)


def take(loader, count=None, epochs=1):
    steps = itertools.islice(loader.steps(epochs), count)
    return [step.ids[step.mask].tolist() for _, step in steps]


def planned(data, count):
    """The first ids of an order."""
    return Loader(data, count, shuffle=True, seed=0).ids_at(0).tolist()


@pytest.mark.usefixtures("short_stretches")
def test_a_step_comes_when_its_bucket_is_full():
    data = Weighted(range(300), np.arange(300), 500)
    expected = []
    waiting = {key: [] for key in dict.fromkeys(KEYS)}
    for id in planned(data, 500):
        waiting[KEYS[id]].append(id)
        if len(waiting[KEYS[id]]) == SIZES[KEYS[id]]:
            expected.append(waiting[KEYS[id]])
            waiting[KEYS[id]] = []
    assert take(bucketed(data, last_batch="drop")) == expected
    assert take(bucketed(data)) == expected + [ids for ids in waiting.values() if ids]


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.parametrize("kind", ["files", "Mix", "Weighted"])
def test_every_update_is_sought_and_resumed_across_stretches_and_epochs(files, kind):
    data, keys = {
        "files": (files["a"], KEYS[:200]),
        "Mix": (Mix(files, [(0, [1, 3]), (100, [3, 1])], 230), "key"),
        "Weighted": (Weighted(files["a"], np.arange(200), 230), "key"),
    }[kind]
    loader = bucketed(data, keys)
    whole = []
    states = []
    for _ in range(3):
        length = len(loader)
        steps = []
        for _, step in loader.steps():
            assert (len(loader), step.update) == (length, len(whole))
            whole.append(step.ids.tolist())
            states.append(through_json(loader.state_dict()))
            steps.append(step.is_last)
        assert steps == [False] * (length - 1) + [True]
    for done in range(1, len(whole) - 2, 7):
        resumed = bucketed(data, keys)
        resumed.load_state_dict(states[done - 1])
        assert take(resumed, 2, None) == whole[done : done + 2]
        assert resumed.state_dict() == states[done + 1]
        assert resumed.ids_at(done // 2).tolist() == whole[done // 2]
        sought = bucketed(data, keys)
        sought.seek(done)
        assert sought.state_dict() == states[done - 1]


@settings(max_examples=12)
@given(
    runs=st.lists(st.tuples(st.sampled_from([0, 1, 1, 5]), st.integers(0, 45)), max_size=4),
    has_lanes=st.booleans(),
    stretch=st.sampled_from([64, filling.STRETCH]),
)
def test_new_weights_repeat_and_skip_nothing(files, runs, has_lanes, stretch):
    sources = files if has_lanes else {"a": range(200), "b": range(100)}
    seen = []
    state = None

    def resumed(weight):
        loader = bucketed(Mix(sources, [weight, 1], 400))
        if state is not None:
            loader.load_state_dict(through_json(state))
        return loader

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(filling, "STRETCH", stretch)
        for weight, count in [*runs, (2, None)]:
            loader = resumed(weight)
            length = len(loader)
            seen += flat(take(loader, count, None if count is not None else 1))
            state = loader.state_dict()
            # With the same weights, a second resume has the steps that this loader goes on to.
            coming = [loader.ids_at(state["update"] + more).tolist() for more in range(12)]
            assert take(resumed(weight), 12, None) == coming
        assert (loader.step.index, len(seen) % 400) == (length - 1, 0)

    for name, own in (("a", range(200)), ("b", range(200, 300))):
        times = Counter(seen)
        assert max(times[id] for id in own) - min(times[id] for id in own) <= 1, name


@pytest.mark.parametrize("has_lanes", [False, True])
def test_new_weights_begin_at_once(files, has_lanes):
    sources = files if has_lanes else {"a": range(200), "b": range(100)}
    before, after = (bucketed(Mix(sources, weights, 4000)) for weights in ([1, 1], [1, 0]))
    done = take(before, 100)
    assert np.mean(np.array(flat(done)) < 200) == pytest.approx(0.5, abs=0.05)
    after.load_state_dict(before.state_dict())
    assert np.mean(np.array(flat(take(after, 100))) < 200) > 0.85
    if has_lanes:
        with pytest.raises(ConfigError, match="before the mixture's weights last changed"):
            after.seek(99)
    after.set_epoch(1)
    after.set_epoch(0)
    assert len(flat(take(after))) == 4000


@pytest.mark.slow
def test_an_epoch_that_fills_no_bucket_is_passed_over():
    draws = Weighted(range(300), np.ones(300), 10)
    with bucketed(draws, last_batch="drop", num_workers=1, persistent_workers=True) as loader:
        steps = [step for _, step in loader.steps(12)]
    assert [step.update for step in steps] == list(range(len(steps)))
    assert 1 < len({step.epoch for step in steps}) < 12


def test_what_would_lose_waiting_samples_is_refused():
    loader = bucketed(Mix({"a": range(200), "b": range(100)}, [1, 1], 400))
    take(loader, 5)
    longer = bucketed(Mix({"a": range(200), "b": range(100)}, [1, 1], 500))
    with pytest.raises(StateError, match="Finish the epoch with that many"):
        longer.load_state_dict(loader.state_dict(), resize=True)
    renamed = bucketed(Mix({"a": range(200), "c": range(100)}, [1, 1], 400))
    with pytest.raises(StateError, match="weight 0 to pause"):
        renamed.load_state_dict(loader.state_dict())

    plain = bucketed(range(300))
    take(plain, 5)
    with pytest.raises(StateError, match="middle of an epoch"):
        bucketed(range(300), last_batch="drop").load_state_dict(plain.state_dict(), resize=True)


def test_a_huge_mixture_is_planned_and_resumed_a_stretch_at_a_time(monkeypatch):
    monkeypatch.setattr(filling, "STRETCH", 1000)
    drawn = []
    find = mixture.MixOrder.ids
    monkeypatch.setattr(
        mixture.MixOrder, "ids", lambda *given: drawn.append(len(given[2])) or find(*given)
    )
    mix = Mix([range(200), range(100)], [1, 1], 10**12)
    loader = bucketed(mix)
    rounds = [10**12 / 2 / 200] * 200 + [10**12 / 2 / 100] * 100
    counts = np.bincount(KEYS, rounds)
    assert len(loader) == sum(np.ceil(counts / list(SIZES.values())))
    loader.peek()
    assert sum(drawn) < 5000
    loader.seek(10_000)
    state = loader.state_dict()
    drawn.clear()
    resumed = bucketed(mix)
    resumed.load_state_dict(state)
    assert take(resumed, 1) == [loader.ids_at(10_000).tolist()]
    assert sum(drawn) < 10_000


def test_four_ranks_read_about_their_share_of_files_and_of_a_mixture(tmp_path):
    rng = np.random.default_rng(0)
    sources = {
        name: parquet(tmp_path, name, 100, 32, seconds=rng.uniform(1, longest, 8000))
        for name, longest in (("en", 20), ("sw", 10))
    }
    budget = TokenBudget("seconds", 640, num_buckets=6)
    for data, blocks in ((sources["en"], 80), (Mix(sources, [1, 1], 16_000), 160)):
        loaders = on_ranks(data, 4, batching=budget, shuffle=True, collate_fn=len)
        read = sum(len(set(np.array(flat(take(loader))) // 100)) for loader in loaders)
        assert read <= 1.25 * blocks


@pytest.mark.parametrize(("cache_bytes", "warnings"), [(100_000, 1), (1_500_000, 0)])
def test_a_cache_too_small_for_the_waiting_samples_warns(tmp_path, caplog, cache_bytes, warnings):
    seconds = np.random.default_rng(0).uniform(1, 20, 1500)
    table = pa.table({"seconds": seconds, "audio": [bytes(1000)] * 1500})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=50)
    cache = {"cache_dir": tmp_path / "cache", "cache_bytes": cache_bytes}
    data = evenfeed.Parquet(tmp_path / "a.parquet", lanes=1, **cache)
    budget = TokenBudget("seconds", 160, num_buckets=48)
    loader = Loader(data, batching=budget, shuffle=True, seed=0, collate_fn=len)
    # No epoch fits either cache, so each fetches some blocks once more.
    assert len(flat(take(loader, epochs=2))) == 3000
    assert caplog.text.count("again and again") == warnings


def test_a_rank_opens_about_its_share_of_a_partitioned_and_has_little_filler():
    keys = np.random.default_rng(0).integers(2, size=4000)
    opened = 0
    for rank in range(4):
        data = evenfeed.Partitioned(lambda groups: range(40 * len(groups)), [40] * 100)
        loader = bucketed(data, keys, rank=rank, world_size=4, uneven=True)
        assert len(flat(take(loader))) == pytest.approx(1000, abs=3)
        assert len(loader) == sum(-(-np.bincount(keys) // [8, 4]))
        opened += len(data.groups)
    assert opened <= 115


def test_weights_hold_over_a_partitioned():
    data = evenfeed.Partitioned(lambda groups: range(30 * len(groups)), [30] * 10)
    weights = 1 + KEYS + 3 * (np.arange(300) % 2)
    ids = np.array(flat(take(bucketed(Weighted(data, weights, 6000)))))
    classes = KEYS * 2 + np.arange(300) % 2
    expected = np.bincount(classes, weights) / weights.sum()
    assert np.bincount(classes[ids]) / 6000 == pytest.approx(expected, abs=0.015)


def test_packed_rows_keep_their_documents_so_that_their_keys_hold(tmp_path):
    documents = parquet(tmp_path, "documents", input_ids=[[id] * 4 for id in range(80)])
    rows = evenfeed.Packed(documents, 8)
    for data in (rows, Mix([rows], [1], 40)):
        for batch, step in bucketed(data, KEYS[:40], collate_fn=list).steps(2):
            expected = [rows[id]["input_ids"].tolist() for id in step.ids]
            assert [row["input_ids"].tolist() for row in batch] == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", [{}, {"length_multiple_of": 0.02}, {"length_multiple_of": 2}])
def test_seconds_fill_a_budget_of_seconds(dtype, options):
    seconds = np.random.default_rng(0).uniform(0, 15, 500).round(2).astype(dtype)
    loader = Loader(seconds, batching=TokenBudget(seconds, 250.5, num_buckets=5, **options))
    specs = set()
    for batch, step in loader.steps():
        specs.add(step.spec)
        assert batch.max() <= step.spec + 1e-5
        assert len(batch) * step.spec <= 250.5
        assert step.global_tokens == pytest.approx(batch.sum())
    assert len(specs) == 5
    assert {type(spec) for spec in specs} == {float}
    if options:
        multiples = np.array(list(specs)) / options["length_multiple_of"]
        assert multiples == pytest.approx(multiples.round())
    else:
        assert specs <= set(seconds.tolist())


def test_floats_are_taken_as_they_are_written():
    assert len(Loader(range(8), batching=TokenBudget([0.1] * 8, 0.8))) == 1
    budget = TokenBudget([0.14] * 8, 1.12, length_multiple_of=0.02)
    assert [step.spec for _, step in Loader(range(8), batching=budget).steps()] == [0.14]
    with pytest.raises(ConfigError, match="global_max_tokens=245 or more, or rows_multiple_of=3"):
        TokenBudget([1.0, 30.6], 100)
    with pytest.raises(ConfigError, match=r"lengths\[1\] is nan"):
        TokenBudget([1.0, np.nan], 100)
