"""What a shuffled epoch over compressed HDF5 and Zarr costs, beside one read from first to last."""

import os
import resource
import tempfile
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import h5py
import numpy as np
import psutil
import zarr

from benchmarks.harness import isolated, print_header, print_row, spread
from evenfeed import Chunked, Loader

ROUNDS = 3
BATCH = 256
# Each has the shape of its array and the rows of a chunk. Both take 384 MiB, in 512 chunks.
DATA = {
    "12 kB images": ((32768, 3, 64, 64), np.uint8, 64),
    "1.5 kB vectors": ((262144, 384), np.float32, 512),
}
FORMATS = {"HDF5, gzip": ".h5", "Zarr, zstd": ".zarr"}


def write(path: str, shape: tuple[int, ...], dtype: Any, rows: int) -> None:
    values = np.random.default_rng(0).integers(0, 32, shape, np.uint8).astype(dtype)
    chunks = (rows, *shape[1:])
    if path.endswith(".zarr"):
        zarr.create_array(path, data=values, chunks=chunks)
        return
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, chunks=chunks, compression="gzip", compression_opts=1)


def open_array(path: str) -> Any:
    return zarr.open_array(path, mode="r") if path.endswith(".zarr") else h5py.File(path)["x"]


def cpu_seconds(work: Callable[[], object]) -> float:
    """They include those of threads and of workers."""

    def used() -> float:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        living = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
        return living + sum(usage.ru_utime + usage.ru_stime for usage in usages)

    before = used()
    work()
    return used() - before


def in_sequence(path: str) -> float:
    array = open_array(path)
    rows = array.chunks[0]
    starts = range(0, array.shape[0], rows)
    return cpu_seconds(lambda: sum(len(array[start : start + rows]) for start in starts))


def shuffled(path: str, workers: int, ranks: int) -> float:
    array = open_array(path)

    def epoch() -> None:
        count = 0
        for rank in range(ranks):
            data = Chunked(array, array.chunks[0])
            place = {"rank": rank, "world_size": ranks, "num_workers": workers}
            # Persistent workers would go on into a second epoch.
            options = {"global_batch_size": BATCH, "shuffle": True, "persistent_workers": False}
            loader = Loader(data, **place, **options)
            count += sum(map(len, loader))
            loader.close()
        assert count == array.shape[0]

    return cpu_seconds(epoch)


def in_later_epoch(path: str) -> float:
    """Persistent workers, which are the default, have by then started and mapped their memory."""
    array = open_array(path)
    loader = Loader(Chunked(array, array.chunks[0]), BATCH, shuffle=True, num_workers=2)
    sum(map(len, loader))
    seconds = cpu_seconds(lambda: sum(map(len, loader)))
    loader.close()
    return seconds


def without_chunked(path: str) -> float:
    """One batch stands for the epoch."""
    loader = Loader(open_array(path), BATCH, shuffle=True)
    return cpu_seconds(loader.peek) * len(loader)


SETTINGS = {
    "No workers": partial(shuffled, workers=0, ranks=1),
    "2 workers, with their start": partial(shuffled, workers=2, ranks=1),
    "2 workers, a later epoch": in_later_epoch,
    "4 ranks together": partial(shuffled, workers=0, ranks=4),
}


def main() -> None:
    print_header("Data", "One read, CPU seconds", *SETTINGS, "Without `Chunked`")
    for name, arguments in DATA.items():
        for format, suffix in FORMATS.items():
            with tempfile.TemporaryDirectory() as folder:
                path = os.path.join(folder, f"x{suffix}")
                isolated(write, path, *arguments)
                measures = [in_sequence, *SETTINGS.values()]
                rounds = [[isolated(each, path) for each in measures] for _ in range(ROUNDS)]
                plain = isolated(without_chunked, path)
            reads, *epochs = np.array(rounds).T
            ratios = [spread(list(seconds / reads)) for seconds in epochs]
            read = median(reads)
            print_row(f"{name}, {format}", f"{read:.2f}", *ratios, f"{plain / read:.0f}x")
