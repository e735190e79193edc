"""Speed and memory beside LeRobot's own dataset: `make bench-lerobot`.

`ARGS="video images"` runs only those datasets.
"""

import gc
import itertools
import json
import re
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch.utils.data
import torchcodec.decoders  # noqa: F401  LeRobot's decoder must work, and is not counted as data.
from lerobot.datasets import LeRobotDataset
from PIL import Image

import evenfeed.lerobot
import evenfeed.torch
from benchmarks.harness import in_new_interpreter, isolated, print_header, print_row, spread
from benchmarks.peers import keeping_memory, like_pytorch
from benchmarks.race import Setting, Work, race

FPS = 30
LIBRARIES = ("LeRobot", "evenfeed")
WORKERS = (0, 2)
DEPTH = 2  # Each worker of either library may be this many batches ahead: PyTorch's default.
BATCHES_FOR_MEMORY = 24
SECONDS_TO_FILL_QUEUE = 2
STATE, ACTION = "observation.state", "action"


class Data(NamedTuple):
    episodes: int
    frames: int  # in each episode
    batch_size: int
    cameras: int = 0
    camera_dtype: str = ""
    size: tuple[int, int] = (0, 0)

    @property
    def camera_keys(self) -> list[str]:
        return [f"observation.images.{number}" for number in range(self.cameras)]

    @property
    def windows(self) -> dict[str, list[float]]:
        """Two observations and 16 actions, as LeRobot's diffusion policy asks for."""
        observations = {key: [-1 / FPS, 0.0] for key in (STATE, *self.camera_keys)}
        return observations | {ACTION: [n / FPS for n in range(16)]}


DATA = {
    "tables": Data(50, 400, 64),
    "video": Data(4, 80, 8, cameras=2, camera_dtype="video", size=(480, 640)),
    "images": Data(12, 125, 8, cameras=1, camera_dtype="image", size=(240, 320)),
}


def scene(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Noise of many scales, whose coarse parts are the strongest, as in a photograph."""
    total = np.zeros((height, width, 3))
    scales = np.array([2, 4, 8, 16, 32, 64, 128])
    weights = np.sqrt(scales / scales.sum())
    for scale, weight in zip(scales, weights, strict=True):
        noise = rng.integers(0, 256, (height // scale + 1, width // scale + 1, 3), np.uint8)
        enlarged = Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)
        total += (np.asarray(enlarged) - 128.0) * weight
    return (total / 2 + 128).clip(0, 255).astype(np.uint8)


def write(root: Path, data: Data) -> None:
    """LeRobot writes it, with its default encoding. The cameras pan across a scene."""
    height, width = data.size
    vector = {"dtype": "float32", "shape": (14,), "names": None}
    axes = ["height", "width", "channels"]
    camera = {"dtype": data.camera_dtype, "shape": (height, width, 3), "names": axes}
    features = {STATE: vector, ACTION: vector} | {key: dict(camera) for key in data.camera_keys}
    dataset = LeRobotDataset.create("local/bench", FPS, features, root)
    rng = np.random.default_rng(0)
    for _ in range(data.episodes):
        scenes = {key: scene(rng, height, width + 2 * data.frames) for key in data.camera_keys}
        for number, (state, action) in enumerate(rng.random((data.frames, 2, 14), np.float32)):
            views = {key: each[:, 2 * number :][:, :width] for key, each in scenes.items()}
            dataset.add_frame({STATE: state, ACTION: action, "task": "reach"} | views)
        dataset.save_episode()
    dataset.finalize()
    # The first use builds LeRobot's Arrow cache, which is not to be measured.
    LeRobotDataset("local/bench", root)


def open_dataset(root: Path, name: str, library: str, as_uint8: bool) -> Any:
    options: Any = {"delta_timestamps": DATA[name].windows, "return_uint8": as_uint8}
    if library == "LeRobot":
        return LeRobotDataset("local/bench", root, video_backend="torchcodec", **options)
    return evenfeed.lerobot.episodes(root, cache_dir=root.parent / "cache", **options)


def build(root: Path, name: str, library: str, workers: int, as_uint8: bool) -> Any:
    dataset = partial(open_dataset, root, name, library, as_uint8)
    kind: Any = torch.utils.data.DataLoader if library == "LeRobot" else evenfeed.torch.DataLoader
    return like_pytorch(kind, dataset, DATA[name].batch_size, workers, DEPTH if workers else 0)


def require_equal_batches(root: Path, name: str, as_uint8: bool) -> None:
    ours = build(root, name, "evenfeed", 0, as_uint8).peek()
    samples = open_dataset(root, name, "LeRobot", as_uint8).__getitems__(ours["index"].tolist())
    theirs = torch.utils.data.default_collate(samples)
    assert ours.pop("task") == theirs.pop("task")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def print_speed(root: Path, name: str, as_uint8: bool) -> None:
    isolated(require_equal_batches, root, name, as_uint8)
    rows = DATA[name].batch_size
    loaders = {
        library: {
            f"{workers} workers": Setting(partial(build, root, name, library, workers, as_uint8))
            for workers in WORKERS
        }
        for library in LIBRARIES
    }
    # evenfeed's workers tune malloc themselves, so LeRobot may have that too.
    for label, setting in list(loaders["LeRobot"].items()):
        tuned = Setting(partial(keeping_memory, setting.build))
        loaders["LeRobot"][f"{label}, malloc tuned"] = tuned
    results = race(Work(name, rows, lambda batch: len(batch[ACTION]) == rows, loaders, seconds=3))
    cells = [
        f"{median(run.rate for run in runs):,.0f}/s, {setting}"
        for setting, runs in results.values()
    ]
    pairs = zip(results["evenfeed"][1], results["LeRobot"][1], strict=True)
    ratios = [ours.rate / theirs.rate for ours, theirs in pairs]
    print_row(f"{name}, uint8" if as_uint8 else name, *cells, spread(ratios))


def used_mib() -> float:
    """Memory that is not a file's, of this process and its workers.

    PyTorch's waiting batches are shared memory that no process maps, so the system's total of
    that is taken. Nothing else should run meanwhile.
    """
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    text = "".join(Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in family)
    text += Path("/proc/meminfo").read_text()
    return sum(map(int, re.findall(r"^(?:Pss_Anon|Shmem):\s*(\d+)", text, re.MULTILINE))) / 1024


def private_mib(root: str, name: str, library: str, workers: int) -> float:
    """By how much a rank has grown, when its trainer is slow and so its queue is full."""
    gc.collect()
    before = used_mib()
    batches = iter(build(Path(root), name, library, workers, True))
    for _ in itertools.islice(batches, BATCHES_FOR_MEMORY):
        pass
    time.sleep(SECONDS_TO_FILL_QUEUE if workers else 0)
    return used_mib() - before


def print_memory(root: Path, name: str) -> None:
    megabytes = sum(path.stat().st_size for path in root.rglob("*.*")) / 1e6
    sizes = [
        in_new_interpreter("benchmarks.robots", str(root), name, library, workers)
        for workers in WORKERS
        for library in LIBRARIES
    ]
    print_row(f"{name}, {megabytes:.0f} MB", *(f"{size:.0f}" for size in sizes))


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        roots = {name: Path(folder, name) for name in names}
        for name, root in roots.items():
            isolated(write, root, DATA[name])
        print_header("Samples a second", *LIBRARIES, "evenfeed over LeRobot (range)")
        for name, root in roots.items():
            for as_uint8 in (True, False) if name == "video" else (False,):
                print_speed(root, name, as_uint8)
        print()
        columns = [f"{library}, {workers} workers" for workers in WORKERS for library in LIBRARIES]
        print_header("Private memory, MiB", *columns)
        for name, root in roots.items():
            print_memory(root, name)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("["):
        print(json.dumps(private_mib(*json.loads(sys.argv[1]))))
    else:
        main(sys.argv[1:] or list(DATA))
