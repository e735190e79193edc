import os

import pytest
from pyarrow import fs

from evenfeed import ConfigError, FileError, JsonLines
from tests.files.writing import counting_filesystem
from tests.support import run_script

NAMES = ["a-08", "a-09", "a-10", "b [1]", "sub/c", "sub/deep/d", "sub/_day=1/e"]
HIDDEN = ["._a-08", "_temporary/x", "sub/.ipynb_checkpoints/c"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in NAMES + HIDDEN:
        path = tmp_path / "data" / f"{name}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'"{name}"\n')
    (tmp_path / "data/README.md").write_text("not data")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "data"


@pytest.mark.parametrize("filesystem", [None, "fsspec", "pyarrow", "subtree"])
@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("data", sorted(NAMES)),
        ("data/sub/", sorted(NAMES[4:])),
        ("data/*.jsonl", NAMES[:4]),
        ("data/a-0?.jsonl", NAMES[:2]),
        ("data/*/*.jsonl", ["sub/c"]),
        ("data/s*", sorted(NAMES[4:])),
        ("data/**/*.jsonl", sorted(NAMES)),
        ("data/a-{08..10}.jsonl", NAMES[:3]),
        ("data/{sub/c,a-09}.jsonl", ["sub/c", "a-09"]),
        (
            ["data/sub/deep", "data/a-10.jsonl", "data/._a-08.jsonl"],
            ["sub/deep/d", "a-10", "._a-08"],
        ),
    ],
)
def test_paths_folders_and_patterns_give_files_in_a_fixed_order(
    folder, filesystem, paths, expected
):
    filesystems = {
        "fsspec": counting_filesystem(),
        "pyarrow": fs.LocalFileSystem(),
        "subtree": fs.SubTreeFileSystem(str(folder.parent), fs.LocalFileSystem()),
    }
    assert list(JsonLines(paths, filesystem=filesystems.get(filesystem))) == expected


def test_urls_iterators_and_names_that_look_like_patterns_work(folder):
    assert list(JsonLines(f"file://{folder}/a-*")) == NAMES[:3]
    assert list(JsonLines(folder.glob("a-*"))) == NAMES[:3]
    assert list(JsonLines(folder / "b [1].jsonl")) == ["b [1]"]


def test_a_source_outlives_a_change_of_the_working_folder(folder):
    source = JsonLines("data/a-08.jsonl")
    os.chdir("/")
    assert list(source) == ["a-08"]


def test_what_is_missing_or_doubled_is_reported(folder):
    for paths in (
        "nowhere",
        "data/*.zst",
        ["data/sub", "data/a-11.jsonl"],
        "data/a-{09..11}.jsonl",
    ):
        with pytest.raises(FileError, match="There is no file at"):
            JsonLines(paths)
    (folder / "empty").mkdir()
    with pytest.raises(FileError, match=r"has no file that ends in \.jsonl"):
        JsonLines("data/empty")
    with pytest.raises(ConfigError, match="paths must be"):
        JsonLines([])
    with pytest.raises(FileError, match="pass filesystem="):
        JsonLines("unknown://host/a.jsonl")
    with pytest.raises(FileError, match=r"c\.jsonl is listed 2 times"):
        JsonLines(["data/sub", "data/sub/c.jsonl"])
    (folder / "sub/broken.jsonl").symlink_to("gone")
    with pytest.raises(FileError, match=r"broken\.jsonl"):
        JsonLines("data/sub")


@pytest.mark.slow
def test_a_disk_is_read_without_importing_pyarrow(folder):
    script = """
        import sys
        import evenfeed

        print(len(list(evenfeed.JsonLines(sys.argv[1]))), "pyarrow" in sys.modules)
    """
    assert run_script(folder.parent, script, str(folder)).split() == [str(len(NAMES)), "False"]
