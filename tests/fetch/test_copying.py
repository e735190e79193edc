"""Stores that pass the cache must leave the same bytes as any others."""

import numpy as np
import pytest

from evenfeed import Loader
from evenfeed.fetch import copying
from tests.support import Calls

pytest.importorskip("llvmlite")


@pytest.fixture(autouse=True)
def compiles_at_once(monkeypatch):
    monkeypatch.setattr(copying, "_BYTES_BEFORE_COMPILING", 0)


@pytest.mark.parametrize(("size", "offset"), [(1 << 20, 0), (1_000_003, 0), (1 << 20, 13)])
def test_rows_are_copied_whole_wherever_they_lie(monkeypatch, size, offset):
    monkeypatch.setattr(copying, "_copied", 0)
    rows = np.random.default_rng(0).integers(1, 256, (5, size), np.uint8)
    memory = np.zeros(rows.size + 128, np.uint8)
    out = memory[offset : offset + rows.size].reshape(rows.shape)
    assert copying.stack_past_cache(list(rows), out)
    assert np.array_equal(out, rows)
    assert np.count_nonzero(memory) == rows.size


def test_strided_rows_are_left_to_numpy(monkeypatch):
    monkeypatch.setattr(copying, "_copied", 0)
    rows = [np.ones((1024, 1024), np.uint8).T] * 5
    assert not copying.stack_past_cache(rows, np.empty((5, 1024, 1024), np.uint8))


def test_a_worker_process_uses_them():
    images = np.random.default_rng(0).random((24, 3, 224, 225), np.float32)
    dataset = Calls(24, lambda id: (images[id], vars(copying)["_copied"]))
    with Loader(dataset, 8, num_workers=1) as loader:
        batches, copied = zip(*loader, strict=True)
    assert np.array_equal(np.concatenate(batches), images)
    assert copied[-1][0] >= batches[0].nbytes
