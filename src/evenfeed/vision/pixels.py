"""Makes 8-bit RGB or grey of a PIL image or an array, whatever its mode or dtype is."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from evenfeed.vision.resizing import Pixels

_PIXELS_OF_A_BAND = 1 << 20


def from_pillow(image: Image.Image, channels: int) -> Pixels:
    """Convert a band at a time, since that makes several copies. A grey image stays grey."""
    if Image.getmodebase(image.mode) == "L":
        channels = 1
    pixels = np.empty((image.height, image.width, channels), np.uint8)
    is_16_bit = _is_16_bit(image)
    rows = _PIXELS_OF_A_BAND // (image.width or 1) + 1
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        if not band.mode.startswith(("I", "F")):  # convert() would clip these to white.
            band = band.convert("RGBA" if band.has_transparency_data else "RGB")
        values = np.atleast_3d(np.asarray(band, np.uint16 if is_16_bit else None))
        pixels[top : top + rows] = with_channels(_over_white(_to_bytes(values)), channels)
    return pixels


def _is_16_bit(image: Image.Image) -> bool:
    """Pillow opens some 16-bit files in mode I, and keeps 8-bit values in it too."""
    if image.mode != "I":
        return False
    low, high = np.array(image.getextrema())
    return bool(low >= 0 and high <= 65535 and (image.format in ("PNG", "PPM") or high > 255))


def from_array(array: NDArray[Any], channels: int) -> Pixels:
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or not 1 <= array.shape[2] <= 4:
        raise ValueError(
            f"An array of shape {array.shape} is not an image. Give it the shape (height, width) "
            "or (height, width, channels), with at most 4 channels."
        )
    return with_channels(_over_white(_to_bytes(array)), channels)


def with_channels(pixels: Pixels, channels: int) -> Pixels:
    if pixels.shape[2] == channels or not pixels.size:
        return pixels
    conversion = cv2.COLOR_GRAY2RGB if channels == 3 else cv2.COLOR_RGB2GRAY
    return np.atleast_3d(cv2.cvtColor(np.ascontiguousarray(pixels), conversion))


def _over_white(pixels: Pixels) -> Pixels:
    """A transparent pixel has an arbitrary colour, so it turns white."""
    if pixels.shape[2] not in (2, 4):
        return pixels
    darkness = (255 - pixels[..., :-1]).astype(np.uint16) * pixels[..., -1:]
    opaque: Pixels = (255 - (darkness + 127) // 255).astype(np.uint8)
    return opaque


def _to_bytes(array: NDArray[Any]) -> Pixels:
    if array.dtype == np.uint8 or not array.size:
        return array.astype(np.uint8, copy=False)
    unsigned_white = 65535 if array.itemsize == 2 else 255
    white = {"b": 1, "f": 1, "u": unsigned_white, "i": 255}.get(array.dtype.kind)
    if white is None or not 0 <= array.min() <= array.max() <= white:
        seen = "" if white is None else f", from {array.min()} to {array.max()},"
        raise ValueError(
            f"Pixels of type {array.dtype}{seen} have no known black and white here. Give uint8, "
            "uint16, or floats from 0 to 1, not yet normalised."
        )
    scaled: Pixels = np.rint(array.astype(np.float32) * (255 / white)).astype(np.uint8)
    return scaled
