"""Promises 1 to 4, as properties of any dataset size, batch size and world size."""

import json

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from evenfeed import Loader
from tests.support import Calls, Logged, flat, on_ranks, through_json, updates

lengths = st.integers(1, 150)
splits = st.tuples(st.integers(1, 5), st.integers(1, 3))
options = st.fixed_dictionaries(
    {
        "global_batch_size": st.integers(1, 40),
        "shuffle": st.booleans(),
        "seed": st.integers(-(2**63), 2**64),
        "last_batch": st.sampled_from(["short", "pad", "drop"]),
    }
)


def build(dataset, split, options, **more):
    assume(options["last_batch"] != "drop" or len(dataset) >= options["global_batch_size"])
    world_size, micro_batches = split
    return on_ranks(
        dataset, world_size, micro_batches=micro_batches, uneven=True, **options, **more
    )


@given(lengths, splits, options)
def test_every_sample_comes_once_an_epoch(length, split, options):
    loaders = build(range(length), split, options)
    dropped = length % options["global_batch_size"] if options["last_batch"] == "drop" else 0
    for _ in range(2):
        seen = flat(updates(loaders))
        assert len(seen) == len(set(seen)) == length - dropped
        if not options["shuffle"]:
            assert seen == list(range(length - dropped))


@given(lengths, splits, options)
def test_ranks_are_in_step_and_weights_sum_to_one(length, split, options):
    loaders = build(range(length), split, options)
    size, blocks = options["global_batch_size"], split[0] * split[1]
    for epoch in range(2):
        passes = [[(b, s, s.mask) for b, s in loader.steps()] for loader in loaders]
        assert {len(batches) for batches in passes} == {len(loader) for loader in loaders}
        for first in range(0, len(passes[0]), split[1]):
            update = flat(batches[first : first + split[1]] for batches in passes)
            step = update[0][1]
            shape = size if options["last_batch"] == "pad" else step.global_size
            assert {len(batch) for batch, _, _ in update} == {-(-shape // blocks)}
            assert all(np.array_equal(batch, step.ids) for batch, step, _ in update)
            assert sum(step.weights.sum() for _, step, _ in update) == pytest.approx(1)
            mask = flat(mask.tolist() for _, _, mask in update)
            assert mask == [row < step.global_size for row in range(len(mask))]
            assert step.epoch == epoch


def augment(sample, context):
    return np.array([*sample, context.rng.random()])


def add_column(batch, step):
    return np.hstack([batch, step.random(1, key="noise")])


def noisy(length):
    return Calls(length, lambda id: [id, np.random.rand()])


@settings(max_examples=40)
@given(st.integers(1, 60), splits, options, st.sampled_from([0, 0, 0, 1, 2]))
def test_steps_are_the_same_on_any_hardware(length, split, options, num_workers):
    recipe = {"transform": augment, "batch_transform": add_column}
    alone = updates(build(noisy(length), (1, 1), options, **recipe), epochs=2)
    spread = build(noisy(length), split, options, num_workers=num_workers, **recipe)
    assert updates(spread, epochs=2) == alone


@given(lengths, splits, splits, options, st.data())
def test_a_state_resumes_on_any_world_size(length, before, after, options, data):
    whole = updates(build(range(length), (1, 1), options), epochs=2)
    done = data.draw(st.integers(0, len(whole) - 1))
    first = build(range(length), before, options)
    updates(first, done, epochs=None)

    state = first[0].state_dict()
    assert all(loader.state_dict() == state for loader in first)
    assert {type(value) for value in state.values()} <= {bool, int, str}
    assert len(json.dumps(state)) < 1000

    dataset = Logged(length)
    second = build(dataset, after, options)
    assert state.keys() == second[0].state_dict().keys()
    for loader in second:
        loader.load_state_dict(through_json(state))
    assert updates(second, epochs=2 - second[0].epoch) == whole[done:]
    unseen = flat(whole[done:])
    assert set(dataset.reads) == set(unseen)


@given(lengths, st.lists(st.tuples(st.integers(1, 40), splits), min_size=2, max_size=4), st.data())
def test_resizing_leaves_each_sample_seen_once(length, stages, data):
    seen, state, done = [], None, 0
    for size, split in stages:
        options = {"global_batch_size": size, "shuffle": True, "last_batch": "short"}
        loaders = build(range(length), split, options)
        for loader in loaders if state else ():
            loader.load_state_dict(through_json(state), resize=True)
        taken = updates(loaders, data.draw(st.integers(0, 12)), epochs=None)
        assert taken == [loaders[0].ids_at(done + i).tolist() for i in range(len(taken))]
        seen, done, state = seen + flat(taken), done + len(taken), loaders[0].state_dict()
    order = Loader(range(length), length, shuffle=True)
    assert (
        seen == flat(order.ids_at(e).tolist() for e in range(len(seen) // length + 1))[: len(seen)]
    )
