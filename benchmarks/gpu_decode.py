"""ImageNet crops that are decoded on the GPU: their rate on two cores, and ResNet-50 fed by them.

`python -m benchmarks.gpu_decode cpu` runs the same code on tiny batches, only to try it.
"""

import itertools
import os
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from benchmarks.harness import isolated, print_header, print_row
from evenfeed import vision

_NEEDED = "cv2 numba psutil simplejpeg skimage sklearn torchcodec torchvision triton"


class Work(NamedTuple):
    device: str
    rows: int
    side: int
    warm_up_steps: int
    seconds: float


WORK = {"cuda": Work("cuda", 256, 224, 12, 5), "cpu": Work("cpu", 2, 32, 1, 0.1)}


def batches(work: Work, decode: str, workers: int, *, is_first_epoch: bool) -> Iterator[Any]:
    """The files have 106 kB on average, as ImageNet's do."""
    from benchmarks import photographs

    loader = vision.image_loader(
        photographs.Jpegs(photographs.jpegs(500, 96, "4:4:4"), 1 << 22),
        batch_size=work.rows,
        size=work.side,
        img_dtype=torch.bfloat16,
        channels_last=True,
        decode=decode,
        device=work.device,
        num_workers=workers,
        # With no record of sound files, each is checked as it is in the first epoch.
        partial_decode=not is_first_epoch,
    )
    with loader:
        yield from loader


def training(work: Work, fed: Iterator[Any]) -> Iterator[None]:
    import torchvision

    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to(work.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True)
    for images, targets in fed:
        with torch.autocast(work.device, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def clocks(work: Work) -> tuple[float, float]:
    """Return the time once the device is idle, and the CPU time of this process and its workers."""
    import psutil

    if work.device == "cuda":
        torch.cuda.synchronize()
    own = psutil.Process()
    busy = sum(sum(each.cpu_times()[:2]) for each in [own, *own.children(recursive=True)])
    return time.perf_counter(), busy


def measure(work: Work, steps: Iterator[Any]) -> tuple[float, float]:
    """Return the images a second, and the cores that were busy."""
    for _ in range(work.warm_up_steps):
        next(steps)
    # The batches that workers have made meanwhile must be used up before the clock starts.
    settled = time.perf_counter() + work.seconds / 3
    while time.perf_counter() < settled:
        next(steps)
    start, busy_at_start = clocks(work)
    count = 0
    while time.perf_counter() - start < work.seconds:
        next(steps)
        count += work.rows
    stop, busy = clocks(work)
    return count / (stop - start), (busy - busy_at_start) / (stop - start)


def crops(
    work: Work, decode: str, workers: int, cores: int, is_first_epoch: bool
) -> tuple[float, float]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    torch.set_num_threads(1)
    return measure(work, batches(work, decode, workers, is_first_epoch=is_first_epoch))


def resnet(work: Work, decode: str | None) -> tuple[float, float]:
    if decode is None:
        fed = itertools.repeat(next(batches(work, "cpu", 0, is_first_epoch=False)))
    else:
        fed = batches(work, decode, 2, is_first_epoch=False)
    return measure(work, training(work, fed))


def main(work: Work) -> None:
    if missing := [name for name in _NEEDED.split() if not find_spec(name)]:
        print(f"Decoding on the GPU is not measured, for lack of {', '.join(missing)}.")
        return
    print_header("ImageNet crops", "Workers", "Cores allowed", "Images/s", "Cores busy")
    for name, decode, workers, cores, is_first_epoch in [
        ('`decode="cpu"`', "cpu", 2, 2, False),
        ('`decode="gpu"`', "gpu", 2, 2, False),
        ('`decode="gpu"`, first epoch', "gpu", 2, 2, True),
        ('`decode="gpu"`', "gpu", 6, 8, False),
    ]:
        rate, busy = isolated(crops, work, decode, workers, cores, is_first_epoch)
        print_row(name, str(workers), str(cores), f"{rate:,.0f}", f"{busy:.1f}")
    print()

    print_header("ResNet-50 in bfloat16, fed by", "Images/s", "Share", "Cores busy")
    rates = {decode: isolated(resnet, work, decode) for decode in (None, "gpu", "cpu")}
    for decode, (rate, busy) in rates.items():
        name = f'`decode="{decode}"`, 2 workers' if decode else "Nothing"
        print_row(name, f"{rate:,.0f}", f"{rate / rates[None][0]:.0%}", f"{busy:.1f}")


if __name__ == "__main__":
    main(WORK[sys.argv[1] if sys.argv[1:] else "cuda"])
