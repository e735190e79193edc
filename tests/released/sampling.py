"""Programs with samplers, or with datasets that know their epoch, and the states that they save.

    python -m tests.released.sampling

Run with version 0.2.0, this adds new entries to the fixture. It never rewrites one that is there.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np
from torch.utils import data

from evenfeed import Loader
from evenfeed.torch import DataLoader
from tests.fetch.test_epochs import Reshuffled
from tests.released.golden import FOLDER
from tests.support import lists, take, through_json
from tests.torch import samplers

FIXTURE = FOLDER.parent / "sampler-states-v2.json"
LENGTH = 9
ALL = range(LENGTH)
BATCHES = 5  # in an epoch of any of these programs
REST = 8  # batches, which reach into the epoch after the saved one


def order(seed):
    return np.random.default_rng(seed).permutation(LENGTH).tolist()


class IteratesItself:
    """Is its own iterator, and begins another order when it runs out."""

    rounds = place = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.place == LENGTH:
            self.rounds += 1
            self.place = 0
            raise StopIteration
        self.place += 1
        return order(self.rounds)[self.place - 1]

    def state_dict(self):
        return {"rounds": self.rounds, "place": self.place}

    def load_state_dict(self, state):
        self.rounds, self.place = state["rounds"], state["place"]


class Place:
    """An iterator that has a state."""

    def __init__(self, keys):
        self.keys = keys
        self.place = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.place == len(self.keys):
            raise StopIteration
        self.place += 1
        return self.keys[self.place - 1]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class GivesPlaces(samplers.Shuffles):
    def __iter__(self):
        return Place(order(self.epoch))


class BatchesWithPlaces(samplers.Ragged):
    def __iter__(self):
        return Place([list(batch) for batch in super().__iter__()])


class RankWithPlaces(samplers.OfRank):
    def __iter__(self):
        return Place(list(super().__iter__()))


class SavesItsSeed(samplers.Shuffles):
    """Its state does not say how far it has come."""

    def __init__(self, length):
        super().__init__(length)
        self.seed = int(np.random.default_rng().integers(1000))

    def __iter__(self):
        return iter(order([self.seed, self.epoch]))

    def state_dict(self):
        return {"seed": self.seed}

    def load_state_dict(self, state):
        self.seed = state["seed"]


class Repeats:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class OneIterator(DataLoader):
    """Keeps one iterator for all epochs, as timm's MultiEpochsDataLoader does."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._DataLoader__initialized = False
        self.batch_sampler = Repeats(self.batch_sampler)
        self._DataLoader__initialized = True
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        return itertools.islice(self.iterator, len(self))


class Staged:
    """A sample's hundreds tell the epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return LENGTH

    def __getitem__(self, id):
        return 100 * self.epoch + id


class CountsReads:
    """A sample's hundreds tell how many were read before it."""

    reads = 0

    def __len__(self):
        return LENGTH

    def __getitem__(self, id):
        self.reads += 1
        return 100 * self.reads + id

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


def tell_nobody(loader, epoch):
    pass


def tell_sampler(loader, epoch):
    loader.sampler.set_epoch(epoch)


def tell_batch_sampler(loader, epoch):
    loader.batch_sampler.set_epoch(epoch)


def tell_dataset(loader, epoch):
    loader.dataset.set_epoch(epoch)


class Program(NamedTuple):
    build: Callable
    begin_epoch: Callable = tell_nobody
    first_epoch: int = 0
    is_second_rank: bool = False
    loops_forever: bool = False

    def launched(self):
        variables = {"RANK": "1", "WORLD_SIZE": "2"} if self.is_second_rank else {}
        return mock.patch.dict(os.environ, variables)

    def batches(self, loader, epochs_done):
        if self.loops_forever:
            yield from loader.forever()
        for epoch in itertools.count(self.first_epoch + epochs_done):
            self.begin_epoch(loader, epoch)
            yield from loader


def keys_from(kind, *arguments):
    return lambda **options: DataLoader(range(18), 2, sampler=kind(*arguments), **options)


def batches_from(kind, *arguments):
    return lambda **options: DataLoader(ALL, batch_sampler=kind(*arguments), **options)


def samples_of(kind, *arguments, loader_type=DataLoader):
    return lambda **options: loader_type(kind(*arguments), 2, shuffle=True, **options)


def one_iterator(**options):
    return OneIterator(ALL, 2, shuffle=True, **options)


def wrapped_in_batches():
    return data.BatchSampler(samplers.Shuffles(LENGTH), 2, False)


shuffles = keys_from(samplers.Shuffles, LENGTH)
distributed = keys_from(data.DistributedSampler, range(18), 2, 1)
of_rank = keys_from(samplers.OfRank, 18, 1, 2)
PROGRAMS = {
    "its own iterator": Program(keys_from(IteratesItself)),
    "its iterator's state": Program(keys_from(GivesPlaces, LENGTH)),
    "its iterator's state, from 1": Program(keys_from(GivesPlaces, LENGTH), tell_sampler, 1),
    "keeps its place": Program(keys_from(samplers.KeepsItsPlace, LENGTH)),
    "only a seed": Program(keys_from(SavesItsSeed, LENGTH)),
    "carried generator": Program(keys_from(samplers.CarriesGenerator, LENGTH)),
    "no length": Program(keys_from(samplers.Unsized, LENGTH)),
    "endless": Program(keys_from(samplers.Endless, LENGTH)),
    "one iterator": Program(one_iterator),
    "epochs from 1": Program(shuffles, tell_sampler, 1),
    "epochs from 40": Program(shuffles, tell_sampler, 40),
    "batches, from 40": Program(batches_from(samplers.Ragged, LENGTH), tell_batch_sampler, 40),
    "batches with a state": Program(batches_from(BatchesWithPlaces, LENGTH)),
    "inside a BatchSampler": Program(batches_from(wrapped_in_batches)),
    "rank 1, DistributedSampler": Program(distributed, tell_sampler, 1, is_second_rank=True),
    "rank 1": Program(of_rank, tell_sampler, is_second_rank=True),
    "rank 1 with a state": Program(keys_from(RankWithPlaces, 18, 1, 2), is_second_rank=True),
    "dataset, told by Loader": Program(samples_of(Staged, loader_type=Loader)),
    "dataset, told by forever": Program(samples_of(Staged), loops_forever=True),
    "dataset, told from 40": Program(samples_of(Staged), tell_dataset, 40),
    "dataset that builds on calls": Program(samples_of(Reshuffled, LENGTH, loader_type=Loader)),
    "dataset with a state": Program(samples_of(CountsReads)),
}


class Moment(NamedTuple):
    batches: int  # that come before the state
    num_workers: int


MOMENTS = {
    "within an epoch": Moment(2 * BATCHES + 2, 0),
    "within an epoch, with workers": Moment(2 * BATCHES + 2, 2),
    "between epochs": Moment(3 * BATCHES, 0),
    "between epochs, with workers": Moment(3 * BATCHES, 2),
}
CASES = {
    f"{name}: {when}": (program, moment)
    for name, program in PROGRAMS.items()
    for when, moment in MOMENTS.items()
    # Each worker would count the reads of its own copy, which no state holds.
    if not (name == "dataset with a state" and moment.num_workers)
}


@contextlib.contextmanager
def running(case):
    program, moment = CASES[case]
    with program.launched(), program.build(num_workers=moment.num_workers) as loader:
        yield program, moment, loader


def save(case):
    with running(case) as (program, moment, loader):
        batches = program.batches(loader, epochs_done=0)
        take(batches, moment.batches)
        return {"state": through_json(loader.state_dict()), "rest": lists(take(batches, REST))}


def resume(case, state):
    with running(case) as (program, moment, loader):
        loader.load_state_dict(state)
        return lists(take(program.batches(loader, moment.batches // BATCHES), REST))


if __name__ == "__main__":
    saved = json.loads(FIXTURE.read_text()) if FIXTURE.exists() else {}
    saved |= {case: save(case) for case in CASES if case not in saved}
    lines = [f"{json.dumps(case)}: {json.dumps(entry)}" for case, entry in saved.items()]
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
