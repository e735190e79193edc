"""`episodes`: checks what is asked against the metadata, and reads nothing else."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from evenfeed import options
from evenfeed.errors import ConfigError
from evenfeed.lerobot.frames import Frames, Selection
from evenfeed.lerobot.metadata import Metadata, Stats
from evenfeed.lerobot.video import TOLERANCE, require_pyav
from evenfeed.plan.hashing import Ids
from evenfeed.sources.partitioned import Partitioned

_ALWAYS = ("timestamp", "frame_index", "episode_index", "index", "task_index")


class Episodes(Partitioned):
    """What `episodes` returns. Each group is an episode."""

    def __init__(self, meta: Metadata, rows: Ids, selection: Selection) -> None:
        sizes: Any = selection.sizes(meta.lengths[rows])
        if len(rows) and not sizes.any():
            raise ConfigError(
                f"No frame is left: the longest episode has {meta.lengths[rows].max()}. Drop fewer."
            )
        super().__init__(partial(_open, meta, rows, selection), sizes)
        self._meta = meta
        self.fps, self.features = meta.fps, meta.features
        self.episode_indices: list[int] = meta.episode_indices[rows].tolist()  # of each group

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
        drop_n_first_frames: How many frames at each episode's start are no samples.
        drop_n_last_frames: The same at its end. Windows still reach both.
    """
    meta = Metadata(Path(root).expanduser().absolute())
    keys = _keys(meta, columns)
    windows = {
        key: _window(meta, keys, key, times) for key, times in (delta_timestamps or {}).items()
    }
    selection = Selection(
        keys,
        windows,
        options.integer("drop_n_first_frames", drop_n_first_frames, 0),
        options.integer("drop_n_last_frames", drop_n_last_frames, 0),
    )
    if set(keys) & set(meta.videos):
        require_pyav()
    return Episodes(meta, _rows(meta, episodes), selection)


def _open(meta: Metadata, rows: Ids, selection: Selection, groups: list[int]) -> Frames:
    return Frames(meta, rows[groups], selection)


def _require_feature(meta: Metadata, key: str, where: str) -> None:
    if key not in meta.features:
        close = difflib.get_close_matches(str(key), meta.features, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(meta.features)}."
        raise ConfigError(f"{where} names {key!r}, which {meta.root} does not have. {hint}")


def _keys(meta: Metadata, columns: Iterable[str] | None) -> list[str]:
    asked = [columns] if isinstance(columns, str) else meta.features if columns is None else columns
    wanted = {*asked, *_ALWAYS} - {"task"}
    for key in sorted(wanted, key=str):
        _require_feature(meta, key, "columns")
        kind = meta.features[key]["dtype"]
        if not kind.startswith(("float", "int", "uint", "bool", "string", "image", "video")):
            raise ConfigError(f"{key!r} has the unknown dtype {kind!r}. Leave it out of columns.")
    return [key for key in meta.features if key in wanted]


def _window(meta: Metadata, keys: list[str], key: str, times: Sequence[float]) -> Ids:
    _require_feature(meta, key, "delta_timestamps")
    if key not in keys:
        raise ConfigError(f"delta_timestamps names {key!r}. Add it to columns, or remove it.")
    if meta.features[key]["dtype"] == "string":
        raise ConfigError(f"{key!r} is text, which has no window. Remove it from delta_timestamps.")
    seconds = np.asarray(times)
    if seconds.ndim != 1 or not seconds.size or seconds.dtype.kind not in "iuf":
        raise ConfigError(f"delta_timestamps[{key!r}] must list seconds, not {times!r}.")
    frames = np.round(seconds * meta.fps)
    if (off := seconds[~(abs(seconds - frames / meta.fps) <= TOLERANCE)]).size:
        raise ConfigError(
            f"delta_timestamps[{key!r}] has {off.tolist()}, which lie between frames. At "
            f"{meta.fps} frames a second, use multiples of 1/{meta.fps}."
        )
    offsets: Ids = frames.astype(np.int64)
    return offsets


def _rows(meta: Metadata, episodes: Sequence[int] | None) -> Ids:
    if episodes is None:
        return np.arange(len(meta.lengths))
    asked = options.counts("episodes", episodes)
    if (unknown := np.setdiff1d(asked, meta.episode_indices)).size:
        raise ConfigError(
            f"{meta.root} has no episode {unknown[0]}. Choose among its {len(meta.lengths)}."
        )
    return np.flatnonzero(np.isin(meta.episode_indices, asked))
