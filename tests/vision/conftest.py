import os
import tempfile

import pytest

from evenfeed.vision import sound_jpegs


@pytest.fixture
def record(tmp_path, monkeypatch):
    """The path of a record of sound JPEGs that is still empty."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    sound_jpegs.open_record.cache_clear()
    yield tmp_path / f"evenfeed-jpegs-{os.getuid()}"
    sound_jpegs.open_record.cache_clear()
