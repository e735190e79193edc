"""Turns decoded pixels into LeRobot's values: colours in [0, 1] or as bytes, and depth in units."""

import io
import math
from pathlib import Path

import numpy as np

from evenfeed.lerobot.folder import Feature, inside
from evenfeed.util.arrays import Allocate, Array

MILLIMETRES = {"mm": 1, "m": 1000}  # Each unit of depth has this many.
DEPTH_FORMAT = "gray12le"
_LARGEST_CODE = 4095
_LARGEST_MILLIMETRES = 65535


def is_depth(feature: Feature) -> bool:
    """Older releases of lerobot put the mark under other names."""
    info = feature.get("info") or {}
    old_info = feature.get("video_info") or {}
    marks = info.get("is_depth_map"), info.get("video.is_depth_map")
    return any(marks) or bool(old_info.get("video.is_depth_map"))


def stored_unit(feature: Feature) -> str | None:
    """The unit in which a depth camera was recorded, if info.json gives it."""
    return (feature.get("info") or {}).get("depth_unit") if is_depth(feature) else None


def depth_factor(feature: Feature, unit: str) -> float:
    """What recorded values must be multiplied by, to be in `unit`."""
    return MILLIMETRES.get(stored_unit(feature) or unit, MILLIMETRES[unit]) / MILLIMETRES[unit]


def depth_of_codes(feature: Feature, unit: str) -> Array:
    """The depth that each 12-bit code of a depth video stands for.

    The codes are evenly spaced from the least to the greatest depth, usually on a logarithmic scale
    after a shift. Each step is rounded to float32, so that the result is LeRobot's.
    """
    info = feature.get("info") or {}
    settings = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
    for name in settings:
        if info.get(f"video.{name}") is not None:
            settings[name] = info[f"video.{name}"]
    nearest = float(settings["depth_min"])
    farthest = float(settings["depth_max"])
    shift = float(settings["shift"])
    is_log = settings["use_log"]
    is_range = nearest < farthest and math.isfinite(nearest + farthest + shift)
    if not is_range or is_log not in (False, True) or (is_log and nearest + shift <= 0):
        raise ValueError(f"{settings} is no range of depths")

    low = math.log(nearest + shift) if is_log else nearest
    high = math.log(farthest + shift) if is_log else farthest
    codes = np.arange(_LARGEST_CODE + 1, dtype=np.float32)
    metres = codes * np.float32((high - low) / _LARGEST_CODE) + np.float32(low)
    if is_log:
        # NumPy's exp in float32 differs from one processor to the next.
        metres = np.exp(metres, dtype=np.float64).astype(np.float32) - np.float32(shift)
    depths: Array = metres.clip(np.float32(nearest), np.float32(farthest))
    if unit == "mm":
        depths = np.rint(depths * np.float32(1000)).clip(0, _LARGEST_MILLIMETRES)
    return depths


def decode_image(content: bytes | str | None, root: Path) -> Array:
    """`content` is an embedded file, or a path from the dataset's root."""
    from PIL import Image, ImageOps

    if content is None:
        raise ValueError("this frame has no image")
    file = io.BytesIO(content) if isinstance(content, bytes) else inside(root, content)
    with Image.open(file) as image:
        # LeRobot's images pass through Hugging Face's decoder, which turns them upright.
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image)


class Camera:
    """How one feature's pixels become a sample's values."""

    def __init__(self, feature: Feature, *, as_uint8: bool, depth_unit: str) -> None:
        is_video = feature["dtype"] == "video"
        is_coded = is_video and is_depth(feature)
        self.pixel_format = DEPTH_FORMAT if is_coded else "rgb24"
        # As in LeRobot, images are float32 even if uint8 was asked for.
        keeps_bytes = as_uint8 and is_video and not is_coded
        self.dtype: np.dtype[np.generic] = np.dtype(np.uint8 if keeps_bytes else np.float32)
        self._depths = depth_of_codes(feature, depth_unit) if is_coded else None
        self._factor = depth_factor(feature, depth_unit)

    def write(self, planes: Array, out: Array) -> None:
        if self._depths is not None:
            self._depths.take(planes, out=out, mode="clip")
            return
        if planes.dtype == np.uint8 and self.dtype != np.uint8:
            np.divide(planes, np.float32(255), out=out)
        else:
            out[...] = planes
        if self._factor > 1:
            out *= np.float32(self._factor)
        elif self._factor < 1:
            # A thousandth has no exact float, so multiplying by it would round differently.
            out /= np.float32(1 / self._factor)


class Stack:
    """One camera's pictures in a batch, channels first. The first picture decides their size."""

    def __init__(self, camera: Camera, shape: tuple[int, ...], allocate: Allocate) -> None:
        self._camera = camera
        self._shape = shape
        self._allocate = allocate
        self._pictures: Array | None = None

    def put(self, places: list[int], pixels: Array) -> None:
        """Write a picture, whose channels are last or absent, to these flat places."""
        planes = np.atleast_3d(pixels).transpose(2, 0, 1)
        if self._pictures is None:
            shape = (math.prod(self._shape), *planes.shape)
            self._pictures = self._allocate(shape, self._camera.dtype)
        if planes.shape != self._pictures.shape[1:]:
            raise ValueError(
                f"one camera has pictures of the shapes {self._pictures.shape[1:]} and "
                f"{planes.shape}"
            )
        self._camera.write(planes, self._pictures[places[0]])
        for place in places[1:]:
            self._pictures[place] = self._pictures[places[0]]

    def finish(self) -> Array:
        assert self._pictures is not None
        return self._pictures.reshape(*self._shape, *self._pictures.shape[1:])
