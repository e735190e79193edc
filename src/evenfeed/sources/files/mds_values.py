"""Decodes the samples of Mosaic's shards. Each value is as Mosaic's own reader gives it."""

import io
import json
import struct
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.sources.files.format import Samples
from evenfeed.util.arrays import Array, Ids

_Decode = Callable[[memoryview], Any]

# An array whose column has no type of its own begins with one of these codes.
_TYPES = {
    8: "uint8",
    16: "uint16",
    32: "uint32",
    64: "uint64",
    9: "int8",
    17: "int16",
    33: "int32",
    65: "int64",
    18: "float16",
    34: "float32",
    66: "float64",
}
_SIDES = "BHIQ"


class Columns:
    """A sample is the sizes of the columns that have no fixed one, and then all values."""

    def __init__(
        self, columns: Sequence[tuple[str, str, int | None]], wanted: list[str] | None
    ) -> None:
        """Each of `columns` is a name, an encoding and a fixed size."""
        self.sizes = struct.Struct(f"<{sum(not size for _, _, size in columns)}I")
        self.each = [
            (name, decoder_for(encoding) if wanted is None or name in wanted else None, size)
            for name, encoding, size in columns
        ]


class Rows(Samples):
    """`bounds` has the byte of `content` at which each sample begins, and then the last's end."""

    def __init__(self, content: memoryview, bounds: Ids, columns: Columns) -> None:
        super().__init__(len(bounds) - 1)
        self._content = content
        self._bounds = bounds.data
        self._columns = columns

    def __getitem__(self, row: int) -> dict[str, Any]:
        columns = self._columns
        data = self._content[self._bounds[row] : self._bounds[row + 1]]
        sizes = iter(columns.sizes.unpack_from(data))
        start = columns.sizes.size
        sample = {}
        for name, decode, size in columns.each:
            stop = start + (size or next(sizes))
            if decode:
                sample[name] = decode(data[start:stop])
            start = stop
        if start != len(data):
            raise ValueError(f"Its columns take {start:,} bytes, and it has {len(data):,}.")
        return sample


def decoder_for(encoding: str) -> _Decode | None:
    """None for an encoding that is not read."""
    match encoding.split(":"):
        case ["ndarray"] | ["ndarray", ""]:
            return _array_of_any_type
        case ["ndarray", dtype] if dtype in _TYPES.values():
            return partial(_array_of_any_shape, np.dtype(dtype))
        case ["ndarray", dtype, shape] if dtype in _TYPES.values():
            return partial(_array, np.dtype(dtype), tuple(map(int, shape.split(","))))
        case [dtype] if dtype in _TYPES.values():
            return _scalar_decoder(np.dtype(dtype))
    return _DECODERS.get(encoding)


def _scalar_decoder(dtype: np.dtype[Any]) -> _Decode:
    return lambda data: np.frombuffer(data, dtype)[0]


def _array(dtype: np.dtype[Any], shape: tuple[int, ...], data: memoryview) -> Array:
    # A copy is aligned, and can be changed by a transform.
    return np.frombuffer(bytearray(data), dtype).reshape(shape)


def _array_of_any_shape(dtype: np.dtype[Any], data: memoryview) -> Array:
    axes, width = divmod(data[0], 4)
    shape = struct.unpack_from(f"<{axes}{_SIDES[width]}", data, 1)
    return _array(dtype, shape, data[1 + (axes << width) :])


def _array_of_any_type(data: memoryview) -> Array:
    return _array_of_any_shape(np.dtype(_TYPES[data[0]]), data[1:])


def _import_pillow() -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        raise ConfigError("These shards hold images, which need Pillow. Install it.") from error
    return Image


def _pixels(data: memoryview) -> Any:
    width, height, count = struct.unpack_from("<3I", data)
    mode = str(data[12 : 12 + count], "utf-8")
    pixels = data[12 + count :]
    # Pillow would allocate the image before it finds that there is too little to fill it.
    if width * height > 8 * len(pixels):
        raise ValueError(f"An image of {width} by {height} has only {len(pixels):,} bytes.")
    return _import_pillow().frombytes(mode, (width, height), pixels)


def _image(data: memoryview) -> Any:
    return _import_pillow().open(io.BytesIO(data))


def _list(decode: _Decode, start: int, data: memoryview) -> list[Any]:
    """From the byte `start` come the count of values, the size of each, and the values."""
    [count] = struct.unpack_from("<I", data, start)
    sizes = struct.unpack_from(f"<{count}I", data, start + 4)
    start += 4 + 4 * count
    values = []
    for size in sizes:
        values.append(decode(data[start : start + size]))
        start += size
    return values


_DECODERS: dict[str, _Decode] = {
    "bytes": bytes,
    "str": lambda data: str(data, "utf-8"),
    "int": lambda data: int.from_bytes(data, "little", signed=True),
    "json": lambda data: json.loads(str(data, "utf-8")),
    "str_int": lambda data: int(str(data, "utf-8")),
    "str_float": lambda data: float(str(data, "utf-8")),
    "str_decimal": lambda data: Decimal(str(data, "utf-8")),
    "pil": _pixels,
    "jpeg": _image,
    "png": _image,
    "jpeg_array": partial(_list, _image, 0),
    "jpegarray": partial(_list, _image, 0),
    "list[pil]": partial(_list, _pixels, 4),
    "list[jpeg]": partial(_list, _image, 4),
    "list[png]": partial(_list, _image, 4),
}
