"""Real photographs, from those that scikit-image and scikit-learn ship."""

import io
from importlib.util import find_spec
from pathlib import Path

from PIL import Image

PHOTOGRAPHS = {
    ("skimage", "data"): "astronaut.png chelsea.png coffee.png motorcycle_left.png rocket.jpg",
    ("sklearn", "datasets/images"): "china.jpg flower.jpg",
}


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
