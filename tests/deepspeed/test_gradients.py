"""`make test-deepspeed` runs these. Once DeepSpeed is installed, Accelerate always imports it."""

import pytest

from tests.deepspeed import scenarios
from tests.distributed.launch import launch_forked


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return launch_forked(scenarios.__name__, 2, tmp_path_factory.mktemp("two"))


@pytest.mark.parametrize("framework", [train.__name__ for train in scenarios.FRAMEWORKS])
def test_accumulation_and_a_short_last_step_train_as_one_process_does(two, framework):
    for weights in two[framework]:
        for (stage, length), weight in zip(scenarios.RUNS, weights, strict=True):
            expected = scenarios.in_one_process(length)
            assert weight == pytest.approx(expected, abs=1e-5), (stage, length)
