"""Checks what a caller asks of `episodes` against the metadata."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from evenfeed.errors import ConfigError, warn
from evenfeed.lerobot import pictures
from evenfeed.lerobot.folder import INDEX_FEATURES, Feature, Folder
from evenfeed.lerobot.metadata import Metadata
from evenfeed.lerobot.tables import NUMBER_DTYPES
from evenfeed.util import checks
from evenfeed.util.arrays import Array, Ids

CAMERA_DTYPES = ("image", "video")
TEXT_DTYPES = ("string", "language")


@dataclass(frozen=True)
class Selection:
    """The features and the frames to read from each episode, and the form to give them in."""

    keys: list[str]
    windows: dict[str, Array]  # The times are in seconds.
    drop_first: int
    drop_last: int
    tolerance: float
    as_uint8: bool
    depth_unit: str
    image_transforms: Callable[[Any], Any] | None
    has_subtasks: bool
    cache_dir: str | None

    def sizes(self, lengths: Ids) -> Ids:
        return np.maximum(lengths - self.drop_first - self.drop_last, 0)


# Features


def select_keys(
    meta: Metadata,
    columns: Iterable[str] | None,
    depth_unit: str,
    *,
    as_uint8: bool,
    may_resize: bool,
) -> list[str]:
    """With `may_resize`, a colour camera may have another size in each folder."""
    if columns is None:
        columns = meta.features
        others = {key for folder in meta.folders for key in folder.features} - set(columns)
        if others:
            warn(
                f"{sorted(others)} are left out, because not all of the datasets have them. To "
                "choose the features yourself, pass columns."
            )
    elif isinstance(columns, str):
        columns = [columns]
    wanted = {*columns, *INDEX_FEATURES} - {"task"}
    for key in sorted(wanted, key=str):
        for folder in meta.folders:
            _require_feature(folder, key, "columns")
            _require_understood(folder, key, depth_unit)
        _require_alike(meta.folders, key, as_uint8, may_resize)
    return [key for key in meta.features if key in wanted]


def _require_feature(folder: Folder, key: str, argument: str) -> None:
    if key not in folder.features:
        close = difflib.get_close_matches(str(key), folder.features, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(folder.features)}."
        raise ConfigError(f"{argument} names {key!r}, which {folder.root} does not have. {hint}")


def _require_understood(folder: Folder, key: str, depth_unit: str) -> None:
    def refusal(problem: str) -> ConfigError:
        return ConfigError(
            f"In {folder.info_path}, {key!r} {problem}. Correct that, or leave it out of columns."
        )

    feature = folder.features[key]
    dtype = feature["dtype"]
    if dtype not in (*NUMBER_DTYPES, *CAMERA_DTYPES, *TEXT_DTYPES):
        raise refusal(f"has the unknown dtype {dtype!r}")
    if dtype not in CAMERA_DTYPES or not pictures.is_depth(feature):
        return
    unit = pictures.stored_unit(feature)
    if unit not in (None, *pictures.MILLIMETRES):
        raise refusal(f"has the unknown depth_unit {unit!r}")
    if dtype == "video":
        info = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
        pixels = str(info.get("video.pix_fmt") or pictures.DEPTH_FORMAT)
        if not pixels.endswith(("12le", "12be")):
            raise refusal(f"is a depth map of {pixels} pixels, and not of LeRobot's 12-bit codes")
        try:
            pictures.depth_of_codes(feature, depth_unit)
        except (TypeError, ValueError) as error:
            raise refusal(f"has settings for depth that cannot be used ({error})") from error
    elif unit is None:
        warn(
            f"{folder.info_path} gives {key!r} no depth_unit, so its values come as they are "
            'stored. Add "depth_unit": "mm" or "m" to its info.'
        )


def _require_alike(folders: list[Folder], key: str, as_uint8: bool, may_resize: bool) -> None:
    first = _describe(folders[0].features[key], as_uint8, may_resize)
    for folder in folders[1:]:
        other = _describe(folder.features[key], as_uint8, may_resize)
        if other != first:
            raise ConfigError(
                f"{key!r} is {first} in {folders[0].root}, but {other} in {folder.root}. Leave it "
                "out of columns. Colour cameras can be given one size by image_transforms."
            )


def _describe(feature: Feature, as_uint8: bool, may_resize: bool) -> str:
    """What must be equal for the samples of two folders to make one batch."""
    dtype = feature["dtype"]
    shape = list(feature["shape"])
    if dtype in NUMBER_DTYPES:
        return f"{np.dtype(NUMBER_DTYPES[dtype])} of shape {shape}"
    if dtype in TEXT_DTYPES:
        return str(dtype)
    # Older datasets list the channels first.
    if len(shape) == 3 and shape[0] <= 4 < shape[2]:
        shape = [*shape[1:], shape[0]]
    if pictures.is_depth(feature):
        return f"depth of shape {shape}"
    colour = "colour in uint8" if as_uint8 and dtype == "video" else "colour in float32"
    return colour if may_resize else f"{colour} of shape {shape}"


def check_window(
    meta: Metadata, keys: list[str], key: str, times: Sequence[float], tolerance: float
) -> Array:
    for folder in meta.folders:
        _require_feature(folder, key, "delta_timestamps")
    if key not in keys:
        raise ConfigError(f"delta_timestamps names {key!r}. Add it to columns, or remove it.")
    if meta.features[key]["dtype"] in TEXT_DTYPES:
        raise ConfigError(f"{key!r} is text, which has no window. Remove it from delta_timestamps.")
    seconds = np.array(np.asarray(times))
    if seconds.ndim != 1 or not seconds.size or seconds.dtype.kind not in "iuf":
        raise ConfigError(f"delta_timestamps[{key!r}] must list seconds, not {times!r}.")
    for fps in (folder.fps for folder in meta.folders):
        between = seconds[~(abs(seconds - np.round(seconds * fps) / fps) <= tolerance)]
        if between.size:
            raise ConfigError(
                f"delta_timestamps[{key!r}] has {between.tolist()}, which lie between frames. At "
                f"{fps} frames a second, use multiples of 1/{fps}."
            )
    return seconds


# Episodes


def for_each_root(name: str, value: Any, roots: list[Any]) -> list[Any]:
    """An argument for several folders is a list in their order, or a dict by their roots."""
    if value is None:
        return [None] * len(roots)
    if isinstance(value, Mapping):
        by_root = {str(root): each for root, each in value.items()}
        if unknown := by_root.keys() - set(map(str, roots)):
            raise ConfigError(f"{name} names {min(unknown)!r}, which is not one of the roots.")
        return [by_root.get(str(root)) for root in roots]
    value = value.tolist() if hasattr(value, "tolist") else value
    entries = list(value) if isinstance(value, Iterable) else []
    has_bare_index = name == "episodes" and any(isinstance(each, int) for each in entries)
    if len(entries) != len(roots) or has_bare_index:
        raise ConfigError(
            f"With {len(roots)} roots, {name} must be a list with an entry for each, or a dict by "
            f"root, not {value!r:.100}."
        )
    return entries


def episode_rows(folder: Folder, episodes: Any, name: str = "episodes") -> Ids:
    """The rows of these episodes, in the caller's order."""
    if episodes is None:
        return np.arange(len(folder.lengths))
    asked = checks.counts(name, episodes)
    unknown = np.setdiff1d(asked, folder.episode_indices)
    if unknown.size:
        raise ConfigError(
            f"{folder.root} has no episode {unknown[0]}. Choose among its {len(folder.lengths)}."
        )
    return np.searchsorted(folder.episode_indices, asked)


def weights_by_row(folder: Folder, rows: Ids, weights: Any) -> Array:
    """A weight for each of the folder's episodes. `rows` are those that were chosen."""
    by_row = np.ones(len(folder.lengths))
    if weights is None:
        return by_row
    if isinstance(weights, Mapping):
        rows = episode_rows(folder, list(weights), "the keys of episode_weights")
        weights = list(weights.values())
    elif not isinstance(weights, Iterable):
        weights = [weights] * len(rows)
    values = checks.costs("episode_weights", weights)
    if len(values) != len(rows):
        raise ConfigError(
            f"There are {len(values)} episode_weights for {len(rows)} episodes of {folder.root}. "
            "Give one for each chosen episode, or a dict by episode index."
        )
    by_row[rows] = values
    return by_row
