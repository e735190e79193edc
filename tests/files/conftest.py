import functools
import threading

import pytest

from tests.files.writing import write_corpus
from tests.support import wait_until


@pytest.fixture(autouse=True)
def default_caches_are_scratch(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("caches")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    yield
    wait_for_read_ahead()


def wait_for_read_ahead():
    wait_until(lambda: not any("read-ahead" in each.name for each in threading.enumerate()))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The folder of a corpus that no test changes, by its suffix."""
    root = tmp_path_factory.mktemp("corpora")

    @functools.cache
    def folder(suffix):
        files, rows = (64, 62) if suffix.endswith("zst") else (8, 1000)
        return write_corpus(root / suffix, suffix, files, rows)

    return folder
