"""What `Packed` measures, what it takes from the cache, and what becomes of failures."""

import os
import threading

import numpy as np
import pytest

from evenfeed import (
    ConfigError,
    FileError,
    JsonLines,
    Loader,
    Packed,
    Parquet,
    Ranges,
    StateError,
    WorkerError,
)
from evenfeed.sources import measuring
from tests.files.test_packed import numbered, rows_of, segments, tokens_in
from tests.files.writing import write_json_lines, write_parquet
from tests.support import flat, take


@pytest.fixture
def counted(tmp_path):
    """A function for `tokens`, and one that tells how often it was called since the last time."""
    calls = os.open(tmp_path / ".calls", os.O_RDWR | os.O_CREAT | os.O_APPEND)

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
    stale = Packed(files, 8, tokens=tokens, tokens_version="1")
    with pytest.raises(ConfigError, match="pass a new tokens_version="):
        list(Loader(stale, 4, on_error="skip"))
    assert tokens_in(Packed(files, 8, tokens=tokens, tokens_version="2")) == list(range(1, 31))


# Failures


def failing_while(path, ids, length=2, error=ValueError):
    """The file stands for a cause that passes, of which the function's code shows nothing."""

    def tokens(sample):
        if sample["id"] in ids and os.path.exists(path):
            raise error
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
        assert "Document 49 raised ValueError" in caplog.text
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


@pytest.mark.parametrize(("error", "cores"), [(MemoryError, 1), (OSError, 2)])
def test_a_fault_of_the_machine_stops_the_measuring_and_keeps_its_work(
    error, cores, tmp_path, counted, monkeypatch
):
    monkeypatch.setattr(measuring, "_SECONDS_WORTH_WORKERS", 0)
    monkeypatch.setattr(measuring, "cores_of_rank", lambda: cores)
    inner, count = counted
    for number in range(4):
        write_file(tmp_path, number, 10)
    calls, shortage = str(tmp_path / ".calls"), str(tmp_path / "shortage")

    def tokens(sample):
        if os.path.exists(shortage) and os.path.getsize(calls) > 25:
            raise error("short")
        return inner(sample)

    open(shortage, "w").close()
    with pytest.raises(error if cores == 1 else WorkerError, match="short"):
        Packed(JsonLines(tmp_path / "*.jsonl"), 8, tokens=tokens)
    os.unlink(shortage)
    count()
    packed = Packed(JsonLines(tmp_path / "*.jsonl"), 8, tokens=tokens)
    assert 1 < count() <= 1 + 30
    assert tokens_in(packed) == expected(range(1, 41))


def test_an_epoch_is_finished_by_failing_a_mended_document_again(tmp_path):
    files = numbered(tmp_path, 100)
    cause = tmp_path / "cause"
    cause.touch()

    def loader(tokens):
        return Loader(Packed(files, 8, tokens=tokens), 2, shuffle=True, seed=0, on_error="skip")

    first = loader(failing_while(cause, {50}))
    take((step.mask for _, step in first.steps()), 3)
    state = first.state_dict()
    first.load_state_dict(state)
    rest = list(map(segments, rows_of(first)))
    cause.unlink()
    with pytest.raises(StateError, match="rows of 8 tokens"):
        loader(failing_while(cause, {50})).load_state_dict(state)
    resumed = loader(failing_while(tmp_path, {50}))
    resumed.load_state_dict(state)
    assert list(map(segments, rows_of(resumed))) == rest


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
