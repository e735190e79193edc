"""An index of a video file's packets: when each frame is shown, and which bytes it needs.

A file is scanned once, by whichever process first reads from it. The index is kept in the cache
of indexes and mapped, so workers and later runs share it.
"""

import os
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.sources.files.cache import name_of, read_table, write_table
from evenfeed.util.arrays import Array, Ids

# Some containers give the position of a header, which is shorter than this, before the packet.
_LONGEST_HEADER = 64
# These decode AV1 and VP9, whose keyframes have all that is needed. A decoder of H.264 or HEVC
# keeps the parameter sets that came in one file's packets, and would use them for the next file.
_SELF_CONTAINED_CODECS = ("libdav1d", "vp9")
# Files of those codecs share a decoder if they agree in these.
_SETTINGS = (
    "name",
    "extradata",
    "width",
    "height",
    "pix_fmt",
    "color_range",
    "colorspace",
    "color_primaries",
    "color_trc",
)


def require_pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise ConfigError(
            "Reading video needs PyAV: pip install av. Or leave the videos out of columns=."
        ) from error
    return av


class PacketIndex:
    """Packets are numbered in the order of decoding, and frames in the order of showing."""

    def __init__(self, entry: memoryview) -> None:
        facts, table = read_table(entry)
        # Files that have the same settings can share a decoder. None means that this one cannot.
        self.settings: str | None = facts["settings"]
        self._tick = Fraction(facts["tick"])
        by_packet = table[:2]
        by_frame = table[2:, : facts["frames"]]
        self.starts, self.sizes = by_packet
        # Decoding a frame begins at the packet of its keyframe.
        self._ticks, self.packets, self.keyframes = by_frame

    def frames_at(self, times: Array, tolerance: float) -> Ids:
        """The nearest frame to each time, or the earlier one of two that are as near."""
        ticks = np.ceil(np.nan_to_num(times) / float(self._tick)).astype(np.int64)
        after = np.minimum(np.searchsorted(self._ticks, ticks), len(self._ticks) - 1)
        before = np.maximum(after - 1, 0)
        is_before = abs(self._times_of(before) - times) <= abs(self._times_of(after) - times)
        frames: Ids = np.where(is_before, before, after)
        found = self._times_of(frames)
        is_near = abs(found - times) <= tolerance
        if not is_near.all():
            place = is_near.argmin()
            raise ValueError(
                f"it has no frame within {tolerance} s of {times[place]:.4f} s; the nearest is at "
                f"{found[place]:.4f} s. If that is near enough, pass a larger tolerance_s"
            )
        return frames

    def _times_of(self, frames: Ids) -> Array:
        times: Array = self._ticks[frames] * self._tick.numerator / self._tick.denominator
        return times


def entry_name(path: Path, status: os.stat_result) -> str:
    # Copying tools restore the time of modification, but cannot set the time of change.
    return name_of(
        "packet index", str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )


def write_index(path: Path, sink: Any) -> None:
    """Scan the file, without decoding it."""
    rows = []
    with require_pyav().open(str(path)) as container, path.open("rb", buffering=0) as file:
        stream = container.streams.video[0]
        if stream.codec_context is None:
            raise ValueError("PyAV has no decoder for its codec")
        settings = None
        if stream.codec_context.name in _SELF_CONTAINED_CODECS:
            settings = name_of(*(getattr(stream.codec_context, name) for name in _SETTINGS))
        tick = str(stream.time_base)
        for packet in container.demux(stream):
            # An empty packet ends the stream, and a corrupt one is where the file is cut short.
            if packet.size and not packet.is_corrupt:
                is_shown = packet.pts is not None and not packet.is_discard
                start = _find_bytes(file.fileno(), packet)
                rows.append((start, packet.size, packet.pts or 0, packet.is_keyframe, is_shown))
    starts, sizes, ticks, are_keyframes, are_shown = np.array(rows, np.int64).reshape(-1, 5).T
    shown = np.flatnonzero(are_shown)
    if not shown.size:
        raise ValueError("it has no frames")
    shown = shown[np.argsort(ticks[shown], kind="stable")]

    # In an open GOP, a frame that is shown before its keyframe needs the keyframe before that.
    are_keyframes[0] = True
    keyframes = np.flatnonzero(are_keyframes)
    by_packet = np.searchsorted(keyframes, shown, "right")
    by_time = np.searchsorted(ticks[keyframes], ticks[shown], "right")
    needed = keyframes[np.maximum(np.minimum(by_packet, by_time) - 1, 0)]

    table = np.zeros((5, len(rows)), np.int64)
    table[:2] = starts, sizes
    table[2:, : len(shown)] = ticks[shown], shown, needed
    write_table(sink, {"settings": settings, "tick": tick, "frames": len(shown)}, table)


def _find_bytes(descriptor: int, packet: Any) -> int:
    """Where the packet lies in the file. Comparing the bytes makes sure of it."""
    data = bytes(packet)
    position: int = packet.pos or 0
    stored = os.pread(descriptor, _LONGEST_HEADER + len(data), position)
    offset = stored.find(data[:_LONGEST_HEADER])
    if offset < 0 or not stored.startswith(data, offset):
        raise ValueError(
            "its container does not store each packet in one piece. Copy the stream to an MP4 file"
        )
    return position + offset
