"""A rank of the chaos run: the training of examples/elastic.py, on each kind of loader."""

import contextlib
import json
import os
import sys
import warnings
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from evenfeed import EvenfeedWarning, JsonLines, Mix, Packed, Scan, Stream
from evenfeed.torch import DataLoader
from examples import elastic

KINDS = ("dataset", "sampler", "stream", "scans")
CHECKPOINT, UPDATES = "checkpoint.pt", "updates.txt"
SCANS = {"web": "concat", "code": "best_fit"}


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


def write_texts(folder: Path) -> None:
    """Each lane of a scan gets several chunks, so that a kill can come at any point of one."""
    for name in SCANS:
        for part in range(4):
            texts = (f"{name} {part} {line} " * (40 + line % 50) for line in range(600))
            lines = (json.dumps({"text": text}) + "\n" for text in texts)
            (folder / f"{name}-{part}.jsonl").write_text("".join(lines))


def tokens(sample: Mapping[str, str]) -> list[int]:
    text = sample["text"]
    return [zlib.crc32(text.encode()) % 50_000 + place for place in range(2 + len(text) % 11)]


def mixture_of_scans(folder: Path) -> Mix:
    """Each start of a rank has an empty cache, as a new node would."""
    cache = folder / f"cache-{os.getpid()}"
    sources = {}
    for name, strategy in SCANS.items():
        scan = Scan(JsonLines(folder / f"{name}-*.jsonl", cache_dir=cache), lanes=4)
        sources[name] = Packed(scan, 16, tokens=tokens, strategy=strategy, eos_id=0)
    return Mix(sources, {"web": 3, "code": 1}, elastic.SAMPLES)


def point_of(points: elastic.Points, row: Mapping[str, Any], _: object) -> dict[str, Any]:
    """Every token of the row decides which point it is, and so shows in the loss."""
    return points[zlib.crc32(row["input_ids"].tobytes()) % elastic.SAMPLES]


def make_loader(kind: str, workers: int, folder: Path) -> DataLoader:
    points = elastic.Points()
    options = {"global_batch_size": elastic.GLOBAL_BATCH_SIZE, "seed": 0, "num_workers": workers}
    options["persistent_workers"] = workers > 0
    if kind == "dataset":
        return DataLoader(points, shuffle=True, **options)
    if kind == "sampler":
        return DataLoader(points, sampler=Shuffler(), **options)
    if kind == "scans":
        mix = mixture_of_scans(folder)
        return DataLoader(mix, shuffle=True, transform=partial(point_of, points), **options)
    stream = Stream(Indices(), shuffle_buffer=100)
    return StreamLoader(stream, shuffle=True, transform=lambda id, _: points[id], **options)


def train(kind: str, folder: Path, updates: int, workers: int = 2) -> None:
    # The updates get a file of their own, because torchrun writes into the lines of its log.
    with (folder / UPDATES).open("a") as file, contextlib.redirect_stdout(file):
        elastic.train(make_loader(kind, workers, folder), folder / CHECKPOINT, updates)
    dist.destroy_process_group()


if __name__ == "__main__":
    # The driver counts warnings, and Python would show equal ones only once.
    warnings.simplefilter("always", EvenfeedWarning)
    dist.init_process_group("gloo")
    # Training must outlast the kills at any speed.
    train(sys.argv[1], Path(sys.argv[2]), updates=10**9)
