"""What is read, cached and shared, and what happens when the files or the cache fail."""

import http.server
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import threading
from collections import Counter

import numpy as np
import psutil
import pytest

from evenfeed import (
    EvenfeedWarning,
    FileError,
    JsonLines,
    Loader,
    Ranges,
    Schedule,
    StateError,
    Tar,
    Tokens,
)
from evenfeed.sources.files import clients, store
from tests.files.conftest import wait_for_read_ahead
from tests.files.writing import (
    FORMATS,
    counting_filesystem,
    open_corpus,
    stored_ids,
    write_corpus,
    write_json_lines,
)
from tests.support import flat, take, through_json

every_format = pytest.mark.parametrize("suffix", FORMATS)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def checked_epoch(loader, to_stored=lambda ids: ids):
    """The real ids, each of which must be the one that its row holds."""
    seen = []
    for batch, step in loader.steps():
        assert stored_ids(batch) == np.asarray(to_stored(step.ids)).tolist()
        seen += step.ids[step.mask].tolist()
    return seen


def remote(folder, suffix, cache, **options):
    """A source with a cache of its own, and its file system, which has not counted the index."""
    filesystem = counting_filesystem()
    source = open_corpus(folder, suffix, filesystem=filesystem, cache_dir=cache, **options)
    len(source)
    filesystem.ranges.clear()
    return source, filesystem


def in_forks(work, count):
    clients.import_pyarrow()
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    start = context.Barrier(count)

    def run(number):
        start.wait()
        results.put(work(number))

    processes = [context.Process(target=run, args=(number,)) for number in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * count
    return [results.get() for _ in processes]


@every_format
@pytest.mark.parametrize("workers", [{"worker_type": "process"}, {"worker_type": "thread"}])
def test_workers_give_every_stored_sample_once(corpus, tmp_path, suffix, workers):
    local = open_corpus(corpus(suffix), suffix)
    for source in (local, remote(corpus(suffix), suffix, tmp_path)[0]):
        with Loader(source, 100, shuffle=True, num_workers=2, **workers) as loader:
            assert sorted(checked_epoch(loader)) == list(range(len(source)))


@every_format
def test_a_source_that_has_been_read_can_be_pickled_without_its_data(corpus, suffix):
    source = open_corpus(corpus(suffix), suffix)
    expected = stored_ids(Loader(source, 100, shuffle=True).peek())
    saved = pickle.dumps(source)
    assert len(saved) < 30_000
    assert stored_ids(Loader(pickle.loads(saved), 100, shuffle=True).peek()) == expected


def read_by_ranks(folder, suffix, tmp_path, view=lambda source: source, **options):
    """What 8 ranks read between them, over the size of the files."""
    total = 0
    for rank in range(8):
        source, filesystem = remote(folder, suffix, tmp_path / str(rank))
        loader = Loader(view(source), shuffle=True, rank=rank, world_size=8, **options)
        for _, step in loader.steps():
            assert step.mask is not None
        wait_for_read_ahead()
        total += filesystem.bytes_read
    return total / size_of(folder)


@every_format
def test_eight_ranks_together_read_little_more_than_the_data(corpus, tmp_path, suffix):
    assert read_by_ranks(corpus(suffix), suffix, tmp_path, global_batch_size=256) < 1.25


def test_reads_stay_local_under_a_schedule(corpus, tmp_path):
    schedule = Schedule({"small": 64, "large": 256})
    assert read_by_ranks(corpus("tar"), "tar", tmp_path, batching=schedule) < 1.25


@pytest.mark.parametrize("kind", ["Ranges", "random_split"])
def test_reads_stay_local_in_a_training_part(corpus, tmp_path, kind):
    import torch

    def part(source):
        if kind == "Ranges":
            return Ranges(source, [4000, 0], [8000, 3200])
        generator = torch.Generator().manual_seed(0)
        return torch.utils.data.random_split(source, [0.9, 0.1], generator)[0]

    assert read_by_ranks(corpus("tar"), "tar", tmp_path, part, global_batch_size=256) < 1.25
    view = part(Tar(corpus("tar")))
    stored = np.r_[4000:8000, :3200] if kind == "Ranges" else np.array(view.indices)
    assert sorted(checked_epoch(Loader(view, 256, shuffle=True), stored.take)) == list(range(7200))


@pytest.mark.parametrize("suffix", ["jsonl", "tar", "npy"])
def test_a_late_resume_reads_one_block_a_lane_and_then_goes_ahead(corpus, tmp_path, suffix):
    source, filesystem = remote(corpus(suffix), suffix, tmp_path, lanes=4)
    saver = Loader(source, 4, shuffle=True)
    saver.seek(len(saver) * 9 // 10)
    loader = Loader(source, 4, shuffle=True)
    loader.load_state_dict(saver.state_dict())
    batches = loader.steps()
    next(batches)
    wait_for_read_ahead()
    assert filesystem.ranges.total() == 4

    for _ in range(2):
        take(batches, 1)
    for _ in range(100):
        take(batches, 1)
        wait_for_read_ahead()
    # From here on the store fails, so only blocks that were fetched ahead can be read.
    filesystem.failures = 10**9
    assert len(take(batches, 12)) == 12


def test_processes_that_start_together_index_and_fetch_each_file_once(corpus, tmp_path):
    def run(rank):
        filesystem = counting_filesystem()
        source = JsonLines(corpus("jsonl"), filesystem=filesystem, cache_dir=tmp_path)
        seen = checked_epoch(Loader(source, 250, rank=rank, world_size=4))
        wait_for_read_ahead()
        return filesystem.bytes_read, seen

    data = size_of(corpus("jsonl"))
    counts, seen = zip(*in_forks(run, 4), strict=True)
    fingerprints = 8 * 3 * 32 * 1024
    assert sum(counts) == 2 * data + fingerprints
    assert sorted(flat(seen)) == list(range(8000))
    assert not [*tmp_path.rglob("*.part"), *tmp_path.rglob("v*.lock")]


@pytest.mark.parametrize(("suffix", "most"), [("jsonl", 8), ("tar", 32)])
def test_the_index_is_small_lies_outside_the_data_and_is_built_once(corpus, tmp_path, suffix, most):
    before = sorted(corpus(suffix).iterdir())
    source, filesystem = remote(corpus(suffix), suffix, tmp_path)
    assert 0 < size_of(tmp_path) < most * len(source)
    assert sorted(corpus(suffix).iterdir()) == before
    len(open_corpus(corpus(suffix), suffix, filesystem=filesystem, cache_dir=tmp_path))
    assert not filesystem.ranges


def test_a_changed_file_is_indexed_again_even_with_its_old_size_and_time(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("1\n234\n")
    status = path.stat()
    assert list(JsonLines(path)) == [1, 234]
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_text("123\n4\n")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert list(JsonLines(path)) == [123, 4]


@every_format
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_file_that_is_cut_short_in_mid_epoch_is_an_error_even_when_skipping(
    tmp_path, suffix, is_remote
):
    folder = write_corpus(tmp_path / "data", suffix, files=2, rows=600)
    source = open_corpus(folder, suffix, filesystem=counting_filesystem() if is_remote else None)
    batches = iter(Loader(source, 10, on_error="skip"))
    next(batches)
    for path in folder.iterdir():
        os.truncate(path, 100)
    with pytest.raises(FileError, match=r"part-00\d.* has been changed, cut short or removed"):
        list(batches)


def test_a_state_names_its_files_but_not_their_folder(tmp_path):
    folder = write_corpus(tmp_path / "data", "jsonl", files=3, rows=10)
    loader = Loader(JsonLines(folder), 5, shuffle=True)
    between_epochs = through_json(loader.state_dict())
    seen = flat(map(stored_ids, take(loader, 2)))
    state = through_json(loader.state_dict())

    moved = Loader(JsonLines(shutil.copytree(folder, tmp_path / "moved")), 5, shuffle=True)
    moved.load_state_dict(state)
    assert sorted(seen + checked_epoch(moved)) == list(range(30))

    files = sorted(folder.iterdir())
    write_json_lines(tmp_path / "more.jsonl", [{"id": 0}])
    for others in (files[::-1], files[:2], [*files, tmp_path / "more.jsonl"]):
        other = Loader(JsonLines(others), 5, shuffle=True)
        with pytest.raises(StateError, match=r"source was '3 JSON Lines file\(s\)"):
            other.load_state_dict(state, resize=True)
        with pytest.raises(StateError, match="resize=True to begin the next epoch"):
            other.load_state_dict(between_epochs)
        other.load_state_dict(between_epochs, resize=True)


def test_the_batch_size_can_change_in_mid_epoch(corpus):
    source = Tar(corpus("tar"))
    first = Loader(source, 100, shuffle=True)
    seen = flat(map(stored_ids, take(first, 7)))
    second = Loader(source, 73, shuffle=True)
    second.load_state_dict(first.state_dict(), resize=True)
    assert sorted(seen + checked_epoch(second)) == list(range(8000))


def test_a_batch_of_sorted_data_comes_from_many_places_and_epochs_differ(corpus):
    loader = Loader(Tar(corpus("tar")), 64, shuffle=True)
    steps = np.array([loader.ids_at(update) for update in range(2 * len(loader))])
    assert np.mean([len(set(ids // 80)) for ids in steps]) > 25
    first, second = (np.argsort(half.reshape(-1)) for half in np.split(steps, 2))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.2
    assert abs(np.corrcoef(first, np.arange(8000))[0, 1]) < 0.2


def test_a_subclass_keeps_its_own_samples(corpus):
    class Doubled(Tar):
        def __getitem__(self, index):
            return 2 * int(super().__getitem__(index)["id"])

    batch, step = next(Loader(Doubled(corpus("tar")), 50, shuffle=True).steps())
    assert batch.tolist() == (2 * step.ids).tolist()
    assert step.ids.tolist() == Loader(Tar(corpus("tar")), 50, shuffle=True).ids_at(0).tolist()


def test_open_blocks_and_descriptors_do_not_grow_with_the_data(tmp_path):
    folder = write_corpus(tmp_path / "data", "npy", files=400, rows=8)
    process = psutil.Process()
    before = process.num_fds()
    most = Counter()
    for _ in Loader(open_corpus(folder, "npy", lanes=4), 16, shuffle=True):
        maps = sum(str(folder) in line for line in open("/proc/self/maps").readlines())  # noqa: SIM115
        most |= Counter(maps=maps, descriptors=process.num_fds() - before)
    assert 0 < most["maps"] <= 32
    assert most["descriptors"] <= 130


class TestCache:
    def test_it_keeps_to_its_limit(self, corpus, tmp_path):
        source, _ = remote(corpus("jsonl"), "jsonl", tmp_path, cache_bytes=1_000_000, lanes=4)
        sizes = []
        for batch, step in Loader(source, 100, shuffle=True).steps():
            assert stored_ids(batch) == step.ids.tolist()
            wait_for_read_ahead()
            sizes.append(size_of(tmp_path / "blocks"))
        assert 500_000 < max(sizes) <= 1_000_000

    @pytest.mark.parametrize("limit", [0, 1000])
    def test_blocks_that_do_not_fit_are_read_all_the_same(self, corpus, tmp_path, limit):
        source = open_corpus(corpus("parquet"), "parquet", cache_dir=tmp_path, cache_bytes=limit)
        assert len(checked_epoch(Loader(source, 500, shuffle=True))) == 8000
        wait_for_read_ahead()
        assert size_of(tmp_path / "blocks") == 0

    @every_format
    def test_one_that_cannot_be_written_makes_a_slower_run(self, corpus, tmp_path, suffix, caplog):
        (tmp_path / "file").touch()
        source, _ = remote(corpus(suffix), suffix, tmp_path / "file/cache")
        assert len(checked_epoch(Loader(source, 500, shuffle=True))) == len(source)
        assert "cannot be written" in caplog.text

    def test_a_disk_that_fills_up_leaves_no_partial_entry(self, corpus, tmp_path):
        def run(_):
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
            source = open_corpus(folder, "parquet", cache_dir=tmp_path)
            seen = checked_epoch(Loader(source, 500, shuffle=True))
            wait_for_read_ahead()
            return len(set(seen))

        folder = corpus("parquet")
        assert in_forks(run, 1) == [8000]
        assert not list(tmp_path.glob("blocks/v*"))

    @pytest.mark.parametrize("damage", ["emptied", "cut short", "overwritten"])
    def test_damaged_entries_are_made_again(self, corpus, tmp_path, damage):
        checked_epoch(Loader(remote(corpus("jsonl"), "jsonl", tmp_path)[0], 500))
        wait_for_read_ahead()
        for path in tmp_path.glob("*/v*"):
            data = path.read_bytes()
            half = len(data) // 2
            overwritten = data[:half] + b"7" * 8 + data[half + 8 :]
            path.write_bytes({"emptied": b"", "cut short": data[:half]}.get(damage, overwritten))
        again = remote(corpus("jsonl"), "jsonl", tmp_path)[0]
        assert list(again) == list(JsonLines(corpus("jsonl")))


def test_a_read_that_fails_is_tried_again_and_then_reported(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_FIRST_PAUSE", 0.001)
    source, filesystem = remote(corpus("tar"), "tar", tmp_path)
    filesystem.failures = 5
    assert source[0]["id"] == b"0"

    monkeypatch.setattr(store, "SECONDS_TO_RETRY_READS", 0.05)
    filesystem.failures = 10**9
    loader = Loader(source, 1000, on_error="skip")
    with pytest.raises(FileError, match=r"part-000.tar could not be read in \d+ tries: .* reset"):
        list(loader)
    filesystem.failures = 0
    assert checked_epoch(loader) == list(range(8000))


@pytest.mark.parametrize("length", [50, 16_000])
def test_a_subclass_may_have_another_length(corpus, length):
    class Twice(JsonLines):
        def __len__(self):
            return length

        def __getitem__(self, index):
            return 2 * super().__getitem__(index // 2)["id"] + index % 2

    loader = Loader(Twice(corpus("jsonl")), 500, shuffle=True)
    assert sorted(flat(batch.tolist() for batch in loader)) == list(range(length))


def test_a_file_that_is_rewritten_while_it_is_open_is_an_error(tmp_path):
    path = tmp_path / "a.jsonl"
    write_json_lines(path, ["old"] * 100)
    os.utime(path, (0, 0))
    batches = iter(Loader(JsonLines(path), 10, on_error="skip"))
    next(batches)
    write_json_lines(path, ["new"] * 100)
    with pytest.raises(FileError, match="has been changed"):
        next(batches)


def test_a_web_servers_file_is_fetched_again_after_it_has_been_replaced(tmp_path):
    import fsspec

    class Ranged(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", "8")
            if "timeless" not in self.path:
                self.send_header("ETag", (tmp_path / "a.bin").read_bytes().hex())
            self.end_headers()

        def do_GET(self):
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.send_response(206)
            self.end_headers()
            self.wfile.write((tmp_path / "a.bin").read_bytes()[first : last + 1])

    def replace_and_open(token, name="a.bin"):
        (tmp_path / "a.bin").write_bytes(bytes([token] * 8))
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        return Tokens(url, 4, dtype="uint8", filesystem=fsspec.filesystem("http"))

    with http.server.HTTPServer(("127.0.0.1", 0), Ranged) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            unread = replace_and_open(1)
            for token in (2, 3):
                assert replace_and_open(token)[0]["input_ids"].tolist() == [token] * 4
            with pytest.raises(FileError, match="has been changed"):
                unread[0]
            with pytest.warns(EvenfeedWarning, match="gives no time or checksum"):
                replace_and_open(4, "timeless.bin")
        finally:
            server.shutdown()
