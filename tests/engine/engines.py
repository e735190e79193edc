"""The ways of making batches. `engine` is the loader's arguments for one of them."""

import pytest

every_engine = pytest.mark.parametrize(
    "engine", ["inline", "fork", "spawn", "threads"], indirect=True
)
every_pool = pytest.mark.parametrize("engine", ["fork", "spawn", "threads"], indirect=True)
every_process = pytest.mark.parametrize("engine", ["fork", "spawn"], indirect=True)
