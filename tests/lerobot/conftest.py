import pytest

from tests.lerobot.support import copy_of


@pytest.fixture(autouse=True)
def default_cache_is_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(params=["v3.0", "v2.1"])
def root(request, tmp_path):
    return copy_of(request.param, tmp_path)
