"""Datasets and helpers that tests share. Spawned workers import them from here."""

import itertools
import json
import multiprocessing
import random
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil

from evenfeed import Loader

ROOT = Path(__file__).parent.parent


class Calls:
    """A dataset whose sample i is `function(i)`."""

    def __init__(self, length, function):
        self.length, self.function = length, function

    def __len__(self):
        return self.length

    def __getitem__(self, id):
        return self.function(id)


class Many(Calls):
    """Reads a batch's samples in one call."""

    def __getitems__(self, ids):
        return [self.function(id) for id in ids]


class Logged:
    """Sample i is i. It lists the reads of this process."""

    def __init__(self, length):
        self.length, self.reads = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, id):
        self.reads.append(id)
        return id


class Counter:
    """A count that worker processes can add to."""

    def __init__(self, context=multiprocessing):
        self._value = context.Value("q", 0)

    def add(self):
        with self._value.get_lock():
            self._value.value += 1

    @property
    def value(self):
        return self._value.value


def draws(id):
    import torch

    return np.array([id, random.random(), np.random.rand(), torch.rand(()).item()])


def on_ranks(dataset, world_size, loader_type=Loader, **options):
    """One loader for each rank. Ranks never talk, so they can live in one process."""
    return [
        loader_type(dataset, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def updates(loaders, count=None, epochs=1):
    """The real rows of each update, in the order in which a gather would give them."""

    def of_rank(loader):
        rows = []
        for batch, step in loader.steps(epochs):
            rows += batch[step.mask].tolist()
            if step.ends_update:
                yield rows
                rows = []

    together = zip(*map(of_rank, loaders), strict=True)
    return [flat(parts) for parts in itertools.islice(together, count)]


def with_masks(loader):
    """An epoch's `(batch, step)`, each of whose masks has been looked at."""
    return [(batch, step) for batch, step in loader.steps() if step.mask is not None]


def real_rows(loader, key=None):
    """An epoch's rows without the filler, of the batches or of one of their keys."""
    pairs = ((batch if key is None else batch[key], step) for batch, step in loader.steps())
    return flat(rows[step.mask].tolist() for rows, step in pairs)


def flat(lists):
    return [item for items in lists for item in items]


def lists(batches):
    return [batch.tolist() for batch in batches]


def take(iterable, count):
    return list(itertools.islice(iterable, count))


def through_json(state):
    return json.loads(json.dumps(state))


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def workers():
    return [p for p in multiprocessing.active_children() if p.name.startswith("evenfeed")]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_script(folder, source, *arguments):
    """Run a program in a new interpreter, and return what it printed."""
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    command = [sys.executable, path, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=240)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def run_command(*command, cwd=None):
    """Returns what it printed."""
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
