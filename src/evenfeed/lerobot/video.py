"""Decodes video frames by timestamp, from the packets that an index says they need."""

import os
import threading
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from evenfeed.lerobot.packets import PacketIndex, entry_name, require_pyav, write_index
from evenfeed.lerobot.pictures import DEPTH_FORMAT
from evenfeed.sources.files.cache import Cache
from evenfeed.util.arrays import Array
from evenfeed.util.recent import Recent

# Each worker keeps at most this many. AV1 files that were encoded alike need only one decoder.
_OPEN_DECODERS = 16
_MAPPED_INDEXES = 1024
# With intra refresh, a picture is whole only some frames after a keyframe.
_MOST_EARLIER_KEYFRAMES = 2


class _Decoder:
    """Decodes the packets of any file that has the settings of the one it was opened from."""

    def __init__(self, path: Path) -> None:
        self._av = av = require_pyav()
        # The container hands its colour settings to the codec, as it does for LeRobot.
        container = av.open(str(path))
        weakref.finalize(self, container.close)
        self._codec = container.streams.video[0].codec_context
        self._codec.thread_count = 1  # Workers already run in parallel, and a fork loses threads.
        # PyAV's default converter is shared and has threads, so after a fork it hangs.
        convert = av.video.reformatter.VideoReformatter().reformat
        one_thread = {"threads": 1} if "threads" in (convert.__doc__ or "") else {}
        self._convert = partial(convert, **one_thread)

    def decode(self, descriptor: int, index: PacketIndex, packets: range) -> Iterator[Any]:
        """The frames of these packets. Each has the number of its packet as its `pts`."""
        self._codec.flush_buffers()
        for number in packets:
            packet = self._av.Packet(int(index.sizes[number]))
            if os.preadv(descriptor, [packet], int(index.starts[number])) < packet.size:
                raise ValueError("it has become shorter")
            packet.pts = number
            yield from self._codec.decode(packet)
        # A decoder holds frames back to reorder them. This gets them without decoding any more.
        yield from self._codec.decode(None)

    def pixels(self, frame: Any, pixel_format: str) -> Array:
        if pixel_format != DEPTH_FORMAT:
            colours: Array = self._convert(frame, format=pixel_format).to_ndarray()
            return colours
        if frame.format.components[0].bits != 12:
            raise ValueError(
                f"info.json marks it as depth, but its pixels are {frame.format.name} and not "
                "LeRobot's 12-bit codes"
            )
        # PyAV 14 cannot make an array of this format.
        plane = self._convert(frame, format=pixel_format).planes[0]
        return np.ndarray((plane.height, plane.width), "<u2", plane, 0, (plane.line_size, 2))


class Decoders(threading.local):
    """Reads frames of any file. Each thread of each process has decoders of its own."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._indexes: Recent[PacketIndex] = Recent(_MAPPED_INDEXES)
        self._decoders: Recent[_Decoder] = Recent(_OPEN_DECODERS)

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoders, (self._cache,)

    def frames_at(
        self, path: Path, times: Array, tolerance: float, pixel_format: str
    ) -> Iterator[tuple[list[int], Array]]:
        """Yield each frame that is asked for once, with the places in `times` that ask for it."""
        try:
            with path.open("rb", buffering=0) as file:
                name = entry_name(path, os.fstat(file.fileno()))
                index = self._indexes.recall(name, partial(self._load_index, path, name))
                # A forked worker must not use its parent's decoders.
                key = os.getpid(), index.settings or name
                decoder = self._decoders.recall(key, partial(_Decoder, path))
                frames = index.frames_at(times, tolerance)
                for places, frame in _decode_frames(decoder, file.fileno(), index, frames):
                    yield places, decoder.pixels(frame, pixel_format)
        except (OSError, ValueError, IndexError, require_pyav().FFmpegError) as error:
            raise OSError(f"{path} is cut short or does not fit its frames: {error}") from error

    def _load_index(self, path: Path, name: str) -> PacketIndex:
        return PacketIndex(self._cache.get(name, partial(write_index, path)))


def _decode_frames(
    decoder: _Decoder, descriptor: int, index: PacketIndex, frames: Array
) -> Iterator[tuple[list[int], Any]]:
    places_by_packet: dict[int, list[int]] = {}
    for place, packet in enumerate(index.packets[frames].tolist()):
        places_by_packet.setdefault(packet, []).append(place)

    keyframes = index.keyframes[frames]
    for _ in range(_MOST_EARLIER_KEYFRAMES + 1):
        spans = [(int(keyframes[places[0]]), last) for last, places in places_by_packet.items()]
        for packets in _merge(spans):
            for frame in decoder.decode(descriptor, index, packets):
                if frame.pts in places_by_packet:
                    yield places_by_packet.pop(frame.pts), frame
        if not places_by_packet:
            return
        earlier = np.maximum(np.searchsorted(index.keyframes, keyframes) - 1, 0)
        keyframes = index.keyframes[earlier]
    raise ValueError(f"its packet {min(places_by_packet)} decodes to no frame")


def _merge(spans: list[tuple[int, int]]) -> list[range]:
    """Join spans of first and last packets that overlap or touch, so none is decoded twice."""
    merged: list[range] = []
    for first, last in sorted(spans):
        if merged and first <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, last + 1))
        else:
            merged.append(range(first, last + 1))
    return merged
