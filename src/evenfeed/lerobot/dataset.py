"""`episodes` and the dataset that it returns. Neither reads a frame before a loader asks."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import BatchDataset, Reader
from evenfeed.handle import Handle
from evenfeed.lerobot import pictures
from evenfeed.lerobot.folder import Folder, Stats
from evenfeed.lerobot.frames import Frames, JoinedFrames, TransformedFrames
from evenfeed.lerobot.metadata import Metadata
from evenfeed.lerobot.packets import require_pyav
from evenfeed.lerobot.scratch import ScratchFile
from evenfeed.lerobot.selection import (
    Selection,
    check_window,
    episode_rows,
    for_each_root,
    select_keys,
    weights_by_row,
)
from evenfeed.lerobot.video import Decoders
from evenfeed.plan.bucket_lanes import BucketLaneOrder
from evenfeed.plan.lanes import LaneOrder
from evenfeed.plan.order import WeightedOrder
from evenfeed.plan.plan import Layout
from evenfeed.sources.base import LayoutRequest, Source
from evenfeed.sources.files.cache import caches_in
from evenfeed.sources.partitioned import Partitioned
from evenfeed.util import checks
from evenfeed.util.arrays import Array, Ids, segment_of, starts_of

Root = str | os.PathLike[str]


class Episodes(Partitioned):
    """The `Partitioned` dataset that `episodes` returns. Each group is one episode.

    It has the attributes that LeRobot's training reads from a `LeRobotDataset`. None of them reads
    a frame.

    Attributes:
        num_frames: Those of the chosen episodes. It includes dropped frames, and `len` does not.
        num_episodes: How many episodes are chosen.
        episode_indices: The episode of each group.
        group_sizes: The samples in each group.
        fps: The dataset's frames a second.
        features: The dataset's features, as in its `info.json`.
        root: The dataset's folder.
        image_transforms: The function that `episodes` was given.
        meta: What LeRobot's `make_policy` takes. It has `features`, `stats`, `fps`, `names`,
            `shapes`, `robot_type`, the `camera_keys`, `video_keys`, `image_keys` and `depth_keys`,
            `has_language_columns`, the totals, the table `episodes`, and `tasks`, which needs
            pandas.

    Examples:
        >>> from evenfeed.lerobot import episodes
        >>> dataset = episodes("robot-dataset", episodes=[0, 2])
        >>> dataset.num_episodes
        2
    """

    def __init__(
        self,
        meta: Metadata,
        rows: Ids,
        selection: Selection,
        weights: Array | None = None,
        *,
        is_joined: bool = False,
        by_file: bool = True,
    ) -> None:
        """`rows` are among the episodes of `meta`, ascending, and `weights` has one for each."""
        lengths = meta.lengths[rows]
        sizes: Any = selection.sizes(lengths)
        if len(rows) and not sizes.any():
            raise ConfigError(
                f"No frame is left: the longest episode has {lengths.max()}. Drop fewer."
            )
        if weights is not None and not weights[sizes > 0].any():
            raise ConfigError("No episode with frames has a weight above 0. Give one a weight.")
        super().__init__(partial(_open, meta, rows, selection, is_joined), sizes)
        files = meta.picture_files()[rows]
        # Where no file has two episodes, as in v2.1, any order keeps to the files.
        if by_file and any(len(np.unique(numbers)) < len(rows) for numbers in files.T):
            self.group_files = files
        self._rows = rows
        self._selection = selection
        self._weights = weights
        self.meta = meta
        self.image_transforms = selection.image_transforms
        self.features = meta.features
        self.episode_indices: list[int] = meta.episode_indices[rows].tolist()
        self.num_episodes = len(rows)
        self.num_frames = int(lengths.sum())

    # A program may assign to these, as it can on a LeRobotDataset.

    @cached_property
    def fps(self) -> float:
        return self.meta.fps

    @cached_property
    def stats(self) -> Stats:
        """Each feature's statistics over the whole dataset, whichever episodes are open."""
        return self.meta.stats

    @cached_property
    def root(self) -> Path:
        return self.meta.root

    @cached_property
    def repo_id(self) -> str:
        return self.meta.repo_id

    @cached_property
    def revision(self) -> str | None:
        return self.meta.revision

    @cached_property
    def episodes(self) -> list[int] | None:
        """The chosen rows of `meta.episodes`, or None if all are chosen."""
        return None if self.num_episodes == self.meta.total_episodes else self._rows.tolist()

    @cached_property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        """The place of a frame among those of the chosen episodes, or None if all are chosen."""
        return None if self.episodes is None else _FramePlaces(self.meta.lengths, self._rows)

    def episodes_for(self, loader: Any) -> list[int]:
        """The rows of `meta.episodes` that this loader's rank opens. It reads no frame."""
        order = Handle(loader).plan().order.as_laid_out
        whole = order.whole if isinstance(order, BucketLaneOrder) else order
        if not isinstance(whole, LaneOrder) or whole.group_sizes is not self.group_sizes:
            raise ConfigError(
                "This loader does not read this dataset, or has it inside a Ranges or a Mix. Pass "
                "one that was given the dataset itself, or a Weighted of it."
            )
        assert isinstance(order, LaneOrder | BucketLaneOrder)
        return list(self._rows[order.groups].tolist())

    def files_for(self, loader: Any) -> list[Path]:
        """The files that this loader's rank needs besides `meta/`. They need not be there yet."""
        meta = self.meta
        rows = np.array(self.episodes_for(loader), np.int64)
        numbers = segment_of(meta.first_rows, rows)
        paths = set()
        for number, row in zip(numbers, rows - meta.first_rows[numbers], strict=True):
            folder = meta.folders[number]
            videos = [key for key in self._selection.keys if key in folder.videos]
            paths |= {folder.data_file(row), *(folder.video(row, key).path for key in videos)}
        return sorted(paths)

    def reader_of(self, dataset: Any, backend: Backend) -> Reader:
        if self.image_transforms is not None:
            colours = [key for key in self.meta.camera_keys if key not in self.meta.depth_keys]
            keys = [key for key in colours if key in self._selection.keys]
            dataset = TransformedFrames(dataset, keys, self.image_transforms, backend.adopt)
        return Reader(dataset, backend)

    def layout(self, request: LayoutRequest) -> Layout:
        if self._weights is None:
            return super().layout(request)
        weights = self._weights.repeat(self.group_sizes)
        draws = WeightedOrder(len(self), request.seed, True, weights, len(self), True)
        return super().weighted_layout(draws, request)

    def weighted_layout(self, draws: WeightedOrder, request: LayoutRequest) -> Layout:
        self._refuse_if_weighted("Weighted")
        return super().weighted_layout(draws, request)

    def select(self, starts: Ids, stops: Ids) -> Source:
        self._refuse_if_weighted("Ranges")
        return super().select(starts, stops)

    def _refuse_if_weighted(self, wrapper: str) -> None:
        if self._weights is not None:
            raise ConfigError(
                f"{wrapper} would ignore episode_weights. Leave those out, and put Weighted on "
                "the outside, with a weight for each sample."
            )


class _FramePlaces(Mapping[int, int]):
    """Works from the episodes' bounds, where a dict would take 100 bytes for each frame."""

    def __init__(self, lengths: Ids, rows: Ids) -> None:
        self._lengths = lengths[rows]
        self._firsts = starts_of(lengths)[rows]
        self._places = starts_of(self._lengths)

    def __len__(self) -> int:
        return int(self._lengths.sum())

    def __iter__(self) -> Iterator[int]:
        for first, length in zip(self._firsts.tolist(), self._lengths.tolist(), strict=True):
            yield from range(first, first + length)

    def __getitem__(self, frame: int) -> int:
        episode = np.searchsorted(self._firsts, frame, "right") - 1
        if episode < 0 or frame - self._firsts[episode] >= self._lengths[episode]:
            raise KeyError(frame)
        return int(self._places[episode] + frame - self._firsts[episode])


def episodes(
    root: Root | Sequence[Root],
    *,
    columns: Iterable[str] | None = None,
    episodes: Any = None,
    delta_timestamps: Mapping[str, Sequence[float]] | None = None,
    drop_n_first_frames: int = 0,
    drop_n_last_frames: int = 0,
    tolerance_s: float = 1e-4,
    return_uint8: bool = False,
    depth_output_unit: Literal["mm", "m"] = "mm",
    image_transforms: Callable[[Any], Any] | None = None,
    episode_weights: Any = None,
    by_file: bool = True,
    cache_dir: Root | None = None,
) -> Episodes:
    """A LeRobot v3.0, v2.1 or v2.0 folder as a `Partitioned`, whose samples are `LeRobotDataset`'s.

    Args:
        root: The folder that holds `meta/` and `data/`, or a list of them. With a list, samples
            have a `dataset_index`, and `episodes` and `episode_weights` have an entry for each
            folder, in a list or in a dict by root.
        columns: The features to read; by default all. Indices, timestamp and task always come.
            Videos that are left out need not exist.
        episodes: The episode indices to use; by default all. They are taken in ascending order.
        delta_timestamps: For each feature, the times to read around a frame, in seconds and in
            multiples of 1/fps. They are clamped to the episode, and `KEY_is_pad` says where.
        drop_n_first_frames: How many frames at each episode's start are not used as samples.
        drop_n_last_frames: The same for its end. Windows can still read the dropped frames.
        tolerance_s: How far a video frame, or a time of a window, may be from where it should be.
        return_uint8: Give colour video as uint8, and not as float32 in [0, 1]. As in LeRobot,
            embedded images stay float32.
        depth_output_unit: `"mm"` or `"m"`: the unit of depth cameras and of their statistics.
        image_transforms: A function of one colour camera's picture or window in a sample.
        episode_weights: Draw frames with replacement, with the odds of their episode's weight. It
            is a number for each chosen episode in the order that you list them, or a dict by
            episode index, in which the rest have 1. For one of several folders it may also be a
            single number.
        by_file: Keep a file's episodes together, so that a rank needs about its share of the files.
            Otherwise each rank has episodes of all files.
        cache_dir: Where the videos' indexes and each rank's temporary file go.
    """
    is_joined = not isinstance(root, str | os.PathLike)
    roots: list[Any] = list(root) if is_joined and isinstance(root, Iterable) else [root]
    if not roots or not all(isinstance(each, str | os.PathLike) for each in roots):
        raise ConfigError(f"root must be a folder or a list of folders, not {root!r:.100}.")
    unit = checks.one_of("depth_output_unit", depth_output_unit, list(pictures.MILLIMETRES))
    tolerance = checks.seconds("tolerance_s", tolerance_s)
    as_uint8 = checks.flag("return_uint8", return_uint8)
    by_file = checks.flag("by_file", by_file)
    meta = Metadata([Folder(_absolute(each)) for each in roots], unit)

    may_resize = checks.function("image_transforms", image_transforms) is not None
    keys = select_keys(meta, columns, unit, as_uint8=as_uint8, may_resize=may_resize)
    if set(keys) & set(meta.video_keys):
        require_pyav()
    selection = Selection(
        keys,
        windows={
            key: check_window(meta, keys, key, times, tolerance)
            for key, times in (delta_timestamps or {}).items()
        },
        drop_first=checks.integer("drop_n_first_frames", drop_n_first_frames, 0),
        drop_last=checks.integer("drop_n_last_frames", drop_n_last_frames, 0),
        tolerance=tolerance,
        as_uint8=as_uint8,
        depth_unit=unit,
        image_transforms=image_transforms,
        has_subtasks="subtask_index" in keys and all(each.subtasks for each in meta.folders),
        cache_dir=None if cache_dir is None else str(_absolute(cache_dir)),
    )

    chosen = for_each_root("episodes", episodes, roots) if is_joined else [episodes]
    asked = [episode_rows(*pair) for pair in zip(meta.folders, chosen, strict=True)]
    in_meta = [first + own for first, own in zip(meta.first_rows, asked, strict=True)]
    rows = np.unique(np.concatenate(in_meta))
    weights = None
    if episode_weights is not None:
        given = [episode_weights]
        if is_joined:
            given = for_each_root("episode_weights", episode_weights, roots)
        by_folder = [weights_by_row(*each) for each in zip(meta.folders, asked, given, strict=True)]
        weights = np.concatenate(by_folder)[rows]
    return Episodes(meta, rows, selection, weights, is_joined=is_joined, by_file=by_file)


def _absolute(path: Root) -> Path:
    return Path(path).expanduser().absolute()


def _open(
    meta: Metadata, rows: Ids, selection: Selection, is_joined: bool, groups: list[int]
) -> BatchDataset:
    index_cache, _ = caches_in(selection.cache_dir, 0)
    decoders = Decoders(index_cache)
    file = ScratchFile(selection.cache_dir)
    rows = rows[groups]
    numbers = segment_of(meta.first_rows, rows)
    parts = {}
    for number in np.unique(numbers).tolist():
        own_rows = rows[numbers == number] - meta.first_rows[number]
        parts[number] = Frames(meta.folders[number], own_rows, selection, decoders, file)
    return JoinedFrames(parts) if is_joined or not parts else parts[0]
