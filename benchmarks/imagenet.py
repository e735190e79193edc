"""Images a second from JPEG bytes to normalised 224-pixel crops, beside torchvision and DALI."""

import io
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms import v2

from benchmarks import photographs
from benchmarks.harness import isolated, print_header, print_row, spread
from benchmarks.photographs import Jpegs, Unseen
from benchmarks.usage import cpu_seconds
from evenfeed.vision import image_loader

ROWS = 64
SIZE = 224
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
ROUNDS = 5
# The longer side, JPEG quality, chroma subsampling, and timed batches for each worker.
WORK = [(500, 90, "4:2:0", 16), (500, 96, "4:4:4", 12), (1600, 90, "4:2:0", 4)]
# Loaders work ahead, so each worker's first batches are not timed.
WARM_UP_BATCHES = 4

Batches = Iterable[torch.Tensor]


class Transformed(Jpegs):
    def __init__(self, dataset: Jpegs, transform: Callable[[bytes], torch.Tensor]) -> None:
        super().__init__(dataset.jpegs, dataset.length)
        self.transform = transform

    def __getitem__(self, id: int) -> tuple[Any, int]:
        data, target = super().__getitem__(id)
        return self.transform(data), target


def open_with_pil(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data)).convert("RGB")


def open_with_torchvision(data: bytes) -> torch.Tensor:
    return decode_jpeg(torch.frombuffer(bytearray(data), dtype=torch.uint8), ImageReadMode.RGB)


def of_evenfeed(dataset: Jpegs, workers: int, device: str) -> Batches:
    loader = image_loader(dataset, batch_size=ROWS, num_workers=workers, device=device)
    return (images for images, _ in loader)


def of_evenfeed_at_first(dataset: Jpegs, workers: int, device: str) -> Batches:
    return of_evenfeed(Unseen(dataset.jpegs, dataset.length), workers, device)


def of_pytorch(steps: list[Any], dataset: Jpegs, workers: int, device: str) -> Batches:
    transformed = Transformed(dataset, transforms.Compose(steps))
    options = {"num_workers": workers, "pin_memory": device != "cpu"}
    loader = torch.utils.data.DataLoader(transformed, ROWS, shuffle=True, **options)
    return (images.to(device, non_blocking=True) for images, _ in loader)


def of_pytorch_as_bytes(steps: list[Any], dataset: Jpegs, workers: int, device: str) -> Batches:
    """The workers send uint8, and the device normalises it, as in timm."""
    mean, std = (255 * torch.tensor(each, device=device).view(3, 1, 1) for each in (MEAN, STD))
    for images in of_pytorch(steps, dataset, workers, device):
        yield images.float().sub_(mean).div_(std)


def of_dali(dataset: Jpegs, workers: int, device: str) -> Iterator[torch.Tensor]:
    from nvidia.dali import fn, pipeline_def, types

    def encoded(info: Any) -> np.ndarray:
        return np.frombuffer(dataset[info.idx_in_epoch][0], np.uint8)

    @pipeline_def(batch_size=ROWS, num_threads=workers, device_id=None)
    def pipeline() -> Any:
        jpegs = fn.external_source(encoded, batch=False)
        images = fn.decoders.image_random_crop(jpegs, device="cpu", output_type=types.RGB)
        images = fn.resize(images, size=(SIZE, SIZE), interp_type=types.INTERP_LINEAR)
        mean, std = ([255 * value for value in each] for each in (MEAN, STD))
        return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=fn.random.coin_flip())

    built = pipeline()
    while True:
        [images] = built.run()
        yield torch.from_numpy(np.asarray(images.as_tensor())).to(device)


WITH_PIL = [open_with_pil, transforms.RandomResizedCrop(SIZE), transforms.RandomHorizontalFlip()]
WITH_V2 = [open_with_torchvision, v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()]
LOADERS: dict[str, Callable[[Jpegs, int, str], Batches]] = {
    "evenfeed, later epochs": of_evenfeed,
    "evenfeed, first epoch": of_evenfeed_at_first,
    "torchvision, PIL": partial(
        of_pytorch, [*WITH_PIL, transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    ),
    "torchvision v2, `decode_jpeg`": partial(
        of_pytorch, [*WITH_V2, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    ),
    "The same, sending uint8": partial(of_pytorch_as_bytes, WITH_V2),
    "DALI on the CPU": of_dali,
}


def measure(
    name: str, jpegs: list[bytes], batches: int, workers: int, device: str
) -> tuple[float, float]:
    """Images a second and CPU µs an image, over `batches` batches for each worker."""
    torch.set_num_threads(1)  # The workers have the cores.
    # The epoch is longer than what is timed, so that workers are as far ahead at both ends.
    loader = iter(LOADERS[name](Jpegs(jpegs, 1 << 20), workers, device))

    def take(count: int) -> None:
        for _ in range(count * workers):
            images = next(loader)
            assert (images.shape, images.dtype) == ((ROWS, 3, SIZE, SIZE), torch.float32)
            assert abs(images[-1, -1, -1, -1].item()) < 3

    take(WARM_UP_BATCHES)
    cpu = cpu_seconds()
    start = time.perf_counter()
    take(batches)
    samples = batches * workers * ROWS
    return samples / (time.perf_counter() - start), (cpu_seconds() - cpu) / samples * 1e6


def race(
    title: str, names: list[str], jpegs: list[bytes], *settings: Any, rounds: int = ROUNDS
) -> None:
    results = np.array(
        [[isolated(measure, name, jpegs, *settings) for name in names] for _ in range(rounds)]
    )
    print_header(title, "Samples/s", "CPU µs a sample", "evenfeed over it")
    for at, name in enumerate(names):
        ratio = spread((results[:, 0, 0] / results[:, at, 0]).tolist()) if at else ""
        print_row(name, *(f"{x:,.0f}" for x in np.median(results[:, at], axis=0)), ratio)
    print()


def describe(side: int, jpegs: list[bytes]) -> str:
    return f"{side} px, {np.mean(list(map(len, jpegs))) / 1000:.0f} kB"


def main() -> None:
    for side, quality, subsampling, batches in WORK:
        jpegs = photographs.jpegs(side, quality, subsampling)
        race(f"ImageNet crops, {describe(side, jpegs)}", list(LOADERS), jpegs, batches, 2, "cpu")


def to_the_gpu() -> None:
    side, quality, subsampling, batches = WORK[1]
    jpegs = photographs.jpegs(side, quality, subsampling)
    workers = max(len(os.sched_getaffinity(0)) - 2, 1)
    title = f"ImageNet crops to the GPU, {describe(side, jpegs)}, {workers} workers"
    names = [name for name in LOADERS if "DALI" not in name]
    race(title, names, jpegs, batches, workers, "cuda", rounds=3)
