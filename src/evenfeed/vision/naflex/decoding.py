"""Decodes bytes, a path, a PIL image or an array into upright 8-bit RGB."""

import io
import os
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

Pixels = NDArray[np.uint8]  # The axes are height, width and RGB.

_JPEG_SCALE_FACTORS = (8, 4, 2)  # libjpeg-turbo has fast paths for these.
# Each EXIF orientation says whether to swap the axes, and the direction of rows and of columns.
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_UPRIGHT = (False, 1, 1)


class Picture:
    """An image whose `height` and `width` are known before a JPEG's pixels are decoded."""

    def __init__(self, image: Any) -> None:
        self._name = "The image"
        self._jpeg = b""
        self._orientation = _UPRIGHT
        if isinstance(image, str | os.PathLike):
            self._name = os.fsdecode(image)
            with open(image, "rb") as file:
                image = file.read()
        elif hasattr(image, "__array__") and not isinstance(image, Image.Image):
            image = np.asarray(image)
            if image.ndim == 1 and image.dtype == np.uint8:
                image = image.tobytes()

        if isinstance(image, np.ndarray):
            self._pixels = _from_array(image)
            height, width = self._pixels.shape[:2]
        elif isinstance(image, bytes | bytearray | memoryview | Image.Image):
            height, width = self._open(image)
        else:
            raise TypeError(
                f"A {type(image).__name__} is not an image. Give encoded bytes, a path, a PIL "
                "image or an array."
            )
        if not height or not width:
            raise ValueError(f"{self._name} is {width} by {height} pixels. Remove it.")
        self._stored_size = (height, width)
        self.height, self.width = (width, height) if self._orientation[0] else (height, width)

    def decode(self, shrink: float = 1) -> tuple[Pixels, int]:
        """Return the pixels and the factor by which decoding shrank them, at most `shrink`."""
        if not self._jpeg:
            return self._upright(self._pixels), 1
        factor = next((factor for factor in _JPEG_SCALE_FACTORS if factor <= shrink), 1)
        height, width = self._stored_size
        size = {"min_height": -(-height // factor), "min_width": -(-width // factor)}
        try:
            pixels = simplejpeg.decode_jpeg(self._jpeg, **size)
        except ValueError as error:
            if "Corrupt" in str(error) and "extraneous bytes" not in str(error):
                raise ValueError(
                    f"{self._name} is truncated or damaged ({error}). Replace or remove it."
                ) from error
            # Pillow either reads this unusual JPEG or says what is wrong with it.
            self._open(self._jpeg, defer_jpeg=False)
            return self.decode()
        return self._upright(pixels), factor

    def _open(
        self, source: bytes | bytearray | memoryview | Image.Image, *, defer_jpeg: bool = True
    ) -> tuple[int, int]:
        try:
            data = b"" if isinstance(source, Image.Image) else bytes(source)
            image = source if isinstance(source, Image.Image) else Image.open(io.BytesIO(data))
            is_plain_jpeg = image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")
            self._jpeg = data if is_plain_jpeg and defer_jpeg else b""
            if not self._jpeg:
                self._pixels = _from_pillow(image)
            # The tag is read after loading, because Pillow rotates a TIFF itself and removes it.
            self._orientation = _ORIENTATIONS.get(_exif_orientation(image), _UPRIGHT)
        except Image.DecompressionBombError as error:
            raise ValueError(
                f"{self._name} is too large. {error} Shrink it, or raise "
                "PIL.Image.MAX_IMAGE_PIXELS."
            ) from error
        except UnidentifiedImageError as error:
            raise ValueError(
                f"{self._name} is in no format that Pillow reads, or is truncated: its "
                f"{len(data):,} bytes start with {data[:16]!r}. Replace or remove it."
            ) from error
        except AssertionError as error:
            raise ValueError(
                "The PIL image's file was closed before its pixels were read. Return the path."
            ) from error
        except (OSError, SyntaxError) as error:
            raise ValueError(
                f"{self._name} is truncated or damaged ({error}). Replace or remove it."
            ) from error
        return image.height, image.width

    def _upright(self, pixels: Pixels) -> Pixels:
        swap, row_step, column_step = self._orientation
        return (pixels.swapaxes(0, 1) if swap else pixels)[::row_step, ::column_step]


def _exif_orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Cameras and editors write broken EXIF data into valid images.
        return None


def _from_pillow(image: Image.Image) -> Pixels:
    image.load()
    if image.mode == "I":  # Pillow opens some 16-bit files in this mode.
        values = np.asarray(image)
        is_16_bit = image.format in ("PNG", "PPM") or values.max() > 255
        fits = is_16_bit and values.min() >= 0 and values.max() <= 65535
        return _from_array(values.astype(np.uint16) if fits else values)
    if image.mode.startswith("I;16") or image.mode == "F":  # convert() would clip these to white.
        return _from_array(np.asarray(image))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return _from_array(np.asarray(image if image.mode == mode else image.convert(mode)))


def _from_array(array: NDArray[Any]) -> Pixels:
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or not 1 <= array.shape[2] <= 4:
        raise ValueError(
            f"An array of shape {array.shape} is not an image. Give it the shape (height, width) "
            "or (height, width, channels), with at most 4 channels."
        )
    array = _to_bytes(array)
    if array.shape[2] in (2, 4):  # A transparent pixel has an arbitrary colour, so it turns white.
        darkness = (255 - array[..., :-1]).astype(np.uint16) * array[..., -1:]
        array = (255 - (darkness + 127) // 255).astype(np.uint8)
    return array if array.shape[2] == 3 else array.repeat(3, axis=2)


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
