"""How much more the slowest rank has to do than the mean, and how long balancing takes."""

import statistics
import time
from collections.abc import Callable

import numpy as np
from transformers.trainer_pt_utils import BatchRebalanceSampler

from benchmarks.harness import print_header, print_row
from evenfeed import Loader

RANKS = 8
ROWS = 16
STEPS = 200
Steps = list[list[np.ndarray]]


def draw_lengths(count: int, sigma: float) -> np.ndarray:
    return np.ceil(np.random.default_rng(0).lognormal(6, sigma, count)).astype(np.int64)


def by_evenfeed(samples: int, costs: np.ndarray | None) -> Steps:
    """The ids of each rank in each step."""
    ranks = [
        Loader(np.arange(samples), ROWS, shuffle=True, balance=costs, rank=rank, world_size=RANKS)
        for rank in range(RANKS)
    ]
    return [[batch.copy() for batch in step] for step in zip(*ranks, strict=True)]


def by_transformers(lengths: np.ndarray, steps: Steps) -> Steps:
    """It is given the same steps, so that only the dealing differs."""
    order = np.concatenate([np.concatenate(step) for step in steps])
    ranks = [
        BatchRebalanceSampler(lengths[order].tolist(), RANKS * ROWS, RANKS, 1, False, rank=rank)
        for rank in range(RANKS)
    ]
    return [[order[places] for places in step] for step in zip(*ranks, strict=True)]


def slowest(steps: Steps, cost: Callable[[np.ndarray], float]) -> np.ndarray:
    return np.array([max(map(cost, step)) for step in steps], float)


def lower_bound(costs: np.ndarray) -> float:
    """No dealing beats the mean, or the largest cost with the smallest others beside it."""
    ascending = np.sort(costs)
    return float(max(ascending.sum() / RANKS, ascending[-1] + ascending[: ROWS - 1].sum()))


def compare(sigma: float) -> None:
    lengths = draw_lengths(RANKS * ROWS * STEPS, sigma)
    costs = lengths**2
    plain = by_evenfeed(len(lengths), None)
    means = np.array([costs[np.concatenate(step)].sum() / RANKS for step in plain])
    bounds = np.array([lower_bound(costs[np.concatenate(step)]) for step in plain])
    dealt = {
        "plain shuffling": plain,
        "`batch_rebalance`": by_transformers(lengths, plain),
        "`balance=`": by_evenfeed(len(lengths), costs),
    }
    for name, steps in dealt.items():
        summed = slowest(steps, lambda ids: costs[ids].sum())
        padded = slowest(steps, lambda ids: costs[ids].max() * len(ids))
        rows = [len(ids) for step in steps for ids in step]
        print_row(
            str(sigma),
            name,
            f"{min(rows)} to {max(rows)}" if min(rows) < max(rows) else str(ROWS),
            f"{np.mean(summed / means):.3f}",
            f"{np.mean(summed / bounds):.3f}",
            f"{np.max(summed / bounds):.3f}",
            f"{np.mean(padded / means):.1f}",
        )


def milliseconds_a_step(ranks: int, micro_batches: int) -> float:
    """All that the loader does for a step of 4,096 rows, of which planning is nearly all."""
    costs = draw_lengths(4096 * 50, 1.0) ** 2
    loader = Loader(
        np.arange(len(costs)),
        global_batch_size=4096,
        micro_batches=micro_batches,
        shuffle=True,
        balance=costs,
        rank=0,
        world_size=ranks,
    )
    ends = [time.perf_counter() for _, step in loader.steps() if step.ends_update]
    return 1000 * statistics.median(np.diff(ends))


def main() -> None:
    print_header(
        "Sigma",
        "Dealt by",
        "Rows a rank",
        "Slowest / mean",
        "Slowest / bound",
        "In the worst step",
        "Padded: slowest / mean",
    )
    for sigma in (0.5, 1.0):
        compare(sigma)
    print()
    print_header("Ranks", "Micro-batches", "Milliseconds for a step of 4,096 rows")
    for ranks, micro_batches in ((8, 1), (8, 8), (256, 1), (1024, 2)):
        print_row(
            str(ranks), str(micro_batches), f"{milliseconds_a_step(ranks, micro_batches):.1f}"
        )
