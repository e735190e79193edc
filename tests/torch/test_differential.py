"""Generated programs give the same results with PyTorch's loader and with evenfeed's.

The programs allow for the documented differences, and for nothing else: under a sampler that
evenfeed knows and that shuffles, only sizes and the samples of whole passes are compared.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils import data

from evenfeed.torch import DataLoader
from tests.support import Calls, Many, take
from tests.torch import samplers
from tests.torch.test_iterables import share


class Iterated(data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return (np.array([id, -id]) for id in share(self.length))


def record(id):
    return {"id": int(id), "x": np.full(2, id, np.float32), "name": f"n{id}", "pair": (1.5, [id])}


DATASETS = {
    "range": range,
    "tensor": lambda length: torch.arange(2.0 * length).reshape(length, 2),
    "array": lambda length: np.arange(length, dtype=np.int16),
    "TensorDataset": lambda length: data.TensorDataset(torch.arange(length), torch.ones(length)),
    "records": lambda length: Calls(length, record),
    "__getitems__": lambda length: Many(length, record),
    "Subset": lambda length: data.Subset(Many(2 * length, record), range(0, 2 * length, 2)),
    "ConcatDataset": lambda length: data.ConcatDataset([[], range(length)]),
    "iterable": Iterated,
}
# These give the same keys under both loaders.
IN_ORDER = {
    "default": lambda length: None,
    "SequentialSampler": lambda length: data.SequentialSampler(range(length)),
    "DistributedSampler": lambda length: data.DistributedSampler(range(length), 1, 0, False),
    "list": lambda length: [id // 2 for id in reversed(range(length))],
    "set_epoch": samplers.Shuffles,
    "one rank's": lambda length: samplers.OfRank(length, 1, 2),
    "no length": samplers.Unsized,
}
SHUFFLED = {
    "RandomSampler": lambda length: data.RandomSampler(range(length)),
    "SubsetRandomSampler": lambda length: data.SubsetRandomSampler(range(0, length, 2)),
    "shuffling DistributedSampler": lambda length: data.DistributedSampler(range(length), 1, 0),
    "WeightedRandomSampler": lambda length: data.WeightedRandomSampler([1] * length, length, False),
    "global generator": lambda length: samplers.FromGlobals(length, "torch"),
}


def for_loop(loader):
    return [list(loader)]


def after_a_look(loader):
    next(iter(loader), None)
    return [list(loader)]


def after_a_break(loader):
    take(loader, 2)
    return [list(loader)]


def nested(loader):
    outer, inner = [], []
    for batch in loader:
        outer.append(batch)
        inner = inner or list(loader)
    return [outer, inner]


def zipped(loader):
    pairs = list(zip(loader, loader, strict=True))
    return [[first for first, _ in pairs], [second for _, second in pairs]]


def chained(loader):
    count = sum(1 for _ in loader)
    batches = take(itertools.chain.from_iterable([loader] * 3), 2 * count)
    return [batches[:count], batches[count:]]


IDIOMS = [for_loop, after_a_look, after_a_break, nested, zipped, chained]


@dataclass
class Program:
    dataset: str
    length: int
    sampler: str
    batching: str
    batch_size: int
    drop_last: bool
    collates: bool
    workers: dict
    idioms: list

    def run(self, kind):
        sampler = (IN_ORDER | SHUFFLED)[self.sampler](self.length)
        options = {"collate_fn": lambda rows: [rows]} if self.collates else {}
        if self.batching == "batch_sampler":
            options["batch_sampler"] = data.BatchSampler(sampler, self.batch_size, self.drop_last)
        elif self.batching == "none":
            options |= {"batch_size": None, "sampler": sampler}
        else:
            options |= {"batch_size": self.batch_size, "drop_last": self.drop_last}
            options["sampler"] = sampler
        loader = kind(DATASETS[self.dataset](self.length), **options, **self.workers)
        passes = []
        for epoch, idiom in enumerate(self.idioms):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(10 * epoch)
            passes += idiom(loader)
        return length_of(loader), [[plain(batch) for batch in batches] for batches in passes]


def length_of(loader):
    try:
        return len(loader)
    except TypeError:
        return None


def plain(value):
    """A value's types and contents, in a form that can be compared."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return type(value).__name__, str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


def leaves(value):
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [repr(value)]


def programs(workers):
    return st.builds(
        Program,
        dataset=st.sampled_from(list(DATASETS)),
        length=st.integers(0, 14),
        sampler=st.sampled_from(list(IN_ORDER | SHUFFLED)),
        batching=st.sampled_from(["batch_size", "batch_size", "batch_sampler", "none"]),
        batch_size=st.integers(1, 5),
        drop_last=st.booleans(),
        collates=st.booleans(),
        workers=workers,
        idioms=st.lists(st.sampled_from(IDIOMS), min_size=1, max_size=3),
    )


def compare(program):
    if program.dataset == "iterable":
        program.sampler = "default"
    is_shuffled = program.sampler in SHUFFLED
    assume(program.sampler != "default" or program.batching != "batch_sampler")
    assume(program.length or not is_shuffled)
    if program.workers.get("persistent_workers"):
        # With these, PyTorch's second iterator is its first one, started again.
        assume(not {nested, zipped} & set(program.idioms))
    if program.sampler in ("set_epoch", "one rank's"):
        # evenfeed gives each pass a new epoch, unless the script sets one.
        program.idioms = [each for each in program.idioms if each in (for_loop, after_a_look)]

    (their_length, theirs), (our_length, ours) = map(program.run, (data.DataLoader, DataLoader))
    assert our_length == their_length
    if not is_shuffled:
        assert ours == theirs
        return
    for our_pass, their_pass in zip(ours, theirs, strict=True):
        assert [len(leaves(b)) for b in our_pass] == [len(leaves(b)) for b in their_pass]
        if not program.drop_last:
            assert sorted(leaves(our_pass)) == sorted(leaves(their_pass))


pytestmark = pytest.mark.filterwarnings("ignore:next.iter.loader.. has given the same batch")


@settings(max_examples=600)
@given(programs(st.just({})))
def test_without_workers(program):
    compare(program)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    programs(
        st.fixed_dictionaries(
            {"num_workers": st.integers(1, 2), "persistent_workers": st.booleans()}
        )
    )
)
def test_with_workers(program):
    compare(program)
