"""Promises 1 to 4 under each variable batching, as properties."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenfeed import Buckets, Schedule, TokenBudget
from tests.support import Calls, Logged, flat, on_ranks, through_json, updates, with_masks

SIZES = st.dictionaries(st.sampled_from([16, 64, "wide", (2, 3)]), st.integers(1, 20), min_size=1)
splits = st.tuples(st.integers(1, 3), st.integers(1, 2))


@st.composite
def cases(draw):
    length, sizes = draw(st.integers(1, 120)), draw(SIZES)
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    keys = [list(sizes)[i] for i in rng.integers(len(sizes), size=length)]
    batchings = [
        Schedule(sizes, rng.random(len(sizes))),
        Buckets(keys, sizes),
        TokenBudget(rng.integers(60, size=length), 800, num_buckets=4, rows_multiple_of=12),
    ]
    return length, {
        "batching": draw(st.sampled_from(batchings)),
        "shuffle": draw(st.booleans()),
        "seed": draw(st.integers(0, 5)),
        "last_batch": draw(st.sampled_from(["short", "pad"])),
        "uneven": True,
    }


def build(dataset, split, options, **more):
    return on_ranks(dataset, split[0], micro_batches=split[1], **options, **more)


@given(cases(), splits)
def test_every_sample_comes_once_with_ranks_in_step(case, split):
    length, options = case
    loaders = build(range(length), split, options)
    for _ in range(2):
        passes = [with_masks(loader) for loader in loaders]
        seen = [batch[step.mask].tolist() for batch, step in flat(passes)]
        assert sorted(flat(seen)) == list(range(length))
        assert {len(batches) for batches in passes} == {len(loaders[0])}
        for first in range(0, len(passes[0]), split[1]):
            update = flat(batches[first : first + split[1]] for batches in passes)
            assert len({(len(batch), step.spec) for batch, step in update}) == 1
            assert sum(step.weights.sum() for _, step in update) == pytest.approx(1)
            real = flat(batch[step.mask].tolist() for batch, step in update)
            assert real == loaders[0].ids_at(update[0][1].update).tolist()
            assert set(flat(batch.tolist() for batch, _ in update)) == set(real)


def augment(sample, context):
    return np.array([*sample, context.rng.random(), len(repr(context.spec))])


@settings(max_examples=30)
@given(cases(), splits, st.sampled_from([0, 0, 2]))
def test_steps_are_the_same_on_any_hardware(case, split, num_workers):
    length, options = case
    dataset = Calls(length, lambda id: [id, np.random.rand()])
    alone = updates(build(dataset, (1, 1), options, transform=augment), epochs=2)
    spread = build(dataset, split, options, transform=augment, num_workers=num_workers)
    assert updates(spread, epochs=2) == alone


@settings(max_examples=60)
@given(cases(), splits, splits, st.data())
def test_a_state_resumes_on_any_world_size(case, before, after, data):
    length, options = case
    whole = updates(build(range(length), (1, 1), options), epochs=2)
    done = data.draw(st.integers(0, len(whole) - 1))
    first = build(range(length), before, options)
    updates(first, done, epochs=None)
    state = first[0].state_dict()
    assert all(loader.state_dict() == state for loader in first)
    assert len(json.dumps(state)) < 1000

    dataset = Logged(length)
    second = build(dataset, after, options)
    for loader in second:
        loader.load_state_dict(through_json(state))
    assert updates(second, epochs=2 - second[0].epoch) == whole[done:]
    assert set(dataset.reads) == set(flat(whole[done:]))
