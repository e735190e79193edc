"""Loaders and samplers of Lhotse, PyTorch Geometric, MONAI and Ultralytics, on any ranks.

Each program runs on PyTorch's loader and on evenfeed's, and resumes within its second epoch.
"""

import functools
import importlib.util
import itertools
import warnings
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from lhotse import CutSet
from lhotse.dataset import sampling
from lhotse.testing.dummies import dummy_cut
from monai.data import DistributedSampler as MonaiSampler
from torch.utils import data
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DynamicBatchSampler
from torch_geometric.sampler import BaseSampler, SamplerOutput

from evenfeed import EvenfeedWarning
from evenfeed.torch import DataLoader
from tests.distributed.launch import run_scenarios
from tests.support import through_json
from tests.torch import samplers
from tests.torch.infinite import infinite_on

LENGTH = 25
EPOCHS = 3
SAVED_AT = (1, 2)  # the epoch, and the batches taken from it
MOST_BATCHES = 50  # A loader that never ends its epoch must not hang the test.


def process_ranks():
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def share():
    rank, world_size = process_ranks()
    return samplers.OfRank(LENGTH, rank, world_size)


def cuts(start=0):
    ids = range(start, start + LENGTH)
    return CutSet.from_cuts(dummy_cut(id, duration=1.0 + id % 3) for id in ids)


class CutIds:
    """Lhotse's datasets take a whole batch of cuts as their key."""

    def __getitem__(self, batch):
        return torch.tensor([int(cut.id.split("-")[-1].split("_")[0]) for cut in batch])


def simple(start=0):
    return sampling.SimpleCutSampler(cuts(start), max_duration=6, shuffle=True)


BUCKETS = {"max_duration": 6, "shuffle": True, "num_buckets": 2}
LHOTSE = {
    "SimpleCutSampler": simple,
    "DynamicCutSampler": lambda: sampling.DynamicCutSampler(cuts(), max_duration=6, shuffle=True),
    "DynamicBucketingSampler": lambda: sampling.DynamicBucketingSampler(cuts(), **BUCKETS),
    "BucketingSampler": lambda: sampling.BucketingSampler(cuts(), **BUCKETS),
    "RoundRobinSampler": lambda: sampling.RoundRobinSampler(simple(), simple(100)),
    "ZipSampler": lambda: sampling.ZipSampler(simple(), simple(100)),
}


def lhotse_loader(make_sampler, kind, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using .* with an eagerly read CutSet")
        sampler = make_sampler()
    return kind(CutIds(), batch_size=None, sampler=sampler, **options), sampler


class NextInRing(BaseSampler):
    """PyTorch Geometric's own samplers need a compiled package."""

    def sample_from_nodes(self, index):
        seeds = torch.arange(len(index.node))
        nodes = torch.cat([index.node, (index.node + 1) % LENGTH])
        metadata = (index.input_id, index.time)
        return SamplerOutput(nodes, seeds + len(seeds), seeds, edge=None, metadata=metadata)

    def sample_from_edges(self, index, neg_sampling=None):
        raise NotImplementedError


@functools.cache
def node_loader_on(kind):
    """Return NodeLoader as it would be if its module named that class as its base."""
    spec = importlib.util.find_spec("torch_geometric.loader.node_loader")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.object(data, "DataLoader", kind):
        spec.loader.exec_module(module)
    assert issubclass(module.NodeLoader, kind)
    return module.NodeLoader


def node_loader(kind, **options):
    nodes = torch.arange(LENGTH)
    ring = Data(x=10 * nodes, edge_index=torch.stack([(nodes + 1) % LENGTH, nodes]))
    sampler = share()
    loader = node_loader_on(kind)(ring, NextInRing(), batch_size=3, sampler=sampler, **options)
    return loader, sampler


def dynamic_batches(kind, **options):
    graphs = [Data(x=torch.full([1 + id % 4], id)) for id in share()]
    batches = DynamicBatchSampler(graphs, max_num=6)
    return kind(graphs, batch_sampler=batches, collate_fn=Batch.from_data_list, **options), None


def unpadded(kind, **options):
    rank, world_size = process_ranks()
    sampler = MonaiSampler(
        range(LENGTH), even_divisible=False, num_replicas=world_size, rank=rank, shuffle=False
    )
    return kind(range(LENGTH), 3, sampler=sampler, **options), sampler


class CarriedShare(samplers.CarriesGenerator):
    def __init__(self):
        super().__init__(LENGTH - 1)
        self.rank, self.num_replicas = process_ranks()

    def __len__(self):
        return self.length // self.num_replicas

    def __iter__(self):
        return itertools.islice(super().__iter__(), self.rank, None, self.num_replicas)


def infinite(kind, **options):
    return infinite_on(kind)(range(LENGTH), 3, sampler=CarriedShare(), **options), None


def infinite_with_epochs(kind, num_workers):
    """It takes no workers, since they would draw keys before the script has set their epoch."""
    rank, world_size = process_ranks()
    sampler = data.DistributedSampler(range(LENGTH), world_size, rank)
    loader = infinite_on(kind)(range(LENGTH), 3, sampler=sampler)
    return loader, loader.sampler


PROGRAMS = {
    **{name: functools.partial(lhotse_loader, make) for name, make in LHOTSE.items()},
    "NodeLoader": functools.partial(node_loader, filter_per_worker=False),
    "NodeLoader, filtered by workers": functools.partial(node_loader, filter_per_worker=True),
    "DynamicBatchSampler": dynamic_batches,
    "MONAI's unpadded sampler": unpadded,
    "InfiniteDataLoader": infinite,
    "InfiniteDataLoader, with set_epoch": infinite_with_epochs,
}


def values(batch):
    return (batch.x if isinstance(batch, Data) else batch).tolist()


def train(loader, sampler, first_epoch=0, after_batch=lambda place: None):
    epochs = []
    for epoch in range(first_epoch, EPOCHS):
        if sampler is not None:
            sampler.set_epoch(epoch)
        epochs.append([])
        for batch in itertools.islice(loader, MOST_BATCHES):
            epochs[-1].append(values(batch))
            after_batch((epoch, len(epochs[-1])))
    return epochs


def compare(name, num_workers):
    build = functools.partial(PROGRAMS[name], num_workers=num_workers)
    states = []

    def save(place):
        if place == SAVED_AT:
            states.append(through_json(loader.state_dict()))

    loader, sampler = build(DataLoader)
    with loader:
        ours = train(loader, sampler, after_batch=save)
    loader, sampler = build(DataLoader)
    with loader:
        loader.load_state_dict(*states)
        resumed = train(loader, sampler, first_epoch=SAVED_AT[0])
    return {"theirs": train(*build(data.DataLoader)), "ours": ours, "resumed": resumed}


def scenario_for(name):
    def scenario():
        return [compare(name, num_workers) for num_workers in (0, 1)]

    scenario.__name__ = name
    return scenario


def scenarios(world_size):
    return [scenario_for(name) for name in PROGRAMS]


def main():
    warnings.simplefilter("error", EvenfeedWarning)
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    run_scenarios(scenarios(dist.get_world_size()))
    dist.barrier()
    dist.destroy_process_group()
