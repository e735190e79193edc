"""`pin_memory=True` hands out locked slots, and refills none that a copy may still read."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from evenfeed import Stream
from evenfeed.torch import DataLoader, driver

COUNT = 30
EXPECTED = list(range(COUNT))


def row(id, _):
    return torch.full((100_000,), float(id))


def pinning(data=range(COUNT), **options):
    options = {"num_workers": 1, "prefetch_factor": 2, **options}
    return DataLoader(data, 1, transform=row, pin_memory=True, **options)


def copy_on_a_side_stream(cuda, loader, *, lag=1, find=lambda batch: batch):
    """Return what arrives. Each batch is dropped at once, and the device is `lag` copies behind."""
    side = torch.cuda.Stream()
    copies = []
    for batch in loader:
        with torch.cuda.stream(side):
            copies.append(find(batch).to("cuda", non_blocking=True))
        del batch
        # The worker has time to refill whatever is free.
        time.sleep(0.01)
        cuda.synchronize(but_last=lag)
    loader.close()
    gc.collect()
    cuda.synchronize()
    return [copy[0, -1].item() for copy in copies]


@pytest.mark.parametrize("data", [range(COUNT), Stream(range(COUNT))], ids=["dataset", "stream"])
@pytest.mark.parametrize("lag", [0, 3])
def test_nothing_is_copied_and_nothing_is_overwritten(cuda, data, lag):
    assert copy_on_a_side_stream(cuda, pinning(data), lag=lag) == EXPECTED
    assert cuda.bytes_copied_to_pin == 0
    assert 0 < cuda.locks < COUNT / 2
    assert set(cuda.recording_threads) == {threading.current_thread()}


def test_the_simulation_catches_an_event_on_the_current_stream(cuda, monkeypatch):
    """This is the guard that corrupted every batch on a real device."""
    monkeypatch.setattr(
        driver, "record_all_streams", lambda: [torch.cuda.current_stream().record_event()]
    )
    arrived = copy_on_a_side_stream(cuda, pinning(), lag=COUNT)
    assert sum(found != id for id, found in enumerate(arrived)) > COUNT / 2


def test_a_device_that_is_far_behind_gets_copies(cuda):
    assert copy_on_a_side_stream(cuda, pinning(), lag=COUNT) == EXPECTED
    assert cuda.bytes_copied_to_pin > 0


@pytest.mark.parametrize(
    ("wrap", "find"),
    [
        (lambda x: SimpleNamespace(x=x), lambda batch: batch.x),
        (torch.Tensor.numpy, torch.from_numpy),
    ],
    ids=["object", "array"],
)
@pytest.mark.parametrize("device", [None, "cuda"])
def test_memory_that_the_loader_cannot_see_is_guarded_too(cuda, wrap, find, device):
    loader = pinning(collate_fn=lambda rows: wrap(torch.stack(rows)), device=device)
    assert copy_on_a_side_stream(cuda, loader, lag=3, find=find) == EXPECTED


def test_slots_that_only_the_loader_copies_from_wait_for_no_other_stream(cuda):
    assert [batch[0, -1].item() for batch in pinning(device="cuda")] == EXPECTED
    assert not cuda.recording_threads


def test_a_caller_that_keeps_its_batches_gets_pinned_copies(cuda):
    kept = list(pinning())
    assert [batch[0, -1].item() for batch in kept] == EXPECTED
    assert all(batch.is_pinned() for batch in kept)
    assert sum(map(cuda.is_locked, kept)) == 8


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"worker_type": "thread"}])
def test_without_slots_batches_are_copied(cuda, options):
    loader = pinning(prefetch_factor=None, **options)
    assert copy_on_a_side_stream(cuda, loader, lag=3) == EXPECTED
    assert cuda.locks == 0


@pytest.mark.parametrize("fault", ["old driver", "refuses_locks", "refuses_events"])
def test_without_the_guard_batches_are_copied(cuda, monkeypatch, fault):
    if fault == "old driver":
        monkeypatch.setattr(driver, "load_driver", lambda: None)
    else:
        setattr(cuda, fault, True)
    assert copy_on_a_side_stream(cuda, pinning(), lag=3) == EXPECTED
    locks = cuda.locks
    assert copy_on_a_side_stream(cuda, pinning(), lag=3) == EXPECTED
    assert cuda.locks == locks
    assert cuda.pending_error == 0


def test_no_event_is_recorded_in_a_finaliser_or_during_a_capture(cuda):
    with pinning() as loader:
        batches = iter(loader)
        kept = [next(batches) for _ in range(3)]
        kept.clear()
        cuda.is_capturing = True
        assert next(batches)[0, -1] == 3
        assert not cuda.recording_threads
        cuda.is_capturing = False
        next(batches)
        assert len(cuda.recording_threads) == 1


def test_a_background_thread_gets_copies(cuda):
    with pinning() as loader, ThreadPoolExecutor(1) as thread:
        assert thread.submit(copy_on_a_side_stream, cuda, loader).result() == EXPECTED
    assert (cuda.locks, cuda.recording_threads) == (0, [])
