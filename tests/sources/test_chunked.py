"""`Chunked`, and the arrays of HDF5 and Zarr without it."""

import multiprocessing
import os
import pickle
import random
import runpy
import signal
import sys
import tempfile
import threading
from collections import Counter

import h5py
import numpy as np
import pytest
import torch
import zarr
from torch.utils.data import Subset

from evenfeed import (
    Buckets,
    Chunked,
    ConfigError,
    EvenfeedError,
    FileError,
    Loader,
    Mix,
    Packed,
    Ranges,
    SampleError,
    StateError,
    TokenBudget,
    Weighted,
)
from evenfeed.sources import chunked
from evenfeed.sources.chunk_shelves import Room
from evenfeed.torch import DataLoader
from tests.support import ROOT, flat

VALUES = np.arange(203 * 4, dtype=np.float32).reshape(203, 4)
NAMES = [f"row {row}" for row in range(len(VALUES))]
# Persistent workers would read on into the next epoch.
FORKED = {"num_workers": 2, "persistent_workers": False}
THREADS = FORKED | {"worker_type": "thread"}
WORKERS = [{}, FORKED, THREADS]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_dataset("x", data=VALUES, chunks=(16, 4), compression="gzip")
        file.create_dataset("big-endian", data=np.arange(len(VALUES)), dtype=">i4")
    names = zarr.create_array(folder / "names", shape=len(NAMES), dtype=str)
    names[:] = NAMES
    with h5py.File(folder / "all.h5") as file:
        yield {
            "hdf5": file["x"],
            "zarr": zarr.create_array(folder / "x", data=VALUES, chunks=(16, 4)),
            "ids": zarr.create_array(folder / "ids", data=np.arange(len(VALUES))),
            "big-endian": file["big-endian"],
            "names": names,
        }


@pytest.fixture
def spawning():
    usual = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(usual, force=True)


class Logged:
    """Row i is i. Each read of any process is noted in a file, with its first row."""

    def __init__(self, log, length):
        self.log = log
        self.values = np.arange(length)
        log.touch()

    def __len__(self):
        return len(self.values)

    def __getitem__(self, key):
        if self.values[key].size:
            with self.log.open("a") as file:
                print(getattr(key, "start", key), file=file)
        return self.values[key]

    def reads(self):
        return Counter(map(int, self.log.read_text().split()))


class LoggedArray(Logged):
    dtype = np.dtype(np.int64)
    ndim = 1

    @property
    def shape(self):
        return self.values.shape


def rows_of(loader):
    return flat(batch[step.mask].tolist() for batch, step in loader.steps())


def assert_reads(data, workers):
    seen = []
    for batch, step in Loader(data, 32, shuffle=True, **workers).steps():
        for key, column in batch.items():
            expected = {"ids": step.ids, "names": np.array(NAMES)[step.ids]}
            assert np.array_equal(column, expected.get(key, VALUES[step.ids])), key
        seen += step.ids.tolist()
    assert sorted(seen) == list(range(len(VALUES)))


@pytest.mark.parametrize("workers", WORKERS)
def test_stored_arrays_are_read_with_and_without_chunked(stored, workers):
    numbers = {key: stored[key] for key in ("hdf5", "zarr", "ids")}
    with_text = numbers | {"names": stored["names"]}
    for data in (with_text, Chunked(numbers, 16, lanes=3), Chunked(with_text, 16, lanes=3)):
        assert_reads(data, workers)


@pytest.mark.slow
def test_a_spawned_worker_opens_the_arrays_again_and_shares_the_chunks(stored, spawning):
    columns = {key: stored[key] for key in ("hdf5", "zarr", "ids")}
    sources = [columns, Chunked(columns, 16), Chunked(Ranges(columns, [0], [len(VALUES)]), 16)]
    mix = Mix(sources, [1, 1, 1], 90)
    for batch, _ in Loader(mix, 30, shuffle=True, **FORKED).steps():
        assert np.array_equal(batch["hdf5"], VALUES[batch["ids"]])
        assert np.array_equal(batch["zarr"], VALUES[batch["ids"]])


def test_an_hdf5_file_that_is_being_written_is_not_sent_to_a_worker(tmp_path, spawning):
    with h5py.File(tmp_path / "open.h5", "w") as file:
        loader = Loader(file.create_dataset("x", data=VALUES), 8, **FORKED)
        with pytest.raises(EvenfeedError, match=r'h5py\.File\(path, "r"\)'):
            loader.peek()


def test_a_zarr_array_alone_is_an_array(stored):
    for data, first in ((stored["zarr"], 0), (Ranges(stored["zarr"], [5], [50]), 5)):
        for options in ({}, {"transform": lambda sample, _: sample}):
            batch, step = next(DataLoader(data, 8, shuffle=True, **options).steps())
            assert torch.equal(batch, torch.from_numpy(VALUES[step.ids + first]))


@pytest.mark.parametrize("options", [{}, {"transform": lambda sample, _: sample}])
def test_a_tuple_gives_a_list_of_tensors(stored, options):
    data = Chunked((stored["zarr"], stored["big-endian"]), 16)
    (values, ids), step = next(DataLoader(data, 8, shuffle=True, **options).steps())
    assert ids.tolist() == step.ids.tolist()
    assert torch.equal(values, torch.from_numpy(VALUES[step.ids]))
    assert np.array_equal(data[-1][0], VALUES[-1])


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(("kind", "stride"), [(LoggedArray, 40), (Logged, 1)])
def test_each_chunk_is_read_once_by_all_workers_together(tmp_path, kind, stride, workers):
    dataset = kind(tmp_path / "log", 1003)
    rows = rows_of(Loader(Chunked(dataset, 40, lanes=4), 16, shuffle=True, **workers))
    assert sorted(rows) == list(range(1003)) != rows
    assert dataset.reads() == Counter(range(0, 1003, stride))


@pytest.mark.parametrize("worker_type", ["process", "thread"])
def test_workers_that_push_out_each_others_chunks_get_the_right_rows(worker_type, monkeypatch):
    monkeypatch.setattr(chunked, "_ROOM_FOR_LANES", (0, 0))
    texts = [str(row) * (row % 50) for row in range(1500)]
    # No chunk is ever finished, and there are three slots.
    data = Subset(Chunked(texts, 6, lanes=1), range(0, 1500, 2))
    for batch, step in Loader(
        data, 7, shuffle=True, num_workers=4, worker_type=worker_type
    ).steps():
        assert batch == [texts[2 * id] for id in step.ids]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(("kind", "stride"), [(LoggedArray, 10), (Logged, 1)])
def test_each_chunk_is_read_once_though_its_rows_wait_in_buckets(tmp_path, kind, stride, shuffle):
    lengths = np.random.default_rng(0).integers(1, 100, 600)
    for number, batching in enumerate([TokenBudget(lengths, 1024), Buckets(lengths % 5, 16)]):
        dataset = kind(tmp_path / f"log{number}", 600)
        loader = Loader(Chunked(dataset, 10, lanes=2), batching=batching, shuffle=shuffle)
        assert sorted(rows_of(loader)) == list(range(600))
        assert dataset.reads() == Counter(range(0, 600, stride))


def test_each_document_is_read_once_by_packed(tmp_path):
    dataset = Logged(tmp_path / "log", 600)
    documents = Chunked(dataset, 10, lanes=2)
    packed = Packed(documents, 16, lengths=[2] * 600, tokens=lambda row: [row, row])
    before = dataset.reads().total()
    assert sum(len(batch["input_ids"]) for batch in Loader(packed, 4, shuffle=True)) == 75
    assert dataset.reads().total() - before <= 600 + 10


def test_a_shelf_of_samples_keeps_to_its_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(chunked, "_ROOM_FOR_LANES", (512, 1 << 20))
    # No chunk is ever finished, and together they have 10 MB.
    data = Subset(Chunked([bytes(50_000)] * 200, 2, lanes=1), range(0, 200, 2))
    most = max(bytes_in_files_without_name(tmp_path) for _ in Loader(data, 4, shuffle=True))
    assert 400_000 < most < 1 << 20


def test_a_worker_that_is_forked_while_a_thread_decodes_does_not_wait_for_ever():
    began, may_end = threading.Event(), threading.Event()

    class Slow(list):
        def __getitem__(self, index):
            if not began.is_set():
                began.set()
                may_end.wait(20)
            return {"input_ids": [index + 1]}

    # The two loaders share the chunks of one `Packed`.
    packed = Packed(Chunked(Slow(range(8)), 8), 2, lengths=[1] * 8)
    thread = threading.Thread(target=list, args=[Loader(packed, 4)])
    thread.start()
    assert began.wait(20)
    threading.Timer(0.5, may_end.set).start()
    [batch] = Loader(packed, 4, num_workers=1, timeout=5, persistent_workers=False)
    thread.join()
    assert sorted(batch["input_ids"].ravel()) == list(range(1, 9))


def test_numbers_are_not_cast_to_the_dtype_that_they_were_packed_in():
    class Scaled:
        """A variable of netCDF4 with a `scale_factor` is like this."""

        dtype = np.dtype(np.int16)
        ndim = 2
        shape = VALUES.shape

        def __getitem__(self, key):
            return VALUES[key] / 8

    assert np.array_equal(Loader(Chunked(Scaled(), 16), 8).peek(), VALUES[:8] / 8)


def test_a_mask_is_kept_and_big_endian_rows_beside_text_become_tensors(stored):
    masked = np.ma.masked_equal(VALUES, 1)
    assert Loader(Chunked(masked, 16), 2).peek().tolist() == masked[:2].tolist()
    data = Chunked({"x": VALUES.astype(">f4"), "name": stored["names"]}, 16)
    assert DataLoader(data, 2).peek()["x"].tolist() == VALUES[:2].tolist()


def test_packed_keeps_nothing_from_an_earlier_pass():
    documents = [{"input_ids": [1]} for _ in range(40)]
    loader = Loader(Packed(Chunked(documents, 40), 2, lengths=[1] * 40), 4)
    next(iter(loader))
    documents[:] = [{"input_ids": [2]}] * 40
    loader.set_epoch(0)
    assert all((batch["input_ids"] == 2).all() for batch in loader)


def test_ranks_share_only_the_chunks_between_them(tmp_path):
    dataset = LoggedArray(tmp_path / "log", 5003)
    options = {"global_batch_size": 64, "shuffle": True, "world_size": 4, "last_batch": "drop"}
    for rank in range(4):
        rows_of(Loader(Chunked(dataset, 50), rank=rank, **options))
    assert dataset.reads().total() <= 101 + 3


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (lambda data: Ranges(data, [500, 5], [700, 95]), [*range(5, 95), *range(500, 700)]),
        (lambda data: Subset(data, list(range(999, 0, -3))), range(3, 1000, 3)),
        (lambda data: Mix([data, np.full(9, -1)], [4, 1], 1250), [-1] * 250 + [*range(1000)]),
    ],
)
def test_other_sources_keep_to_its_chunks(tmp_path, wrap, expected):
    dataset = LoggedArray(tmp_path / "log", 1000)
    rows = rows_of(Loader(wrap(Chunked(dataset, 40, lanes=4)), 16, shuffle=True, **FORKED))
    assert sorted(rows) == list(expected)
    assert set(dataset.reads().values()) == {1}


def test_it_can_be_weighted_and_packed():
    draws = Weighted(Chunked(np.arange(100), 10), np.arange(100) % 2, 50)
    assert {row % 2 for row in rows_of(Loader(draws, 10))} == {1}
    documents = Chunked([{"input_ids": [n] * (1 + n % 4)} for n in range(1, 60)], 8, lanes=2)
    batches = Loader(Packed(documents, 8), 2, shuffle=True)
    tokens = flat(batch["input_ids"][batch["segment_ids"] > 0].tolist() for batch in batches)
    assert Counter(tokens) == {n: 1 + n % 4 for n in range(1, 60)}


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_nothing_is_kept_from_an_earlier_pass(tmp_path, workers):
    array = zarr.create_array(tmp_path / "x", data=np.zeros(4000), chunks=(1000,))
    loader = Loader(Chunked(array, 1000), 100, shuffle=True, prefetch_bytes=1 << 20, **workers)
    assert not next(iter(loader)).any()
    array[:] = 1
    loader.set_epoch(0)
    assert rows_of(loader) == [1] * 4000


@pytest.mark.parametrize("workers", [{}, THREADS, {"num_workers": 2, "persistent_workers": True}])
def test_a_dataset_is_told_its_epoch_and_read_again(workers):
    class Epochs(list):
        def set_epoch(self, epoch):
            self[:] = [epoch] * len(self)

    mix = Mix([Chunked(Epochs([-1] * 100), 50)], [1], 20)
    batches = Loader(mix, 10, shuffle=True, **workers).steps(epochs=3)
    assert [set(batch.tolist()) for batch, _ in batches] == [{0}, {0}, {1}, {1}, {2}, {2}]


def test_a_dataset_that_draws_gets_the_draws_of_plain_data_and_is_told(caplog):
    class Noisy(list):
        def __getitem__(self, index):
            return np.array([index, random.random() if index % 5 == 3 else 0])

    plain = sorted(rows_of(Loader(Noisy(range(300)), 8, shuffle=True)))
    for workers in (2, 0):
        data = Chunked(Noisy(range(300)), 4, lanes=2)
        assert sorted(rows_of(Loader(data, 8, shuffle=True, num_workers=workers))) == plain
    assert caplog.text.count("draws random numbers") == 1


def test_a_tensor_is_kept_without_the_rest_of_its_storage(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    table = torch.arange(100_000).reshape(1000, 100)
    data = Chunked(torch.utils.data.TensorDataset(table), 10, lanes=2)
    steps = DataLoader(data, 20, shuffle=True).steps()
    for _ in range(49):
        [batch], step = next(steps)
        assert torch.equal(batch, table[step.ids])
    assert 0 < bytes_in_files_without_name(tmp_path) < 200_000


def bytes_in_files_without_name(folder):
    if sys.platform != "linux":
        pytest.skip("This needs /proc.")
    paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    ours = [path for path in paths if os.path.realpath(path).startswith(str(folder))]
    return max((os.stat(path).st_blocks * 512 for path in ours), default=0)


def test_it_holds_three_chunks_a_lane_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gigabyte = np.broadcast_to(np.ones(1 << 18, np.uint8), (4096, 1 << 18))
    # No chunk is ever finished, since only one of its rows is chosen.
    data = Subset(Chunked(gigabyte, 16, lanes=8), range(0, 640, 16))
    loader = Loader(data, 8, shuffle=True)
    most = max(bytes_in_files_without_name(tmp_path) for _ in loader)
    assert 8 * (4 << 20) < most < 25 * (4 << 20)
    loader.close()
    assert (bytes_in_files_without_name(tmp_path), os.listdir(tmp_path)) == (0, [])


def test_a_worker_on_another_machine_gets_chunks_of_its_own(tmp_path):
    dataset = LoggedArray(tmp_path / "log", 100)
    here = Chunked(dataset, 10).open_shelf(Room(3, 0, 0))
    there = pickle.loads(pickle.dumps(here))
    for shelf in (here, there, here, there):
        batch = shelf.empty_batch(2, np.empty)
        assert not len(shelf.fill(batch, np.array([37, 31])))
        assert batch[0].tolist() == [37, 31]
    assert dataset.reads() == {30: 2}


def test_a_pickle_of_packed_chunks_loads_more_than_once():
    packed = Packed(Chunked({"input_ids": np.arange(200).reshape(40, 5)}, 16), 20)
    first = packed[0]["input_ids"].tolist()
    pickled = pickle.dumps(packed)
    assert [pickle.loads(pickled)[0]["input_ids"].tolist() for _ in range(2)] == [first] * 2


def test_a_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(FileError, match=r"missing.*TMPDIR"):
        Loader(Chunked(VALUES, 16), 8).peek()


def test_a_damaged_chunk_costs_only_its_own_rows(tmp_path):
    array = zarr.create_array(tmp_path / "x", data=np.arange(1, 65), chunks=(8,))
    (tmp_path / "x/c/2").write_bytes(b"not zstd")
    data = Chunked(array, 16, lanes=4)
    with pytest.raises(SampleError, match=r"Reading sample (1[6-9]|2[0-3]) "):
        rows_of(Loader(data, 8, shuffle=True))
    rows = rows_of(Loader(data, 8, shuffle=True, on_error="skip", max_skipped=1.0))
    assert sorted(rows) == [*range(1, 17), *range(25, 65)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::evenfeed.EvenfeedWarning")
def test_a_sample_that_raises_or_kills_its_worker_costs_only_itself():
    class Faulty(list):
        def __getitem__(self, index):
            if index == 13:
                os.kill(os.getpid(), signal.SIGKILL)
            return index // (index != 42)

    data = Chunked(Faulty(range(60)), 10, lanes=2)
    loader = Loader(data, 4, shuffle=True, num_workers=2, on_error="skip", max_skipped=1.0)
    assert sorted(rows_of(loader)) == sorted(set(range(60)) - {13, 42})


def test_lanes_follow_the_batch_and_the_bytes_and_a_state_keeps_them():
    def source(shape, chunk_size, batch):
        data = Chunked(np.broadcast_to(np.uint8(0), shape), chunk_size)
        return Loader(data, batch, shuffle=True).state_dict()["source"]

    assert source((10**6, 8), 100, 16) == "chunks of 100 in 32 lanes"
    assert source((10**6, 8), 100, 1024).startswith("chunks of 100 in 256 lanes")
    assert source((10**6, 1 << 20), 1024, 1024) == "chunks of 1024 in 4 lanes"
    state = Loader(Chunked(VALUES, 16), 8, shuffle=True).state_dict()
    with pytest.raises(StateError, match="chunks of 16"):
        Loader(Chunked(VALUES, 8), 8, shuffle=True).load_state_dict(state)


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ((VALUES, 0), "chunk_size must be"),
        ((VALUES, (16, 4)), "chunk_size must be"),
        (({"x": VALUES, "y": VALUES[1:]}, 4), "differ in length"),
        ((iter(VALUES), 4), "not a dataset"),
        (("data.h5", 4), "not a dataset"),
        ((Mix([VALUES], [1], 9), 4), "directly around"),
    ],
)
def test_wrong_arguments_are_named(arguments, match):
    with pytest.raises(ConfigError, match=match):
        Chunked(*arguments)


@pytest.mark.slow
def test_the_example_learns(capsys):
    with torch.random.fork_rng([]):
        runpy.run_path(str(ROOT / "examples/chunked_arrays.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 0.9
