"""Whose the cache is, what it may remove, what its entries are named by, and how long it waits."""

import errno
import fcntl
import logging
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from evenfeed import (
    FileError,
    JsonLines,
    Loader,
    Mix,
    Parquet,
    Presplit,
    Ranges,
    SampleError,
    StateError,
    Tar,
    Tokens,
    Weighted,
)
from evenfeed.sources.files import locks
from evenfeed.sources.files.cache import Cache, caches_in, name_of
from evenfeed.state import read_notes
from evenfeed.tools import main
from tests.files.writing import counting_filesystem, write_corpus, write_json_lines, write_parquet
from tests.support import take, through_json, wait_until

NAME = name_of("an entry")


def writes(data):
    return lambda sink: sink.write(data)


def modes_in(folder):
    return {path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]}


@pytest.fixture
def compressed(tmp_path):
    write_json_lines(tmp_path / "a.jsonl.gz", ["private"] * 10)
    return tmp_path / "a.jsonl.gz"


@pytest.fixture
def default_blocks():
    return Path(tempfile.gettempdir(), f"evenfeed-blocks-{os.getuid()}")


class TestPrivacy:
    def test_whichever_process_makes_the_folder_keeps_others_out(self, compressed, default_blocks):
        source = JsonLines(compressed)
        shutil.rmtree(default_blocks)
        assert source[0] == "private"
        assert modes_in(default_blocks) == modes_in(Path(source.index_cache.folder)) == {0}

    def test_the_folders_above_it_are_private_too_under_any_umask(self, compressed, tmp_path):
        before = os.umask(0)
        try:
            assert JsonLines(compressed, cache_dir=tmp_path / "new/cache")[0] == "private"
        finally:
            os.umask(before)
        assert modes_in(tmp_path / "new") == modes_in(tmp_path / "new/cache") == {0}

    def test_a_readable_folder_is_closed_unless_it_holds_other_files(self, tmp_path):
        for folder, name in {"blocks": NAME, "indexes": "faiss.index"}.items():
            (tmp_path / folder).mkdir()
            (tmp_path / folder).chmod(0o755)
            (tmp_path / folder / name).touch()
        caches_in(tmp_path, None)
        assert (tmp_path / "blocks").stat().st_mode & 0o777 == 0o700
        assert (tmp_path / "indexes").stat().st_mode & 0o777 == 0o755

    @pytest.mark.skipif(os.getuid() != 0, reason="Only root can give a folder away.")
    def test_another_users_temporary_folder_is_neither_read_nor_written(self, default_blocks):
        _, blocks = caches_in(None, None)
        blocks.get(NAME, writes(b"false"))
        os.chown(default_blocks, 12345, -1)
        before = sorted(default_blocks.iterdir())
        assert blocks.get(NAME, writes(b"true")) == b"true"
        assert blocks.get(name_of("another"), writes(b"true")) == b"true"
        assert sorted(default_blocks.iterdir()) == before
        assert caches_in(None, None)[1].folder != str(default_blocks)


def test_eviction_removes_only_entries(tmp_path):
    theirs = [tmp_path / name for name in ("val.bin", "usage", "v1-data.part")]
    for path in theirs:
        path.write_bytes(bytes(5000))
    cache = Cache(str(tmp_path), 1000)
    for number in range(3):
        cache.get(name_of(number), writes(bytes(600)))
    assert [path.stat().st_size for path in theirs] == [5000] * 3
    assert [cache.find(name_of(number)) is None for number in range(3)] == [True, True, False]


def test_the_first_writer_wins_where_locks_do_not_work(tmp_path):
    def loses_the_race(sink):
        (tmp_path / f"{NAME}.lock").unlink()
        Cache(str(tmp_path)).get(NAME, writes(b"first"))
        inodes.append((tmp_path / NAME).stat().st_ino)
        sink.write(b"second")

    inodes = []
    assert Cache(str(tmp_path)).get(NAME, loses_the_race) == b"first"
    assert inodes == [(tmp_path / NAME).stat().st_ino]


def test_a_file_system_without_locks_is_left_with_no_lock_files(tmp_path, monkeypatch):
    def refuse(descriptor, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert Cache(str(tmp_path)).get(NAME, writes(b"mine")) == b"mine"
    assert [path.name for path in tmp_path.iterdir()] == [NAME]


class TestAnotherJob:
    @pytest.fixture
    def job(self, tmp_path, monkeypatch):
        """A process that is in the middle of an entry."""
        monkeypatch.setattr(locks, "_SECONDS_BETWEEN_TOUCHES", 0.02)
        monkeypatch.setattr(locks, "_SECONDS_OF_PATIENCE", 0.5)
        cache = Cache(str(tmp_path / "indexes"))
        process = multiprocessing.get_context("fork").Process(
            target=cache.get, args=(NAME, lambda sink: time.sleep(60))
        )
        process.start()
        wait_until(lambda: list(tmp_path.glob("indexes/*.part")))
        yield process
        process.kill()
        process.join()

    def test_one_that_is_suspended_is_not_waited_for(self, job, tmp_path, caplog):
        os.kill(job.pid, signal.SIGSTOP)
        assert caches_in(tmp_path, 0)[0].get(NAME, writes(b"mine")) == b"mine"
        assert "has stopped, as a suspended job does" in caplog.text

    def test_one_that_is_at_work_is_waited_for_with_a_word(self, job, tmp_path, caplog):
        def end_the_job():
            wait_until(lambda: any(each.levelno == logging.WARNING for each in caplog.records))
            job.kill()

        threading.Thread(target=end_the_job).start()
        assert caches_in(tmp_path, 0)[0].get(NAME, writes(b"mine")) == b"mine"
        assert "is still at work" in caplog.text

    def test_its_partial_file_goes_once_it_has_been_killed(self, job, tmp_path):
        caches_in(tmp_path, 0)
        assert list(tmp_path.glob("indexes/*.part"))
        job.kill()
        job.join()
        caches_in(tmp_path, 0)
        assert not list(tmp_path.glob("indexes/*"))


class TestIdentity:
    def test_a_chmod_or_another_files_change_costs_nothing(self, tmp_path, monkeypatch):
        folder = write_corpus(tmp_path / "data", "parquet", files=3, rows=10)
        first, *_ = sorted(folder.iterdir())
        expected = list(Parquet(folder))
        changed = first.stat().st_ctime_ns
        while first.stat().st_ctime_ns == changed:
            first.chmod(0o400)
        monkeypatch.setattr(pyarrow.parquet, "ParquetFile", None)
        assert list(Parquet(folder)) == expected
        assert list(Parquet(first)) == expected[:10]

    def test_the_fingerprint_that_saved_states_rely_on_stays_as_it_is(self, tmp_path):
        np.arange(10**5, dtype="<u4").tofile(tmp_path / "a.bin")
        state = Loader(Tokens(tmp_path, 4, dtype="uint32"), 2).state_dict()
        assert read_notes(state) == {"contents": "f0e8d4b022ccbf9a"}

    def test_a_fingerprint_is_a_bounded_read_that_is_made_once(self, tmp_path):
        filesystem = counting_filesystem()
        for name in "ab":
            np.zeros(10**6, np.uint8).tofile(tmp_path / f"{name}.bin")
            filesystem.ranges.clear()
            len(Tokens(tmp_path, 4, dtype="uint8", filesystem=filesystem))
            assert {path for path, _, _ in filesystem.ranges} == {f"{tmp_path}/{name}.bin"}
            assert filesystem.bytes_read < 110_000

    @pytest.mark.parametrize(
        "wrap",
        [
            lambda files: files,
            lambda files: Ranges(files, [5], [900]),
            lambda files: Weighted(files, np.ones(len(files)), 500),
            lambda files: Presplit(Weighted(files, np.ones(len(files)), 500)),
            lambda files: Mix({"web": files}, [1], len(files)),
        ],
    )
    def test_a_state_notices_other_contents_within_an_epoch(self, tmp_path, wrap):
        def write_and_open(seed, folder):
            (tmp_path / folder).mkdir(exist_ok=True)
            shards = np.random.default_rng(seed).permutation(200_000).reshape(2, -1)
            for number, shard in enumerate(shards):
                np.save(tmp_path / folder / f"{number}.npy", shard)
            return Loader(wrap(Tokens(tmp_path / folder, 200)), 10, shuffle=True)

        loader = write_and_open(1, "here")
        between_epochs = through_json(loader.state_dict())
        take(loader, 3)
        state = through_json(loader.state_dict())
        write_and_open(1, "copy").load_state_dict(state)
        rewritten = write_and_open(2, "here")
        with pytest.raises(StateError, match=r"other contents|'web' has changed"):
            rewritten.load_state_dict(state)
        rewritten.load_state_dict(between_epochs)


class TestDamage:
    def test_one_start_names_every_damaged_file(self, tmp_path):
        folder = write_corpus(tmp_path / "data", "tar", files=30, rows=4)
        paths = sorted(folder.iterdir())
        for path in paths[::2]:
            os.truncate(path, 1100)
        with pytest.raises(FileError, match="15 of the 30 files are damaged") as error:
            len(Tar(folder))
        assert [path for path in paths if path.name in str(error.value)] == paths[::2]

    @pytest.mark.parametrize("workers", [0, 1])
    def test_a_damaged_block_is_skipped_with_its_samples_alone(self, tmp_path, workers):
        path = tmp_path / "a.parquet"
        write_parquet(path, [{"id": id} for id in range(200)], row_group_size=10)
        with path.open("r+b") as file:
            file.seek(pyarrow.parquet.read_metadata(path).row_group(5).column(0).data_page_offset)
            file.write(b"\xff" * 16)
        loader = Loader(Parquet(path), 16, shuffle=True, num_workers=workers)
        with loader, pytest.raises(SampleError, match=r'(?s)row group 5.*on_error="skip"') as error:
            list(loader)
        assert isinstance(error.value, FileError)

        skipping = Loader(Parquet(path), 16, shuffle=True, num_workers=workers, on_error="skip")
        with skipping:
            seen = [id for batch, step in skipping.steps() for id in batch["id"][step.mask]]
        assert sorted(seen) == [*range(50), *range(60, 200)]


def test_a_name_is_shown_without_its_escape_codes(tmp_path):
    with pytest.raises(FileError) as error:
        JsonLines(tmp_path / "\x1b]0;title\x07.jsonl")
    assert r"\x1b]0;title\x07.jsonl" in str(error.value)


def test_no_part_of_a_traceback_or_a_plan_shows_a_name_raw(tmp_path, capsys):
    path = tmp_path / "a\x1b[2J\nb.jsonl"
    path.write_text("{}\n{broken\n")
    with pytest.raises(SampleError) as error:
        list(Loader(JsonLines(path), 2))
    assert main(["plan", str(path), "--batch-size", "2", "--update", "0"]) == 0
    for shown in ("".join(traceback.format_exception(error.value)), capsys.readouterr().out):
        assert r"a\x1b[2J\nb.jsonl" in shown
        assert "\x1b" not in shown
