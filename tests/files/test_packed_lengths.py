"""What `Packed` measures, what it takes from the cache, and what becomes of failures."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from evenfeed import ConfigError, FileError, JsonLines, Loader, Packed, Parquet, Ranges, SampleError
from evenfeed.sources import measuring
from tests.files.test_packed import numbered, rows_of, segments, tokens_in
from tests.files.writing import write_json_lines, write_parquet
from tests.support import flat


@pytest.fixture
def counted(tmp_path):
    """A function for `tokens`, and one that tells how often it was called since the last time."""
    calls = os.open(tmp_path / "calls", os.O_RDWR | os.O_CREAT | os.O_APPEND)

    def tokens(sample):
        os.write(calls, b".")
        return [sample["id"]] * (1 + sample["id"] % 3)

    def count():
        size = os.fstat(calls).st_size
        os.ftruncate(calls, 0)
        return size

    yield tokens, count
    os.close(calls)


def write_file(folder, number, count=500):
    rows = [{"id": number * count + row + 1} for row in range(count)]
    write_json_lines(folder / f"{number}.jsonl", rows)


def expected(ids):
    return sorted(flat([id] * (1 + id % 3) for id in ids))


def test_only_what_is_new_is_measured(tmp_path, counted):
    import torch

    tokens, count = counted
    folder = tmp_path / "data"
    folder.mkdir()

    def measured(select, ids):
        count()
        packed = Packed(select(JsonLines(folder)), 8, tokens=tokens)
        calls = count()
        assert tokens_in(packed) == expected(ids)
        return calls

    def whole(files):
        return files

    write_file(folder, 1)
    write_file(folder, 2)
    # One document is tried before the measuring begins.
    assert measured(lambda files: Ranges(files, [0], [5]), range(501, 506)) == 1 + 5
    assert measured(whole, range(501, 1501)) == 1 + 1000
    write_file(folder, 0)
    assert measured(whole, range(1, 1501)) == 1 + 500
    (folder / "1.jsonl").chmod(0o400)
    assert measured(whole, range(1, 1501)) == 0
    ids = [*range(901, 1501), *range(11, 21)]
    assert measured(lambda files: Ranges(files, [900, 10], [1500, 20]), ids) == 0
    assert measured(lambda files: torch.utils.data.Subset(files, [1400, 3]), [1401, 4]) == 0


def test_one_compressed_file_is_measured_by_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "_SECONDS_WORTH_WORKERS", 0)
    monkeypatch.setattr(measuring, "cores_of_rank", lambda: 2)
    write_json_lines(tmp_path / "a.jsonl.gz", [0] * 4 * 4096)
    parent = os.getpid()
    packed = Packed(JsonLines(tmp_path), 8, tokens=lambda _: [1] * (os.getpid() != parent))
    # The first part is measured here, to see how long that takes.
    assert len(packed) == 3 * 4096 // 8


def test_a_subclass_is_measured_by_its_own_code_and_attributes(tmp_path, counted):
    import torch

    tokens, count = counted
    write_file(tmp_path, 0, 30)

    class Shifted(JsonLines):
        def __init__(self, shift):
            super().__init__(tmp_path / "0.jsonl")
            self.shift = shift

        def __getitem__(self, index):
            return {"id": super().__getitem__(index)["id"] + self.shift}

    class Doubled(torch.utils.data.Subset):
        def __getitem__(self, index):
            return {"id": 2 * super().__getitem__(index)["id"]}

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    for is_cached in (False, True):
        for dataset, ids in [
            (JsonLines(tmp_path / "0.jsonl"), range(1, 31)),
            (Shifted(1), range(2, 32)),
            (Shifted(2), range(3, 33)),
            (Doubled(Shifted(1), [7, 0, 1]), [18, 4, 6]),
            (Doubled(Shifted(2), [7, 0, 1]), [20, 6, 8]),
        ]:
            count()
            packed = Packed(dataset, 8, tokens=tokens)
            assert (count() == 0) == is_cached
            assert tokens_in(packed) == expected(ids)


def test_what_cannot_be_known_is_cached_only_under_a_version(tmp_path, counted, caplog):
    inner, count = counted
    files = numbered(tmp_path, 30)
    lock = threading.Lock()
    most = [3]

    def tokens(sample):
        with lock:
            return inner(sample)[: most[0]]

    for _ in range(2):
        Packed(files, 8, tokens=tokens)
        assert count() > 30
    assert caplog.text.count("tokens_version=") == 1

    Packed(files, 8, tokens=tokens, tokens_version="1")
    count()
    Packed(files, 16, tokens=tokens, tokens_version="1")
    assert count() == 0
    most[0] = 1
    with pytest.raises(SampleError, match="pass a new tokens_version="):
        tokens_in(Packed(files, 8, tokens=tokens, tokens_version="1"))
    assert tokens_in(Packed(files, 8, tokens=tokens, tokens_version="2")) == list(range(1, 31))


# Failures


def failing_while(path, ids, length=2):
    """The file stands for a shortage that passes, of which the function's code shows nothing."""

    def tokens(sample):
        if sample["id"] in ids and os.path.exists(path):
            raise MemoryError
        return [sample["id"]] * (length if sample["id"] in ids else 2)

    return tokens


def test_a_failure_is_measured_again_at_each_start(tmp_path, caplog):
    files = numbered(tmp_path, 100)
    shortage = tmp_path / "shortage"
    shortage.touch()
    tokens = failing_while(shortage, {50}, length=20)
    for _ in range(2):
        caplog.clear()
        Packed(files, 8, tokens=tokens)
        assert "Document 49 raised MemoryError" in caplog.text
    shortage.unlink()
    for _ in range(2):
        assert tokens_in(Packed(files, 8, tokens=tokens)).count(50) == 20


def test_a_start_at_which_most_documents_failed_leaves_no_trace(tmp_path):
    files = numbered(tmp_path, 100)
    shortage = tmp_path / "shortage"
    shortage.touch()
    tokens = failing_while(shortage, range(20, 99))
    with pytest.raises(ConfigError, match="Most documents give no tokens"):
        Packed(files, 8, tokens=tokens)
    shortage.unlink()
    assert len(Packed(files, 8, tokens=tokens)) == 25


def test_a_failure_that_comes_once_does_not_change_the_rows():
    failures = [OSError("busy")]

    def tokens(number):
        if number == 5 and failures:
            raise failures.pop()
        return [number] * 2

    assert len(Packed(range(1, 9), 8, tokens=tokens)) == 2
    assert not failures


RANK = """
import os, sys
import evenfeed

def tokens(sample):
    if sample["id"] == 50 and os.path.exists("shortage"):
        raise MemoryError
    return [1] * 2

print("launched", flush=True)
input()
print(len(evenfeed.Packed(evenfeed.JsonLines(sys.argv[1]), 8, tokens=tokens)))
"""


def test_ranks_of_one_start_agree_though_a_failure_hits_only_the_first(tmp_path):
    numbered(tmp_path, 100)
    for name in ("short", "sound"):
        (tmp_path / name).mkdir()
    (tmp_path / "short/shortage").touch()

    def rows_of_ranks(*names):
        command = [sys.executable, "-c", RANK, tmp_path / "a.jsonl"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        ranks = [subprocess.Popen(command, cwd=tmp_path / name, **pipes) for name in names]
        for rank in ranks:
            rank.stdout.readline()
        return [int(rank.communicate("\n")[0]) for rank in ranks]

    assert rows_of_ranks("short", "sound") == [26, 26]
    assert rows_of_ranks("sound", "short") == [25, 25]


def test_a_fault_of_the_store_is_no_failure_of_a_document(tmp_path):
    for number in range(3):
        write_file(tmp_path, number, 10)
    files = JsonLines(tmp_path)
    (tmp_path / "1.jsonl").unlink()
    with pytest.raises(FileError, match=r"1\.jsonl"):
        Packed(files, 8, tokens=lambda sample: [1])


def test_a_damaged_block_costs_only_its_own_documents(tmp_path):
    import pyarrow.parquet

    path = tmp_path / "a.parquet"
    write_parquet(path, [{"input_ids": [id]} for id in range(1, 101)], row_group_size=10)
    column = pyarrow.parquet.read_metadata(path).row_group(3).column(0)
    data = np.fromfile(path, np.uint8)
    data[column.data_page_offset : column.data_page_offset + 8] = 255
    data.tofile(path)
    rows = rows_of(Loader(Packed(Parquet(path), 8), 32, on_error="skip"))
    assert sorted(flat(flat(map(segments, rows)))) == [*range(1, 31), *range(41, 101)]
