"""States of LeRobot datasets from version 0.2.0, which dealt episodes without regard to files.

    python -m tests.released.robots

Run with that version, this writes the fixture. It refuses to rewrite one that is there.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from evenfeed import Loader, Mix, Ranges, Weighted
from evenfeed.lerobot import episodes
from tests.lerobot.filed import write_folder
from tests.released.golden import FOLDER
from tests.support import take

FIXTURE = FOLDER.parent / "robots-v2.json"
SAVED_AFTER = 5
STEPS = 24
SOURCES = {
    "plain": lambda root: episodes(root, columns=[]),
    "weights": lambda root: episodes(root, columns=[], episode_weights={3: 9}),
    "Ranges": lambda root: Ranges(episodes(root, columns=[]), [40, 2], [70, 31]),
    "Weighted": lambda root: Weighted(episodes(root, columns=[]), np.arange(72) % 3, 60),
    "Mix": lambda root: Mix([episodes(root, columns=[]) for _ in range(2)], [2, 1], 90),
}


def write(root):
    return write_folder(root, [2, 3, 4] * 8, {"top": np.arange(24) // 4})


def loader_of(name, root, **split):
    return Loader(SOURCES[name](root), global_batch_size=6, shuffle=True, seed=3, **split)


def frames_of(loader, steps):
    pairs = loader.steps(epochs=None)
    return take((batch["index"][step.mask].tolist() for batch, step in pairs), steps)


def save(name, root):
    loader = loader_of(name, root)
    frames_of(loader, SAVED_AFTER)
    return {"state": loader.state_dict(), "steps": frames_of(loader_of(name, root), STEPS)}


if __name__ == "__main__":
    if FIXTURE.exists():
        sys.exit(f"{FIXTURE} is there.")
    with tempfile.TemporaryDirectory() as folder:
        root = write(Path(folder))
        lines = [f"{json.dumps(name)}: {json.dumps(save(name, root))}" for name in SOURCES]
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
