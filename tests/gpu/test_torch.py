"""The path to a CUDA device. Without one, the same programs run on the CPU.

This folder needs only unittest and the frameworks, so `make test-gpu` installs nothing.
"""

import tempfile
import unittest
import warnings

import numpy as np
import torch
import torch.distributed as dist

import evenfeed
from evenfeed.torch import DataLoader
from evenfeed.torch.locking import PageLocker

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
SAMPLES = 800 if HAS_GPU else 48
ENGINES = [
    {},
    {"num_workers": 2},
    {"num_workers": 2, "persistent_workers": True, "prefetch_bytes": 32 << 20},
    {"num_workers": 2, "worker_type": "thread"},
]


def image(id, _):
    return torch.full((3, 224, 224), float(id))


def extremes_beside_work(loader):
    """The device stays busy, so a copy whose source was reused too early would show."""
    work = torch.randn((4096, 4096) if HAS_GPU else (8, 8), device=DEVICE)
    found = []
    for batch in loader:
        assert batch.is_cuda or batch.is_pinned() or not HAS_GPU
        rows = batch.to(DEVICE, non_blocking=True).flatten(1)
        work @ work
        found.append(torch.stack(rows.aminmax(dim=1)))
    return torch.cat(found, 1).tolist()


class Delivery(unittest.TestCase):
    def setUp(self):
        # A page-lock that fails would only warn.
        self.enterContext(
            warnings.catch_warnings(action="error", category=evenfeed.EvenfeedWarning)
        )

    def test_batches_reach_a_busy_device_intact(self):
        for delivery in ({"device": DEVICE}, {"pin_memory": True}):
            for engine in ENGINES:
                options = {"transform": image, **engine, **delivery}
                with self.subTest(options), DataLoader(range(SAMPLES), 8, **options) as loader:
                    for _ in range(2):
                        assert extremes_beside_work(loader) == [list(range(SAMPLES))] * 2

    def test_a_stream_reaches_it_too(self):
        for delivery in ({"device": DEVICE}, {"pin_memory": True}):
            stream = evenfeed.Stream(range(SAMPLES))
            with DataLoader(stream, 8, transform=image, num_workers=2, **delivery) as loader:
                assert extremes_beside_work(loader) == [list(range(SAMPLES))] * 2

    @unittest.skipUnless(HAS_GPU, "needs a CUDA device")
    def test_later_epochs_reserve_no_more_device_memory(self):
        loader = DataLoader(range(64), 8, transform=image, num_workers=2, device=DEVICE)
        reserved = []
        for _ in range(12):
            for _ in loader:
                torch.cuda.synchronize()
            reserved.append(torch.cuda.memory_reserved())
        assert reserved[-1] <= reserved[2] + (20 << 20)

    @unittest.skipUnless(HAS_GPU, "needs a CUDA device")
    def test_a_failed_lock_does_not_fail_the_models_next_kernel(self):
        memory = np.ones(1 << 20, np.uint8)
        PageLocker(DEVICE)(memory)
        # CUDA refuses to lock memory twice.
        with self.assertWarnsRegex(evenfeed.EvenfeedWarning, "pageable"):
            PageLocker(DEVICE)(memory)
        assert torch.ones(4, device=DEVICE).sum().item() == 4


class OneRank(unittest.TestCase):
    def setUp(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        backend = "nccl" if HAS_GPU else "gloo"
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        self.addCleanup(dist.destroy_process_group)

    def test_ddp_trains_on_each_sample_once_and_resumes(self):
        for data in (range(37), evenfeed.Stream(range(37))):
            with self.subTest(data), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The stream has no state")
                first, state = self.train(data, None, updates=2)
                rest, _ = self.train(data, state, updates=None)
                assert sorted(first + rest) == list(range(37))

    def train(self, data, state, updates):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(DEVICE))
        options = {"shuffle": True, "seed": 0, "num_workers": 2, "device": DEVICE}
        seen = []
        with DataLoader(data, global_batch_size=8, **options) as loader:
            if state is not None:
                loader.load_state_dict(state)
            for batch, step in loader.steps():
                losses = model(batch[:, None].float())[:, 0]
                ((losses * step.weights).sum() * step.loss_scale).backward()
                dist.all_reduce(batch)
                seen += batch[step.mask].tolist()
                if step.update + 1 == updates:
                    break
            return seen, loader.state_dict()
