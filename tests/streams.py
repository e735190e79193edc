"""Iterable datasets for tests. Sample i is i."""

import contextlib
import random
import warnings

from torch.utils.data import IterableDataset, get_worker_info


@contextlib.contextmanager
def uneven():
    """For streams whose readers are meant to run out at different times."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some readers of the stream|The last batch is dropped")
        yield


class Plain:
    """Has no state."""

    def __init__(self, length, reads=None, start=0):
        self.numbers, self.reads = range(start, start + length), reads

    def sample(self, number):
        if self.reads is not None:
            self.reads.add()
        return number

    def __iter__(self):
        return map(self.sample, self.numbers)


class Stateful(Plain, IterableDataset):
    """Keeps its place itself, and does not rewind at the end."""

    at = 0

    def __iter__(self):
        while self.at < len(self.numbers):
            self.at += 1
            yield self.sample(self.numbers[self.at - 1])

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class StatefulIterator(Plain):
    """Its iterators keep the place."""

    class Iterator(Stateful):
        def __iter__(self):
            return self

        def __next__(self):
            return next(Stateful.__iter__(self))

    def __iter__(self):
        return self.Iterator(len(self.numbers), self.reads)


class SplitsWorkers(Plain):
    def __iter__(self):
        info = get_worker_info()
        return map(self.sample, self.numbers[info.id :: info.num_workers] if info else self.numbers)


class ShufflesItself(Plain):
    def __iter__(self):
        yield from random.sample(self.numbers, len(self.numbers))


def hugging_face(length, shards, reads=None):
    # Spawned workers import this module, and most of them can do without this.
    import datasets

    def sample(row):
        if reads is not None:
            reads.add()
        return row

    return datasets.Dataset.from_dict({"x": range(length)}).to_iterable_dataset(shards).map(sample)


def from_files(kind, files, cache):
    import datasets

    options = {"split": "train", "streaming": True, "cache_dir": str(cache)}
    return datasets.load_dataset(kind, data_files=files, **options)
