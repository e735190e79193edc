"""Decodes no more of a JPEG than is needed: at a reduced scale, and not below a given row.

Damage may show only at the last row, so a file is decoded whole until it is known to be sound.
"""

import contextlib
import io
import struct

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile

from evenfeed.vision import jpeg_damage, plain_jpegs, sound_jpegs
from evenfeed.vision.jpeg_damage import (
    ALL_FRAMES,
    PROGRESSIVE_FRAMES,
    SEQUENTIAL_FRAMES,
    START_OF_IMAGE,
    START_OF_SCAN,
)
from evenfeed.vision.resizing import Pixels

_SCALE_FACTORS = (8, 4, 2)  # libjpeg-turbo has fast paths for these.
# Colour may be stored at half resolution, so a row also depends on this many below it.
_ROWS_OF_CONTEXT = 2
# A frame's height and width come this many bytes after its start.
_PLACE_OF_SIZE = 5
_SIZE = struct.Struct(">HH")


class _Header(JpegImageFile):
    """Pillow would refuse a phone's 200 megapixels, which need not all be decoded.

    So it reads a copy of the header that claims one pixel, and `limits` judges the true size.
    """

    def __init__(self, data: bytes) -> None:
        places = []
        header = bytearray()
        for marker, start, stop in jpeg_damage.segments(data):
            if marker in ALL_FRAMES:
                places.append(start + _PLACE_OF_SIZE)
            if marker == START_OF_SCAN:
                header += data[:stop]
                break
        if not (places and header):
            raise SyntaxError("it has no frame or no scan")
        for place in places:
            _SIZE.pack_into(header, place, 1, 1)
        super().__init__(io.BytesIO(header))
        height, width = _SIZE.unpack_from(data, places[-1])
        self._size = (width, height)


def read_header(data: bytes) -> JpegImageFile | None:
    """Return None unless the data begins as a sound JPEG does. The result has no pixels."""
    if data.startswith(START_OF_IMAGE):
        with contextlib.suppress(SyntaxError, struct.error, OSError):
            return _Header(data)
    return None


class Jpeg:
    """A JPEG of which only the header has been read. `header` is Pillow's view of it."""

    def __init__(self, data: bytes, header: JpegImageFile, *, may_stop_early: bool) -> None:
        self._data = data
        self._header = header
        self._has_scales = False  # A lossless JPEG has none.
        # The header gives the height here, if the pixels come in one scan from top to bottom.
        self._place_of_height = None
        for marker, start, _ in jpeg_damage.segments(data):
            if marker in SEQUENTIAL_FRAMES + PROGRESSIVE_FRAMES:
                self._has_scales = True
            if marker in SEQUENTIAL_FRAMES:
                self._place_of_height = start + _PLACE_OF_SIZE
            if marker == START_OF_SCAN:
                if data[start + 4] != header.layers:
                    self._place_of_height = None
                break
        self._may_stop_early = may_stop_early

    def bytes_a_pixel(self) -> float:
        """The memory that decoding takes at full scale."""
        pixels = 7 if self._header.mode == "CMYK" else 3
        if self._place_of_height is not None:
            return pixels
        # Between scans, libjpeg keeps two bytes for each stored sample, whatever the scale is.
        samples: list[int] = [across * down for _, across, down, _ in self._header.layer]
        return pixels + 2 * sum(samples) / max(1, *samples)

    def for_gpu(self) -> NDArray[np.uint8] | None:
        return plain_jpegs.for_gpu(self._data, self._header, remembers=self._may_stop_early)

    def scale_factor(self, shrink: float) -> int:
        """The largest factor, up to `shrink`, by which decoding can shrink the image."""
        factors = _SCALE_FACTORS if self._has_scales else ()
        return next((factor for factor in factors if factor <= shrink), 1)

    def decode(self, channels: int, factor: int, rows: int) -> Pixels:
        """At least the first `rows` rows of the image, once it is shrunk by `factor`.

        They are the same whether or not more are decoded. Damage raises ValueError or OSError.
        """
        height = self._header.height
        entry = sound_jpegs.Entry(self._data) if self._may_stop_early else None
        if entry is not None and entry.exists():
            height = min((rows + _ROWS_OF_CONTEXT) * factor, height)
            return self._decode_sound(channels, factor, height)
        try:
            pixels = self._decode(self._data, channels, factor, height, strict=True)
        except ValueError:
            jpeg_damage.require_sound(self._data)
            pixels = self._decode_sound(channels, factor, height)
        if entry is not None:
            entry.add()
        return pixels

    def _decode_sound(self, channels: int, factor: int, height: int) -> Pixels:
        data = bytearray(self._data)
        if self._place_of_height is None:
            height = self._header.height
        else:
            # No decoder has an option to stop early, but each stops at the header's height.
            data[self._place_of_height : self._place_of_height + 2] = height.to_bytes(2)
        with contextlib.suppress(ValueError):
            return self._decode(data, channels, factor, height, strict=False)
        # simplejpeg refuses odd headers and unusual subsampling.
        image = JpegImageFile(io.BytesIO(self._data))
        image.draft(None, (image.width // factor, image.height // factor))
        return np.atleast_3d(np.asarray(image.convert("RGB" if channels == 3 else "L")))

    def _decode(
        self, data: bytes | bytearray, channels: int, factor: int, height: int, *, strict: bool
    ) -> Pixels:
        pixels: Pixels = simplejpeg.decode_jpeg(
            data,
            "RGB" if channels == 3 else "GRAY",
            min_height=-(-height // factor),
            min_width=-(-self._header.width // factor),
            strict=strict,
        )
        return pixels
