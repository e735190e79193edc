"""What an epoch costs in steps, shapes, filler and padding, worked out without its steps."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from evenfeed.plan.buckets import Bucket, BucketBatches
from evenfeed.plan.hashing import Ids
from evenfeed.plan.plan import Plan
from evenfeed.plan.split import ceil_div


class Tally(NamedTuple):
    """The steps of one spec."""

    spec: Any
    global_size: int
    samples: int
    steps: Counter[int]  # by the rows in each of their batches
    filler: int


def tally(plan: Plan) -> list[Tally]:
    batching, blocks = plan.batching, plan.split.blocks
    whole = [Bucket(batching.samples, batching.global_size, None)]
    by_spec: Counter[tuple[Any, int]] = Counter()
    for bucket in batching.buckets if isinstance(batching, BucketBatches) else whole:
        by_spec[bucket.spec, bucket.global_size] += bucket.samples

    tallies = []
    for (spec, size), samples in by_spec.items():
        full, left = divmod(samples, size)
        steps = Counter({ceil_div(size, blocks): full})
        if batching.last_batch == "drop":
            samples -= left
        elif left:
            steps[ceil_div(size if batching.last_batch == "pad" else left, blocks)] += 1
        filler = sum(rows * count for rows, count in steps.items()) * blocks - samples
        tallies.append(Tally(spec, size, samples, +steps, filler))
    return tallies


def count_tokens(plan: Plan, lengths: Ids) -> tuple[int, int]:
    """The real tokens of the first epoch, and all that the ranks process, filler included.

    Batches of a fixed size are taken to be padded to their longest row.
    """
    blocks, size = plan.split.blocks, plan.batching.global_size
    if isinstance(plan.batching, BucketBatches):
        return int(lengths.sum()), sum((t.samples + t.filler) * t.spec for t in tally(plan))

    full = plan.batching.samples // size
    steps = [lengths[plan.order.ids(0, np.arange(full * size))].reshape(full, size)]
    if plan.steps > full:
        steps.append(lengths[plan.step_ids(0, full)][None])
    real = padded = 0
    for table in steps:
        shape = size if plan.batching.last_batch == "pad" else table.shape[1]
        rows = ceil_div(shape, blocks)
        with_filler = table[:, np.arange(rows * blocks) % table.shape[1]]
        real += int(table.sum())
        padded += int(with_filler.reshape(-1, rows).max(axis=1).sum()) * rows
    return real, padded
