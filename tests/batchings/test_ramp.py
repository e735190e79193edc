"""A ramp of the global batch, against a model that walks through the updates one by one."""

import itertools
import random
import tracemalloc
from collections import UserList
from typing import NamedTuple

import numpy as np
import pytest

import evenfeed
from evenfeed import ConfigError, Loader, StateError
from evenfeed.handle import Handle
from tests.support import flat, on_ranks, run_script, take, through_json

# The ranks' masks are read only once a whole update has been taken.
pytestmark = pytest.mark.filterwarnings("ignore:A batch held filler")

RAMP = [(0, 4), (3, 8), (7, 12)]
UPDATES = 30


class Update(NamedTuple):
    epoch: int
    start: int
    stop: int
    size: int


def model(length, ramp, drops, epoch=0, offset=0, first=0):
    """Return the updates from the `first` on, by their numbers."""
    updates = {}
    for update in range(first, first + 3 * UPDATES + length):
        size = [size for start, size in ramp if start <= update][-1]
        if length - offset < (size if drops else 1):
            epoch += 1
            offset = 0
        updates[update] = Update(epoch, offset, min(offset + size, length), size)
        offset = updates[update].stop
    return updates


def random_ramp(rng, unit):
    firsts = [0, *sorted(rng.sample(range(1, 20), rng.randint(1, 4)))]
    return [(first, unit * rng.randint(1, 4)) for first in firsts]


def order_of(data, epoch, **options):
    loader = Loader(data, 1, **options)
    loader.set_epoch(epoch)
    return [int(step.ids[0]) for _, step in loader.steps()]


def take_update(passes, micro_batches):
    """Return the steps of all ranks, in row order."""
    return [step for each in passes for _, step in take(each, micro_batches)]


def real_ids(steps):
    return flat(step.ids[step.mask].tolist() for step in steps)


@pytest.mark.parametrize("seed", range(80))
def test_updates_are_the_models_through_resumes_on_other_ranks(seed):
    rng = random.Random(seed)
    unit = rng.choice([1, 6])
    ramp = random_ramp(rng, unit)
    length = rng.randint(4 * unit, 25 * unit)
    last_batch = rng.choice(["short", "pad", "drop"])
    expected = model(length, ramp, last_batch == "drop")
    order = Loader(range(length), length, shuffle=True, seed=seed).ids_at
    options = {"shuffle": True, "seed": seed, "last_batch": last_batch, "uneven": unit == 1}

    state = None
    for first, stop in itertools.pairwise([0, *sorted(rng.sample(range(UPDATES), 3)), UPDATES]):
        world_size, parts = rng.choice([(1, 1), (2, 1), (3, 2), (1, 3)])
        rows = rng.choice([None, unit // world_size]) if unit % world_size == 0 else None
        sizes = {"batch_size": rows} if rows else {"micro_batches": parts}
        parts_of = {
            number: each.size // (rows * world_size) if rows else parts
            for number, each in expected.items()
        }
        loaders = on_ranks(range(length), world_size, global_batch_size=ramp, **sizes, **options)
        for loader in loaders if state else []:
            loader.load_state_dict(state)
        passes = [loader.steps(None) for loader in loaders]
        for update in range(first, stop):
            epoch, start, end, size = expected[update]
            in_epoch = [number for number, each in expected.items() if each.epoch == epoch]
            batches = sum(parts_of[number] for number in in_epoch)
            first_index = sum(parts_of[number] for number in in_epoch if number < update)
            assert {len(loader) for loader in loaders} == {batches}
            steps = take_update(passes, parts_of[update])
            assert real_ids(steps) == order(epoch)[start:end].tolist()
            length_of_batch = -(-(size if last_batch == "pad" else end - start) // len(steps))
            for number, step in enumerate(steps):
                part = number % parts_of[update]
                index = first_index + part
                assert (step.epoch, step.index, step.update) == (epoch, index, update)
                assert (step.global_size, len(step.ids)) == (end - start, length_of_batch)
                assert step.is_last == (index + 1 == batches)
                assert step.ends_update == (part + 1 == parts_of[update])
                assert step.loss_scale == world_size
            assert sum(step.weights.sum() for step in steps) == pytest.approx(1)
        state = through_json(rng.choice(loaders).state_dict())

    loader = loaders[0]
    for update in rng.sample(range(UPDATES), 8):
        epoch, start, end, _ = expected[update]
        assert loader.ids_at(update).tolist() == order(epoch)[start:end].tolist()
        loader.seek(update)
        state = loader.state_dict()
        assert (state["epoch"], state["offset"], state["update"]) == (epoch, start, update)
        loader.set_epoch(epoch + 1)
        assert loader.state_dict()["update"] == sum(e.epoch <= epoch for e in expected.values())


@pytest.mark.parametrize("seed", range(100))
def test_a_state_needs_resize_only_if_the_earlier_updates_differ(seed):
    rng = random.Random(seed)
    length = rng.randint(4, 40)
    drops = rng.random() < 0.5
    old = random_ramp(rng, 1)[: rng.randint(1, 5)]
    new = random_ramp(rng, 1)[: rng.randint(1, 5)]
    saved = rng.randint(1, 20)
    if rng.random() < 0.5:
        kept = [stage for stage in old if stage[0] < saved]
        new = kept + [stage for stage in new if stage[0] >= saved]

    def build(ramp):
        return Loader(range(length), global_batch_size=ramp, last_batch=last_batch)

    last_batch = "drop" if drops else "short"
    before = build(old)
    before.seek(saved)
    state = through_json(before.state_dict())
    loader = build(new)
    old_updates = model(length, old, drops)
    new_updates = model(length, new, drops)
    if all(old_updates[update].size == new_updates[update].size for update in range(saved)):
        loader.load_state_dict(state)
    else:
        with pytest.raises(StateError, match=r"global_batch_size was .* resize=True"):
            loader.load_state_dict(state)
        loader.load_state_dict(state, resize=True)

    expected = model(length, new, drops, *old_updates[saved][:2], saved)
    steps = loader.steps(None)
    for update in range(saved, saved + UPDATES):
        again = build(new)
        again.load_state_dict(loader.state_dict())
        assert (again.index, len(again)) == (loader.index, len(loader))
        batches = len(loader)
        batch, step = next(steps)
        epoch, start, stop, _ = expected[update]
        assert (step.epoch, step.update) == (epoch, update)
        assert batch.tolist() == again.peek().tolist() == list(range(start, stop))
        assert step.is_last == (expected[update + 1].epoch > epoch) == (step.index + 1 == batches)


@pytest.mark.parametrize("seed", range(40))
def test_accumulation_keeps_whole_updates_after_a_resize(seed):
    rng = random.Random(seed)
    length = rng.randint(8, 60)
    ramp = random_ramp(rng, 2)
    before = Loader(range(length), rng.randint(1, 9))
    saved = rng.randint(1, 20)
    before.seek(saved)
    state = before.state_dict()
    loader = Loader(range(length), 2, global_batch_size=ramp)
    loader.load_state_dict(state, resize=True)

    expected = model(length, ramp, False, state["epoch"], state["offset"], saved)
    passes = [loader.steps(None)]
    for update in range(saved, saved + UPDATES):
        epoch, start, stop, size = expected[update]
        batches = len(loader)
        steps = take_update(passes, size // 2)
        assert real_ids(steps) == list(range(start, stop))
        assert {(step.epoch, step.update) for step in steps} == {(epoch, update)}
        assert [step.ends_update for step in steps] == [False] * (size // 2 - 1) + [True]
        assert (steps[-1].index + 1 == batches) == (expected[update + 1].epoch > epoch)


def test_a_loaded_position_outlives_a_change_of_ranks():
    loader = Loader(range(50), 2, global_batch_size=RAMP)
    loader.seek(4)
    Handle(loader).configure(rank=1, world_size=2)
    assert loader.peek().tolist() == [24, 25]


def test_a_state_from_the_first_stage_is_that_of_a_fixed_size():
    ramped, fixed = (Loader(range(50), global_batch_size=size) for size in (RAMP, 4))
    ramped.seek(3)
    fixed.seek(3)
    assert ramped.state_dict() == fixed.state_dict()
    ramped.seek(5)
    with pytest.raises(StateError, match=r"was \[\(0, 4\), \(3, 8\)\] and is now 4"):
        fixed.load_state_dict(ramped.state_dict())


def token_files(folder):
    for number in range(4):
        np.save(folder / f"{number}.npy", np.arange(60, dtype=np.uint16))
    return evenfeed.Tokens(str(folder / "*.npy"), 4, lanes=3, cache_dir=folder / "cache")


def packed(folder):
    documents = [{"input_ids": np.arange(1 + number % 7)} for number in range(100)]
    return evenfeed.Packed(documents, 8)


SOURCES = {
    "files": token_files,
    "packed": packed,
    "weighted": lambda folder: evenfeed.Weighted(range(50), np.arange(1, 51), 50),
    "mix": lambda folder: evenfeed.Mix([range(9), range(30)], [(0, [1, 3]), (60, [2, 1])], 50),
}


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("rows", [None, 1])
def test_a_source_keeps_the_order_that_it_has_under_a_fixed_size(kind, rows, tmp_path):
    data = SOURCES[kind](tmp_path)
    expected = model(len(data), RAMP, drops=False)
    orders = [order_of(data, epoch, shuffle=True) for epoch in range(expected[15].epoch + 1)]
    state = None
    for updates, world_size in [(range(5), 2), (range(5, 16), 4)]:
        loaders = on_ranks(data, world_size, batch_size=rows, global_batch_size=RAMP, shuffle=True)
        for loader in loaders if state else []:
            loader.load_state_dict(state)
        passes = [loader.steps(None) for loader in loaders]
        for update in updates:
            epoch, start, stop, size = expected[update]
            steps = take_update(passes, size // world_size if rows else 1)
            assert sorted(real_ids(steps)) == sorted(orders[epoch][start:stop])
        state = through_json(loaders[0].state_dict())


@pytest.mark.parametrize(
    "options", [{"num_workers": 2}, {"balance": range(30)}, {"on_error": "skip"}], ids=str
)
@pytest.mark.parametrize("rows", [None, 4])
def test_other_options_keep_the_updates(options, rows):
    def transform(id, context):
        if "on_error" in options and 4 <= id < 8:
            raise ValueError
        return id

    expected = model(30, RAMP, drops=False)
    bad = set(range(4, 8)) if "on_error" in options else set()
    with Loader(range(30), rows, global_batch_size=RAMP, transform=transform, **options) as loader:
        for update, parts in itertools.groupby(loader.steps(4), lambda pair: pair[1].update):
            _, start, stop, _ = expected[update]
            ids = flat(batch[step.mask] for batch, step in parts)
            assert sorted(ids) == sorted(set(range(start, stop)) - bad)


def test_the_ramp_goes_on_when_the_dataset_grows():
    data = list(range(8))
    loader = Loader(data, global_batch_size=RAMP)
    assert [len(batch) for batch in loader] == [4, 4]
    data.extend(range(8, 50))
    assert [len(batch) for batch in loader] == [4, 8, 8, 8, 8, 12, 2]


def test_a_length_is_that_of_the_coming_epoch_or_none():
    data = list(range(8))
    loader = Loader(data, global_batch_size=[(0, 2), (4, 8)])
    with pytest.raises(TypeError, match="ramp"):
        len(loader.steps(2))
    take(loader, 2)
    data.extend(range(8, 32))
    assert len(loader) == 4 == sum(1 for _ in loader)


def test_nothing_is_kept_for_each_step_or_epoch():
    ramp = [(0, 2), (2**38, 4), (2**60, 8)]
    tracemalloc.start()
    loader = Loader(range(2**40), global_batch_size=ramp)
    assert len(loader) == 2**38 + 2**37
    assert len(Loader(range(2**40), 2, global_batch_size=ramp)) == 2**39
    loader.seek(2**38 + 1)
    assert loader.peek().tolist() == list(range(2**39 + 4, 2**39 + 8))
    loader.seek(2**60)
    loader.load_state_dict(loader.state_dict())
    assert len(loader.peek()) == 8
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5_000_000


def test_what_the_ranks_compare_has_the_whole_ramp():
    sizes = [12, RAMP, [(0, 4), (3, 8), (8, 12)], [(0, 8), (3, 4), (7, 12)]]
    feeds = [Handle(Loader(range(50), global_batch_size=size)).current.feed for size in sizes]
    assert len({feed.identity["global_batch_size"] for feed in feeds}) == len(sizes)


@pytest.mark.parametrize(
    "ramp",
    [
        [],
        [4, 8],
        [(1, 4)],
        [(0, 4), (0, 8)],
        [(0, 4), (5, 8), (3, 2)],
        [(0, 0)],
        [(0, 4), (1.5, 8)],
    ],
    ids=str,
)
def test_a_malformed_ramp_is_refused(ramp):
    with pytest.raises(ConfigError, match="global_batch_size"):
        Loader(range(50), global_batch_size=ramp)


@pytest.mark.parametrize("ramp", [through_json(RAMP), UserList(map(UserList, RAMP))])
def test_a_ramp_may_come_from_a_file(ramp):
    loader = Loader(range(30), global_batch_size=ramp)
    assert [len(batch) for batch in loader] == [4, 4, 4, 8, 8, 2]


def test_batch_size_goes_with_a_list_of_one_stage():
    loader = Loader(range(8), 2, global_batch_size=[(0, 4)])
    assert [step.update for _, step in loader.steps()] == [0, 0, 1, 1]


def test_every_stage_is_checked_at_the_start():
    with pytest.raises(ConfigError, match="update 9, global_batch_size=6 does not divide among 4"):
        Loader(range(50), global_batch_size=[(0, 4), (9, 6)], rank=0, world_size=4)
    with pytest.raises(ConfigError, match=r"has \[4, 12\], .* a multiple of 8"):
        Loader(range(50), 4, global_batch_size=RAMP, rank=0, world_size=2)
    with pytest.raises(ConfigError, match="decide micro_batches"):
        Loader(range(50), 2, global_batch_size=RAMP, micro_batches=2)
    with pytest.raises(ConfigError, match="Pass exactly one"):
        Loader(range(50), global_batch_size=RAMP, batching=evenfeed.Schedule({1: 4}))
    with pytest.raises(ConfigError, match="a step takes 12"):
        Loader(range(10), global_batch_size=RAMP, last_batch="drop")


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (evenfeed.Stream(range(50)), "Stream"),
        (evenfeed.Presplit(range(50)), "Presplit"),
        (evenfeed.Partitioned(lambda groups: range(50), [25, 25]), "Partitioned"),
    ],
)
def test_data_that_cannot_follow_a_ramp_is_refused(data, name):
    with pytest.raises(ConfigError, match=f"ramp .* {name}"):
        len(Loader(data, global_batch_size=RAMP))


def test_pytorchs_loader():
    from torch.utils.data import DistributedSampler

    from evenfeed.torch import DataLoader

    data = range(30)
    loader = DataLoader(data, global_batch_size=RAMP)
    assert [[len(batch) for batch in loader] for _ in range(2)] == [[4, 4, 4, 8, 8, 2], [8, 12, 10]]
    loader = DataLoader(data, 4, global_batch_size=RAMP)
    assert loader.batch_size == 4
    assert [step.update for _, step in loader.steps()] == [0, 1, 2, 3, 3, 4, 4, 5, 5]
    sampler = DistributedSampler(data, 2, 1, shuffle=False)
    batches = [
        batch.tolist() for batch in DataLoader(data, sampler=sampler, global_batch_size=RAMP)
    ]
    assert flat(batches) == list(sampler)
    assert list(map(len, batches)) == [2, 2, 2, 4, 4, 1]
    with pytest.raises(ConfigError, match=r"ramp .* sampler"):
        DataLoader(data, sampler=[3, 1, 2], global_batch_size=RAMP)
    with pytest.raises(ConfigError, match=r"ramp .* batch_sampler"):
        list(DataLoader(data, global_batch_size=RAMP, drop_last=True).sampler)


@pytest.mark.slow
def test_jaxs_loader(tmp_path):
    pytest.importorskip("jax")
    source = """
        import jax, pytest
        from evenfeed import ConfigError
        from evenfeed.jax import DataLoader

        jax.config.update("jax_num_cpu_devices", 4)
        loader = DataLoader(range(30), global_batch_size=[(0, 4), (3, 8), (7, 12)])
        steps = [(batch, step.mask) for batch, step in loader.steps(2)]
        assert [len(batch) for batch, _ in steps] == [4, 4, 4, 8, 8, 8, 8, 12, 12]
        assert [id for batch, mask in steps for id in batch[mask].tolist()] == [*range(30)] * 2

        traces = []

        @jax.jit
        def ends_update(step):
            traces.append(step)
            return step.ends_update

        loader = DataLoader(range(24), 4, global_batch_size=[(0, 4), (1, 8), (2, 12)])
        assert [int(ends_update(step)) for _, step in loader.steps()] == [1, 0, 1, 0, 0, 1]
        assert len(traces) == 1
        with pytest.raises(ConfigError, match="global_batch_size=6 does not divide among 4 dev"):
            DataLoader(range(30), global_batch_size=[(0, 4), (3, 6)])
    """
    run_script(tmp_path, source)
