import shutil

import pytest

from evenfeed import FileError
from tests.released import misread


@pytest.fixture
def cache(tmp_path):
    shutil.copytree(misread.FIXTURE / "indexes", tmp_path / "indexes")
    return tmp_path


def test_the_later_streams_of_a_sound_file_are_found(cache):
    assert list(misread.source("padded.jsonl.xz", cache)) == [1, 2]


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("damaged.jsonl.bz2", "is not bzip2"),
        ("hole.jsonl.gz", "zeros begin"),
        ("unfinished.tar.gz", "has zeros from byte 2,048"),
        ("archive.npz", "is a zip archive"),
        ("flat.parquet", "has no column 'images.camera'"),
    ],
)
def test_an_old_index_does_not_hide_a_fault(cache, name, fault):
    with pytest.raises(FileError, match=fault):
        misread.source(name, cache)[0]
