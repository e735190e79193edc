"""Decodes bytes, a path, a PIL image or an array into upright 8-bit RGB or grey."""

import io
import os
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from evenfeed.vision import jpeg
from evenfeed.vision.boxes import Size, Span
from evenfeed.vision.resizing import Filter, Pixels, pixels_read, resize, transpose

# Each EXIF orientation says whether to swap the axes, and then to reverse the rows and the columns.
_ORIENTATIONS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
_UPRIGHT = (False, False, False)


class Picture:
    """An image whose `height` and `width` are known before a JPEG's pixels are decoded."""

    def __init__(self, image: Any, channels: int = 3, *, partial_decode: bool = False) -> None:
        self._channels = channels
        self._partial_decode = partial_decode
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

    def resized(
        self, rows: Span, columns: Span, size: Size, filter: Filter, margin: float
    ) -> Pixels:
        """These rows and columns of the upright image, at that size.

        A JPEG is decoded at a scale that leaves them at least `margin` times as large as `size`.
        """
        is_transposed, reverses_rows, reverses_columns = self._orientation
        if reverses_rows:
            rows = _from_other_end(rows, self.height)
        if reverses_columns:
            columns = _from_other_end(columns, self.width)
        if not is_transposed:
            return self._resized_as_stored(rows, columns, size, filter, margin)
        return transpose(self._resized_as_stored(columns, rows, size[::-1], filter, margin))

    def _resized_as_stored(
        self, rows: Span, columns: Span, size: Size, filter: Filter, margin: float
    ) -> Pixels:
        if self._jpeg:
            shrink = min(rows.length / size[0], columns.length / size[1])
            factor = jpeg.scale_factor(shrink / margin)
            small_rows = _divided(rows, factor)
            needed = pixels_read(small_rows, size[0], filter).stop
            pixels = self._decode_jpeg(factor, needed if self._partial_decode else None)
            if pixels is not None:
                return resize(pixels, small_rows, _divided(columns, factor), size, filter)
        return resize(_with_channels(self._pixels, self._channels), rows, columns, size, filter)

    def _decode_jpeg(self, factor: int, rows: int | None) -> Pixels | None:
        """None means that the JPEG is an unusual one, which Pillow has now read."""
        try:
            return jpeg.decode(self._jpeg, self._stored_size, self._channels, factor, rows)
        except ValueError as error:
            if "Corrupt" in str(error) and "extraneous bytes" not in str(error):
                raise ValueError(
                    f"{self._name} is truncated or damaged ({error}). Replace or remove it."
                ) from error
        self._open(self._jpeg, defer_jpeg=False)
        return None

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


def _from_other_end(span: Span, side: int) -> Span:
    return span.reversed()._replace(start=side - span.start - span.length)


def _divided(span: Span, factor: int) -> Span:
    return Span(span.start / factor, span.length / factor, span.is_reversed)


def _with_channels(pixels: Pixels, channels: int) -> Pixels:
    if pixels.shape[2] == channels:
        return pixels
    conversion = cv2.COLOR_GRAY2RGB if channels == 3 else cv2.COLOR_RGB2GRAY
    return np.atleast_3d(cv2.cvtColor(np.ascontiguousarray(pixels), conversion))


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
    return array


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
