"""Whatever a path covers is read once, or is named."""

import gzip
import os
import re
from pathlib import Path

import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow import fs

from evenfeed import ConfigError, EvenfeedWarning, FileError, JsonLines, Parquet, Tar, Tokens
from evenfeed.sources.files import store
from tests.files.writing import counting_filesystem, write_parquet, write_tar


class Bucket(MemoryFileSystem):
    """Like an object store, it lists a whole tree at once."""

    protocol = ("gs", "memory")
    cachable = False


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["disk", "fsspec", "subtree"])
def on_disk(request, tmp_path):
    subtree = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    return {"disk": None, "fsspec": counting_filesystem(), "subtree": subtree}[request.param]


def save(*names, kind=None):
    """Each file holds its own name, in the format that its name or `kind` suggests."""
    for name in names:
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        line = f'{{"name": "{name}"}}\n'.encode()
        if kind == "parquet" or name.endswith(".parquet"):
            write_parquet(path, [{"name": name}])
        elif name.endswith(".tar"):
            write_tar(path, [("0.name", name.encode())])
        else:
            path.write_bytes(gzip.compress(line) if name.endswith(".gz") else line)


def names_in(source):
    return [sample["name"] for sample in source]


class TestOtherEndings:
    def test_what_may_be_data_is_named_in_one_error_whose_remedies_work(self, on_disk):
        names = ["data/000000_0", "data/a.parquet", "data/b.parquet.gzip", "data/sub/part-7"]
        save(*names, kind="parquet")
        save("data/README.md")
        with pytest.raises(FileError, match=r"3 file.*000000_0, .*gzip, .*part-7\) may") as error:
            Parquet("data", filesystem=on_disk)
        [pattern] = re.findall(r"such as folder(/\S+)\.$", str(error.value))
        assert names_in(Parquet(f"data{pattern}", filesystem=on_disk)) == ["data/a.parquet"]
        added = Parquet(["data", "data/0*", "data/*.gzip", "data/*/part-*"], filesystem=on_disk)
        assert sorted(names_in(added)) == names

    def test_the_suggested_pattern_keeps_every_ending_that_was_taken(self):
        save("data/a.jsonl", "data/b.ndjson.gz", "data/c.jsonl.1")
        with pytest.raises(FileError) as error:
            JsonLines("data")
        [pattern] = re.findall(r"such as folder(/\S+)\.$", str(error.value))
        assert names_in(JsonLines(f"data{pattern}")) == ["data/a.jsonl", "data/b.ndjson.gz"]

    @pytest.mark.parametrize(
        "name", ["part-00001", "part-00001.gz", "a.jsonl.1", "a.jsonl.2.gz", "b.jsonl.lz4"]
    )
    def test_json_lines_under_other_names_are_not_lost(self, name):
        save("data/a.jsonl", f"data/{name}")
        with pytest.raises(FileError, match=rf"{name}\) may be data too"):
            JsonLines("data")

    @pytest.mark.parametrize(
        "name",
        ["b.json", "a.parquet", "b.tar", "b.jsonl.tmp", "a.jsonl.zip", "notes.xyz", "MD5SUMS"],
    )
    def test_any_other_file_is_named_in_a_warning(self, name):
        save("data/a.jsonl", f"data/{name}")
        with pytest.warns(EvenfeedWarning, match=rf"{name}\) are left out"):
            assert names_in(JsonLines("data")) == ["data/a.jsonl"]

    def test_notes_and_indexes_are_passed_over_in_silence(self):
        notes = ["README.md", "LICENSE", "_SUCCESS", ".gitattributes", "dataset_info.json", "a.py"]
        save(*(f"data/{name}" for name in notes), "data/0.tar", "data/0.tar.md5", "data/0.idx")
        assert names_in(Tar("data")) == [b"data/0.tar"]

    def test_files_of_tools_are_not_data_although_they_end_like_it(self):
        save("json/train.json", "json/dataset_info.json", "tokens/README")
        assert names_in(JsonLines("json")) == ["json/train.json"]
        np.save("tokens/web.npy", np.arange(4))
        np.save("tokens/web_train_indexmap_8ns_shuffle_idx.npy", np.arange(8))
        assert len(Tokens("tokens", 4)) == 1

    @pytest.mark.parametrize("path", ["data", "data/**"])
    def test_a_cache_inside_the_folder_is_not_taken_for_data(self, path):
        save("data/a.parquet")
        for _ in range(2):
            assert names_in(Parquet(path, cache_dir="data/cache")) == ["data/a.parquet"]

    def test_other_data_and_empty_files_are_named_in_one_warning(self):
        save("data/a.jsonl", "data/_b.jsonl", "data/images/1.jpg", "data/label_map.json")
        Path("data/c.jsonl").touch()
        Path("data/done-0").touch()
        with pytest.warns(EvenfeedWarning) as warnings:
            assert names_in(JsonLines("data")) == ["data/a.jsonl"]
        [warning] = warnings
        for name in ("_b.jsonl", "1.jpg", "label_map.json", "done-0", "c.jsonl) are empty"):
            assert name in str(warning.message)
        assert names_in(JsonLines("data/[a]*.jsonl")) == ["data/a.jsonl"]
        assert names_in(JsonLines("data/_*.jsonl")) == ["data/_b.jsonl"]


class TestPatterns:
    NAMES = ("data/a.parquet", "data/b.parquet/part-0.parquet", "data/b.parquet/x/part-1.parquet")

    @pytest.mark.parametrize("pattern", ["*.parquet", "**/*.parquet", "**"])
    def test_a_folder_of_spark_is_read_beside_the_files_that_match(self, on_disk, pattern):
        save(*self.NAMES, "data/b.parquet/_SUCCESS", "data/b.parquet/_temporary/0.parquet")
        assert names_in(Parquet(f"data/{pattern}", filesystem=on_disk)) == list(self.NAMES)

    @pytest.mark.parametrize("path", ["/data", "/data/*.parquet", "/data/**/*.parquet"])
    def test_a_store_that_lists_whole_trees_gives_the_same(self, tmp_path, path):
        save(*self.NAMES, "data/b.parquet/_temporary/0.parquet")
        bucket = Bucket()
        bucket.store, bucket.pseudo_dirs = {}, [""]
        bucket.put(str(tmp_path / "data"), "/data", recursive=True)
        assert names_in(Parquet(path, filesystem=bucket)) == list(self.NAMES)
        bucket.pipe_file("/data/b.parquet/_delta_log/0.json", b"{}")
        with pytest.raises(FileError, match=r"Delta table at /data/b\.parquet"):
            Parquet(path, filesystem=bucket)

    def test_a_wildcard_takes_every_file_that_it_matches_and_the_data_of_every_folder(self):
        save("data/a.jsonl", "data/b.txt", "data/more/c.jsonl", "data/more/README.md")
        save("data/settings/config.json")
        with pytest.warns(EvenfeedWarning, match=r"1 file.*config\.json\) are left out"):
            source = JsonLines("data/*")
        assert names_in(source) == ["data/a.jsonl", "data/b.txt", "data/more/c.jsonl"]

    def test_notes_that_match_beside_data_are_not_read_as_tokens(self):
        save("data/a.bin", "data/README.md")
        with pytest.raises(FileError, match=r"notes or indexes as well as data: .*README\.md"):
            Tokens("data/*", 4, dtype="uint8")
        assert len(Tokens("data/*.md", 4, dtype="uint8").files) == 1

    def test_a_range_that_is_far_too_long_is_refused_at_once(self):
        with pytest.raises(ConfigError, match="more than 1,000,000 paths"):
            JsonLines("data/{0..99999}/{0..99999}.jsonl")


@pytest.mark.parametrize(
    ("kind", "mark"),
    [
        ("Delta", "_delta_log/00000000000000000000.json"),
        ("Iceberg", "metadata/00001-5d1c.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
    ],
)
def test_a_table_that_keeps_dead_files_is_refused_however_it_is_reached(on_disk, kind, mark):
    name = "lake/table/data/day=1/hour=2/a.parquet"
    save(name, f"lake/table/{mark}", "lake/plain/b.parquet", "lake/plain/metadata/README.md")
    folders = ["lake", "lake/table", "lake/table/data", "lake/table/data/day=1/hour=2"]
    for path in [*folders, "lake/**/*.parquet", "lake/t*", "lake/table/data/*/*/*.parquet"]:
        with pytest.raises(FileError, match=f"{kind} table at .*lake/table,"):
            Parquet(path, filesystem=on_disk)
    assert names_in(Parquet([name], filesystem=on_disk)) == [name]
    for path in ("lake/plain", "lake/*/b.parquet"):
        assert names_in(Parquet(path, filesystem=on_disk)) == ["lake/plain/b.parquet"]


class TestSecondNames:
    @pytest.mark.parametrize(("link", "target"), [("latest", "v2"), ("b.jsonl", "v2/a.jsonl")])
    def test_a_link_to_what_is_listed_anyway_is_refused(self, on_disk, link, target):
        save("data/v2/a.jsonl")
        Path("data", link).symlink_to(target)
        with pytest.raises(FileError, match=r"listed 2 times.*v2/a\.jsonl"):
            JsonLines("data", filesystem=on_disk)
        assert names_in(JsonLines(f"data/{link}", filesystem=on_disk)) == ["data/v2/a.jsonl"]

    def test_links_that_repeat_nothing_and_hard_links_are_read(self, on_disk):
        save("data/a.jsonl", "elsewhere/c.jsonl")
        os.link("data/a.jsonl", "data/b.jsonl")
        Path("data/more").symlink_to("../elsewhere")
        Path("data/loop").symlink_to(".")
        expected = ["data/a.jsonl", "data/a.jsonl", "elsewhere/c.jsonl"]
        assert names_in(JsonLines("data", filesystem=on_disk)) == expected

    def test_files_of_the_hubs_cache_that_share_a_blob_are_separate_within_a_snapshot(self):
        save("datasets--a--b/blobs/5d1c")

        def add_snapshot(revision):
            folder = Path("datasets--a--b/snapshots", revision)
            folder.mkdir(parents=True)
            for name in ("a.jsonl", "b.jsonl"):
                (folder / name).symlink_to("../../blobs/5d1c")

        add_snapshot("one")
        Path("latest").symlink_to("datasets--a--b/snapshots/one")
        assert len(JsonLines("datasets--a--b/snapshots")) == len(JsonLines("latest")) == 2
        add_snapshot("two")
        with pytest.raises(FileError, match="listed 2 times"):
            JsonLines("datasets--a--b/snapshots")

    def test_a_repeat_is_only_a_warning_if_each_file_is_named(self):
        save("data/a.jsonl", "data/a.jsonl.gz")
        for paths in ("data", "data/a.*", ["data/*.gz", "data/a.jsonl.gz"]):
            with pytest.raises(FileError, match="listed 2 times"):
                JsonLines(paths)
        with pytest.warns(EvenfeedWarning, match="listed 3 times"):
            assert len(JsonLines(["data/a.jsonl", "data/a.jsonl", "data/a.jsonl.gz"])) == 3


class TestWhatCannotBeListed:
    def test_a_subfolder_that_fails_is_tried_again_or_reported(self):
        failures = [ConnectionResetError("reset")]

        class Flaky(LocalFileSystem):
            def ls(self, path, *arguments, **options):
                if path.endswith("/de") and failures:
                    raise failures.pop()
                return super().ls(path, *arguments, **options)

        save("data/de/a.jsonl", "data/en/a.jsonl")
        assert len(JsonLines("data", filesystem=Flaky())) == 2
        failures.append(PermissionError("denied"))
        assert len(JsonLines("data/e*/*.jsonl", filesystem=Flaky())) == 1
        with pytest.raises(FileError, match="data/de could not be read: PermissionError"):
            JsonLines("data/*/*.jsonl", filesystem=Flaky())

    def test_an_outage_is_reported_without_waiting_for_each_subfolder(self, monkeypatch):
        asked = set()

        class Down(LocalFileSystem):
            def ls(self, path, *arguments, **options):
                if path.endswith("data"):
                    return super().ls(path, *arguments, **options)
                asked.add(path)
                raise ConnectionResetError

        monkeypatch.setattr(store, "SECONDS_TO_RETRY_LISTINGS", 0.05)
        save(*(f"data/{number}/a.jsonl" for number in range(200)))
        with pytest.raises(FileError, match="could not be read"):
            JsonLines("data", filesystem=Down())
        assert len(asked) < 200

    @pytest.mark.parametrize("path", ["data", "data/*/*.jsonl"])
    def test_a_link_to_a_disk_that_is_not_mounted_is_reported(self, path):
        save("data/en/a.jsonl")
        Path("data/de").symlink_to("../not-mounted")
        with pytest.raises(FileError, match="data/de"):
            JsonLines(path)

    def test_a_pipe_is_not_taken_for_an_empty_file(self):
        os.mkfifo("a.jsonl")
        with pytest.raises(FileError, match="has no size, like a pipe"):
            JsonLines("a.jsonl")


def test_a_name_that_is_not_utf_8_is_read_like_any_other():
    folder = Path(os.fsdecode(b"data/caf\xe9"))
    folder.mkdir(parents=True)
    np.save(folder / os.fsdecode(b"\xff.npy"), np.arange(4))
    for path in ("data", "data/*/*.npy", next(folder.iterdir())):
        assert Tokens(path, 4)[0]["input_ids"].tolist() == [0, 1, 2, 3]
