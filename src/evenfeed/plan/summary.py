"""What an epoch costs in steps, shapes, filler and padding, worked out without its steps."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from evenfeed.plan.batching import FIXED
from evenfeed.plan.plan import Plan
from evenfeed.util.arrays import Ids, ceil_div


class SpecSummary(NamedTuple):
    """The steps of one spec. They are counted by the rows in each of their batches."""

    spec: Any
    global_size: int
    samples: int
    steps: Counter[int]
    filler: int


def summarise(plan: Plan) -> list[SpecSummary]:
    batching = plan.batching
    batches = plan.split.batches
    by_spec: Counter[tuple[Any, int]] = Counter()
    for bucket in batching.buckets:
        by_spec[bucket.spec, bucket.global_size] += bucket.samples

    summaries = []
    for (spec, size), samples in by_spec.items():
        full, left = divmod(samples, size)
        steps = Counter({ceil_div(size, batches): full})
        if batching.last_batch == "drop":
            samples -= left
        elif left:
            steps[ceil_div(size if batching.last_batch == "pad" else left, batches)] += 1
        filler = sum(rows * count for rows, count in steps.items()) * batches - samples
        summaries.append(SpecSummary(spec, size, samples, +steps, filler))
    return summaries


def count_tokens(plan: Plan, lengths: Ids) -> tuple[int, int]:
    """The real tokens of the first epoch, and all that the ranks process, filler included.

    Batches of a fixed size are taken to be padded to their longest row.
    """
    if plan.batching.name != FIXED:
        padded = sum((each.samples + each.filler) * each.spec for each in summarise(plan))
        if plan.batching.last_batch != "drop":
            return int(lengths.sum()), padded
        kept = (lengths[plan.step_ids(0, step)].sum() for step in range(plan.steps))
        return int(sum(kept)), padded

    batches = plan.split.batches
    size = plan.batching.global_size
    full = plan.batching.samples // size
    steps = [lengths[plan.order.ids(0, np.arange(full * size))].reshape(full, size)]
    if plan.steps > full:
        steps.append(lengths[plan.step_ids(0, full)][None])
    real = 0
    padded = 0
    for table in steps:
        shape = size if plan.batching.last_batch == "pad" else table.shape[1]
        rows = ceil_div(shape, batches)
        with_filler = table[:, np.arange(rows * batches) % table.shape[1]]
        real += int(table.sum())
        padded += int(with_filler.reshape(-1, rows).max(axis=1).sum()) * rows
    return real, padded
