import shutil

import pytest

from tests.distributed.launch import launch_forked

RANKS = "tests.frameworks.ranks"


@pytest.fixture(scope="session")
def two(tmp_path_factory):
    return launch_forked(RANKS, 2, tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="session")
def three(two, tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    shutil.copytree(two.folder / "robot", folder / "robot")
    return launch_forked(RANKS, 3, folder)


@pytest.fixture(scope="session")
def four(two, tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    shutil.copytree(two.folder / "halfway/checkpoint-6", folder / "checkpoint-6")
    return launch_forked(RANKS, 4, folder)
