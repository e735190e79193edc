"""Three loaders to try the audit on.

evenfeed audit examples/audit_me.py:split_twice
evenfeed audit examples/audit_me.py:padded --samples 1001
evenfeed audit examples/audit_me.py:with_evenfeed --samples 1001
"""

from accelerate import Accelerator
from torch.utils.data import DataLoader, DistributedSampler

import evenfeed.accelerate
import evenfeed.torch


def padded(dataset):
    """Repeats samples, unmarked, if the ranks do not divide the dataset."""
    return DataLoader(dataset, batch_size=10, sampler=DistributedSampler(dataset))


def split_twice(dataset):
    """The sampler takes this rank's share, and `prepare` takes a share of that."""
    return Accelerator().prepare(padded(dataset))


def with_evenfeed(dataset):
    """The same two steps, with evenfeed's loader."""
    loader = evenfeed.torch.DataLoader(dataset, batch_size=10, sampler=DistributedSampler(dataset))
    return evenfeed.accelerate.prepare(Accelerator(), loader)
