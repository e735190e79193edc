"""Decodes bytes, a path, a PIL image or an array into upright 8-bit RGB or grey."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from evenfeed.errors import FileError
from evenfeed.vision import limits
from evenfeed.vision.boxes import Size, Span
from evenfeed.vision.jpeg import Jpeg, read_header
from evenfeed.vision.pixels import from_array, from_pillow, with_channels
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
# Any other error in reading a file is the disk's or the network's.
_FAULTS_OF_A_FILE = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


class Picture:
    """An image whose `height` and `width` are known before a JPEG's pixels are decoded."""

    def __init__(self, image: Any, channels: int = 3, *, partial_decode: bool = False) -> None:
        self._channels = channels
        self._partial_decode = partial_decode
        self._name = "The image"
        self._orientation = _UPRIGHT
        self._source: Jpeg | Pixels
        if isinstance(image, str | os.PathLike):
            self._name = os.fsdecode(image)
            image = _read_file(self._name)
        elif isinstance(image, Image.Image):
            image = _bytes_of_unread_jpeg(image) or image
        elif hasattr(image, "__array__"):
            image = np.asarray(image)
            if image.ndim == 1 and image.dtype == np.uint8:
                image = image.tobytes()

        if isinstance(image, np.ndarray):
            self._source = from_array(image, channels)
            height, width = self._source.shape[:2]
        elif isinstance(image, bytes | bytearray | memoryview):
            height, width = self._open(bytes(image))
        elif isinstance(image, Image.Image):
            height, width = self._load(image)
        else:
            raise TypeError(
                f"A {type(image).__name__} is not an image. Give encoded bytes, a path, a PIL "
                "image or an array."
            )
        if not height or not width:
            raise ValueError(f"{self._name} is {width} by {height} pixels. Remove it.")
        self.is_transposed = self._orientation[0]
        self.height, self.width = (width, height) if self.is_transposed else (height, width)

    def resized(
        self, rows: Span, columns: Span, size: Size, filter: Filter, margin: float
    ) -> Pixels:
        """These rows and columns of the upright image, at that size.

        A JPEG is decoded at a scale that leaves them at least `margin` times as large as `size`.
        """
        rows, columns = self.unmirrored(rows, columns)
        if not self.is_transposed:
            return self._resized_as_stored(rows, columns, size, filter, margin)
        return transpose(self._resized_as_stored(columns, rows, size[::-1], filter, margin))

    def unmirrored(self, rows: Span, columns: Span) -> tuple[Span, Span]:
        """Where these spans are in the stored image, once that is transposed if it has to be."""
        _, reverses_rows, reverses_columns = self._orientation
        if reverses_rows:
            rows = _from_other_end(rows, self.height)
        if reverses_columns:
            columns = _from_other_end(columns, self.width)
        return rows, columns

    def plain_jpeg(self) -> NDArray[np.uint8] | None:
        """The bytes of the stored image, if a GPU can decode them."""
        return self._source.for_gpu() if isinstance(self._source, Jpeg) else None

    def _resized_as_stored(
        self, rows: Span, columns: Span, size: Size, filter: Filter, margin: float
    ) -> Pixels:
        source = self._source
        if isinstance(source, Jpeg):
            shrink = min(rows.length / size[0], columns.length / size[1])
            factor = source.scale_factor(shrink / margin)
            rows = _divided(rows, factor)
            columns = _divided(columns, factor)
            needed = pixels_read(rows, size[0], filter).stop
            with self._naming_faults():
                source = source.decode(self._channels, factor, needed)
        return with_channels(resize(source, rows, columns, size, filter), self._channels)

    def _open(self, data: bytes) -> Size:
        with self._naming_faults(data):
            header = read_header(data)
            if header is not None:
                self._source = Jpeg(data, header, may_stop_early=self._partial_decode)
                limits.require_room(header, self._source.bytes_a_pixel())
                self._orientation = _orientation_of(header)
                return header.height, header.width
            image = Image.open(io.BytesIO(data))
            if image.format == "PNG":
                # Loading does not look at the checksums, and cannot follow this call.
                image.verify()
                image = Image.open(io.BytesIO(data))
        return self._load(image)

    def _load(self, image: Image.Image) -> Size:
        with self._naming_faults():
            if isinstance(image, ImageFile.ImageFile) and image.fp is not None:
                limits.require_room(image)
            image.load()
        self._source = from_pillow(image, self._channels)
        # The tag is read after loading, because Pillow rotates a TIFF itself and removes it.
        self._orientation = _orientation_of(image)
        return image.height, image.width

    @contextlib.contextmanager
    def _naming_faults(self, data: bytes = b"") -> Iterator[None]:
        try:
            yield
        except Image.DecompressionBombError as error:
            raise ValueError(
                f"{self._name} is too large. {error} Shrink it, or raise "
                "PIL.Image.MAX_IMAGE_PIXELS at the top of your script."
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
        except (OSError, SyntaxError, ValueError) as error:
            raise ValueError(
                f"{self._name} is truncated or damaged ({error}). Replace or remove it, or save it "
                "again if it looks right."
            ) from error


def _read_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except _FAULTS_OF_A_FILE:
        raise
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error}. Check its file system.") from error


def _bytes_of_unread_jpeg(image: Image.Image) -> bytes | None:
    """Pillow would hide their damage. A `draft` or another frame than the first is left to it."""
    if not isinstance(image, JpegImageFile) or image.fp is None or image.fp.closed:
        return None
    if not image.tile or image.decoderconfig or image.tell():
        return None
    image.fp.seek(0)
    return image.fp.read()


def _from_other_end(span: Span, side: int) -> Span:
    return span.reversed()._replace(start=side - span.start - span.length)


def _divided(span: Span, factor: int) -> Span:
    return Span(span.start / factor, span.length / factor, span.is_reversed)


def _orientation_of(image: Image.Image) -> tuple[bool, bool, bool]:
    try:
        return _ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1), _UPRIGHT)
    except Exception:  # Cameras and editors write broken EXIF data into valid images.
        return _UPRIGHT
