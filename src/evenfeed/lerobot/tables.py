"""Loads some episodes' Parquet columns into memory that workers share."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from evenfeed.errors import ConfigError
from evenfeed.fetch.collate import Array
from evenfeed.lerobot.metadata import Metadata, reading
from evenfeed.plan.hashing import Ids
from evenfeed.plan.runs import starts_of
from evenfeed.sources.shared_list import SharedList

_ROWS_AT_ONCE = 4096
# LeRobot passes values through Python numbers, so these are the only dtypes that it gives.
_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}


def load_columns(meta: Metadata, rows: Ids, keys: list[str]) -> dict[str, Any]:
    """The frames of the episodes at `rows`, end to end: arrays, and lists of text or images."""
    lengths = meta.lengths[rows]
    listed = [key for key in keys if meta.features[key]["dtype"] in ("image", "string")]
    columns: dict[str, Any] = {}
    for key in (key for key in keys if key not in listed):
        feature = meta.features[key]
        shape = () if feature["shape"] == (1,) else feature["shape"]
        columns[key] = np.empty((lengths.sum(), *shape), _DTYPES[np.dtype(feature["dtype"]).kind])

    episodes, starts = meta.episode_indices[rows].tolist(), starts_of(lengths).tolist()
    by_file: dict[Path, dict[int, range]] = defaultdict(dict)
    for row, episode, start, length in zip(rows, episodes, starts, lengths.tolist(), strict=True):
        by_file[meta.data_file(row)][episode] = range(start, start + length)

    pieces: dict[str, dict[int, SharedList[Any]]] = {key: {} for key in listed}
    for path, places in by_file.items():
        with reading(path):
            for place, run in _runs(path, places, keys):
                for key, column in columns.items():
                    column[place : place + len(run)] = _numbers(run, key, column.shape[1:])
                for key in listed:
                    pieces[key][place] = SharedList(map(_content, run[key].to_pylist()))
    for key, runs in pieces.items():
        columns[key] = SharedList(item for place in sorted(runs) for item in runs.pop(place))
    pa.default_memory_pool().release_unused()
    return columns


def _runs(path: Path, places: dict[int, range], keys: list[str]) -> Iterator[tuple[int, Any]]:
    """Runs of rows of the wanted episodes, each with the place where it belongs."""
    found = dict.fromkeys(places, 0)
    with pq.ParquetFile(path) as file:
        groups = list(_row_groups(file, np.array(sorted(places))))
        for batch in (
            file.iter_batches(_ROWS_AT_ONCE, groups, keys, use_threads=False) if groups else ()
        ):
            episodes = _numbers(batch, "episode_index", ())
            bounds = [0, *(np.flatnonzero(np.diff(episodes)) + 1).tolist(), len(episodes)]
            for start, stop in itertools.pairwise(bounds):
                if (episode := int(episodes[start])) in places:
                    before, found[episode] = found[episode], found[episode] + stop - start
                    if found[episode] <= len(places[episode]):
                        yield places[episode][before], batch.slice(start, stop - start)
    for episode, count in found.items():
        if count != len(places[episode]):
            raise ConfigError(
                f"{path} holds {count} frames of episode {episode}, but the metadata says "
                f"{len(places[episode])}. Download or convert the dataset again."
            )


def _row_groups(file: Any, episodes: Ids) -> Iterator[int]:
    """Those that may hold any of the episodes, going by the file's statistics."""
    paths = [file.schema.column(i).path for i in range(file.metadata.num_columns)]
    for group in range(file.num_row_groups):
        if "episode_index" not in paths:
            yield group
            continue
        known = file.metadata.row_group(group).column(paths.index("episode_index")).statistics
        if (
            known is None
            or not known.has_min_max
            or np.searchsorted(episodes, known.min) < np.searchsorted(episodes, known.max, "right")
        ):
            yield group


def _numbers(table: Any, key: str, shape: tuple[int, ...]) -> Array:
    """Vectors may be fixed or variable lists, nested, or an extension type over those."""
    rows, values = len(table), getattr(table[key], "storage", table[key])
    while hasattr(values.type, "value_type"):
        values = values.flatten()
    if values.null_count:
        raise ValueError(f"{key!r} has missing values; you can leave it out of columns")
    if len(values) != rows * math.prod(shape):
        raise ValueError(
            f"{key!r} has {len(values) / rows:g} numbers a frame, but info.json gives it the shape "
            f"{list(shape) or [1]}; you can leave it out of columns"
        )
    array: Array = values.to_numpy(zero_copy_only=False).reshape(rows, *shape)
    return array


def _content(value: Any) -> Any:
    """Text, or an image's bytes, or its path if it is not embedded."""
    return value["bytes"] or Path(value["path"]) if isinstance(value, dict) else value
