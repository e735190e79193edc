"""Promises 1 to 4, as properties of every source under every batching."""

import json
import random
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from evenfeed import Buckets, ConfigError, Loader, Schedule, TokenBudget
from evenfeed.sources.base import as_source
from tests.sources.kinds import KINDS, LEFT_OUT, Kind, Place, share_sizes
from tests.sources.stored import SCANS, id_in
from tests.support import flat, on_ranks, through_json, updates, with_masks

BATCHINGS = {
    "fixed": lambda length, sizes, rng: None,
    "Schedule": lambda length, sizes, rng: Schedule(sizes, rng.random(len(sizes))),
    "buckets": lambda length, sizes, rng: KEYED[rng.integers(len(KEYED))](length, sizes, rng),
}
KEYED = [
    lambda length, sizes, rng: Buckets(
        [list(sizes)[i] for i in rng.integers(len(sizes), size=length)], sizes
    ),
    lambda length, sizes, rng: TokenBudget(
        rng.integers(60, size=length), 800, num_buckets=4, rows_multiple_of=12
    ),
    lambda length, sizes, rng: TokenBudget(
        rng.random(length) * 6, 80.5, num_buckets=4, rows_multiple_of=12
    ),
]
WITH_BUCKETS = [source for source in KINDS if not KINDS[source].shares]
PAIRS = [(source, batching) for source in KINDS for batching in ("fixed", "Schedule")]
PAIRS += [(source, "buckets") for source in WITH_BUCKETS]


def for_every_pair(examples):
    """Sources that are alike share the code for buckets, so each has fewer examples of those."""

    def decorate(test):
        @pytest.mark.parametrize(("source", "batching"), PAIRS)
        def run(source, batching):
            is_shared = batching == "buckets" and source not in ("plain", "Partitioned", "Mix")

            @settings(max_examples=examples // 5 if is_shared else examples)
            @given(data=st.data())
            def check(data):
                test(source, batching, data)

            check()

        return run

    return decorate


splits = st.tuples(st.integers(1, 5), st.integers(1, 3))
sizes_by_spec = st.dictionaries(
    st.sampled_from([16, 64, "wide", (2, 3)]), st.integers(1, 40), min_size=1
)


def splits_for(batching):
    """A TokenBudget refuses ranks that do not divide its rows_multiple_of."""
    return splits.filter(lambda split: batching != "buckets" or 12 % np.prod(split) == 0)


class Case(NamedTuple):
    kind: Kind
    length: int
    split: tuple[int, int]
    options: dict

    def build(self, split=None, sample=int, **more):
        """A loader for each rank. A source in shares has only the one split."""
        world_size, micro_batches = self.split if split is None or self.kind.shares else split
        options = {"world_size": world_size, "micro_batches": micro_batches, "uneven": True}
        places = [Place(self.length, sample, rank, world_size) for rank in range(world_size)]
        return [
            Loader(self.kind.build(place), rank=place.rank, **options, **self.options, **more)
            for place in places
        ]

    @property
    def kept(self):
        """The samples in an epoch, but for those that are dropped."""
        if self.options["last_batch"] != "drop":
            return self.length
        usable = self.length
        if self.kind.shares:
            world_size = self.split[0]
            usable = world_size * min(share_sizes(Place(self.length, int, 0, world_size)))
        return usable - usable % self.options["global_batch_size"]


@st.composite
def cases(draw, source, batching, longest=150):
    kind = KINDS[source]
    split = draw(splits_for(batching))
    length = draw(st.integers(split[0] if kind.shares else 1, longest))
    sizes = draw(sizes_by_spec)
    if kind.shares:
        sizes = {spec: (1 + size % 5) * split[0] * split[1] for spec, size in sizes.items()}
    ids = length if kind.shares else as_source(kind.build(Place(length, int, 0, 1))).count_ids()
    made = BATCHINGS[batching](ids, sizes, np.random.default_rng(draw(st.integers(0, 99))))
    options = {
        "batching": made,
        "global_batch_size": None if made else max(sizes.values()),
        "shuffle": draw(st.booleans()),
        "seed": draw(st.integers(-(2**63), 2**64)),
        "last_batch": draw(st.sampled_from(["short", "pad"] if made else ["short", "pad", "drop"])),
    }
    case = Case(kind, length, split, options)
    assume(case.kept)
    return case


@for_every_pair(30)
def test_every_sample_comes_once_an_epoch(source, batching, data):
    case = data.draw(cases(source, batching))
    loaders = case.build()
    epochs = [updates(loaders), updates(loaders)]
    for seen in map(flat, epochs):
        assert len(seen) == case.kept
        assert LEFT_OUT not in seen
        assert case.kind.repeats or len(set(seen)) == len(seen)
        assert case.kind.draws or set(seen) <= set(range(case.length))
        if (source, batching, case.options["shuffle"]) == ("plain", "fixed", False):
            assert seen == list(range(case.kept))
    # A rank does not know the draws from another's share.
    if not (case.kind.shares and case.kind.draws):
        steps = flat(epochs)
        assert steps == [loaders[-1].ids_at(update).tolist() for update in range(len(steps))]


@for_every_pair(30)
def test_ranks_are_in_step_and_weights_sum_to_one(source, batching, data):
    case = data.draw(cases(source, batching))
    loaders = case.build()
    world_size, micro_batches = case.split
    for epoch in range(2):
        [promised] = {len(loader) for loader in loaders}
        passes = [with_masks(loader) for loader in loaders]
        assert {len(batches) for batches in passes} == {promised}
        for first in range(0, len(passes[0]), micro_batches):
            update = flat(batches[first : first + micro_batches] for batches in passes)
            [(rows, _, size)] = {(len(b), step.spec, step.global_size) for b, step in update}
            assert {step.epoch for _, step in update} == {epoch}
            assert all(np.array_equal(batch, step.ids) for batch, step in update)
            assert sum(step.weights.sum() for _, step in update) == pytest.approx(1)
            mask = flat(step.mask.tolist() for _, step in update)
            assert sum(mask) == size
            if batching == "fixed" and not case.kind.shares:
                is_padded = case.kind.lanes or case.options["last_batch"] == "pad"
                shape = case.options["global_batch_size"] if is_padded else size
                assert rows == -(-shape // (world_size * micro_batches))
            if not (case.kind.lanes or case.kind.shares):
                # Filler comes last, and repeats the step's own samples.
                assert mask == [row < size for row in range(len(mask))]
                ids = flat(batch.tolist() for batch, _ in update)
                assert set(ids) == set(ids[:size])


def noisy(id):
    return [id, np.random.rand(), random.random()]


def augment(sample, context):
    return np.array([*sample, context.rng.random(), len(repr(context.spec))])


def add_column(batch, step):
    return np.hstack([batch, step.random(1, key="noise")])


@for_every_pair(10)
def test_steps_are_the_same_on_any_hardware(source, batching, data):
    num_workers = data.draw(st.sampled_from([0, 0, 0, 1, 2]))
    case = data.draw(cases(source, batching, longest=60))
    recipe = {"sample": noisy, "transform": augment, "batch_transform": add_column}
    alone = updates(case.build((1, 1), **recipe), epochs=2)
    assert updates(case.build(num_workers=num_workers, **recipe), epochs=2) == alone
    # Even a sample that comes again gets new augmentation.
    assert len({tuple(row[1:]) for row in flat(alone)}) == 2 * case.kept


@for_every_pair(25)
def test_a_state_resumes_on_any_world_size(source, batching, data):
    case = data.draw(cases(source, batching))
    whole = updates(case.build((1, 1)), epochs=2)
    done = data.draw(st.integers(0, len(whole) - 1))
    first = case.build()
    updates(first, done, epochs=None)

    state = first[0].state_dict()
    assert all(loader.state_dict() == state for loader in first)
    assert {type(value) for value in state.values()} <= {bool, int, str}
    assert len(json.dumps(state)) < 1000

    reads = []
    handed_out = []
    second = case.build(
        data.draw(splits_for(batching)),
        sample=lambda id: reads.append(id) or id,
        batch_transform=lambda batch, step: handed_out.extend(step.ids.tolist()) or batch,
    )
    assert state.keys() == second[0].state_dict().keys()
    for loader in second:
        loader.load_state_dict(through_json(state))
    assert updates(second, epochs=2 - second[0].epoch) == whole[done:]
    if case.kind.by_chunk:
        assert set(reads) >= set(handed_out)
        return
    arrange = sorted if case.kind.by_source else list
    assert arrange(reads) == arrange(handed_out)


@pytest.mark.parametrize("source", WITH_BUCKETS)
@settings(max_examples=3)
@given(data=st.data())
def test_a_step_has_one_key_and_dropping_leaves_only_full_steps(source, data):
    case = data.draw(cases(source, "buckets"))
    ids = as_source(case.kind.build(Place(case.length, int, 0, 1))).count_ids()
    keys = np.random.default_rng(0).integers(2, size=ids)
    sizes = {0: 2, 1: 3}
    assume(case.length > 3)
    steps = {}
    for last in ("short", "drop"):
        options = case.options | {"batching": Buckets(keys, sizes), "last_batch": last}
        loaders = case._replace(options=options).build()
        count = len(loaders[0]) // case.split[1]
        steps[last] = [loaders[0].ids_at(update) for update in range(count)]
        assert updates(loaders) == [step.tolist() for step in steps[last]]
        assert all(len(set(keys[step])) == 1 for step in steps[last])
    full = [step for step in steps["short"] if len(step) == sizes[keys[step[0]]]]
    assert len(steps["short"]) - len(full) <= len(sizes)
    assert sorted(map(len, steps["drop"])) == sorted(map(len, full))


@pytest.mark.parametrize("source", [source for source in KINDS if source not in WITH_BUCKETS])
@pytest.mark.parametrize("batching", KEYED)
def test_a_pair_that_cannot_keep_the_promises_names_one_that_can(source, batching):
    made = batching(24, {"only": 4}, np.random.default_rng(0))
    for shuffle in (False, True):
        with pytest.raises(ConfigError, match="Use a Schedule or global_batch_size"):
            Case(KINDS[source], 24, (2, 1), {"batching": made, "shuffle": shuffle}).build()


@pytest.mark.parametrize("source", SCANS)
@settings(max_examples=12)
@given(data=st.data(), num_workers=st.sampled_from([0, 0, 0, 2]))
def test_a_scan_keeps_the_promises_without_end(source, data, num_workers):
    """Its lanes stand in for epochs: no sample comes again before the rest of its lane."""
    length = data.draw(st.integers(24, 90))
    lanes = data.draw(st.integers(1, 4))
    options = {
        "global_batch_size": data.draw(st.integers(1, 20)),
        "shuffle": data.draw(st.booleans()),
        "seed": data.draw(st.integers(-(2**63), 2**64)),
        "uneven": True,
        "transform": lambda sample, context: np.array([id_in(sample), context.id, random.random()]),
    }

    def build(split, **more):
        scan = SCANS[source](length, lanes)
        return on_ranks(scan, split[0], micro_batches=split[1], **options, **more)

    count = 4 * length // options["global_batch_size"] + 2
    whole = updates(build((1, 1)), count)
    by_lane = defaultdict(list)
    for sample, id, _ in sorted(flat(whole), key=lambda row: row[1]):
        by_lane[id // 2**40, id % 2**40 % lanes].append(sample)
    laps = [samples[: len(set(samples))] for samples in by_lane.values()]
    assert sorted(flat(laps)) == list(range(length))

    done = data.draw(st.integers(0, count - 1))
    first = build(data.draw(splits), num_workers=num_workers)
    assert updates(first, done) == whole[:done]
    second = build(data.draw(splits))
    for loader in second:
        loader.load_state_dict(through_json(first[0].state_dict()))
    assert updates(second, count - done) == whole[done:]


stages = st.lists(st.tuples(st.integers(1, 40), splits), min_size=2, max_size=4)


@given(st.integers(1, 150), stages, st.data())
def test_resizing_leaves_each_sample_seen_once(length, stages, data):
    seen, state, done = [], None, 0
    for size, split in stages:
        options = {"global_batch_size": size, "shuffle": True, "uneven": True}
        loaders = on_ranks(range(length), split[0], micro_batches=split[1], **options)
        for loader in loaders if state else ():
            loader.load_state_dict(through_json(state), resize=True)
        taken = updates(loaders, data.draw(st.integers(0, 12)), epochs=None)
        assert taken == [loaders[0].ids_at(done + i).tolist() for i in range(len(taken))]
        seen, done, state = seen + flat(taken), done + len(taken), loaders[0].state_dict()
    order = Loader(range(length), length, shuffle=True)
    assert (
        seen == flat(order.ids_at(e).tolist() for e in range(len(seen) // length + 1))[: len(seen)]
    )
