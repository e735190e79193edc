"""The frames of the episodes that one rank has open, a batch at a time."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.fetch.collate import Allocate, Array
from evenfeed.fetch.columns import BatchDataset
from evenfeed.lerobot.metadata import Metadata, reading
from evenfeed.lerobot.tables import load_columns
from evenfeed.lerobot.video import Decoders
from evenfeed.plan.hashing import Ids
from evenfeed.plan.runs import run_of, starts_of

_FLOAT = np.dtype(np.float32)


@dataclass(frozen=True)
class Selection:
    """What is asked of each episode."""

    keys: list[str]
    windows: dict[str, Ids]  # offsets in frames
    drop_first: int
    drop_last: int

    def sizes(self, lengths: Ids) -> Ids:
        return np.maximum(lengths - self.drop_first - self.drop_last, 0)


class Frames(BatchDataset):
    def __init__(self, meta: Metadata, rows: Ids, selection: Selection) -> None:
        self._selection, self._root, self._fps = selection, meta.root, meta.fps
        self._texts = {"task": meta.tasks}
        if meta.subtasks and "subtask_index" in selection.keys:
            self._texts["subtask"] = meta.subtasks
        self._kinds = {key: meta.features[key]["dtype"] for key in selection.keys}

        videos = [key for key in selection.keys if key in meta.videos]
        self._videos = {key: [meta.video(row, key) for row in rows] for key in videos}
        for path in {video.path for of_key in self._videos.values() for video in of_key}:
            with reading(path):  # a missing one is reported now, not hours later
                pass
        self._decoders = Decoders()
        self._columns = load_columns(meta, rows, [k for k in selection.keys if k not in videos])
        for name, texts in self._texts.items():
            if unknown := set(np.unique(self._columns[f"{name}_index"]).tolist()) - set(texts):
                raise ConfigError(
                    f"Frames have {name}_index {min(unknown)}, which {meta.root}/meta/{name}s.* "
                    "does not list: it is cut short or out of date. Download it again."
                )

        self._lengths, sizes = meta.lengths[rows], selection.sizes(meta.lengths[rows])
        self._first_frames, self._first_samples = starts_of(self._lengths), starts_of(sizes)
        self._samples = int(sizes.sum())

    def __len__(self) -> int:
        return self._samples

    def gather(self, indices: Ids, allocate: Allocate) -> dict[str, Any]:
        episodes = run_of(self._first_samples, indices)
        frames = indices - self._first_samples[episodes] + self._selection.drop_first
        first, last = self._first_frames[episodes], self._lengths[episodes, None] - 1
        batch: dict[str, Any] = {}
        for key in self._selection.keys:
            places = first + frames
            if (window := self._selection.windows.get(key)) is not None:
                # Dropped frames are no samples, but windows still reach them.
                wanted = frames[:, None] + window
                reached = np.minimum(np.maximum(wanted, 0), last)
                batch[f"{key}_is_pad"], places = wanted != reached, first[:, None] + reached
            batch[key] = self._read(key, places, episodes, allocate)
        for name, texts in self._texts.items():
            numbers = self._columns[f"{name}_index"][first + frames].tolist()
            batch[name] = [texts[number] for number in numbers]
        return batch

    def _read(self, key: str, places: Ids, episodes: Ids, allocate: Allocate) -> Any:
        kind, column = self._kinds[key], self._columns.get(key)
        if kind == "video":
            times = self._columns["timestamp"][places].reshape(len(places), -1).tolist()
            videos = [self._videos[key][episode] for episode in episodes.tolist()]
            pictures = (
                self._decoders.frame_at(video.path, video.start + time, self._fps)
                for video, of_row in zip(videos, times, strict=True)
                for time in of_row
            )
            # LeRobot gives a video's window of one frame no axis for time.
            shape = places.shape[:1] if places.size == len(places) else places.shape
            return _stack_pictures(pictures, shape, allocate)
        assert column is not None
        if kind == "image":
            pictures = (self._decode_image(column[place]) for place in places.ravel().tolist())
            return _stack_pictures(pictures, places.shape, allocate)
        if kind == "string":
            return [column[place] for place in places.tolist()]
        out = allocate((*places.shape, *column.shape[1:]), column.dtype)
        return column.take(places, axis=0, out=out, mode="clip")

    def _decode_image(self, content: Any) -> Array:
        from PIL import Image

        file = io.BytesIO(content) if isinstance(content, bytes) else self._root / content
        with Image.open(file) as image:
            return np.atleast_3d(np.asarray(image))


def _stack_pictures(pictures: Iterable[Array], shape: tuple[int, ...], allocate: Allocate) -> Array:
    """Channels first, as float32. 8-bit pictures are scaled to [0, 1]; depth maps are not."""
    out = None
    for at, picture in zip(np.ndindex(shape), pictures, strict=True):
        planes = picture.transpose(2, 0, 1)
        if out is None:
            out = allocate((*shape, *planes.shape), _FLOAT)
        np.divide(planes, np.float32(255 if planes.dtype == np.uint8 else 1), out=out[at])
    assert out is not None
    return out
