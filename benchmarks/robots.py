"""Tabular frames with time windows, beside LeRobot's own dataset: `make bench-lerobot`."""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch.utils.data
from lerobot.datasets.lerobot_dataset import LeRobotDataset

import evenfeed.lerobot
import evenfeed.torch
from benchmarks.harness import isolated, print_header, print_row
from benchmarks.race import Setting, Work, measure

BATCH_SIZE, WORKERS = 64, (0, 2)
EPISODES, FRAMES, FPS, ROUNDS = 50, 400, 50, 3
WINDOWS = {"observation.state": [-1 / FPS, 0.0], "action": [n / FPS for n in range(16)]}


def write(root: Path) -> None:
    features = {key: {"dtype": "float32", "shape": (14,), "names": None} for key in WINDOWS}
    dataset = LeRobotDataset.create("local/bench", FPS, features, root, use_videos=False)
    for frames in np.random.default_rng(0).random((EPISODES, FRAMES, 2, 14), np.float32):
        for frame in frames:
            dataset.add_frame(dict(zip(WINDOWS, frame, strict=True)) | {"task": "reach"})
        dataset.save_episode()
    dataset.finalize()


def build(root: Path, library: str, workers: int) -> Any:
    options: Any = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
    if library == "LeRobot":
        theirs = LeRobotDataset("local/bench", root, delta_timestamps=WINDOWS, video_backend="pyav")
        return torch.utils.data.DataLoader(theirs, BATCH_SIZE, drop_last=True, **options)
    ours = evenfeed.lerobot.episodes(root, delta_timestamps=WINDOWS)
    return evenfeed.torch.DataLoader(ours, BATCH_SIZE, drop_last=True, **options)


def has_windows(batch: Any) -> bool:
    return bool(batch["action"].shape == (BATCH_SIZE, 16, 14))


def frames_per_second(root: Path, library: str, workers: int) -> float:
    setting = Setting(partial(build, root, library, workers))
    return measure(setting, Work(library, BATCH_SIZE, has_windows, {}, seconds=2)).rate


def main() -> None:
    settings = [(library, workers) for workers in WORKERS for library in ("LeRobot", "evenfeed")]
    with tempfile.TemporaryDirectory() as folder:
        isolated(write, root := Path(folder, "data"))
        rounds = [{s: frames_per_second(root, *s) for s in settings} for _ in range(ROUNDS)]
    ratios = [
        max(r["evenfeed", w] for w in WORKERS) / max(r["LeRobot", w] for w in WORKERS)
        for r in rounds
    ]
    print_header(
        *(f"{name}, {workers} workers" for name, workers in settings), "Best over best (range)"
    )
    print_row(
        *(f"{median(r[setting] for r in rounds):,.0f}/s" for setting in settings),
        f"**{median(ratios):.0f}x** ({min(ratios):.0f} to {max(ratios):.0f})",
    )


if __name__ == "__main__":
    main()
