import time

import numpy as np
import pytest
import torch

from evenfeed import SampleError
from evenfeed.engine.buffers import Buffers
from evenfeed.torch import DataLoader
from tests.support import Calls, flat, lists


class Movable:
    """A batch type with a `to` of its own, like a graph library's."""

    moved = []  # noqa: RUF012

    def __init__(self, ids):
        self.ids = ids

    def to(self, device):
        self.moved.append(self.ids)
        return self


def test_the_next_batch_is_moved_ahead_without_moving_the_position():
    Movable.moved.clear()
    loader = DataLoader(range(400), collate_fn=Movable, num_workers=2, device="cpu")
    batches, ahead = iter(loader), []
    for index in range(20):
        assert next(batches).ids == [index]
        assert loader.index == index + 1
        ahead.append(len(Movable.moved) - loader.index)
        time.sleep(0.01)
    assert max(ahead) == 1


def test_an_error_in_the_batch_ahead_waits_for_its_turn():
    loader, seen = DataLoader(Calls(9, lambda i: i + 0 / (i - 6)), num_workers=2, device="cpu"), []
    with pytest.raises(SampleError, match="sample 6"):
        seen.extend(time.sleep(0.02) or batch for batch in loader)
    assert (flat(lists(seen)), loader.index) == (list(range(6)), 6)


def test_pin_memory_pins_where_there_is_a_gpu():
    batch = DataLoader(torch.arange(4), 2, pin_memory=True, num_workers=1).peek()
    assert (batch.tolist(), batch.is_pinned()) == ([0, 1], torch.cuda.is_available())


def test_memory_that_may_be_locked_has_pages_of_its_own_and_is_offered_once():
    offered = []
    buffers = Buffers(lambda memory: offered.append((memory.ctypes.data % 4096, len(memory))))
    for _ in range(3):
        buffers.allocate((300_000,), np.dtype(np.uint8)).fill(1)
    assert offered == [(0, 300_000)]
