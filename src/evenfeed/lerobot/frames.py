"""Reads batches of frames from the episodes that one rank has open."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from evenfeed.arrays import Allocate, Array, Ids, segment_of, starts_of
from evenfeed.errors import ConfigError
from evenfeed.fetch.reader import BatchDataset
from evenfeed.lerobot.metadata import Metadata, require_file
from evenfeed.lerobot.tables import load_columns
from evenfeed.lerobot.video import Decoders


@dataclass(frozen=True)
class Selection:
    """The features and the frames to read from each episode."""

    keys: list[str]
    windows: dict[str, Ids]  # The offsets are in frames.
    drop_first: int
    drop_last: int

    def sizes(self, lengths: Ids) -> Ids:
        return np.maximum(lengths - self.drop_first - self.drop_last, 0)


class Frames(BatchDataset):
    """The open episodes, end to end. Columns are held in memory, and video is decoded on demand."""

    def __init__(self, meta: Metadata, rows: Ids, selection: Selection) -> None:
        self._selection = selection
        self._root = meta.root
        self._fps = meta.fps
        self._texts = {"task": meta.tasks}
        if meta.subtasks and "subtask_index" in selection.keys:
            self._texts["subtask"] = meta.subtasks
        self._kinds = {key: meta.features[key]["dtype"] for key in selection.keys}

        videos = [key for key in selection.keys if key in meta.videos]
        self._videos = {key: [meta.video(row, key) for row in rows] for key in videos}
        for path in {video.path for camera in self._videos.values() for video in camera}:
            require_file(path)  # A missing video should fail now, not hours into training.
        self._decoders = Decoders()
        table_keys = [key for key in selection.keys if key not in videos]
        self._columns = load_columns(meta, rows, table_keys)
        for name, texts in self._texts.items():
            if unknown := set(np.unique(self._columns[f"{name}_index"]).tolist()) - set(texts):
                raise ConfigError(
                    f"Frames have {name}_index {min(unknown)}, which {meta.root}/meta/{name}s.* "
                    "does not list: it is cut short or out of date. Download it again."
                )

        self._lengths = meta.lengths[rows]
        sizes = selection.sizes(self._lengths)
        self._first_frames = starts_of(self._lengths)
        self._first_samples = starts_of(sizes)
        self._samples = int(sizes.sum())

    def __len__(self) -> int:
        return self._samples

    def gather(self, indices: Ids, allocate: Allocate) -> dict[str, Any]:
        episodes = segment_of(self._first_samples, indices)
        frames = indices - self._first_samples[episodes] + self._selection.drop_first
        first = self._first_frames[episodes]
        last = self._lengths[episodes, None] - 1
        batch: dict[str, Any] = {}
        for key in self._selection.keys:
            positions = first + frames
            if (window := self._selection.windows.get(key)) is not None:
                # Dropped frames are not samples, but windows can still read them.
                wanted = frames[:, None] + window
                clamped = np.minimum(np.maximum(wanted, 0), last)
                batch[f"{key}_is_pad"] = wanted != clamped
                positions = first[:, None] + clamped
            batch[key] = self._read(key, positions, episodes, allocate)
        for name, texts in self._texts.items():
            numbers = self._columns[f"{name}_index"][first + frames].tolist()
            batch[name] = [texts[number] for number in numbers]
        return batch

    def _read(self, key: str, positions: Ids, episodes: Ids, allocate: Allocate) -> Any:
        kind = self._kinds[key]
        if kind == "video":
            times = self._columns["timestamp"][positions].reshape(len(positions), -1).tolist()
            videos = [self._videos[key][episode] for episode in episodes.tolist()]
            pictures = (
                self._decoders.frame_at(video.path, video.start + time, self._fps)
                for video, row_times in zip(videos, times, strict=True)
                for time in row_times
            )
            # LeRobot leaves out the time axis if a video's window has only one frame.
            shape = positions.shape[:1] if positions.size == len(positions) else positions.shape
            return _stack_pictures(pictures, shape, allocate)
        column = self._columns[key]
        if kind == "image":
            pictures = (
                self._decode_image(column[position]) for position in positions.ravel().tolist()
            )
            return _stack_pictures(pictures, positions.shape, allocate)
        if kind == "string":
            return [column[position] for position in positions.tolist()]
        out = allocate((*positions.shape, *column.shape[1:]), column.dtype)
        return column.take(positions, axis=0, out=out, mode="clip")

    def _decode_image(self, content: Any) -> Array:
        from PIL import Image

        file = io.BytesIO(content) if isinstance(content, bytes) else self._root / content
        with Image.open(file) as image:
            return np.atleast_3d(np.asarray(image))


def _stack_pictures(pictures: Iterable[Array], shape: tuple[int, ...], allocate: Allocate) -> Array:
    """Stack as float32, channels first. 8-bit pictures are scaled to [0, 1]; depth maps are not."""
    out = None
    for index, picture in zip(np.ndindex(shape), pictures, strict=True):
        planes = picture.transpose(2, 0, 1)
        if out is None:
            out = allocate((*shape, *planes.shape), np.dtype(np.float32))
        np.divide(planes, np.float32(255 if planes.dtype == np.uint8 else 1), out=out[index])
    assert out is not None
    return out
