"""Real photographs, from those that scikit-image and scikit-learn ship."""

import io
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image

PHOTOGRAPHS = {
    ("skimage", "data"): "astronaut.png chelsea.png coffee.png motorcycle_left.png rocket.jpg",
    ("sklearn", "datasets/images"): "china.jpg flower.jpg",
}


class Jpegs:
    """A few files come again and again, so evenfeed knows them, as it does after one epoch."""

    def __init__(self, jpegs: list[bytes], length: int) -> None:
        self.jpegs = jpegs
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, id: int) -> tuple[Any, int]:
        return self.jpegs[id % len(self.jpegs)], id % 1000


class Unseen(Jpegs):
    """A comment makes each file new to evenfeed, as all are in the first epoch."""

    def __getitem__(self, id: int) -> tuple[Any, int]:
        data, target = super().__getitem__(id)
        return b"".join([data[:2], b"\xff\xfe\0\x0a", os.urandom(8), memoryview(data)[2:]]), target


def jpegs(side: int, quality: int, subsampling: str) -> list[bytes]:
    """`side` is the longer one."""
    encoded = []
    for (package, folder), names in PHOTOGRAPHS.items():
        for name in names.split():
            image = Image.open(Path(find_spec(package).origin).parent / folder / name).convert(
                "RGB"
            )
            size = [round(n * side / max(image.size)) for n in image.size]
            out = io.BytesIO()
            image.resize(size).save(out, "JPEG", quality=quality, subsampling=subsampling)
            encoded.append(out.getvalue())
    return encoded
