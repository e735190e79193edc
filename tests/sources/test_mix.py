from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenfeed import (
    ConfigError,
    Loader,
    Mix,
    Packed,
    Presplit,
    SampleError,
    Schedule,
    StateError,
    Stream,
    Weighted,
)
from tests.support import (
    Calls,
    Many,
    flat,
    lists,
    on_ranks,
    real_rows,
    take,
    through_json,
    updates,
)

# A sample's thousands tell its source.
SOURCES = {"a": range(7), "b": range(1000, 1031), "c": range(2000, 2100)}


def by_source(samples):
    return {name: [s for s in samples if s in source] for name, source in SOURCES.items()}


def alone(name, count):
    """The first samples that a source gives in any shuffled mixture."""
    mix = Mix({name: SOURCES[name]}, [1], max(count, 1))
    return Loader(mix, len(mix), shuffle=True).peek().tolist()[:count]


def mixed(weights, samples=200, size=10, **options):
    mix = Mix({name: SOURCES[name] for name in weights}, weights, samples)
    return Loader(mix, global_batch_size=size, shuffle=True, **options)


@given(st.lists(st.floats(1e-3, 1) | st.just(0), min_size=3, max_size=3).filter(any))
def test_every_prefix_has_its_shares(weights):
    mix = Mix(SOURCES, weights, 500)
    names = np.array(mix.source_of(Loader(mix, 500).ids_at(0)))
    for name, weight in zip(SOURCES, weights, strict=True):
        due = np.arange(1, 501) * weight / sum(weights)
        assert np.abs(np.cumsum(names == name) - due).max() < 1.5


def test_each_source_goes_through_its_own_epochs_across_those_of_the_mixture():
    seen = by_source(flat(updates([mixed({"a": 1, "b": 1, "c": 2}, 70)], epochs=6)))
    for name, samples in seen.items():
        length = len(SOURCES[name])
        epochs = [samples[start : start + length] for start in (0, length)]
        assert sorted(epochs[0]) == sorted(epochs[1]) == list(SOURCES[name])
        assert epochs[0] != epochs[1]


def test_a_far_place_is_found_at_once_with_the_right_counts():
    mix = Mix({"a": range(10**12), "b": range(10**12)}, [3, 1], 10**12)
    ids = Loader(mix, 4).ids_at(10**11)
    assert sorted(ids.tolist()) == [3 * 10**11, 3 * 10**11 + 1, 3 * 10**11 + 2, 10**12 + 10**11]


weights = st.dictionaries(st.sampled_from("abc"), st.integers(0, 9)).filter(
    lambda w: any(w.values())
)
runs = st.tuples(weights, st.integers(1, 4), st.integers(0, 12), st.sampled_from([60, 60, 95]))


@given(st.lists(runs, min_size=2, max_size=5), st.booleans())
def test_no_resume_repeats_or_skips_a_sample_whatever_changes(runs, varies):
    seen, state = [], None
    for weights, world_size, steps, samples in runs:
        sizes = {"batching": Schedule({0: 3, 1: 8})} if varies else {"global_batch_size": 7}
        mix = Mix({name: SOURCES[name] for name in weights}, weights, 60 if varies else samples)
        loaders = on_ranks(mix, world_size, shuffle=True, uneven=True, **sizes)
        for loader in loaders if state else ():
            loader.load_state_dict(through_json(state), resize=not varies)
        taken = flat(updates(loaders, steps, epochs=None))
        for name, own in by_source(taken).items():
            assert abs(len(own) - len(taken) * weights.get(name, 0) / sum(weights.values())) < 3
        seen += taken
        state = loaders[-1].state_dict()
    for name, samples in by_source(seen).items():
        assert samples == alone(name, len(samples))


def test_the_same_weights_in_another_form_continue_the_same_steps():
    first = mixed({"a": 0.1, "b": 0.2, "c": 0.7})
    take(first, 3)
    second = mixed({"c": 7, "b": 2, "a": 1})
    second.load_state_dict(through_json(first.state_dict()))
    whole = updates([mixed({"a": 0.1, "b": 0.2, "c": 0.7})], epochs=2)
    assert updates([second], epochs=2) == whole[3:]


def test_a_second_resume_continues_the_steps_of_the_first():
    first = mixed({"a": 1, "b": 1})
    take(first, 3)
    second, third = (mixed({"b": 1, "c": 5}, num_workers=workers) for workers in (0, 2))
    second.load_state_dict(first.state_dict())
    batches = second.forever()
    take(batches, 4)
    third.load_state_dict(through_json(second.state_dict()))
    assert third.ids_at(3).tolist() == second.ids_at(3).tolist()
    assert updates([third], epochs=2) == lists(take(batches, 33))
    with pytest.raises(ConfigError, match="before the mixture's weights last changed"):
        third.ids_at(2)
    third.set_epoch(0)
    assert updates([third]) == updates([mixed({"b": 1, "c": 5})])


def test_stages_change_the_weights_at_their_samples_also_after_a_resume():
    def build():
        stages = [(0, [1, 0, 0]), (15, [0, 1, 1]), (105, {"a": 0, "b": 0, "c": 1})]
        return Loader(Mix(SOURCES, stages, 60), 10, shuffle=True)

    whole = updates([build()], epochs=3)
    samples = flat(whole)
    assert [Counter(s // 1000 for s in part) for part in np.split(samples, [15, 105])] == [
        {0: 15},
        {1: 45, 2: 45},
        {2: 75},
    ]
    assert by_source(samples)["c"] == alone("c", 120)
    for done in (1, 2, 6, 11):
        first, second = build(), build()
        take(first.forever(), done)
        second.load_state_dict(through_json(first.state_dict()))
        assert updates([second], 18 - done, epochs=None) == whole[done:]


def test_a_source_that_changed_in_the_middle_of_its_epoch_is_refused():
    first = mixed({"a": 1, "b": 1})
    take(first, 1)
    other = Loader(Mix({"a": range(8), "b": SOURCES["b"]}, [1, 1], 200), 10, shuffle=True)
    with pytest.raises(StateError, match=r"source 'a' has changed.* 5 samples into its epoch of 7"):
        other.load_state_dict(first.state_dict())


def test_a_transform_knows_the_source_and_a_repeat_gets_new_augmentation():
    def run(sources):
        mix = Mix(sources, [1] * len(sources), 20 * len(sources))
        loader = Loader(mix, len(mix), transform=lambda s, c: (c.source, s, c.rng.random()))
        [((names, samples, noise), step)] = loader.steps()
        assert names == mix.source_of(step.ids)
        assert [sources[name][id] for name, id in map(mix.locate, step.ids)] == samples.tolist()
        return [value for name, value in zip(names, noise, strict=True) if name == "a"]

    noise = run(SOURCES)
    assert len(set(noise)) == 20
    assert run({"b": SOURCES["b"], "a": SOURCES["a"]}) == noise


def test_any_sources_mix_and_nest():
    packed = Packed([{"input_ids": [n] * (3 + 2 * (n % 2))} for n in range(40)], 8)
    rows = {"input_ids": np.full((5, 8), 100)}
    sources = {
        "inner": Mix([packed, rows], [4, 1], 25),
        "weighted": Weighted(Many(3, lambda id: {"input_ids": np.full(8, 200 + id)}), [0, 1, 0], 4),
    }
    loader = Loader(
        Mix(sources, [1, 1], 100), 10, shuffle=True, transform=lambda s, _: s["input_ids"]
    )
    seen = np.concatenate(list(loader))
    assert Counter(seen[:, 0][seen[:, 0] >= 100].tolist()) == {100: 10, 201: 50}
    pairs = [(row[0], row[-1]) for row in seen.tolist() if row[0] < 100]
    assert sorted(flat(pairs[:20])) == sorted(flat(pairs[20:])) == list(range(40))
    assert set(pairs[:20]) != set(pairs[20:])


def test_a_bad_sample_is_named_by_its_id_in_the_mixture_and_can_be_skipped():
    mix = Mix({"good": range(10, 14), "bad": Calls(4, lambda id: 1 // (id - 2))}, [1, 1], 8)
    with pytest.raises(SampleError) as error:
        Loader(mix, 8).peek()
    assert list(map(mix.locate, error.value.ids)) == [("bad", 2)]
    assert sorted(real_rows(Loader(mix, 8, on_error="skip"))) == [-1, -1, 1, 10, 11, 12, 13]


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        ({}, {}, "one or more datasets"),
        ({"a": []}, [1], "'a' is empty"),
        ({"a": Stream([1])}, [1], "Stream cannot be read by id"),
        ({"a": Presplit(range(3))}, [1], "one rank's share"),
        (SOURCES, {"a": 1, "b": 1}, "one number for each"),
        (SOURCES, [1, -1, 1], "at least 0"),
        (SOURCES, [0, 0, 0], "not all 0"),
        (SOURCES, [(5, [1, 1, 1])], "Begin the first at 0"),
    ],
)
def test_wrong_arguments_are_refused(sources, weights, message):
    with pytest.raises(ConfigError, match=message):
        Mix(sources, weights, 10)


@pytest.mark.parametrize(("before", "after", "done"), [(10, 60, 20), (60, 10, 120), (60, 10, 90)])
def test_stages_stay_at_their_samples_when_the_length_of_an_epoch_changes(before, after, done):
    def run(samples, steps, state=None):
        loader = Loader(Mix(SOURCES, [(0, [1, 0, 0]), (100, [0, 1, 0])], samples), 10)
        if state:
            loader.load_state_dict(through_json(state), resize=True)
        return flat(lists(take(loader.forever(), steps))), loader.state_dict()

    first, state = run(before, done // 10)
    second, state = run(after, 1, state)
    third, _ = run(after, 19 - done // 10, state)
    assert first + second + third == run(200, 20)[0]


def test_a_source_that_moves_in_a_list_is_refused_and_goes_on_under_its_old_name():
    a, b, c = (range(start, start + 100) for start in (0, 1000, 2000))
    first = Loader(Mix([a, b, c], [1, 5, 2], 200), 8, shuffle=True)
    seen = flat(lists(take(first, 5)))
    state = through_json(first.state_dict())
    for changed in ([a, c], [range(3000, 3100), a, b, c]):
        with pytest.raises(StateError, match=r"knows them only as \[0, 1, 2\].* as a dict"):
            Loader(Mix(changed, [1] * len(changed), 200), 8, shuffle=True).load_state_dict(state)

    second = Loader(Mix({0: a, 2: c}, [0, 1], 200), 8, shuffle=True)
    second.load_state_dict(state)
    of_c = [sample for sample in seen + flat(lists(second)) if sample in c]
    assert sorted(of_c[:100]) == list(c)


def test_a_list_may_grow_and_shrink_at_its_end_if_its_sources_can_be_told_apart():
    seen, state = [], None
    for names in ("ab", "abc", "a", "abc"):
        loader = Loader(Mix([SOURCES[name] for name in names], [1] * len(names), 200), 6)
        if state:
            loader.load_state_dict(state)
        seen += flat(lists(take(loader, 3)))
        state = through_json(loader.state_dict())
    assert by_source(seen)["b"] == list(range(1000, 1021))
    assert by_source(seen)["c"] == list(range(2000, 2012))


def test_an_inner_mixture_that_changes_between_its_epochs_keeps_its_counts():
    def build(weights):
        return Loader(Mix({"inner": Mix(SOURCES, weights, 20)}, [1], 200), 10)

    first, second = build([0, 3, 1]), build([0, 1, 3])
    seen = flat(lists(take(first, 2)))
    second.load_state_dict(through_json(first.state_dict()))
    seen += flat(lists(take(second, 2)))
    assert by_source(seen) == {"a": [], "b": list(range(1000, 1020)), "c": list(range(2000, 2020))}


def test_the_turns_that_saved_states_rely_on_stay_as_they_are():
    mix = Mix(SOURCES, [(0, [5, 3, 2]), (7, [1, 1, 9])], 24)
    assert "".join(mix.source_of(Loader(mix, 24).ids_at(0))) == "abacabacccccbccccacccccb"


def test_updates_that_an_inner_mixture_has_forgotten_cannot_be_sought():
    def build(weights):
        inner = Mix([range(100), range(100, 300)], weights, 20)
        return Loader(Mix({"inner": inner}, [1], 200), 10)

    loader, resumed = build([1, 1]), build([1, 4])
    take(loader, 4)
    resumed.load_state_dict(loader.state_dict())
    resumed.seek(4)
    with pytest.raises(ConfigError, match="before the mixture's weights last changed"):
        resumed.seek(3)
