"""Datasets that the real lerobot package wrote, and the samples that it read from them."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import numpy as np

from evenfeed import Loader
from tests.lerobot.write_sensors import DEPTH, LANGUAGE, RGB
from tests.support import ROOT

FRESH = os.environ.get("LEROBOT_FIXTURES")  # set by `make test-lerobot`
FIXTURES = Path(FRESH or ROOT / "tests/fixtures/lerobot")
# Another build of FFmpeg may round colours differently. Neighbouring frames differ by 8/255.
VIDEO_TOLERANCE = 0 if FRESH else 2.5 / 255
VIDEOS = ["observation.images.top", "observation.images.side", RGB]


def copy_of(name, folder):
    return Path(shutil.copytree(FIXTURES / name, folder / name))


def recorded(root, name):
    with np.load(FIXTURES / f"{root.name}.npz") as file:
        return {key.split("/", 1)[1]: file[key] for key in file if key.startswith(f"{name}/")}


def assert_equal(batch, expected, indices):
    for key, column in batch.items():
        theirs = expected[key][indices]
        if theirs.dtype.kind == "U":
            assert list(column) == [json.loads(t) if key in LANGUAGE else t for t in theirs]
            continue
        ours = np.asarray(column)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), key
        tolerance = (key in VIDEOS) * VIDEO_TOLERANCE * (255 if ours.dtype == np.uint8 else 1)
        if key == DEPTH and theirs.max() <= 10:
            # In metres, the last bit of PyTorch's exp shows. Neighbouring codes differ by 0.001.
            tolerance = 1e-6
        assert abs(ours.astype(float) - theirs).max() <= tolerance, key


def everything(dataset, **options):
    return Loader(dataset, len(dataset), **options).peek()


@contextlib.contextmanager
def editing_info(root):
    info = json.loads((root / "meta/info.json").read_text())
    yield info
    (root / "meta/info.json").write_text(json.dumps(info))
