"""Loaders over datasets with a length: what they draw, their batches and their states."""

from functools import partial

import numpy as np

from evenfeed import Buckets, Loader, Partitioned, Presplit, Schedule, TokenBudget, Weighted
from evenfeed.torch import DataLoader
from tests.released import drawing
from tests.released.golden import plain

SHUFFLED = {"shuffle": True, "seed": 7}


class Draws:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return {"x": index, "read": drawing.draw(), "set_epoch": self.drawn_for_epoch}

    def set_epoch(self, epoch):
        self.drawn_for_epoch = drawing.draw()


class TellsWorker:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return drawing.describe_worker()


def two_epochs(loader):
    with loader:
        return plain([drawing.describe(batch, step) for batch, step in loader.steps(2)])


def every_stage(dataset, kind=Loader, **options):
    return two_epochs(kind(dataset, 2, **SHUFFLED, **drawing.EVERY_STAGE, **options))


def one_stage(dataset, name):
    return two_epochs(Loader(dataset, 3, **SHUFFLED, **{name: drawing.EVERY_STAGE[name]}))


def step_random():
    steps = Loader(range(3), 2, **SHUFFLED).steps(2)
    keys = ["noise", "3", 3, -1]
    return plain([{repr(key): step.random(2, key=key) for key in keys} for _, step in steps])


def worker_seed(rank, *, persistent):
    # With one worker, it is certain which one makes each batch.
    workers = {"num_workers": 1, "persistent_workers": persistent}
    workers["worker_init_fn"] = drawing.note_start
    return two_epochs(DataLoader(TellsWorker(), 1, seed=7, rank=rank, world_size=2, **workers))


def crop_flip_normalize():
    from evenfeed.vision import CropFlipNormalize

    images = np.tile(np.arange(1, 10, dtype=np.uint8).reshape(3, 3, 1), (6, 1, 1, 1))
    augment = CropFlipNormalize(0, 1 / 255, padding=1)  # which leaves pixels from 0 to 255
    steps = Loader(images, 3, **SHUFFLED, batch_transform=augment).steps(2)
    return plain(
        [{"ids": step.ids, "pixels": b.round().astype(int).reshape(3, 9)} for b, step in steps]
    )


ROWS = [{"x": index} for index in range(5)]
DRAWS = {
    "every stage": lambda: every_stage(Draws()),
    "every stage, under torch in a worker": lambda: every_stage(Draws(), DataLoader, num_workers=1),
    "every stage, on rank 1 with filler": lambda: every_stage(Draws(), rank=1, world_size=2),
    "repeated draws of Weighted": lambda: every_stage(Weighted(Draws(), [0, 5, 0, 1, 0], 4)),
    "a share of Presplit": lambda: every_stage(Presplit(Draws(), [3, 5]), rank=1, world_size=2),
    "collate_fn alone": partial(one_stage, ROWS, "collate_fn"),
    "batch_transform alone": partial(one_stage, {"x": np.arange(5)}, "batch_transform"),
    "step.random": step_random,
    "worker seed on rank 0": partial(worker_seed, 0, persistent=False),
    "worker seed on rank 1": partial(worker_seed, 1, persistent=False),
    "worker seed of a persistent worker": partial(worker_seed, 1, persistent=True),
    "CropFlipNormalize": crop_flip_normalize,
}

RANKS, MICRO_BATCHES = 3, 2
SAMPLES = np.arange(100, 129)  # They differ from their ids, and 29 leaves a partial step.
SHARES = [11, 8, 10]
GROUP_SIZES = [4, 7, 1, 0, 9, 3, 5]
WEIGHTS = [id % 4 for id in range(29)]
LENGTHS = [1 + id * 7 % 16 for id in range(29)]
KEYS = ["tall" if id % 3 else "wide" for id in range(29)]


def cut(sizes):
    return np.split(SAMPLES, np.cumsum(sizes)[:-1])


def open_groups(groups):
    """A recorded pickle refers to this by its module and name."""
    return np.concatenate([cut(GROUP_SIZES)[group] for group in groups])


def fixed(dataset, **options):
    return {"dataset": dataset, "global_batch_size": 12, **options}


def varied(batching):
    return {"dataset": SAMPLES, "batching": batching}


def token_budget():
    return TokenBudget(LENGTHS, 96, num_buckets=2, rows_multiple_of=6, length_multiple_of=4)


ORDERS = {
    "plain": lambda rank: fixed(SAMPLES),
    "plain, in order": lambda rank: fixed(SAMPLES, shuffle=False),
    "plain, padded": lambda rank: fixed(SAMPLES, last_batch="pad"),
    "plain, dropped": lambda rank: fixed(SAMPLES, last_batch="drop"),
    "plain, uneven": lambda rank: fixed(SAMPLES, global_batch_size=11, uneven=True),
    "Presplit": lambda rank: fixed(Presplit(cut(SHARES)[rank], SHARES)),
    "Partitioned": lambda rank: fixed(Partitioned(open_groups, GROUP_SIZES)),
    "Weighted": lambda rank: fixed(Weighted(SAMPLES, WEIGHTS, 17)),
    "Weighted, once each": lambda rank: fixed(Weighted(SAMPLES, WEIGHTS, 17, replacement=False)),
    "Schedule": lambda rank: varied(Schedule({16: 6, "large": 12}, [2, 1])),
    "TokenBudget": lambda rank: varied(token_budget()),
    "Buckets": lambda rank: varied(Buckets(KEYS, {"tall": 12, "wide": 6})),
}


def on_ranks(name):
    shared = {**SHUFFLED, "world_size": RANKS, "micro_batches": MICRO_BATCHES}
    return [Loader(**shared | ORDERS[name](rank), rank=rank) for rank in range(RANKS)]


def batches(loaders, epochs=2):
    """One entry a batch, with each rank's part of it."""
    entries = []
    for parts in zip(*(loader.steps(epochs) for loader in loaders), strict=True):
        entry = {
            "samples": [batch for batch, _ in parts],
            "ids": [step.ids for _, step in parts],
            "mask": [step.mask.astype(int) for _, step in parts],
        }
        [entry["step"]] = {
            (s.epoch, s.index, s.update, s.global_size, s.global_tokens, s.spec) for _, s in parts
        }
        entries.append(entry)
    return plain(entries)


def states(loader):
    """At the start, within an update, after it, between epochs, and in the second epoch."""
    wanted = {0, 1, MICRO_BATCHES, len(loader), len(loader) + MICRO_BATCHES}
    steps, found = loader.steps(2), {}
    for taken in range(max(wanted) + 1):
        if taken in wanted:
            found[str(taken)] = loader.state_dict()
        _, step = next(steps)
        _ = step.mask  # Filler warns unless someone has read the mask.
    return found
