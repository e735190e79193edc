"""Images a second from JPEG bytes to normalised patches, beside timm's NaFlex loader."""

import contextlib
import io
import os
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import create_naflex_loader

from benchmarks import photographs
from benchmarks.harness import isolated, print_header, print_row, spread
from benchmarks.photographs import Jpegs, Unseen
from benchmarks.usage import cpu_seconds, total_pss_mib
from evenfeed.vision import naflex_loader

SEQ_LENS, TOKENS = (128, 256, 576, 784, 1024), 16384  # timm's defaults
WORKERS, ROUNDS = 2, 3
# The longer side, JPEG quality, chroma subsampling, and samples in the epoch.
WORK = [
    (500, 90, "4:2:0", 2000),
    (500, 96, "4:4:4", 2000),
    (1600, 90, "4:2:0", 800),
]


class Opened(Jpegs):
    """timm's loader takes PIL images."""

    def __getitem__(self, id: int) -> tuple[Any, int]:
        data, target = super().__getitem__(id)
        image = Image.open(io.BytesIO(data))
        return image if image.mode == "RGB" else image.convert("RGB"), target


def evenfeed_loader(dataset: Jpegs) -> Any:
    return naflex_loader(
        dataset,
        seq_lens=SEQ_LENS,
        global_max_tokens=TOKENS,
        interpolation="bicubic",
        num_workers=WORKERS,
        persistent_workers=True,
    )


def timm_loader(dataset: Jpegs, prefetcher: bool) -> Any:
    build = partial(
        create_naflex_loader,
        Opened(dataset.jpegs, len(dataset)),
        patch_size=16,
        train_seq_lens=SEQ_LENS,
        batch_size=TOKENS // max(SEQ_LENS),
        is_training=True,
        color_jitter=None,  # which leaves the crop and the flip
        interpolation="bicubic",
        num_workers=WORKERS,
        use_prefetcher=prefetcher,
        pin_memory=False,
        device=torch.device("cpu"),
    )
    # timm draws its lengths at random. An epoch of as many batches has about as many patches.
    batches = len(evenfeed_loader(dataset))
    with contextlib.redirect_stdout(None):
        return min((build(seed=seed) for seed in range(50)), key=lambda it: abs(len(it) - batches))


def measure(build: Any, *arguments: Any) -> tuple[float, float, float, float]:
    """Images a second, CPU µs an image, PSS and patches an image, over an epoch from its start."""
    torch.set_num_threads(1)  # the workers have the cores
    before, loader = total_pss_mib(os.getppid()), build(*arguments)
    cpu, start, images, patches = cpu_seconds(), time.perf_counter(), 0, 0
    for inputs, targets in loader:
        assert inputs["patches"].dtype is torch.float32
        images, patches = images + len(targets), patches + int(inputs["patch_valid"].sum())
    rate, cpu = images / (time.perf_counter() - start), cpu_seconds() - cpu
    return rate, cpu / images * 1e6, total_pss_mib(os.getppid()) - before, patches / images


def main() -> None:
    for side, quality, subsampling, samples in WORK:
        dataset = Jpegs(photographs.jpegs(side, quality, subsampling), samples)
        loaders = {
            "evenfeed, later epochs": (evenfeed_loader, dataset),
            "evenfeed, first epoch": (evenfeed_loader, Unseen(dataset.jpegs, samples)),
            "timm": (timm_loader, dataset, True),
            "timm, no prefetcher": (timm_loader, dataset, False),
        }
        rounds = np.array(
            [[isolated(measure, *run) for run in loaders.values()] for _ in range(ROUNDS)]
        )
        title = f"NaFlex, {side} px, {np.mean(list(map(len, dataset.jpegs))) / 1000:.0f} kB"
        columns = "Samples/s", "CPU µs a sample", "PSS, MiB", "Patches a sample"
        print_header(title, *columns, "evenfeed over it")
        for at, name in enumerate(loaders):
            ratio = spread((rounds[:, 0, 0] / rounds[:, at, 0]).tolist()) if at else ""
            print_row(name, *(f"{x:,.0f}" for x in np.median(rounds[:, at], axis=0)), ratio)
        print()
