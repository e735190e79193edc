import json

import pytest

from tests.released.sampling import CASES, FIXTURE, resume

SAVED = json.loads(FIXTURE.read_text())


@pytest.mark.parametrize("case", CASES)
def test_a_released_state_goes_on_as_the_run_that_saved_it_did(case):
    assert resume(case, SAVED[case]["state"]) == SAVED[case]["rest"]
