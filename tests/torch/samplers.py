"""Samplers of the kinds that programs write for themselves. evenfeed knows none of them."""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import Sampler


class Shuffles(Sampler):
    """Its order follows `set_epoch`."""

    def __init__(self, length):
        self.length = length
        self.epoch = 0
        self.iterations = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.length

    def __iter__(self):
        self.iterations += 1
        return iter(np.random.default_rng(self.epoch).permutation(self.length).tolist())


class OfRank(Shuffles):
    """Gives one rank's share, and does not make the shares equally long."""

    def __init__(self, length, rank, num_replicas):
        super().__init__(length)
        self.rank = rank
        self.num_replicas = num_replicas

    def __len__(self):
        return len(range(self.rank, self.length, self.num_replicas))

    def __iter__(self):
        return itertools.islice(super().__iter__(), self.rank, None, self.num_replicas)


class FromGlobals:
    """Draws its order from one of the global generators."""

    def __init__(self, length, library):
        self.length = length
        self.library = library

    def __len__(self):
        return self.length

    def __iter__(self):
        if self.library == "random":
            yield from random.sample(range(self.length), self.length)
        elif self.library == "numpy":
            yield from np.random.permutation(self.length)
        else:
            yield from torch.randperm(self.length).tolist()


class CarriesGenerator:
    """Each order depends on how many came before it."""

    def __init__(self, length):
        self.length = length
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(self.generator.permutation(self.length).tolist())


class Endless:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        generator = np.random.default_rng(0)
        while True:
            yield from generator.permutation(self.length).tolist()


class Unsized:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        yield from reversed(range(self.length))


class KeepsItsPlace:
    """Has a state, in torchdata's manner, and counts the keys that it has made."""

    def __init__(self, length):
        self.length = length
        self.place = 0
        self.made = 0

    def __len__(self):
        return self.length

    def __iter__(self):
        while self.place < self.length:
            self.place += 1
            self.made += 1
            yield (self.place * 7) % self.length
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Ragged(Shuffles):
    """Gives batches of 1, 2, 3, 1, ... keys, and fills one list again and again."""

    def __len__(self):
        return len(list(iter(self)))

    def __iter__(self):
        keys = list(super().__iter__())
        batch = []
        for size in itertools.cycle([1, 2, 3]):
            if not keys:
                return
            batch[:] = keys[:size]
            del keys[:size]
            yield batch
