"""What each rank of test_random_programs.py does: seeded operations on real loaders."""

import copy
import os
import pickle
import random
import warnings

import numpy as np
import torch
import torch.distributed as dist

from evenfeed import EvenfeedError, Loader
from evenfeed.distributed import consistency
from evenfeed.torch import DataLoader
from tests.distributed.launch import run_scenarios
from tests.support import workers

SEEDS = range(90)
SIZES = (6, 12, 18)
TOGETHER = ["take"] * 4 + ["finish", "peek", "look", "leave", "inner", "copy", "save", "load"]
TOGETHER += ["resize", "grow", "grow_and_load", "kill"]
ALONE = ["whole_pass", "peek", "skip_epoch", "seek", "go_back", "append"]


def program(seed):
    """The dataset's length, and `(operation, number, rank)`. A rank of None means all of them."""
    rng = random.Random(seed)
    operations = [(rng.choice(TOGETHER), rng.randrange(3), None) for _ in range(12)]
    if seed % 2:
        operations.insert(rng.randrange(12), (rng.choice(ALONE), 0, rng.randrange(2)))
    return rng.randrange(40, 80), [*operations, ("finish", 0, None), ("finish", 0, None)]


class Shuffler:
    """A sampler that evenfeed does not recognise."""

    def __init__(self, dataset):
        self.dataset = dataset
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.dataset)

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(len(self)).tolist())


class Run:
    """Each public method is an operation. Those that read return the real ids of each batch."""

    def __init__(self, seed, length):
        self.kind = seed % 3
        self.options = {"seed": seed, "num_workers": 2 * (seed % 5 == 0)}
        self._build(length, SIZES[0])
        self.save(0)

    def take(self, number):
        return self._read(2 + number)

    def finish(self, _):
        return self._read(10**6)

    def peek(self, _):
        self.loader.peek()

    def look(self, number):
        if self.steps is None:
            next(iter(self.loader))
        return self.take(number)

    def leave(self, number):
        self.steps = None
        return self.take(number)

    def inner(self, number):
        return self.whole_pass(number) if self.steps else None

    def copy(self, number):
        copier = [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))][number]
        original = self.loader
        self.loader = copier(original)
        self.steps = None
        original.close()

    def save(self, _):
        self.saved = (len(self.loader.dataset), self.size, self.loader.state_dict())

    def load(self, _):
        length, size, state = self.saved
        self._restart(length, size, state, resize=False)

    def resize(self, number):
        self._restart(len(self.loader.dataset), SIZES[number], self.loader.state_dict())

    def grow(self, number):
        rest = self.finish(0)
        self.append(number)
        return rest

    def grow_and_load(self, number):
        rest = self.finish(0)
        self._restart(len(self.loader.dataset) + 1 + number, self.size, self.loader.state_dict())
        return rest

    def kill(self, _):
        for worker in workers()[:1]:
            worker.kill()

    def whole_pass(self, _):
        return [batch[step.mask].tolist() for batch, step in self.loader.steps()]

    def skip_epoch(self, _):
        self.loader.set_epoch(self.loader.epoch + 1)

    def seek(self, _):
        self.loader.seek(self.loader.state_dict()["update"] + 1)

    def go_back(self, _):
        self.loader.load_state_dict(self.saved[2])

    def append(self, number):
        data = self.loader.dataset
        data.extend(range(len(data), len(data) + 1 + number))

    def _build(self, length, size):
        data = list(range(length))
        kind = Loader if self.kind == 0 else DataLoader
        order = {"sampler": Shuffler(data)} if self.kind == 2 else {"shuffle": True}
        self.loader = kind(data, global_batch_size=size, **order, **self.options)
        self.size = size
        self.steps = None

    def _restart(self, length, size, state, resize=True):
        self.loader.close()
        self._build(length, size)
        self.loader.load_state_dict(state, resize=resize)

    def _read(self, count):
        self.steps = self.steps or self.loader.steps()
        batches, failure, goes_on = [], None, True
        # As in training, each step ends in a collective. A rank that is done joins it too.
        while any_rank(goes_on):
            if not goes_on:
                continue
            try:
                batch, step = next(self.steps)
            except StopIteration:
                self.steps, goes_on = None, False
            except EvenfeedError as error:
                failure, goes_on = error, False
            else:
                batches.append(batch[step.mask].tolist())
                goes_on = len(batches) < count or step.is_last
        if failure is not None:
            raise failure
        return batches


def any_rank(flag):
    flags = torch.tensor(int(flag))
    dist.all_reduce(flags)
    return bool(flags)


def perform(seed):
    length, operations = program(seed)
    results, errors = [], []
    with warnings.catch_warnings(record=True, action="always") as caught:
        run = Run(seed, length)
        for name, number, rank in operations:
            try:
                is_mine = rank in (None, dist.get_rank())
                results.append(getattr(run, name)(number) if is_mine else None)
            except EvenfeedError as error:
                errors.append(str(error))
            failures = torch.tensor(len(errors))
            dist.all_reduce(failures)
            if failures:
                break
        run.loader.close()
    return {"results": results, "messages": errors + [str(each.message) for each in caught]}


def random_programs():
    # Each rank is quick, so one that disagrees need not be waited for.
    consistency.SECONDS_OF_GRACE = 0.2
    return [perform(seed) for seed in SEEDS]


def scenarios(world_size):
    return [random_programs]


def main():
    dist.init_process_group("gloo")
    run_scenarios(scenarios(int(os.environ["WORLD_SIZE"])))
    dist.destroy_process_group()
