"""A NaFlex state of the release goes on with the same crops and draws."""

import numpy as np
import pytest

from tests.released import naflex
from tests.released.golden import recorded


@pytest.mark.parametrize("name", naflex.AUGMENTATIONS)
def test_a_released_run_goes_on(name):
    run = recorded("naflex.json")[name]
    loader = naflex.build(name)
    loader.load_state_dict(run["state"])
    for found, expected in zip(
        naflex.steps(loader), run["steps"][naflex.SAVED_AFTER :], strict=True
    ):
        assert {**found, "means": None} == {**expected, "means": None}
        means = np.array(expected["means"])
        errors = np.abs(found["means"] - means)
        # The release rounded the box of a JPEG that it had decoded at a reduced scale.
        assert errors.mean(1).max() < 2.5
        is_noise = np.abs(means) < 1
        assert errors[is_noise].max(initial=0) < 0.002
