"""Has the real lerobot package write a tiny dataset, and record the samples that it reads back.

    python -m tests.lerobot.write_fixture FOLDER

lerobot 0.3.3 writes format v2.1, and later releases write v3.0. `make test-lerobot` runs both.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

LENGTHS, FPS = (7, 3, 9, 5), 10
WINDOWS = {
    "action": [-0.1, 0.0, 0.1, 0.4],
    "observation.images.top": [-0.2, 0.0],
    "observation.images.side": [0.1],
    "observation.images.wrist": [0.0, 0.1],
    "next.done": [0.0, 0.1],
}
FEATURES = {
    "observation.images.top": ("video", (32, 48, 3)),
    "observation.images.side": ("video", (32, 32, 3)),
    "observation.images.wrist": ("image", (4, 6, 3)),
    "observation.state": ("float64", (3,)),
    "observation.grid": ("int32", (2, 2)),
    "action": ("float32", (2,)),
    "next.done": ("bool", (1,)),
    "note": ("string", (1,)),
}


def value(dtype, shape, index):
    if dtype in ("video", "image"):  # a colour that tells the frame, on a ramp
        ramp = np.arange(shape[1])[None, :, None] + np.zeros(shape)
        return (ramp + np.array([8 * index, 200 - 8 * index, 60])).astype(np.uint8)
    if dtype == "string":
        return f"frame {index}"
    numbers = np.arange(np.prod(shape)).reshape(shape) + index / 3
    return (numbers % 2 > 1) if dtype == "bool" else numbers.astype(dtype)


def main(folder):
    from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

    root, old = folder / CODEBASE_VERSION, CODEBASE_VERSION == "v2.1"
    shutil.rmtree(root, ignore_errors=True)
    features = {k: {"dtype": d, "shape": s, "names": None} for k, (d, s) in FEATURES.items()}
    dataset = LeRobotDataset.create("local/tiny", FPS, features, root)
    for episode, length in enumerate(LENGTHS):
        if episode == 2 and not old:  # so that the later episodes are in files of their own
            dataset.meta.update_chunk_settings(
                data_files_size_in_mb=1e-6, video_files_size_in_mb=1e-6
            )
        for index in range(sum(LENGTHS[:episode]), sum(LENGTHS[:episode]) + length):
            frame = {key: value(*feature, index) for key, feature in FEATURES.items()}
            task = ["pick the cube", "déposer"][episode % 2]
            dataset.add_frame(*((frame, task) if old else (frame | {"task": task},)))
        dataset.save_episode()
    if not old:
        dataset.finalize()
    shutil.rmtree(root / "images", ignore_errors=True)

    recorded = {}
    for name, windows in (("plain", None), ("windows", WINDOWS)):
        options = {"delta_timestamps": windows, "video_backend": "torchcodec"}
        dataset = LeRobotDataset("local/tiny", root, **options)
        samples = [dataset[index] for index in range(len(dataset))]
        recorded |= {f"{name}/{key}": np.array([s[key] for s in samples]) for key in samples[0]}
    for key, stats in dataset.meta.stats.items():
        recorded |= {f"stats/{key}/{name}": array for name, array in stats.items()}
    np.savez_compressed(folder / f"{CODEBASE_VERSION}.npz", **recorded)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
