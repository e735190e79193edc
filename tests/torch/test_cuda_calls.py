"""What evenfeed asks of CUDA, checked without a GPU."""

import io
import threading
import time
import unittest
from collections import UserDict
from collections.abc import MutableMapping

import numpy as np
import pytest
import torch

from evenfeed import ConfigError, EvenfeedWarning, SampleError, Stream
from evenfeed.torch import DataLoader
from tests.gpu.test_delivery import Checks
from tests.support import Calls, flat, lists

THREADS = {"num_workers": 4, "worker_type": "thread"}


def test_all_epochs_and_loaders_share_one_side_stream(cuda):
    for _ in range(2):
        loader = DataLoader(torch.zeros(32, 3, 128, 128), 8, num_workers=1, device="cuda")
        assert [len(list(loader)) for _ in range(3)] == [4] * 3
    assert cuda.streams == 1


@pytest.mark.parametrize(("arrays", "options"), [(1, {}), (8, {}), (6, THREADS)])
def test_memory_is_locked_once_and_reused(cuda, arrays, options):
    dataset = Calls(1600, lambda _: dict.fromkeys(range(arrays), np.zeros(20_000, np.float32)))
    with DataLoader(dataset, 8, device="cuda", **options) as loader:
        locks = [time.sleep(0.002) or cuda.locks for _ in loader]
    assert locks[99] > 0
    assert locks[-1] - locks[99] < 50


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, THREADS])
def test_prefetch_bytes_bounds_locked_memory(cuda, options):
    rows = Calls(100, lambda id: torch.full((1 << 19,), float(id)))
    with DataLoader(rows, 2, device="cuda", prefetch_bytes=20 << 20, **options) as loader:
        kept = list(loader)
    assert flat(batch[:, -1].tolist() for batch in kept) == list(range(100))
    assert 0 < cuda.most_locked <= 20 << 20


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
def test_a_refused_lock_warns_once_and_leaves_no_error_for_the_model(cuda, options):
    cuda.refuses_locks = True
    rows = torch.arange(40.0)[:, None].repeat(1, 100_000)
    with pytest.warns(EvenfeedWarning, match="pageable") as caught:
        batches = list(DataLoader(rows, 4, device="cuda", **options))
    assert torch.cat(batches).equal(rows)
    assert (len(caught), cuda.pending_error) == (1, 0)


class Fields(MutableMapping):
    """A shallow copy of this shares its dict."""

    def __init__(self, **fields):
        self.data = fields

    __getitem__, __setitem__ = UserDict.__getitem__, UserDict.__setitem__
    __delitem__, __iter__, __len__ = UserDict.__delitem__, UserDict.__iter__, UserDict.__len__


@pytest.mark.parametrize("kind", [dict, Fields])
def test_a_slot_is_not_refilled_before_its_copy_has_read_it(cuda, kind):
    def collate_fn(ids):
        return kind(x=torch.full((1, 100_000), float(ids[0])))

    options = {"num_workers": 1, "prefetch_factor": 2, "collate_fn": collate_fn}
    with DataLoader(range(20), 1, device="cuda", **options) as loader:
        kept = [time.sleep(0.02) or batch["x"] for batch in loader]
    assert cuda.locks > 0
    assert [x[0, -1].item() for x in kept] == list(range(20))


@pytest.mark.parametrize("data", [range(40), Stream(range(40))], ids=["dataset", "stream"])
def test_pin_memory_copies_off_the_training_thread(cuda, data):
    with DataLoader(data, 4, num_workers=1, pin_memory=True) as loader:
        assert flat(lists(loader)) == list(range(40))
    assert cuda.pinning_threads
    assert threading.current_thread() not in cuda.pinning_threads
    assert not any(thread.is_alive() for thread in cuda.pinning_threads)


def test_torch_xla_is_refused_with_the_way_round():
    with pytest.raises(ConfigError, match="MpDeviceLoader"):
        DataLoader(range(4), 2, device="xla")


def on_device(batch):
    return next(iter(DataLoader(range(1), 1, collate_fn=lambda _: batch, device="cuda")))


def test_small_tensors_travel_together_and_stay_independent(cuda):
    ids = torch.arange(7)
    batch = {
        "ids": ids,
        "labels": ids,
        "more": [torch.tensor([True, False, True]), torch.tensor(0.5, dtype=torch.bfloat16)],
        "x": torch.rand(3, 5),
        "y": torch.rand(9)[2:],
    }
    moved = on_device(batch)
    assert cuda.transfers == 1
    torch.testing.assert_close(moved, batch, rtol=0, atol=0, check_stride=True)
    torch.save(moved, io.BytesIO())

    loss = (torch.rand(5, requires_grad=True) * moved["x"]).sum()
    moved["y"].zero_()
    moved["labels"].fill_(-100)
    loss.backward()
    assert moved["ids"].equal(ids)
    assert moved["x"].equal(batch["x"])


def test_large_and_unusual_tensors_travel_alone(cuda):
    unusual = [torch.rand(4, 3).T, torch.rand(3, dtype=torch.cfloat).conj(), torch.zeros(0, 2)]
    batch = [torch.arange(3), torch.rand(100_000), *unusual, torch.arange(4)]
    torch.testing.assert_close(on_device(batch), batch, rtol=0, atol=0, check_stride=True)
    assert cuda.transfers == 5


def test_a_forked_worker_that_uses_cuda_is_told_to_spawn():
    def read(_):
        raise RuntimeError("CUDA error: initialization error\nCUDA kernel errors might be late.")

    with pytest.raises(SampleError, match='multiprocessing_context="spawn"') as caught:
        list(DataLoader(Calls(4, read), 2, num_workers=1))
    assert "skip" not in str(caught.value)


@pytest.mark.usefixtures("cuda")
class TestWhatRunsOnADevice(Checks, unittest.TestCase):
    side = 8
