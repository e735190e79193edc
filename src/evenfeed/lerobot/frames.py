"""Reads batches of frames from the episodes that one rank has open."""

import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.fetch.fields import Unstacked
from evenfeed.fetch.reader import BatchDataset
from evenfeed.lerobot.folder import Folder, require_file
from evenfeed.lerobot.pictures import Camera, Stack, decode_image
from evenfeed.lerobot.scratch import ScratchFile
from evenfeed.lerobot.selection import CAMERA_DTYPES, Selection
from evenfeed.lerobot.tables import load_columns
from evenfeed.lerobot.video import Decoders
from evenfeed.util.arrays import Allocate, Array, Ids, segment_of, starts_of


class Frames(BatchDataset):
    """One folder's open episodes, end to end. Pictures are decoded when they are read."""

    def __init__(
        self, folder: Folder, rows: Ids, selection: Selection, decoders: Decoders, file: ScratchFile
    ) -> None:
        """`rows` are the places of the open episodes in the folder's table of episodes."""
        self._selection = selection
        self._root = folder.root
        self._texts = {"task": folder.tasks}
        if selection.has_subtasks:
            self._texts["subtask"] = folder.subtasks
        self._kinds = {key: folder.features[key]["dtype"] for key in selection.keys}
        self._windows = {
            key: np.round(seconds * folder.fps).astype(np.int64)
            for key, seconds in selection.windows.items()
        }
        self._cameras = {
            key: Camera(
                folder.features[key], as_uint8=selection.as_uint8, depth_unit=selection.depth_unit
            )
            for key in selection.keys
            if self._kinds[key] in CAMERA_DTYPES
        }

        videos = [key for key in selection.keys if key in folder.videos]
        self._videos = {key: [folder.video(row, key) for row in rows] for key in videos}
        for path in {video.path for camera in self._videos.values() for video in camera}:
            require_file(path)  # A missing video should fail now, not hours into training.
        self._decoders = decoders
        table_keys = [key for key in selection.keys if key not in videos]
        self._columns = load_columns(folder, rows, table_keys, file)
        for name, texts in self._texts.items():
            used = np.unique(self._columns.numbers(f"{name}_index")).tolist()
            if unknown := set(used) - set(texts):
                raise ConfigError(
                    f"Frames have {name}_index {min(unknown)}, which {folder.root}/meta/{name}s.* "
                    "does not list: it is cut short or out of date. Download it again."
                )

        self._lengths = folder.lengths[rows]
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
            if (window := self._windows.get(key)) is not None:
                # Dropped frames are not samples, but windows can still read them.
                wanted = frames[:, None] + window
                clamped = np.minimum(np.maximum(wanted, 0), last)
                batch[f"{key}_is_pad"] = wanted != clamped
                positions = first[:, None] + clamped
            batch[key] = self._read(key, positions, episodes, allocate)
        for name, texts in self._texts.items():
            numbers = self._columns.numbers(f"{name}_index")[first + frames].tolist()
            batch[name] = [texts[number] for number in numbers]
        return batch

    def _read(self, key: str, positions: Ids, episodes: Ids, allocate: Allocate) -> Any:
        kind = self._kinds[key]
        if kind == "video":
            return self._read_video(key, positions.reshape(len(positions), -1), episodes, allocate)
        if kind == "image":
            return self._read_images(key, positions, allocate)
        if kind == "string":
            return list(self._columns.objects(key, positions))
        if kind == "language":
            return [Unstacked(rows or ()) for rows in self._columns.objects(key, positions)]
        column = self._columns.numbers(key)
        out = allocate((*positions.shape, *column.shape[1:]), column.dtype)
        return column.take(positions, axis=0, out=out, mode="clip")

    def _read_video(self, key: str, positions: Ids, episodes: Ids, allocate: Allocate) -> Array:
        count, window = positions.shape
        videos = [self._videos[key][episode] for episode in episodes.tolist()]
        starts = np.array([video.start for video in videos])
        times = starts[:, None] + self._columns.numbers("timestamp")[positions]
        places_by_file: dict[Path, list[int]] = defaultdict(list)
        for row, video in enumerate(videos):
            places_by_file[video.path] += range(row * window, (row + 1) * window)

        camera = self._cameras[key]
        # LeRobot leaves out the time axis if a video's window has only one frame.
        stack = Stack(camera, (count,) if window == 1 else (count, window), allocate)
        tolerance = self._selection.tolerance
        for path, places in places_by_file.items():
            asked = times.ravel()[places]
            for found, pixels in self._decoders.frames_at(
                path, asked, tolerance, camera.pixel_format
            ):
                stack.put([places[each] for each in found], pixels)
        return stack.finish()

    def _read_images(self, key: str, positions: Ids, allocate: Allocate) -> Array:
        stack = Stack(self._cameras[key], positions.shape, allocate)
        distinct = np.unique(positions)
        for position, content in zip(distinct, self._columns.objects(key, distinct), strict=True):
            places = np.flatnonzero(positions == position).tolist()
            stack.put(places, decode_image(content, self._root))
        return stack.finish()


class JoinedFrames(BatchDataset):
    """Several folders' open episodes, end to end. `dataset_index` says which folder a row is of."""

    def __init__(self, parts: dict[int, Frames]) -> None:
        self._numbers = np.array(list(parts), np.int64)
        self._parts = list(parts.values())
        sizes = np.array([len(part) for part in self._parts], np.int64)
        self._starts = starts_of(sizes)
        self._samples = int(sizes.sum())

    def __len__(self) -> int:
        return self._samples

    def gather(self, indices: Ids, allocate: Allocate) -> dict[str, Any]:
        parts = segment_of(self._starts, indices)
        own_indices = indices - self._starts[parts]
        batch: dict[str, Any] = {}
        if (parts == parts[0]).all():
            batch = self._parts[parts[0]].gather(own_indices, allocate)
        else:
            for part in np.unique(parts).tolist():
                rows = np.flatnonzero(parts == part)
                for key, values in self._parts[part].gather(own_indices[rows], np.empty).items():
                    if key not in batch:
                        batch[key] = _column_like(values, len(indices), allocate)
                    _fill(batch[key], rows, values, key)
        return batch | {"dataset_index": self._numbers[parts]}


def _column_like(values: Any, rows: int, allocate: Allocate) -> Any:
    if isinstance(values, list):
        return [None] * rows
    return allocate((rows, *values.shape[1:]), values.dtype)


def _fill(column: Any, rows: Ids, values: Any, key: str) -> None:
    if isinstance(values, list):
        for row, value in zip(rows.tolist(), values, strict=True):
            column[row] = value
    elif values.shape[1:] == column.shape[1:]:
        column[rows] = values
    else:
        raise ValueError(f"{key!r} has the shapes {column.shape[1:]} and {values.shape[1:]}")


class TransformedFrames:
    """Frames whose colour cameras pass through `image_transforms`.

    This is read sample by sample, so the loader seeds the transform's random numbers for each.
    """

    def __init__(
        self,
        frames: BatchDataset,
        keys: list[str],
        transform: Callable[[Any], Any],
        adopt: Callable[[Any], Any],
    ) -> None:
        """`adopt` turns an array into the loader's kind of array."""
        self._transform = transform
        self._frames = frames
        self._keys = keys
        self._adopt = adopt
        torch = sys.modules.get("torch")
        # torchvision's transforms would pass an array on unchanged, without an error.
        is_torchvisions = type(transform).__module__.startswith("torchvision.")
        if torch is not None and (is_torchvisions or isinstance(transform, torch.nn.Module)):
            self._adopt = torch.from_numpy

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self._frames[index]
        for key in self._keys:
            sample[key] = self._transform(self._adopt(sample[key]))
        return sample
