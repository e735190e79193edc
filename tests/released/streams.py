"""Loaders over streams, alone or on ranks. The datasets are frozen here with their fixtures."""

import random
import warnings
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from evenfeed import Stream
from evenfeed.torch import DataLoader
from tests.released import drawing
from tests.released.golden import plain

SAVED_AFTER = 3  # updates, which ends within a shuffle block and on the second worker's turn


class Stateless:
    def __init__(self, length, start=100):
        self.numbers = range(start, start + length)

    def sample(self, number):
        return {"x": number}

    def __iter__(self):
        return map(self.sample, self.numbers)


class Stateful(Stateless):
    at = 0

    def __iter__(self):
        while self.at < len(self.numbers):
            self.at += 1
            yield self.sample(self.numbers[self.at - 1])

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class StatefulIterator(Stateless):
    class Iterator(Stateful):
        def __iter__(self):
            return self

        def __next__(self):
            return next(Stateful.__iter__(self))

    def __iter__(self):
        return self.Iterator(len(self.numbers))


class ShufflesItself(Stateless):
    def __iter__(self):
        yield from map(self.sample, random.sample(self.numbers, len(self.numbers)))


class Draws(Stateful):
    def sample(self, number):
        return {"x": number, "read": drawing.draw()}


class SplitsWorkers(Stateless):
    def __iter__(self):
        info = get_worker_info()
        for number in self.numbers[info.id :: info.num_workers] if info else self.numbers:
            yield {"x": number, "read": drawing.draw()}


def note_start(id):
    # In a stream's `worker_init_fn`, the release seeds only torch's generator from the worker's
    # seed. NumPy's differs from run to run, and Python's is as PyTorch's own loader left it.
    drawing.at_start.update(id=id, seed=torch.initial_seed(), torch=torch.randint(4096, ()).item())


def tell_worker(sample, context):
    return {"x": sample["x"], "worker": drawing.describe_worker()}


class RichState(Stateful):
    """Refuses a state in which any value has come back changed, or as another type."""

    def state_dict(self):
        return self._state_at(self.at)

    def load_state_dict(self, state):
        assert _typed(state) == _typed(self._state_at(state["at"]))
        self.at = state["at"]

    def _state_at(self, at):
        return {
            "at": at,
            "arrays": [
                np.arange(6, dtype=np.uint32).reshape(2, 3) + at,
                np.array([0.1, np.inf], np.float16),
                np.array([True, False]),
                np.array(["a", "bc"]),
            ],
            "scalars": [np.int64(at), np.uint8(3), np.float32(0.1), np.float64(0.1), np.True_],
            "tensor": torch.tensor([[at, 1]], dtype=torch.int16),
            "tuple": (at, ("nested", None), [1.5, True, 2**100]),
            "bytes": bytes([0, 255, at]),
            "set": {at, -1},
            7: {at: "under an integer key"},
        }


def _typed(value):
    if isinstance(value, dict):
        return type(value), [(_typed(key), _typed(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [_typed(item) for item in value]
    if hasattr(value, "dtype"):
        return type(value), value.dtype, value.tolist()
    return type(value), value


def hugging_face(length):
    import datasets

    rows = datasets.Dataset.from_dict({"x": range(100, 100 + length)})
    return rows.to_iterable_dataset(num_shards=4).map(lambda row: {"read": drawing.draw()})


class Case(NamedTuple):
    kind: str
    workers: int

    def __str__(self):
        return f"{self.kind}, {self.workers} workers"


def _options(kind, rank, world_size):
    # Both lengths leave a partial batch. The short one has rank 1 run out before the state's place.
    length = 12 * world_size + 1
    share = Draws(3, start=200) if rank else Draws(13)
    told = {"transform": tell_worker, "worker_init_fn": note_start}

    def stream(dataset, **options):
        return {"dataset": Stream(dataset, shuffle_buffer=4, **options)}

    return {
        "stateful": lambda: stream(Draws(length)) | drawing.EVERY_STAGE,
        "stateful iterator": lambda: stream(StatefulIterator(length)) | {"shuffle": False},
        "shuffles itself": lambda: stream(ShufflesItself(length)) | {"shuffle": False},
        "splits workers": lambda: stream(SplitsWorkers(length), splits_workers=True),
        "presplit": lambda: stream(share, presplit=True) | drawing.EVERY_STAGE,
        "Hugging Face": lambda: stream(hugging_face(length)) | {"shuffle": False},
        "Hugging Face, shuffled": lambda: stream(hugging_face(length)),
        "rich state": lambda: stream(RichState(length)),
        "micro-batches": lambda: stream(Stateful(length + 4 * world_size)) | {"micro_batches": 2},
        "worker seed": lambda: stream(Stateless(4 * world_size)) | told,
        "worker seed, splits workers": lambda: (
            stream(SplitsWorkers(4 * world_size), splits_workers=True) | told
        ),
    }[kind]()


_KINDS = ["stateful", "stateful iterator", "shuffles itself", "splits workers", "presplit"]
_KINDS += ["Hugging Face", "rich state"]
# The order of shuffled files is that of datasets 5, which wrote the fixtures.
if int(version("datasets").partition(".")[0]) >= 5:
    _KINDS += ["Hugging Face, shuffled"]
RESUMED = [Case(kind, workers) for kind in _KINDS for workers in (0, 2)]
RESUMED += [Case("micro-batches", 0)]
CASES = [*RESUMED, Case("worker seed", 2), Case("worker seed, splits workers", 2)]


def make_loader(case):
    group = torch.distributed
    rank, world_size = (
        (group.get_rank(), group.get_world_size()) if group.is_initialized() else (0, 1)
    )
    options = {"shuffle": True, "seed": 7, "num_workers": case.workers, "distributed": True}
    return DataLoader(batch_size=2, **options | _options(case.kind, rank, world_size))


def run(case):
    """The batches, and a state from within the second epoch, so that a resume needs its epoch."""
    batches, saved, updates = [], None, 0
    # Workers start anew in each epoch, which is slow, so most cases with them leave out the first.
    first = 1 if case.workers and case.kind not in ("stateful", "worker seed") else 0
    with make_loader(case) as loader:
        loader.set_epoch(first)
        for batch, step in loader.steps(2 - first):
            batches.append(drawing.describe(batch, step))
            updates += step.epoch == 1 and step.ends_update
            if updates == SAVED_AFTER and saved is None:
                saved = {"taken": len(batches), "state": loader.state_dict()}
    return plain(batches), saved


def resume(case, state):
    """The rest of the state's epoch."""
    with make_loader(case) as loader, warnings.catch_warnings():
        # Only a dataset with no state may be read again. For the others, that warning is an error.
        if case.kind in ("shuffles itself", "splits workers"):
            warnings.filterwarnings("ignore", ".*replay")
        loader.load_state_dict(state)
        return plain([drawing.describe(batch, step) for batch, step in loader.steps()])
