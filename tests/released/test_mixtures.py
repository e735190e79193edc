import json

import pytest

from evenfeed import Mix
from tests.released.mixtures import FIXTURE, RUNS, loader_of, samples_of, sources
from tests.support import through_json


def resumed(mix, state):
    loader = loader_of(mix)
    loader.load_state_dict(through_json(state))
    return loader


def by_source(samples):
    names = {sample // 1000 for sample in samples}
    return {name: [sample for sample in samples if sample // 1000 == name] for name in names}


def assert_no_repeat_and_no_gap(samples, mix):
    """Each source must have given the start of the order that it has in a new run."""
    whole = by_source(samples_of(loader_of(mix), 150))
    for name, own in by_source(samples).items():
        assert own == whole[name][: len(own)]


@pytest.mark.parametrize("name", ["two sources", "many sources", "stages", "nested"])
def test_each_source_goes_on_from_its_count_also_through_a_second_resume(name):
    saved = json.loads(FIXTURE.read_text())[name]
    [mix] = RUNS[name]()
    first = resumed(mix, saved["state"])
    early = samples_of(first, 3)
    late = samples_of(resumed(mix, first.state_dict()), 40)
    assert early + late == samples_of(resumed(mix, saved["state"]), 43)
    assert_no_repeat_and_no_gap(saved["seen"] + early + late, mix)


def test_a_source_that_had_left_comes_back_where_it_was():
    saved = json.loads(FIXTURE.read_text())["a source that left"]
    mix = Mix(sources(range(9)), [1] * 9, 70)
    later = samples_of(resumed(mix, saved["state"]), 10)
    assert 0 in by_source(later)
    assert_no_repeat_and_no_gap(saved["seen"] + later, mix)
