"""Padding under a token budget, beside transformers' length-grouped sampler; time to plan."""

import time
from statistics import median

import numpy as np
import torch

import evenfeed
from benchmarks.harness import isolated, print_header, print_row

SAMPLES, BUDGET, LONGEST = 60_000, 65_536, 2048


def log_normal_lengths(count: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(5.3, 0.9, count).clip(8, LONGEST).astype(np.int64)


def budgeted(lengths: np.ndarray, ranks: int) -> np.ndarray:
    """The tokens of each step and rank, with padding and filler."""
    budget = evenfeed.TokenBudget(lengths, BUDGET)
    loaders = [
        evenfeed.Loader(lengths, batching=budget, shuffle=True, rank=rank, world_size=ranks)
        for rank in range(ranks)
    ]
    return np.array([[len(s.mask) * s.spec for _, s in loader.steps()] for loader in loaders]).T


def grouped(lengths: np.ndarray, ranks: int, global_size: int) -> np.ndarray:
    """As the Trainer does it: one sampler, whose batches are dealt to the ranks in turn."""
    from transformers.trainer_pt_utils import LengthGroupedSampler

    rows, generator = global_size // ranks, torch.Generator().manual_seed(0)
    order = list(LengthGroupedSampler(rows, lengths=lengths.tolist(), generator=generator))
    whole_steps = np.resize(order, -(-len(order) // global_size) * global_size)
    longest = lengths[whole_steps].reshape(-1, ranks, rows).max(axis=2)
    return -(-longest // 8) * 8 * rows


def seconds_to_plan(count: int) -> float:
    lengths, start = log_normal_lengths(count), time.perf_counter()
    budget = evenfeed.TokenBudget(lengths, BUDGET)
    evenfeed.Loader(lengths, batching=budget, shuffle=True, rank=0, world_size=8).peek()
    return time.perf_counter() - start


def main() -> None:
    lengths = log_normal_lengths(SAMPLES)
    print_header("Batching", "Ranks", "Steps", "Padding", "With waiting", "Largest step, tokens")
    for ranks in (1, 8):
        for name, tokens in {
            "TokenBudget": budgeted(lengths, ranks),
            "Length-grouped, 32 rows": grouped(lengths, ranks, BUDGET // LONGEST),
            "Length-grouped, 208 rows": grouped(lengths, ranks, 208),
        }.items():
            paid = tokens.max(axis=1) * ranks  # each step lasts as long as its largest batch
            waste = (f"{1 - lengths.sum() / total.sum():.1%}" for total in (tokens, paid))
            print_row(name, str(ranks), f"{len(tokens):,}", *waste, f"{tokens.sum(axis=1).max():,}")
    seconds = median(isolated(seconds_to_plan, 10**7) for _ in range(5))
    print(f"\nFrom 10,000,000 lengths to the first batch: {seconds:.2f} s")
