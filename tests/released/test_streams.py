"""Streams give what the release gave, and its states continue. What is saved now may differ."""

import json

import pytest

from tests.released import streams
from tests.released.golden import FOLDER, recorded


@pytest.mark.parametrize("case", streams.CASES, ids=str)
def test_batches_and_draws(case):
    batches, _ = streams.run(case)
    assert batches == recorded("streams.json")["alone"][str(case)]


@pytest.mark.parametrize("case", streams.RESUMED, ids=str)
def test_a_version_1_state_continues(case):
    saved = recorded("stream-states.json.gz")["alone"][str(case)]
    rest = recorded("streams.json")["alone"][str(case)][saved["taken"] :]
    assert streams.resume(case, saved["state"]) == rest


@pytest.mark.parametrize("case", streams.RESUMED, ids=str)
def test_a_version_2_state_continues(case):
    saved = json.loads((FOLDER.parent / "stream-states-v2.json").read_text())[str(case)]
    assert saved["state"]["version"] == 2
    assert "archive" not in saved["state"]["cursors"]
    rest = recorded("streams.json")["alone"][str(case)][saved["taken"] :]
    assert streams.resume(case, saved["state"]) == rest
