"""`episodes` checks its arguments against the metadata. It reads no frames."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from evenfeed import checks
from evenfeed.arrays import Ids
from evenfeed.errors import ConfigError
from evenfeed.lerobot.frames import Frames, Selection
from evenfeed.lerobot.metadata import Metadata, Stats
from evenfeed.lerobot.video import TOLERANCE, require_pyav
from evenfeed.sources.partitioned import Partitioned

_ALWAYS_READ = ("timestamp", "frame_index", "episode_index", "index", "task_index")


class Episodes(Partitioned):
    """The `Partitioned` dataset that `episodes` returns. Each group is one episode."""

    def __init__(self, meta: Metadata, rows: Ids, selection: Selection) -> None:
        sizes: Any = selection.sizes(meta.lengths[rows])
        if len(rows) and not sizes.any():
            raise ConfigError(
                f"No frame is left: the longest episode has {meta.lengths[rows].max()}. Drop fewer."
            )
        super().__init__(partial(_open, meta, rows, selection), sizes)
        self._meta = meta
        self.fps = meta.fps
        self.features = meta.features
        self.episode_indices: list[int] = meta.episode_indices[rows].tolist()

    @cached_property
    def stats(self) -> Stats:
        """Each feature's statistics over the whole dataset, whichever episodes are open."""
        return self._meta.stats()


def episodes(
    root: str | os.PathLike[str],
    *,
    columns: Iterable[str] | None = None,
    episodes: Sequence[int] | None = None,
    delta_timestamps: Mapping[str, Sequence[float]] | None = None,
    drop_n_first_frames: int = 0,
    drop_n_last_frames: int = 0,
) -> Episodes:
    """A LeRobot v3.0 or v2.1 folder as a `Partitioned`, whose samples are `LeRobotDataset`'s.

    Args:
        root: The folder that holds `meta/` and `data/`.
        columns: The features to read; by default all. Indices, timestamp and task always come.
        episodes: The episode indices to use; by default all.
        delta_timestamps: For each feature, the times to read around a frame, in seconds. They are
            clamped to the episode, and `KEY_is_pad` says where.
        drop_n_first_frames: How many frames at each episode's start are not used as samples.
        drop_n_last_frames: The same for its end. Windows can still read the dropped frames.
    """
    meta = Metadata(Path(root).expanduser().absolute())
    keys = _select_keys(meta, columns)
    times_by_key = delta_timestamps or {}
    windows = {key: _window_offsets(meta, keys, key, times) for key, times in times_by_key.items()}
    selection = Selection(
        keys,
        windows,
        checks.integer("drop_n_first_frames", drop_n_first_frames, 0),
        checks.integer("drop_n_last_frames", drop_n_last_frames, 0),
    )
    if set(keys) & set(meta.videos):
        require_pyav()
    return Episodes(meta, _episode_rows(meta, episodes), selection)


def _open(meta: Metadata, rows: Ids, selection: Selection, groups: list[int]) -> Frames:
    return Frames(meta, rows[groups], selection)


def _require_feature(meta: Metadata, key: str, argument: str) -> None:
    if key not in meta.features:
        close = difflib.get_close_matches(str(key), meta.features, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(meta.features)}."
        raise ConfigError(f"{argument} names {key!r}, which {meta.root} does not have. {hint}")


def _select_keys(meta: Metadata, columns: Iterable[str] | None) -> list[str]:
    if columns is None:
        columns = meta.features
    elif isinstance(columns, str):
        columns = [columns]
    wanted = {*columns, *_ALWAYS_READ} - {"task"}
    for key in sorted(wanted, key=str):
        _require_feature(meta, key, "columns")
        kind = meta.features[key]["dtype"]
        if not kind.startswith(("float", "int", "uint", "bool", "string", "image", "video")):
            raise ConfigError(f"{key!r} has the unknown dtype {kind!r}. Leave it out of columns.")
    return [key for key in meta.features if key in wanted]


def _window_offsets(meta: Metadata, keys: list[str], key: str, times: Sequence[float]) -> Ids:
    _require_feature(meta, key, "delta_timestamps")
    if key not in keys:
        raise ConfigError(f"delta_timestamps names {key!r}. Add it to columns, or remove it.")
    if meta.features[key]["dtype"] == "string":
        raise ConfigError(f"{key!r} is text, which has no window. Remove it from delta_timestamps.")
    seconds = np.asarray(times)
    if seconds.ndim != 1 or not seconds.size or seconds.dtype.kind not in "iuf":
        raise ConfigError(f"delta_timestamps[{key!r}] must list seconds, not {times!r}.")
    frames = np.round(seconds * meta.fps)
    between = seconds[~(abs(seconds - frames / meta.fps) <= TOLERANCE)]
    if between.size:
        raise ConfigError(
            f"delta_timestamps[{key!r}] has {between.tolist()}, which lie between frames. At "
            f"{meta.fps} frames a second, use multiples of 1/{meta.fps}."
        )
    offsets: Ids = frames.astype(np.int64)
    return offsets


def _episode_rows(meta: Metadata, episodes: Sequence[int] | None) -> Ids:
    if episodes is None:
        return np.arange(len(meta.lengths))
    asked = checks.counts("episodes", episodes)
    unknown = np.setdiff1d(asked, meta.episode_indices)
    if unknown.size:
        raise ConfigError(
            f"{meta.root} has no episode {unknown[0]}. Choose among its {len(meta.lengths)}."
        )
    return np.flatnonzero(np.isin(meta.episode_indices, asked))
