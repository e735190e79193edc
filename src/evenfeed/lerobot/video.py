"""Decodes video frames by timestamp, keeping a few decoders open."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from evenfeed.arrays import Array
from evenfeed.errors import ConfigError

TOLERANCE = 1e-4  # LeRobot allows timestamps to differ by this many seconds.
_OPEN_DECODERS = 16  # Each worker keeps at most this many decoders open.
_FRAMES_WORTH_DECODING = 4  # Seeking is faster across a longer gap.


def require_pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise ConfigError(
            "Reading video needs PyAV: pip install av. Or leave the videos out of columns=."
        ) from error
    return av


class _Decoder:
    """One open video file. It remembers its last frame, so reading in order needs no seek."""

    def __init__(self, path: Path) -> None:
        av = require_pyav()
        self.container = av.open(str(path))
        self._stream = self.container.streams.video[0]
        self._stream.thread_count = 1  # Workers already run in parallel, and a fork loses threads.
        # PyAV's default converter is shared and has threads, so after a fork it hangs.
        convert = av.video.reformatter.VideoReformatter().reformat
        one_thread = {"threads": 1} if "threads" in (convert.__doc__ or "") else {}
        self._to_rgb = partial(convert, format="rgb24", **one_thread)
        self._frames: Iterator[Any] = iter(())
        self._last: Any = None

    def frame_at(self, time: float, fps: float) -> Array:
        frame = self._last
        if frame is None or not -TOLERANCE <= time - frame.time <= _FRAMES_WORTH_DECODING / fps:
            frame = self._seek(time)
        while frame is None or frame.time < time - TOLERANCE:
            self._last = frame = next(self._frames, None)
            if frame is None:
                raise ValueError(f"it ends before {time:.4f} s")
        if frame.time > time + TOLERANCE:
            raise ValueError(
                f"it has no frame within {TOLERANCE} s of {time:.4f} s; the next is at "
                f"{frame.time:.4f} s"
            )
        pixels: Array = self._to_rgb(frame).to_ndarray()
        return pixels

    def _seek(self, time: float) -> Any:
        """Seek, and return the first frame. It is not later than `time`, if the file allows."""
        rewind = 0.0
        while True:
            target = max(time + TOLERANCE - rewind, 0)
            self.container.seek(int(target / self._stream.time_base), stream=self._stream)
            self._frames = self.container.decode(self._stream)
            self._last = frame = next(self._frames, None)
            if target == 0 or (frame is not None and frame.time <= time + TOLERANCE):
                return frame
            # With HEVC's open GOPs, the keyframe that was found can be too late.
            rewind = max(2 * rewind, 0.125)


class Decoders:
    """An LRU cache of open decoders. Each thread of each process has its own entries."""

    def __init__(self) -> None:
        self._local = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoders, ()

    def frame_at(self, path: Path, time: float, fps: float) -> Array:
        """Return the frame as uint8, with the axes height, width and RGB."""
        # The process id is the key, because a forked worker must not use its parent's decoders.
        caches: dict[str, OrderedDict[Path, _Decoder]] = vars(self._local)
        cache = caches.setdefault(str(os.getpid()), OrderedDict())
        try:
            decoder = cache.pop(path, None) or _Decoder(path)
            pixels = decoder.frame_at(time, fps)
        except (OSError, ValueError, IndexError, require_pyav().FFmpegError) as error:
            raise OSError(f"{path} is cut short or does not fit its frames: {error}") from error
        cache[path] = decoder
        if len(cache) > _OPEN_DECODERS:
            _, oldest = cache.popitem(last=False)
            oldest.container.close()
        return pixels
