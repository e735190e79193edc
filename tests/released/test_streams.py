"""Streams give what the release gave, and its states continue. What is saved now may differ."""

import base64
import io
import json

import numpy as np
import pytest

from evenfeed.util.encoding import from_text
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


@pytest.mark.parametrize("module", ["numpy.core.multiarray", "numpy._core.multiarray"])
def test_version_1_cursors_open_whichever_numpy_wrote_them(module, monkeypatch):
    import torch

    file = io.BytesIO()
    keys = np.arange(3)
    with monkeypatch.context() as patch:
        patch.setattr(keys.__reduce__()[0], "__module__", module)
        torch.save(keys, file)
    assert module.encode() in file.getvalue()
    assert from_text(base64.b64encode(file.getvalue()).decode()).tolist() == [0, 1, 2]
