"""Faults that users of other loaders have reported with batches of varying size."""

import numpy as np
import pytest
import torch

from evenfeed import Loader, Pad, Schedule, TokenBudget
from evenfeed.torch import DataLoader
from tests.support import flat, lists, on_ranks


def test_alternating_lengths_give_both_ranks_the_same_steps_within_budget():
    lengths = [100, 10] * 4
    budget = TokenBudget(lengths, 200, rows_multiple_of=2, length_multiple_of=1)
    passes = [list(loader.steps()) for loader in on_ranks(range(8), 2, batching=budget)]
    assert [len(steps) for steps in passes] == [3, 3]
    assert all(len(batch) * step.spec <= 100 for batch, step in flat(passes))
    assert sorted(flat(batch[step.mask].tolist() for batch, step in flat(passes))) == [*range(8)]


@pytest.mark.parametrize("num_workers", [0, 4])
def test_a_schedule_delivers_what_it_announces(num_workers):
    schedule = Schedule({"a": 4, "b": 8, "c": 5})
    with Loader(range(17), batching=schedule, shuffle=True, num_workers=num_workers) as loader:
        for _ in range(3):
            batches = lists(loader)
            assert (len(batches), sorted(flat(batches))) == (len(loader), list(range(17)))


def test_accumulating_uneven_token_counts_gives_the_gradient_of_one_batch():
    lengths = [10, 90, 50, 250]
    texts = [{"x": torch.randn(n, 3, generator=torch.Generator().manual_seed(n))} for n in lengths]
    weight = torch.tensor([0.5, -1.0, 2.0], requires_grad=True)
    expected = torch.autograd.grad(
        (torch.cat([t["x"] for t in texts]) @ weight).square().mean(), weight
    )

    budget = TokenBudget(lengths, 1024, num_buckets=1, rows_multiple_of=4)
    for loader in on_ranks(
        texts, 2, DataLoader, batching=budget, micro_batches=2, collate_fn=Pad(1)
    ):
        for batch, step in loader.steps():
            assert step.global_tokens == 400
            counts = batch["attention_mask"] * step.mask[:, None]
            loss = ((batch["x"] @ weight).square() * counts).sum() / step.global_tokens
            (loss * step.loss_scale / 2).backward()  # DDP averages over the ranks
    torch.testing.assert_close(weight.grad, expected[0])


def test_all_ranks_take_the_same_bucket_with_similar_token_counts():
    lengths = np.random.default_rng(0).choice([16, 64, 256], 400)
    loaders = on_ranks(
        lengths, 4, batching=TokenBudget(lengths, 1024, rows_multiple_of=4), shuffle=True
    )
    for update in zip(*(loader.steps() for loader in loaders), strict=True):
        assert len({(step.spec, len(step.mask), batch.sum()) for batch, step in update}) == 1
        assert update[0][0].sum() <= 256
