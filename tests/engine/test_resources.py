"""What loaders take of descriptors, shared memory and their workers' own memory."""

import contextlib
import os
import sys
import time

import numpy as np
import psutil
import pytest

from evenfeed import Loader, Stream, Weighted
from tests.support import Calls, run_script, take, workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def shared_files():
    """The bytes in memory of each of this process's shared files, by inode."""
    files = {}
    for entry in os.scandir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if "memfd:evenfeed" in os.readlink(entry):
                files[entry.stat().st_ino] = entry.stat().st_blocks * 512
    return files


@pytest.mark.parametrize("data", ["rows", "evenfeed.Stream(rows)"])
def test_two_loaders_of_eight_workers_fit_in_256_descriptors(tmp_path, data):
    source = f"""
        import resource, numpy as np, evenfeed
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        rows = np.zeros((4096, 512))
        loaders = [evenfeed.Loader({data}, 16, num_workers=8) for _ in range(2)]
        kept = [list(loader) for loader in loaders for _ in range(2)]
        print(*map(len, kept))
    """
    assert run_script(tmp_path, source) == "256 256 256 256\n"


@pytest.mark.parametrize(("limit", "most"), [(None, 256 << 20), (64 << 20, 64 << 20)])
def test_slots_do_not_keep_the_size_of_a_rare_large_batch(limit, most):
    others = shared_files()
    clips = Calls(3000, lambda id: np.ones(16 << 20 if id % 40 == 0 else 40_000, np.uint8))
    with Loader(clips, 1, shuffle=True, num_workers=4, prefetch_bytes=limit) as loader:
        sizes = [
            sum(size for inode, size in shared_files().items() if inode not in others)
            for _, step in loader.steps()
            if step.index % 100 == 99
        ]
    assert 0 < max(sizes) <= most


class Iterates:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return map(self.dataset.__getitem__, range(len(self.dataset)))


@pytest.mark.parametrize(
    "wrap", [lambda data: data, lambda data: Stream(Iterates(data))], ids=["indexed", "stream"]
)
def test_when_batches_jump_in_size_each_worker_makes_one_more_at_most(wrap):
    others = shared_files()
    clips = Calls(120, lambda id: np.full((12 if 60 <= id < 80 else 1) << 20, id, np.uint8))
    sizes, ids = [], []
    with Loader(wrap(clips), 1, num_workers=2, prefetch_bytes=32 << 20) as loader:
        for batch in loader:
            ids.append(batch[0, -1])
            # Workers get the time to fill all that they have been asked for.
            time.sleep(0.03 * (50 < len(ids) < 65))
            sizes.append(sum(size for inode, size in shared_files().items() if inode not in others))
    assert ids == list(range(120))
    assert max(sizes) <= (32 + 2 * 12) << 20


def open_maps():
    with open("/proc/self/maps") as maps:
        return [(*(int(x, 16) for x in line.split()[0].split("-")), line) for line in maps]


def test_without_os_memfd_create_as_in_conda_batches_still_travel_through_memory(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with Loader(np.ones((64, 100_000), np.float32), 16, num_workers=1) as loader:
        address = next(iter(loader)).ctypes.data
        (line,) = (line for start, stop, line in open_maps() if start <= address < stop)
    assert "/memfd:" in line


@pytest.mark.parametrize("replacement", [True, False])
def test_workers_build_no_table_of_weights(replacement):
    def private_bytes(count):
        draws = Weighted(range(count), np.arange(1.0, count + 1), 1000, replacement=replacement)
        before = set(workers())
        with Loader(draws, 10, num_workers=2) as loader:
            take(loader.forever(), 150)
            own = set(workers()) - before
            return max(psutil.Process(each.pid).memory_full_info().uss for each in own)

    assert private_bytes(4_000_000) - private_bytes(1000) < 2 * 4_000_000
