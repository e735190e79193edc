"""What a batch costs the training thread, and what a transform on the device costs a step."""

import time
from collections.abc import Iterable
from itertools import islice
from statistics import median
from typing import Any

import torch

import evenfeed.torch
from benchmarks.harness import isolated, print_header, print_row

ROUNDS = 3
WARM_UP_STEPS = 50
STEPS = 300
IMAGES = (64, 3, 224, 224)
MODEL_SIDE = 8192
THEIRS = "PyTorch, `pin_memory`"


def four_tensors(_: object) -> list[torch.Tensor]:
    tokens = torch.zeros(8, 512, dtype=torch.int64)
    return [tokens, tokens + 1, tokens == 0, torch.zeros(8)]


def small_batches(name: str, device: str) -> Iterable[Any]:
    kind, options = {
        "evenfeed, `device`": (evenfeed.torch.DataLoader, {"device": device}),
        "evenfeed, `pin_memory`": (evenfeed.torch.DataLoader, {"pin_memory": True}),
        THEIRS: (torch.utils.data.DataLoader, {"pin_memory": True}),
    }[name]
    return kind(range(10**6), collate_fn=four_tensors, num_workers=2, **options)


def seconds_to_take_a_batch(name: str, device: str) -> float:
    batches = iter(small_batches(name, device))
    seconds = []
    for _ in range(WARM_UP_STEPS + STEPS):
        start = time.perf_counter()
        for tensor in next(batches):
            tensor.to(device, non_blocking=True)
        seconds.append(time.perf_counter() - start)
        # This stands for the step, and lets the workers keep ahead.
        time.sleep(0.002)
    return median(seconds[WARM_UP_STEPS:])


def images(_: object) -> torch.Tensor:
    return torch.zeros(IMAGES, dtype=torch.uint8)


def normalize(batch: torch.Tensor, _: object = None) -> torch.Tensor:
    return (batch.float() / 255 - 0.45) / 0.22


def seconds_a_step(runs_ahead: bool, device: str) -> float:
    options = {"collate_fn": images, "num_workers": 4, "device": device}
    transform = normalize if runs_ahead else None
    batches = iter(evenfeed.torch.DataLoader(range(10**6), device_transform=transform, **options))
    next(batches)
    weights = torch.zeros(MODEL_SIDE, MODEL_SIDE, dtype=torch.bfloat16).to(device)

    def train(steps: int) -> float:
        start = time.perf_counter()
        for batch in islice(batches, steps):
            inputs = batch if runs_ahead else normalize(batch)
            (inputs.mean() + (weights @ weights)[0, 0]).item()
        return (time.perf_counter() - start) / steps

    train(WARM_UP_STEPS)
    return train(STEPS)


def compare(title: str, measure: Any, cases: dict[str, Any], device: str) -> None:
    """The last case is the one to beat."""
    rounds = [[isolated(measure, case, device) for case in cases.values()] for _ in range(ROUNDS)]
    seconds = [median(each) for each in zip(*rounds, strict=True)]
    print_header(title, "µs", "Over the last row")
    for name, own in zip(cases, seconds, strict=True):
        print_row(name, f"{own * 1e6:,.0f}", f"{own / seconds[-1]:.2f}")
    print()


def main(device: str) -> None:
    loaders = {name: name for name in ("evenfeed, `device`", "evenfeed, `pin_memory`", THEIRS)}
    compare("The training thread, four small tensors", seconds_to_take_a_batch, loaders, device)
    places = {"In `device_transform`": True, "In the loop": False}
    compare("A step, with 64 images to normalise", seconds_a_step, places, device)
