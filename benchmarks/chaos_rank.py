"""A rank of the chaos run: the training of examples/elastic.py, on each kind of loader."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from evenfeed import EvenfeedWarning, Stream
from evenfeed.torch import DataLoader
from examples import elastic

KINDS = ("dataset", "sampler", "stream")
CHECKPOINT, UPDATES = "checkpoint.pt", "updates.txt"


class Shuffler:
    """A sampler that evenfeed does not recognise, and so has to list."""

    def __len__(self) -> int:
        return elastic.SAMPLES

    def __iter__(self) -> Iterator[int]:
        return iter(torch.randperm(elastic.SAMPLES).tolist())


class Indices:
    """A stream that has a state, as in torchdata."""

    def __init__(self) -> None:
        self.next = 0

    def __iter__(self) -> Iterator[int]:
        while self.next < elastic.SAMPLES:
            self.next += 1
            yield self.next - 1

    def state_dict(self) -> dict[str, int]:
        return {"next": self.next}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.next = state["next"]


class StreamLoader(DataLoader):
    """Each rank has its own state, and the one checkpoint holds them all."""

    def state_dict(self, after: Any = None) -> dict[str, Any]:
        states: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(states, super().state_dict(after))
        return {"update": states[0]["update"], "ranks": states}

    def load_state_dict(self, state: Mapping[str, Any], resize: bool = False) -> None:
        super().load_state_dict(state["ranks"][dist.get_rank()], resize)


def make_loader(kind: str, workers: int) -> DataLoader:
    points = elastic.Points()
    options = {"global_batch_size": elastic.GLOBAL_BATCH_SIZE, "seed": 0, "num_workers": workers}
    options["persistent_workers"] = workers > 0
    if kind == "dataset":
        return DataLoader(points, shuffle=True, **options)
    if kind == "sampler":
        return DataLoader(points, sampler=Shuffler(), **options)
    stream = Stream(Indices(), shuffle_buffer=100)
    return StreamLoader(stream, shuffle=True, transform=lambda id, _: points[id], **options)


def train(kind: str, folder: Path, updates: int, workers: int = 2) -> None:
    # The updates get a file of their own, because torchrun writes into the lines of its log.
    with (folder / UPDATES).open("a") as file, contextlib.redirect_stdout(file):
        elastic.train(make_loader(kind, workers), folder / CHECKPOINT, updates)
    dist.destroy_process_group()


if __name__ == "__main__":
    # The driver counts warnings, and Python would show equal ones only once.
    warnings.simplefilter("always", EvenfeedWarning)
    dist.init_process_group("gloo")
    # Training must outlast the kills at any speed.
    train(sys.argv[1], Path(sys.argv[2]), updates=10**9)
