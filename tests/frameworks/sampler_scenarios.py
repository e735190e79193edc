"""Samplers of other packages, on whatever ranks there are, with a resume in mid-epoch."""

import warnings

import torch
import torch.distributed as dist
from timm.data.distributed_sampler import OrderedDistributedSampler, RepeatAugSampler
from torch.utils import data
from torchdata.stateful_dataloader import sampler as stateful
from transformers.trainer_pt_utils import DistributedLengthGroupedSampler, LengthGroupedSampler

from evenfeed.distributed.ranks import process_ranks
from evenfeed.torch import DataLoader
from tests.distributed.launch import error_of
from tests.support import Calls, Logged, draws, flat, lists, take, through_json
from tests.torch import samplers
from tests.torch.multi_epochs import MultiEpochs

LENGTH = 46
ALL = range(LENGTH)
LENGTHS = [id * 7 % 13 for id in ALL]
SPLIT = {"distributed": True, "seed": 0}

# These are split by rank already, and have the same order under any loader.
OF_RANK = {
    "RepeatAugSampler": lambda *ranks: RepeatAugSampler(ALL, *ranks, selected_round=0),
    "OrderedDistributedSampler": lambda *ranks: OrderedDistributedSampler(ALL, *ranks),
    "DistributedLengthGroupedSampler": lambda *ranks: DistributedLengthGroupedSampler(
        4, None, *ranks, lengths=LENGTHS
    ),
}
# These give each sample once.
WHOLE = {
    "LengthGroupedSampler": lambda *_: {"sampler": LengthGroupedSampler(4, lengths=LENGTHS)},
    "torchdata's RandomSampler": lambda *_: {"sampler": stateful.RandomSampler(ALL)},
    "torchdata's BatchSampler": lambda *_: {
        "batch_sampler": stateful.BatchSampler(stateful.RandomSampler(ALL), 4, False)
    },
    "StatefulDistributedSampler": lambda *ranks: {
        "sampler": stateful.StatefulDistributedSampler(ALL, *ranks)
    },
}


def loader_for(name, dataset, kind=DataLoader):
    rank, world_size = process_ranks()
    if name in OF_RANK:
        return kind(dataset, 4, sampler=OF_RANK[name](world_size, rank))
    options = WHOLE[name](world_size, rank)
    return kind(dataset, 4 if "sampler" in options else 1, **options, **SPLIT)


def real_rows(loader, first_epoch=0):
    for epoch in range(first_epoch, 2):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        if isinstance(loader, DataLoader):
            yield from (batch[step.mask].tolist() for batch, step in loader.steps())
        else:
            yield from (batch.tolist() for batch in loader)


def with_a_resume(name):
    loader = loader_for(name, Calls(LENGTH, draws))
    whole = []
    for rows in real_rows(loader):
        whole.append(rows)
        if len(whole) == len(loader) + 2:
            state = through_json(loader.state_dict())
    resumed = loader_for(name, Calls(LENGTH, draws))
    resumed.load_state_dict(state)
    logged = loader_for(name, Logged(LENGTH))
    logged.load_state_dict(state)
    first_batch = next(iter(logged)).tolist()
    result = {
        "ids": [[int(row[0]) for row in rows] for rows in whole],
        "resumes": list(real_rows(resumed, resumed.epoch)) == whole[len(loader) + 2 :],
        "reads_only_what_follows": logged.dataset.reads == first_batch,
    }
    if name in OF_RANK:
        result["theirs"] = list(real_rows(loader_for(name, ALL, data.DataLoader)))
    return result


def real_samplers():
    return {name: with_a_resume(name) for name in OF_RANK | WHOLE}


def resumes_one_iterator_for_all_epochs():
    rank, world_size = process_ranks()

    def make():
        return MultiEpochs(
            range(48), 4, sampler=data.DistributedSampler(range(48), world_size, rank)
        )

    loader, resumed = make(), make()
    first = lists(loader)
    loader.sampler.set_epoch(1)
    begun = lists(take(loader.iterator, 2))
    resumed.load_state_dict(through_json(loader.state_dict()))
    rest = [lists(take(each.iterator, len(loader) - 2)) for each in (loader, resumed)]
    return {"epochs": [first, begun + rest[0]], "rest": rest}


def evens_unequal_shares():
    rank = dist.get_rank()
    as_it_is, asked = (
        DataLoader(range(9), 2, sampler=samplers.OfRank(9, rank, 2), distributed=choice)
        for choice in (None, True)
    )
    with warnings.catch_warnings(action="ignore"):
        counts = [[len(each), len(list(each))] for each in (as_it_is, asked)]
    loader = DataLoader(range(9), 2, sampler=samplers.OfRank(9, rank, 2))
    steps = [(batch[step.mask].tolist(), step.global_size) for batch, step in loader.steps()]
    return {
        "length": len(loader),
        "steps": steps,
        "own": list(samplers.OfRank(9, rank, 2)),
        "counts": counts,
    }


class Repeats:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


def repeats_a_share_for_ever():
    """The script sets the inner sampler's epoch between the rounds of one endless pass."""
    results = []
    for kind in (data.DataLoader, DataLoader):
        sampler = data.DistributedSampler(range(20))
        batches = iter(kind(range(20), batch_sampler=Repeats(data.BatchSampler(sampler, 4, False))))
        results.append([sampler.set_epoch(e) or lists(take(batches, 3)) for e in range(4)])
    return results


class Groups(Repeats):
    def __iter__(self):
        return iter(data.BatchSampler(self.sampler, 2 + dist.get_rank(), False))


def evens_batches_without_a_length():
    loader = DataLoader(range(12), batch_sampler=Groups(data.DistributedSampler(range(12))))
    return [batch[step.mask].tolist() for batch, step in loader.steps()]


def leaves_an_empty_rank_alone():
    loader = DataLoader(
        range(1), 2, sampler=samplers.OfRank(1, dist.get_rank(), 2), distributed=True
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        return len(loader), lists(loader), ["is empty" in str(each.message) for each in caught]


def samplers_disagree():
    loader = DataLoader(range(8), 2, sampler=[*range(8)][:: 1 - 2 * dist.get_rank()], **SPLIT)
    dist.barrier()
    errors = [None, None]
    dist.all_gather_object(errors, error_of(lambda: list(loader)))
    return errors


def shares_the_first_ranks_augmentation_seed():
    torch.manual_seed(dist.get_rank())
    loader = DataLoader(Calls(8, draws), 2, sampler=data.DistributedSampler(range(8)))
    state = loader.state_dict()
    return {"state": state, "rows": flat(batch.tolist() for batch in loader)}


def names_doubtful_ranks():
    def warnings_of(sampler, **options):
        with warnings.catch_warnings(record=True, action="always") as caught:
            DataLoader(range(8), sampler=sampler, seed=0, **options)
        return " ".join(str(each.message) for each in caught)

    def alone():
        return samplers.OfRank(8, 0, 1)

    without_rank = samplers.Shuffles(8)
    without_rank.num_replicas = 1
    with warnings.catch_warnings(action="ignore"):
        loader = DataLoader(range(8), sampler=without_rank, global_batch_size=4)
    return {
        "one replica": warnings_of(alone(), global_batch_size=4),
        "known, one replica": warnings_of(
            data.DistributedSampler(range(8), 1, 0), distributed=True
        ),
        "silenced": warnings_of(alone(), global_batch_size=4, rank=0, world_size=1),
        "no split": warnings_of(alone(), batch_size=4),
        # Only rank 0 offers its length, so no other scenario's loader may have this batch size.
        "always rank 0": warnings_of(samplers.OfRank(8, 0, 2), batch_size=7),
        "without a rank": flat(lists(loader)),
    }
