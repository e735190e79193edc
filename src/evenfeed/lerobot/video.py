"""Decodes video frames by timestamp, keeping a few decoders open."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from evenfeed.errors import ConfigError
from evenfeed.fetch.collate import Array

TOLERANCE = 1e-4  # seconds, as in LeRobot
_OPEN_DECODERS = 16  # for each worker
_FRAMES_WORTH_DECODING = 4  # a longer gap is crossed by seeking


def require_pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise ConfigError(
            "Reading video needs PyAV: pip install av. Or leave the videos out of columns=."
        ) from error
    return av


class _Decoder:
    def __init__(self, path: Path) -> None:
        av = require_pyav()
        self.container = av.open(str(path))
        self._stream = self.container.streams.video[0]
        self._stream.thread_count = 1  # the workers are the parallelism, and threads do not fork
        # PyAV's default converter is shared and has threads, so after a fork it hangs.
        convert = av.video.reformatter.VideoReformatter().reformat
        alone = {"threads": 1} if "threads" in (convert.__doc__ or "") else {}
        self._to_rgb = partial(convert, format="rgb24", **alone)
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
        """The first frame after a seek, which is not later than `time` if any is."""
        back = 0.0
        while True:
            target = max(time + TOLERANCE - back, 0)
            self.container.seek(int(target / self._stream.time_base), stream=self._stream)
            self._frames = self.container.decode(self._stream)
            self._last = frame = next(self._frames, None)
            if target == 0 or (frame is not None and frame.time <= time + TOLERANCE):
                return frame
            back = 2 * back or 0.125  # with HEVC's open groups, the keyframe found can be too late


class Decoders:
    """Each thread of each process has its own, and closes the one longest unused."""

    def __init__(self) -> None:
        self._local = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoders, ()

    def frame_at(self, path: Path, time: float, fps: float) -> Array:
        """As uint8, in the order height, width, RGB."""
        # A forked worker leaves its parent's alone.
        cache: OrderedDict[Path, _Decoder] = vars(self._local).setdefault(
            str(os.getpid()), OrderedDict()
        )
        try:
            decoder = cache.pop(path, None) or _Decoder(path)
            pixels = decoder.frame_at(time, fps)
        except (OSError, ValueError, IndexError, require_pyav().FFmpegError) as error:
            raise OSError(f"{path} is cut short or does not fit its frames: {error}") from error
        cache[path] = decoder
        if len(cache) > _OPEN_DECODERS:
            cache.popitem(last=False)[1].container.close()
        return pixels
