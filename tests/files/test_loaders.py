"""File sources in programs that were written for PyTorch's loader, and in other wrappers."""

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DistributedSampler, WeightedRandomSampler

from evenfeed import Loader, Presplit, Weighted
from evenfeed.torch import DataLoader
from tests.files.writing import FORMATS, open_corpus, stored_ids
from tests.support import flat, on_ranks, take, with_masks


@pytest.mark.parametrize("suffix", FORMATS)
def test_batches_are_those_of_pytorchs_loader(corpus, suffix):
    source = open_corpus(corpus(suffix), suffix)
    batches = [[5, 3000, 4], [-1, 0]]
    for options in ({"batch_size": 7}, {"batch_sampler": batches}):
        theirs = take(torch.utils.data.DataLoader(source, **options), 2)
        for ours, expected in zip(take(DataLoader(source, **options), 2), theirs, strict=True):
            assert list(ours) == list(expected)
            for key, value in expected.items():
                is_tensor = torch.is_tensor(value)
                assert torch.equal(ours[key], value) if is_tensor else ours[key] == value


def test_a_distributed_sampler_keeps_each_rank_to_its_own_blocks(corpus):
    source = open_corpus(corpus("parquet"), "parquet")
    seen = []
    for rank in range(2):
        loader = DataLoader(source, 32, sampler=DistributedSampler(source, 2, rank))
        seen.append(flat(map(stored_ids, loader)))
    assert sorted(flat(seen)) == list(range(8000))
    row_groups = [{id // 50 for id in ids} for ids in seen]
    assert len(row_groups[0] & row_groups[1]) <= 1


@pytest.mark.slow
def test_spawned_workers_give_each_sample_once(corpus):
    source = open_corpus(corpus("tar"), "tar")
    with DataLoader(source, 500, True, num_workers=1, multiprocessing_context="spawn") as loader:
        assert sorted(flat(map(stored_ids, loader))) == list(range(8000))


def test_weights_draw_the_rows_that_they_name(corpus):
    source = open_corpus(corpus("parquet"), "parquet")
    weights = np.isin(np.arange(8000), [7, 7000]).astype(float)
    loaders = (
        Loader(Weighted(source, weights, 40), 40),
        DataLoader(source, 40, sampler=WeightedRandomSampler(weights, 40)),
    )
    assert [set(stored_ids(loader.peek())) for loader in loaders] == [{7, 7000}] * 2


def test_files_that_are_joined_or_split_by_hand_give_each_sample_once(corpus):
    halves = [open_corpus(corpus("jsonl") / f"part-00[{n}].jsonl", "jsonl") for n in ("0-2", "3-7")]
    joined = on_ranks(ConcatDataset(halves), 2, batch_size=500, shuffle=True)
    shares = [
        Loader(Presplit(half, [3000, 5000]), 500, shuffle=True, rank=rank, world_size=2)
        for rank, half in enumerate(halves)
    ]
    for loaders in (joined, shares):
        pairs = flat(map(with_masks, loaders))
        seen = flat(batch["id"][step.mask].tolist() for batch, step in pairs)
        assert sorted(seen) == list(range(8000))
