"""Decompresses a file to its true end.

`gzip.open`, `bz2.open` and `lzma.open` are not used. They take zeros, or a later stream that is
damaged, for padding, and so lose data without a word.
"""

import bz2
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from evenfeed.errors import ConfigError, DamagedError, UnreadableError
from evenfeed.sources.files.limits import DECOMPRESSED
from evenfeed.sources.files.store import File

# Each stream that ends copies what is left of its input, and a file may have one for each line.
_INPUT_BYTES = 64 << 10
_SIGNATURE_BYTES = 10
# `tar` and `dd` may fill their last record, which is made of such blocks, with zeros.
_BLOCK_BYTES = 512
_MOST_PADDING_BYTES = 64 << 10
# The libraries have one class of error each, so only the text tells that a file may be sound.
_NOT_DAMAGE = re.compile("dictionary|memory|unsupported", re.IGNORECASE)


class Codec(NamedTuple):
    """`begin` gives a decompressor for one stream, with the interface of `bz2`'s, and its error."""

    signature: re.Pattern[bytes]
    begin: Callable[[], tuple[Any, type[Exception]]]


class _Gzip:
    """zlib's decompressor hands back the input that it has not used, where the others keep it."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(16 + zlib.MAX_WBITS)
        self.needs_input = True
        self.eof = False
        self.unused_data = b""

    def decompress(self, data: bytes, most: int) -> bytes:
        content = self._zlib.decompress(self._zlib.unconsumed_tail + data, most)
        self.needs_input = len(content) < most
        self.eof = self._zlib.eof
        self.unused_data = self._zlib.unused_data
        return content


def _begin_zstd() -> tuple[Any, type[Exception]]:
    try:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
    except ImportError as error:
        raise ConfigError(
            f"Reading zstd needs backports.zstd, or Python 3.14's own module: {error}. Install the "
            "files extra."
        ) from error
    # `zstd --long=31` writes windows of up to 2 GiB, and the default is to refuse above 128 MiB.
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={window: window.bounds()[1]}), zstd.ZstdError


CODECS = {
    "gzip": Codec(re.compile(rb"\x1f\x8b"), lambda: (_Gzip(), zlib.error)),
    # The second form is a frame that is to be skipped.
    "zstd": Codec(re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), _begin_zstd),
    "bzip2": Codec(
        re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"), lambda: (bz2.BZ2Decompressor(), OSError)
    ),
    "xz": Codec(
        re.compile(rb"\xfd7zXZ\x00"),
        lambda: (lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError),
    ),
}


def compression_of(head: bytes) -> str | None:
    return next((name for name, codec in CODECS.items() if codec.signature.match(head)), None)


class Decompressed(io.RawIOBase):
    """The content of all of a file's streams. Nothing but padding may lie between or after them."""

    def __init__(self, file: File, raw: Any, compression: str) -> None:
        self._file = file
        self._raw = raw
        self._compression = compression
        self._codec = CODECS[compression]
        self._decompressor, self._error = self._codec.begin()
        # This has been read from the file, and not yet given to a decompressor.
        self._input = b""
        self._has_ended = False
        self._content_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not (content or self._has_ended):
            content = self._decompress(len(buffer))
            if self._decompressor.eof:
                self._begin_next_stream()
        self._content_bytes += len(content)
        file = self._file
        DECOMPRESSED.require(file, self._content_bytes, file.size, "decompress it yourself")
        buffer[: len(content)] = content
        return len(content)

    def _decompress(self, most: int) -> bytes:
        data = b""
        if self._decompressor.needs_input:
            data = self._input or self._raw.read(_INPUT_BYTES)
            self._input = b""
            if not data:
                raise self._damaged(f"it ends within a {self._compression} stream")
        try:
            content: bytes = self._decompressor.decompress(data, most)
        except self._error as error:
            if _NOT_DAMAGE.search(str(error)):
                raise UnreadableError(
                    f"{self._file} cannot be decompressed: {error}. Compress it again with "
                    f"{self._compression}'s usual options, and with no dictionary."
                ) from error
            raise self._damaged(str(error)) from error
        return content

    def _begin_next_stream(self) -> None:
        rest = self._decompressor.unused_data
        start = self._raw.tell() - len(rest)
        if len(rest.lstrip(b"\0")) < _SIGNATURE_BYTES:
            rest += self._raw.read(_MOST_PADDING_BYTES + _SIGNATURE_BYTES)
        following = rest.lstrip(b"\0")
        zeros = len(rest) - len(following)
        # Any other zeros stand where streams have been lost.
        fills_record = zeros < _MOST_PADDING_BYTES and (start + zeros) % _BLOCK_BYTES == 0
        is_slight = zeros < _BLOCK_BYTES and (not following or self._compression == "xz")
        if zeros and not (fills_record or is_slight):
            raise self._damaged(f"zeros begin at byte {start:,}, as in an unfinished download")
        if not following:
            self._has_ended = True
        elif self._codec.signature.match(following):
            self._decompressor, _ = self._codec.begin()
            self._input = following
        else:
            raise self._damaged(f"what begins at byte {start + zeros:,} is not {self._compression}")

    def _damaged(self, fault: str) -> DamagedError:
        return DamagedError(
            f"{self._file} is cut short or damaged, at or before byte {self._raw.tell():,} of "
            f"{self._file.size:,}: {fault}. Copy it again."
        )
