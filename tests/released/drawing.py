"""User code that draws at every stage, and keeps what it drew in the sample or the batch."""

import random

import numpy as np
import torch
from torch.utils.data import get_worker_info

BOUND = 4096
at_start = {}


def draw():
    """One number from each global generator: Python's, NumPy's and torch's, in that order."""
    numbers = random.randrange(BOUND), np.random.randint(BOUND), torch.randint(BOUND, ()).item()
    return "-".join(f"{number:03x}" for number in numbers)


def transform(sample, context):
    own = int(context.rng.integers(BOUND))
    return {**sample, "transform": draw(), "context": f"{context.epoch} {context.id} {own}"}


def collate(samples):
    return {**{key: [sample[key] for sample in samples] for key in samples[0]}, "collate": draw()}


def batch_transform(batch, step):
    return {**batch, "batch_transform": draw(), "by_name": step_random(step, "noise")}


def step_random(step, key):
    return (np.asarray(step.random(2, key=key)) * BOUND).astype(int).tolist()


EVERY_STAGE = {"transform": transform, "collate_fn": collate, "batch_transform": batch_transform}


def note_start(id):
    """A `worker_init_fn`."""
    at_start.update(id=id, initial_seed=torch.initial_seed(), draws=draw())


def describe_worker():
    info = get_worker_info()
    return f"worker {info.id} of {info.num_workers}, seed {info.seed}, at its start {at_start}"


def describe(batch, step):
    return {
        "at": [step.epoch, step.index, step.update],
        "ids": step.ids,
        "mask": np.asarray(step.mask).astype(int),
        "size": step.global_size,
        "ends": [int(step.ends_update), int(step.is_last)],
        # A dict is kept as pairs, so that the whole step fits one line of a fixture.
        "batch": sorted(batch.items()) if isinstance(batch, dict) else batch,
    }
