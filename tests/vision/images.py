"""Real photographs that come with scikit-image and scikit-learn, and ways to look at batches."""

import io
from functools import cache
from importlib.resources import files

import numpy as np
from PIL import Image

from evenfeed.vision import naflex_loader

RAW = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}  # normalising then leaves 0 to 255
_NAMES = {
    "skimage.data": "astronaut.png camera.png chelsea.png coffee.png grass.png "
    "hubble_deep_field.jpg motorcycle_left.png retina.jpg rocket.jpg",
    "sklearn.datasets.images": "china.jpg flower.jpg",
}
PHOTOGRAPHS = [files(package) / name for package in _NAMES for name in _NAMES[package].split()]


@cache
def cat(width=96, height=64):
    return Image.open(files("skimage.data") / "chelsea.png").convert("RGB").resize((width, height))


def encoded(image, format="JPEG", **options):
    out = io.BytesIO()
    image.save(out, format, **{"quality": 95, "subsampling": 0, **options})
    return out.getvalue()


def cats(count):
    """JPEGs of several shapes. The target is the id."""
    jpegs = [encoded(cat(40 + 9 * n, 70 - 5 * n)) for n in range(7)]
    return [(jpegs[id % 7], id) for id in range(count)]


def picture(inputs, row=0, side=16):
    """Put a row's patches where their coordinates say."""
    valid = inputs["patch_valid"][row]
    coords, patches = inputs["patch_coord"][row][valid], inputs["patches"][row][valid]
    rows, columns = (coords.max(0).values + 1).tolist()
    out = np.full((rows, side, columns, side, 3), np.nan)
    out[coords[:, 0], :, coords[:, 1]] = patches.reshape(-1, side, side, 3).numpy()
    return out.reshape(rows * side, columns * side, 3)


def shown(image, seq_len=24):
    """What validation makes of one image."""
    loader = naflex_loader(
        [(image, 0)], seq_lens=[seq_len], global_max_tokens=8 * seq_len, training=False, **RAW
    )
    return picture(loader.peek()[0])


def distance(a, b):
    a, b = np.asarray(a, float), np.asarray(b, float)
    assert a.shape == b.shape
    return np.abs(a - b).mean()
