"""A mixture's shares, against counts that are kept here from the samples that come."""

import itertools

import numpy as np
import pytest

from evenfeed import Loader, Mix
from tests.support import take, through_json

# The manual states these: for any stretch with one set of weights, and since the start of training.
STRETCH_BOUND = 3.36
RUN_BOUND = 3
SOURCE_LENGTH = 10**5


def numbered(count):
    return {n: range(n * SOURCE_LENGTH, (n + 1) * SOURCE_LENGTH) for n in range(count)}


def random_weights(rng, count):
    kinds = [
        rng.random(count),
        np.exp(rng.normal(0, 4, count)),
        np.r_[count * rng.random(), np.ones(count - 1)],
        # These make the deepest tree.
        rng.permutation(1.618 ** -np.arange(count)),
    ]
    weights = kinds[rng.integers(len(kinds))]
    if rng.random() < 0.3:
        weights = weights * (rng.random(count) < rng.random())
    weights[0] += not weights.any()
    return weights / weights.sum()


def random_stages(rng, count, first, stop):
    longest = rng.choice([3, 40, 2000])
    starts = first + np.cumsum(np.r_[0, rng.integers(1, longest, 60)])
    return [(int(start), random_weights(rng, count)) for start in starts[starts < stop]]


@pytest.mark.parametrize("seed", range(40))
def test_every_stretch_has_its_shares_through_any_stages_and_resumes(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.choice([2, 3, 7, 40, 300]))
    samples, due, cuts, state = [], [], [0], None
    for _ in range(rng.integers(1, 5)):
        steps = int(rng.integers(1, 20))
        done = len(samples)
        stages = random_stages(rng, count, done, done + 32 * steps)
        stages[0] = (0, stages[0][1])
        loader = Loader(Mix(numbered(count), stages, 32 * 15), 32)
        if state:
            loader.load_state_dict(through_json(state))
        samples += np.concatenate(take(loader.forever(), steps)).tolist()
        state = loader.state_dict()
        stops = [start for start, _ in stages[1:]] + [len(samples)]
        for (_, weights), stop in zip(stages, stops, strict=True):
            due += [weights] * (stop - cuts[-1])
            cuts.append(stop)

    sources, own_ids = np.divmod(samples, SOURCE_LENGTH)
    is_drawn = sources[:, None] == np.arange(count)
    assert own_ids.tolist() == (is_drawn.cumsum(0)[is_drawn] - 1).tolist()
    assert np.array(due)[is_drawn].all()

    errors = np.vstack([np.zeros(count), np.cumsum(is_drawn - np.array(due), 0)])
    assert np.abs(errors).max() < RUN_BOUND
    for start, stop in itertools.pairwise(cuts):
        assert np.ptp(errors[start : stop + 1], axis=0).max() < STRETCH_BOUND


def taking_turns(rng, count):
    both = [rng.permutation(1.618 ** -np.arange(count)), rng.random(count)]
    return both * 200


def fading(rng, count):
    first, last = rng.random(count), np.exp(rng.normal(0, 3, count))
    return list(np.linspace(first / first.sum(), last / last.sum(), 400))


def nearly_paused(rng, count):
    return list(np.where(rng.random((400, count)) < 0.3, 1, 1e-9))


@pytest.mark.parametrize("schedule", [taking_turns, fading, nearly_paused])
def test_errors_do_not_add_up_over_hundreds_of_short_stages(schedule):
    weights = np.array(schedule(np.random.default_rng(1), 200))
    stages = [(8 * number, own) for number, own in enumerate(weights)]
    length = 8 * len(stages)
    sources = Loader(Mix(numbered(200), stages, length), length).ids_at(0) // SOURCE_LENGTH
    due = np.repeat(weights / weights.sum(1, keepdims=True), 8, 0)
    assert np.abs(np.cumsum((sources[:, None] == np.arange(200)) - due, 0)).max() < RUN_BOUND


def test_many_small_sources_leave_a_large_one_its_half_of_every_batch():
    mix = Mix(numbered(101), [100] + [1] * 100, 10**6)
    loader = Loader(mix, 32, shuffle=True)
    assert {mix.source_of(loader.ids_at(update)).count(0) for update in range(50)} == {16}


def test_stages_that_are_too_short_for_one_of_its_samples_do_not_starve_a_source():
    stages = [(20 * n, [0.59, 0.4, 0.01] if n % 2 else [0.4, 0.59, 0.01]) for n in range(200)]
    mix = Mix(numbered(3), stages, 4000)
    assert mix.source_of(Loader(mix, 4000).ids_at(0)).count(2) == 40


def test_weights_that_change_at_every_resume_do_not_starve_a_source():
    state, rare = None, 0
    for run in range(50):
        mix = Mix(numbered(3), [0.59, 0.4, 0.01] if run % 2 else [0.4, 0.59, 0.01], 4000)
        loader = Loader(mix, 20)
        if state:
            loader.load_state_dict(through_json(state))
        [(_, step)] = take(loader.steps(), 1)
        rare += mix.source_of(step.ids).count(2)
        state = loader.state_dict()
    assert rare == 10
