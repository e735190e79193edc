"""Datasets that give one sample a call: small ones, large ones, and the user's own decoding."""

import io
import os
from functools import partial
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.photographs import jpegs
from benchmarks.race import OURS, Setting, Work, print_races

CORES = len(os.sched_getaffinity(0))
COUNTS = sorted({0, CORES // 2, CORES})
# The host's load moves these races by more than their margins, so they get more rounds.
CLOSE_ROUNDS = 7


class Tokens:
    def __init__(self) -> None:
        self.tokens = np.random.default_rng(0).integers(50_000, size=(4096, 512), dtype=np.int32)

    def __len__(self) -> int:
        return 200_000

    def __getitem__(self, id: int) -> dict[str, Any]:
        return {"x": self.tokens[id % 4096], "label": id % 10}


class Images:
    def __init__(self) -> None:
        self.images = np.random.default_rng(0).random((64, 3, 224, 224), dtype=np.float32)

    def __len__(self) -> int:
        return 20_000

    def __getitem__(self, id: int) -> dict[str, Any]:
        return {"x": self.images[id % 64], "label": id % 10}


class Photographs:
    """ImageNet's usual training pipeline."""

    def __init__(self) -> None:
        import torch
        from PIL import Image
        from torchvision import transforms as t

        torch.set_num_threads(1)
        crop = [Image.open, t.RandomResizedCrop(224), t.RandomHorizontalFlip()]
        self.transform = t.Compose([*crop, t.ToTensor(), t.Normalize(0.45, 0.22)])
        self.jpegs = jpegs(500, 90, "4:2:0")

    def __len__(self) -> int:
        return 20_000

    def __getitem__(self, id: int) -> dict[str, Any]:
        return {"x": self.transform(io.BytesIO(self.jpegs[id % len(self.jpegs)])), "label": id % 10}


def has_shape(shape: tuple[int, ...], batch: Any) -> bool:
    return (tuple(batch["x"].shape), len(batch["label"])) == (shape, shape[0])


def work(name: str, data: Any, *shape: int, seconds: float = 1.5) -> Work:
    loaders = peers.everyone(data, shape[0], COUNTS)
    return Work(f"{name}, batch {shape[0]}", shape[0], partial(has_shape, shape), loaders, seconds)


def small() -> None:
    print_races([work("{512 int32, label}", Tokens, 64, 512)._replace(rounds=CLOSE_ROUNDS)])


def large() -> None:
    for rows in (64, 16):
        images = work("602 kB", Images, rows, 3, 224, 224)
        for name in ("PyTorch", "Grain", "SPDL"):
            images.loaders[f"{name}, malloc tuned"] = {
                label: Setting(partial(peers.keeping_memory, setting.build))
                for label, setting in images.loaders[name].items()
                if name == "PyTorch" or "thread" in label  # a spawned worker would not have it
            }
        images.loaders["Bare loops"] = images.loaders.pop("Bare loops")  # last in the table
        print_races([images._replace(rounds=CLOSE_ROUNDS)])


def decoding() -> None:
    print_races([work("PIL and torchvision", Photographs, 16, 3, 224, 224, seconds=3)])


def auto() -> None:
    def beside_none(name: str, data: Any, *shape: int) -> Work:
        loaders = {
            loader: {f"`{count!r}`": Setting(partial(peers.ours, data, shape[0], count))}
            for loader, count in ((OURS, "auto"), ("evenfeed without workers", 0))
        }
        return Work(f"Auto: {name}", shape[0], partial(has_shape, shape), loaders, 3)

    print_races(
        [
            beside_none("{512 int32, label}, batch 4", Tokens, 4, 512),
            beside_none("PIL and torchvision, batch 16", Photographs, 16, 3, 224, 224),
        ]
    )
