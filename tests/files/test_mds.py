import gzip
import json
import shutil

import pytest

from evenfeed import FileError, Loader, Mds
from tests.files.mds_fixture import FOLDER, described
from tests.files.serving import serving
from tests.files.writing import counting_filesystem, write_mds

VALUES = json.loads((FOLDER / "values.json").read_text())


@pytest.fixture
def merged(tmp_path):
    return shutil.copytree(FOLDER / "merged", tmp_path / "merged")


def ids_of(data):
    return [sample["id"] for sample in data]


def edit_index(folder, old, new):
    path = folder / "index.json"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("name", VALUES)
def test_values_are_those_of_mosaics_reader(name, is_remote):
    data = Mds(FOLDER / name, filesystem=counting_filesystem() if is_remote else None)
    assert [described(sample) for sample in data] == VALUES[name]


def test_arrays_can_be_changed():
    data = Mds(FOLDER / "encodings")
    data[1]["ndarray:int32"][:] = 9
    assert data[1]["ndarray:int32"].tolist() == [0, 1]


def test_folders_of_folders_patterns_and_lists(merged):
    in_merged_order = ids_of(Mds(merged))
    assert sorted(in_merged_order) == list(range(60))
    assert ids_of(Mds(merged / "index.json")) == in_merged_order
    (merged / "index.json").unlink()
    assert ids_of(Mds(merged)) == list(range(60))
    assert ids_of(Mds(merged / "[12]")) == list(range(10, 30))
    assert ids_of(Mds([merged / "3", merged / "0/index.json"])) == [*range(30, 40), *range(10)]
    with pytest.raises(FileError, match="listed 2 times"):
        Mds([merged, merged / "0/index.json"])


def test_mosaics_cache_may_have_a_shard_in_either_form(merged):
    folder = merged / "2"
    for path in sorted(folder.glob("*.gz")):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
    path.unlink()
    assert ids_of(Mds(folder)) == list(range(20, 30))


def test_a_web_server_needs_no_listing():
    import fsspec

    def respond(request):
        path = FOLDER / request.path.lstrip("/")
        return path.read_bytes() if path.is_file() else 404

    with serving(respond) as server:
        url = f"http://{server.host}/merged/index.json"
        data = Mds(url, filesystem=fsspec.filesystem("http"))
        assert [described(sample) for sample in data] == VALUES["merged"]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_large_shard_is_read_in_blocks(tmp_path, is_remote):
    write_mds(tmp_path, [range(30_000)])
    filesystem = counting_filesystem() if is_remote else None
    data = Mds(tmp_path, filesystem=filesystem)
    assert len(data.blocks.sizes) > 4
    assert data.column("id").tolist() == list(range(30_000))
    if is_remote:
        assert filesystem.bytes_read < 1.5 * (tmp_path / "0.mds").stat().st_size


def test_a_column_of_numpys_numbers():
    data = Mds(FOLDER / "merged")
    assert data.column("seconds").tolist() == [id / 4 for id in ids_of(data)]


def test_a_pickled_column_is_refused_unless_it_is_left_out():
    with pytest.raises(FileError, match=r"'thing' .* is pickled.*columns="):
        Mds(FOLDER / "pickled")
    assert list(Mds(FOLDER / "pickled", columns=["id"])) == [{"id": 1}]


def test_all_missing_and_short_shards_are_named(merged):
    (merged / "1/shard.00001.mds.zstd").unlink()
    short = merged / "0/shard.00000.mds"
    short.write_bytes(short.read_bytes()[:-1])
    with pytest.raises(FileError, match=r"2 file\(s\)") as error:
        Mds(merged)
    assert f"{short} with 397 of 398 bytes" in str(error.value)
    assert f"the missing {merged}/1/shard.00001.mds.zstd" in str(error.value)


def test_shards_without_an_index_are_not_passed_over(merged):
    (merged / "index.json").unlink()
    (merged / "4/index.json").unlink()
    with pytest.raises(FileError, match=r"4/shard.00000.mds.br.*does not name"):
        Mds(merged)
    assert len(Mds(merged / "*/index.json")) == 50
    (merged / "6").symlink_to("gone")
    with pytest.raises(FileError, match="leads nowhere"):
        Mds(merged)
    with pytest.raises(FileError, match=r"no index\.json"):
        Mds(merged / "4")


@pytest.mark.parametrize("part", ["0", "1"])
@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ('"format": "mds"', '"format": "csv"', "format 'csv'"),
        ('"str"', '"rope"', "unknown encoding 'rope'"),
        ('"float32"', '"int32"', "its columns are"),
        ('"samples": ', '"samples": 1', "does not begin with a table"),
        ('"shards"', '"chunks"', "not Mosaic's index"),
        ('"basename": "', '"basename": "../', "outside its folder"),
    ],
)
def test_an_index_that_does_not_fit(merged, part, old, new, fault):
    edit_index(merged / part, old, new)
    with pytest.raises(FileError, match=fault):
        list(Mds(merged / part))


@pytest.mark.parametrize("part", "12345")
def test_a_damaged_shard_is_skipped_alone(merged, part):
    path = min((merged / part).glob("shard*"))
    path.write_bytes(path.read_bytes()[:20].ljust(path.stat().st_size, b"\xff"))
    data = Mds(merged / part)
    with pytest.raises(FileError, match=f"{path.name}.* damaged"):
        data[0]
    first = data.blocks.sizes[0]
    loader = Loader(data, 10, on_error="skip", max_skipped=1.0)
    _, step = next(loader.steps())
    assert step.ids[step.mask].tolist() == list(range(first, 10))


def test_a_sample_whose_sizes_do_not_add_up_fails(merged):
    path = merged / "0/shard.00000.mds"
    content = bytearray(path.read_bytes())
    content[int.from_bytes(content[8:12], "little")] += 1
    path.write_bytes(content)
    data = Mds(merged / "0")
    assert data[2]["id"] == 2
    with pytest.raises(ValueError, match="columns take"):
        data[1]
