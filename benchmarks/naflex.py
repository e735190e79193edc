"""Images a second from JPEG bytes to normalised patches, beside timm's NaFlex loader."""

import contextlib
import io
import time
from functools import partial
from importlib.resources import files
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import create_naflex_loader

from benchmarks.harness import cpu_seconds, isolated, print_header, print_row
from evenfeed.vision import naflex_loader

SEQ_LENS, TOKENS = (128, 256, 576, 784, 1024), 16384  # timm's defaults
WORKERS, ROUNDS = 2, 3
PHOTOGRAPHS = {
    "skimage.data": "astronaut.png chelsea.png coffee.png motorcycle_left.png rocket.jpg",
    "sklearn.datasets.images": "china.jpg flower.jpg",
}
# The longer side, JPEG quality, chroma subsampling, the filter, and samples in the epoch.
WORK = [
    (500, 90, "4:2:0", "bicubic", 2000),
    (500, 90, "4:2:0", "bilinear", 2000),
    (500, 96, "4:4:4", "bicubic", 2000),
    (1600, 90, "4:2:0", "bicubic", 800),
]


class Jpegs:
    def __init__(self, jpegs: list[bytes], length: int) -> None:
        self.jpegs, self.length = jpegs, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, id: int) -> tuple[Any, int]:
        return self.jpegs[id % len(self.jpegs)], id % 1000


class Opened(Jpegs):
    """timm's loader takes PIL images."""

    def __getitem__(self, id: int) -> tuple[Any, int]:
        data, target = super().__getitem__(id)
        image = Image.open(io.BytesIO(data))
        return image if image.mode == "RGB" else image.convert("RGB"), target


def encode(side: int, quality: int, subsampling: str) -> list[bytes]:
    jpegs = []
    for package, names in PHOTOGRAPHS.items():
        for name in names.split():
            image = Image.open(io.BytesIO((files(package) / name).read_bytes())).convert("RGB")
            size = [round(n * side / max(image.size)) for n in image.size]
            out = io.BytesIO()
            image.resize(size).save(out, "JPEG", quality=quality, subsampling=subsampling)
            jpegs.append(out.getvalue())
    return jpegs


def evenfeed_loader(dataset: Jpegs, interpolation: Any) -> Any:
    return naflex_loader(
        dataset,
        seq_lens=SEQ_LENS,
        global_max_tokens=TOKENS,
        interpolation=interpolation,
        num_workers=WORKERS,
        persistent_workers=True,
    )


def timm_loader(dataset: Jpegs, interpolation: str, prefetcher: bool) -> Any:
    build = partial(
        create_naflex_loader,
        Opened(dataset.jpegs, len(dataset)),
        patch_size=16,
        train_seq_lens=SEQ_LENS,
        batch_size=TOKENS // max(SEQ_LENS),
        is_training=True,
        color_jitter=None,  # which leaves the crop and the flip
        interpolation=interpolation,
        num_workers=WORKERS,
        use_prefetcher=prefetcher,
        pin_memory=False,
        device=torch.device("cpu"),
    )
    # timm draws its lengths at random. An epoch of as many batches has about as many patches.
    batches = len(evenfeed_loader(dataset, interpolation))
    with contextlib.redirect_stdout(None):
        return min((build(seed=seed) for seed in range(50)), key=lambda it: abs(len(it) - batches))


def rates(build: Any, *arguments: Any) -> tuple[float, float, float]:
    """Images a second, images a CPU second and patches an image, over an epoch from its start."""
    torch.set_num_threads(1)  # the workers have the cores
    loader = build(*arguments)
    cpu, start, images, patches = cpu_seconds(), time.perf_counter(), 0, 0
    for inputs, targets in loader:
        assert inputs["patches"].dtype is torch.float32
        images, patches = images + len(targets), patches + int(inputs["patch_valid"].sum())
    return images / (time.perf_counter() - start), images / (cpu_seconds() - cpu), patches / images


def main() -> None:
    print_header(
        "Images/s (patches an image)",
        "timm, prefetcher",
        "timm, no prefetcher",
        "evenfeed",
        "Over timm's best (range)",
        "In CPU time",
    )
    for side, quality, subsampling, kind, samples in WORK:
        dataset = Jpegs(encode(side, quality, subsampling), samples)
        runs = [
            (timm_loader, dataset, kind, True),
            (timm_loader, dataset, kind, False),
            (evenfeed_loader, dataset, kind),
        ]
        rounds = np.array([[isolated(rates, *run) for run in runs] for _ in range(ROUNDS)])
        wall, cpu, _ = (rounds[:, 2] / rounds[:, :2].max(axis=1)).T
        kilobytes = np.mean([len(jpeg) for jpeg in dataset.jpegs]) / 1000
        print_row(
            f"{side} px, quality {quality}, {subsampling}, {kilobytes:.0f} kB, {kind}",
            *(f"{rate:.0f} ({size:.0f})" for rate, _, size in np.median(rounds, axis=0)),
            f"**{median(wall):.1f}x** ({min(wall):.1f} to {max(wall):.1f})",
            f"{median(cpu):.1f}x",
        )


if __name__ == "__main__":
    main()
