"""Makes 8-bit RGB or grey of a PIL image or an array, whatever its mode or dtype is."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from evenfeed.vision.resizing import Pixels


class Columns:
    """Converts a loaded PIL image a band at a time, so that a large one is never copied whole."""

    def __init__(self, image: Image.Image, channels: int) -> None:
        self._image = image
        self._channels = channels
        self._dtype: type[np.generic] | None = None
        if image.mode.startswith("I;16"):
            self._dtype = np.uint16
        elif image.mode in ("I", "F"):
            self._dtype = _dtype_of_values(image)

    def __call__(self, columns: range) -> Pixels:
        band = self._image.crop((columns.start, 0, columns.stop, self._image.height))
        if self._dtype is not None:  # convert() would clip these to white.
            values = np.asarray(band).astype(self._dtype)
        else:
            mode = "RGBA" if band.has_transparency_data else "RGB"
            values = np.asarray(band if band.mode == mode else band.convert(mode))
        return _with_channels(_over_white(_to_bytes(np.atleast_3d(values))), self._channels)


def _dtype_of_values(image: Image.Image) -> type[np.generic]:
    """Pillow opens some 16-bit files in mode I, and keeps 8-bit values in it too."""
    extremes = np.array(image.getextrema())
    dtype: type[np.generic] = np.float32
    if image.mode == "I":
        is_16_bit = image.format in ("PNG", "PPM") or extremes.max() > 255
        fits = is_16_bit and extremes.min() >= 0 and extremes.max() <= 65535
        dtype = np.uint16 if fits else np.int32
    # Values out of range are an error wherever the crop falls.
    _to_bytes(extremes.astype(dtype))
    return dtype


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
    return _with_channels(_over_white(_to_bytes(array)), channels)


def _with_channels(pixels: Pixels, channels: int) -> Pixels:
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
