"""Ordinary programs that do more with a CUDA device than receive batches on it."""

import os
import signal
import unittest
import warnings

import torch
from torch.utils.data import TensorDataset

import evenfeed
from evenfeed.torch import DataLoader
from tests.gpu.test_torch import DEVICE, HAS_GPU, extremes_beside_work, image


class OnTheDevice:
    def __init__(self):
        self.values = torch.arange(64, device=DEVICE)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, id):
        return self.values[id] * 1


def image_and_pid(id, context):
    return image(id, context), os.getpid()


@unittest.skipUnless(HAS_GPU, "needs a CUDA device")
class Programs(unittest.TestCase):
    def setUp(self):
        self.enterContext(
            warnings.catch_warnings(action="error", category=evenfeed.EvenfeedWarning)
        )

    def test_data_that_is_already_on_the_device(self):
        values = torch.arange(64, device=DEVICE)
        cases = [(OnTheDevice(), {}), (OnTheDevice(), {"num_workers": 2, "worker_type": "thread"})]
        cases += [(values, {}), (TensorDataset(values), {}), (values, {"device": DEVICE})]
        for dataset, options in cases:
            with self.subTest(dataset=dataset, **options):
                loader = DataLoader(dataset, 8, shuffle=True, **options)
                found = torch.cat([torch.stack(list(batch)).flatten() for batch in loader])
                assert found.device == DEVICE
                assert sorted(found.tolist()) == list(range(64))

    def test_spawned_workers_may_use_the_device(self):
        loader = DataLoader(OnTheDevice(), 8, num_workers=1, multiprocessing_context="spawn")
        found = torch.cat(list(loader))
        assert found.device == DEVICE
        assert found.tolist() == list(range(64))

    def test_forked_workers_that_use_the_device_say_what_to_do(self):
        with self.assertRaisesRegex(evenfeed.SampleError, "spawn"):  # noqa: PT027
            list(DataLoader(OnTheDevice(), 8, num_workers=1))

    def test_a_default_device(self):
        self.addCleanup(torch.set_default_device, None)
        images = torch.ones(64, 3, 64, 64)
        torch.set_default_device(DEVICE)
        for workers in (0, 2):
            dataset = TensorDataset(images, torch.arange(64, device="cpu"))
            loader = DataLoader(dataset, 8, shuffle=True, num_workers=workers, device=DEVICE)
            assert sorted(torch.cat([ids for _, ids in loader]).tolist()) == list(range(64))

    def test_loading_leaves_the_models_random_numbers_alone(self):
        def dropout_after(batches):
            torch.manual_seed(0)
            return [torch.rand(1, device=DEVICE).item() for _ in batches]

        loader = DataLoader(range(32), 8, transform=lambda *_: torch.rand(2), device=DEVICE)
        assert dropout_after(loader) == dropout_after(range(4))

    def test_a_worker_is_replaced_after_its_memory_was_locked(self):
        options = {"transform": image_and_pid, "num_workers": 2, "device": DEVICE}

        def images(loader):
            for index, (pixels, pids) in enumerate(loader):
                if index == 20:
                    os.kill(int(pids[0]), signal.SIGKILL)
                yield pixels

        with self.assertWarns(evenfeed.EvenfeedWarning):
            found = extremes_beside_work(images(DataLoader(range(800), 8, **options)))
        assert found == [list(range(800))] * 2

    def test_validation_forks_while_training_batches_are_in_flight(self):
        options = {"transform": image, "num_workers": 2, "device": DEVICE}
        validation = DataLoader(range(16), 8, **options)

        def validating(loader):
            for index, batch in enumerate(loader):
                if index % 10 == 5:
                    assert extremes_beside_work(validation) == [list(range(16))] * 2
                yield batch

        found = extremes_beside_work(validating(DataLoader(range(320), 8, **options)))
        assert found == [list(range(320))] * 2

    def test_no_step_waits_for_the_device(self):
        loader = DataLoader(range(60), 8, transform=image, num_workers=2, device=DEVICE)
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        means = [(batch[:, 0, 0, 0] * step.weights).sum() for batch, step in loader.steps()]
        torch.cuda.set_sync_debug_mode("default")
        expected = [part.mean() for part in torch.arange(60.0).split(8)]
        assert torch.allclose(torch.stack(means).cpu(), torch.stack(expected))

    def test_a_graph_is_captured_inside_the_loop(self):
        # As with PyTorch's loader, the capture must ignore the thread that pins memory.
        for delivery, mode in (
            ({"device": DEVICE}, "global"),
            ({"pin_memory": True}, "thread_local"),
        ):
            given = torch.zeros(8, 3, 224, 224, device=DEVICE)
            graph = torch.cuda.CUDAGraph()
            found = []
            loader = DataLoader(range(160), 8, transform=image, num_workers=2, **delivery)
            for index, batch in enumerate(loader):
                given.copy_(batch, non_blocking=True)
                if index == 0:
                    with torch.cuda.graph(graph, capture_error_mode=mode):
                        result = given[:, -1, -1, -1] * 1
                graph.replay()
                found += result.tolist()
            assert found == list(range(160))
