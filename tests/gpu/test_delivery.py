"""Locked slots, bundles and `device_transform` beside a busy device.

tests/torch/test_cuda_calls.py runs `Checks` against the simulation too.
"""

import io
import time
import unittest
from unittest import mock

import torch

import evenfeed
from evenfeed.torch import DataLoader, driver
from tests.gpu.test_torch import HAS_GPU

CUDA = torch.device("cuda:0")
BATCHES = 20
IDS = list(range(BATCHES))


def row(id, _):
    return torch.full((100_000,), float(id))


def add_index(batch, step):
    return batch * 1000 + step.index


def small_tensors(ids):
    tokens = torch.full((8, 512), ids[0])
    return {"tokens": tokens, "labels": tokens, "mask": tokens > 9, "weight": tokens[:, 0] / 2}


def first_values(batches):
    torch.cuda.synchronize()
    return [batch[0, 0].item() for batch in batches]


class Checks:
    # On an H100, a product of two such matrices should take some tens of milliseconds.
    side = 8192

    def keep_busy(self):
        """Queue work on the current stream that takes longer than a worker needs for a batch."""
        self.work @ self.work

    def setUp(self):
        self.work = torch.zeros(1, 1).to(CUDA).repeat(self.side, self.side)
        torch.cuda.synchronize()

    def copy_on_a_busy_stream(self, data):
        stream = torch.cuda.Stream()
        options = {"num_workers": 1, "prefetch_factor": 2, "pin_memory": True}
        copies = []
        # The slots stay until all is copied, so a wrong guard gives wrong values and not a crash.
        with DataLoader(data, 1, transform=row, persistent_workers=True, **options) as loader:
            for batch in loader:
                assert batch.is_pinned()
                with torch.cuda.stream(stream):
                    self.keep_busy()
                    copies.append(batch.to(CUDA, non_blocking=True))
                time.sleep(0.005)
            return first_values(copies)

    def test_pinned_batches_survive_a_copy_on_any_stream(self):
        for data in (range(BATCHES), evenfeed.Stream(range(BATCHES))):
            assert self.copy_on_a_busy_stream(data) == IDS

    def test_an_event_on_the_current_stream_would_not_do(self):
        """This shows that the test above can fail."""

        def current_stream_alone():
            return [torch.cuda.current_stream().record_event()]

        self.require_driver()
        with mock.patch.object(driver, "record_all_streams", current_stream_alone):
            assert self.copy_on_a_busy_stream(range(BATCHES)) != IDS

    def test_pinned_batches_are_the_slots_themselves(self):
        self.require_driver()
        for batch in DataLoader(range(BATCHES), 1, transform=row, num_workers=1, pin_memory=True):
            assert batch.is_pinned()
            # A copy would have memory of PyTorch's own, which can be resized.
            assert not batch.untyped_storage().resizable()
            torch.cuda.synchronize()

    def test_small_tensors_reach_a_busy_device_intact(self):
        found = []
        for batch in DataLoader(IDS, 1, collate_fn=small_tensors, num_workers=1, device=CUDA):
            self.keep_busy()
            found.append({name: tensor.clone() for name, tensor in batch.items()})
        torch.save(batch, io.BytesIO())
        expected = [small_tensors([id]) for id in IDS]
        torch.testing.assert_close(found, expected, check_device=False, rtol=0, atol=0)

    def test_a_transform_and_a_model_wait_for_each_other(self):
        def slowly(batch, step):
            self.keep_busy()
            return add_index(batch, step)

        for data in (range(BATCHES), evenfeed.Stream(range(BATCHES))):
            for transform in (add_index, slowly):
                options = {"num_workers": 1, "device": CUDA, "device_transform": transform}
                found = []
                for batch in DataLoader(data, 1, transform=row, **options):
                    # A slow transform shows an early read, and a slow model an early reuse.
                    if transform is add_index:
                        self.keep_busy()
                    found.append(batch.clone())
                assert first_values(found) == [1001 * id for id in IDS]

    def require_driver(self):
        if driver.load_driver() is None:
            self.skipTest("needs a driver for CUDA 12.5")


@unittest.skipUnless(HAS_GPU, "needs a CUDA device")
class OnADevice(Checks, unittest.TestCase):
    def test_draws_on_the_device_depend_on_the_step_alone(self):
        def noise(batch, _):
            return torch.rand(1, device=batch.device)

        def run(workers):
            torch.manual_seed(workers)
            options = {"seed": 0, "num_workers": workers, "device": CUDA}
            batches = torch.cat(list(DataLoader(IDS, 1, device_transform=noise, **options)))
            models = torch.rand(1, device=CUDA)
            torch.manual_seed(workers)
            assert models == torch.rand(1, device=CUDA)
            return batches.tolist()

        assert run(0) == run(2)
        assert len(set(run(0))) == BATCHES

    def test_dropping_a_pinned_batch_does_not_spoil_a_graph_capture(self):
        total = torch.zeros(1, device=CUDA)
        graph = torch.cuda.CUDAGraph()
        with DataLoader(IDS, 1, transform=row, num_workers=1, pin_memory=True) as loader:
            batches = iter(loader)
            kept = [next(batches) for _ in range(3)]
            # The thread that pins must be idle too.
            time.sleep(0.2)
            with torch.cuda.graph(graph):
                total += 1
                kept.clear()
            graph.replay()
            assert [batch[0, 0].item() for batch in batches] == IDS[3:]
        assert total.item() == 1
