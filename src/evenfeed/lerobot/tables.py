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

from evenfeed.arrays import Array, Ids, starts_of
from evenfeed.errors import ConfigError
from evenfeed.lerobot.metadata import Metadata, reading
from evenfeed.sources.shared_list import SharedList

_ROWS_PER_READ = 4096
# LeRobot passes values through Python numbers, so these are the only dtypes that it gives.
_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}


def load_columns(meta: Metadata, rows: Ids, keys: list[str]) -> dict[str, Any]:
    """Load the episodes at `rows`, end to end. Numbers go in arrays, text and images in lists."""
    lengths = meta.lengths[rows]
    list_keys = [key for key in keys if meta.features[key]["dtype"] in ("image", "string")]
    columns: dict[str, Any] = {}
    for key in (key for key in keys if key not in list_keys):
        feature = meta.features[key]
        shape = () if feature["shape"] == (1,) else feature["shape"]
        columns[key] = np.empty((lengths.sum(), *shape), _DTYPES[np.dtype(feature["dtype"]).kind])

    episodes = meta.episode_indices[rows].tolist()
    starts = starts_of(lengths).tolist()
    by_file: dict[Path, dict[int, range]] = defaultdict(dict)
    for row, episode, start, length in zip(rows, episodes, starts, lengths.tolist(), strict=True):
        by_file[meta.data_file(row)][episode] = range(start, start + length)

    pieces: dict[str, dict[int, SharedList[Any]]] = {key: {} for key in list_keys}
    for path, positions in by_file.items():
        with reading(path):
            for position, table in _read_slices(path, positions, keys):
                for key, column in columns.items():
                    values = _to_array(table, key, column.shape[1:])
                    column[position : position + len(table)] = values
                for key in list_keys:
                    pieces[key][position] = SharedList(map(_content, table[key].to_pylist()))
    for key, parts in pieces.items():
        columns[key] = SharedList(item for start in sorted(parts) for item in parts.pop(start))
    pa.default_memory_pool().release_unused()
    return columns


def _read_slices(
    path: Path, positions: dict[int, range], keys: list[str]
) -> Iterator[tuple[int, Any]]:
    """Yield slices of the wanted episodes' rows, each with its position in the loaded columns."""
    found = dict.fromkeys(positions, 0)
    with pq.ParquetFile(path) as file:
        groups = list(_row_groups(file, np.array(sorted(positions))))
        batches: Any = ()
        if groups:
            batches = file.iter_batches(_ROWS_PER_READ, groups, keys, use_threads=False)
        for batch in batches:
            episodes = _to_array(batch, "episode_index", ())
            bounds = [0, *(np.flatnonzero(np.diff(episodes)) + 1).tolist(), len(episodes)]
            for start, stop in itertools.pairwise(bounds):
                episode = int(episodes[start])
                if episode not in positions:
                    continue
                offset = found[episode]
                found[episode] += stop - start
                if found[episode] <= len(positions[episode]):
                    yield positions[episode][offset], batch.slice(start, stop - start)
    for episode, count in found.items():
        if count != len(positions[episode]):
            raise ConfigError(
                f"{path} holds {count} frames of episode {episode}, but the metadata says "
                f"{len(positions[episode])}. Download or convert the dataset again."
            )


def _row_groups(file: Any, episodes: Ids) -> Iterator[int]:
    """Yield the row groups that may hold any of the episodes, judged by the file's statistics."""
    paths = [file.schema.column(index).path for index in range(file.metadata.num_columns)]
    for group in range(file.num_row_groups):
        stats = None
        if "episode_index" in paths:
            stats = file.metadata.row_group(group).column(paths.index("episode_index")).statistics
        if stats is None or not stats.has_min_max:
            yield group
            continue
        if np.searchsorted(episodes, stats.min) < np.searchsorted(episodes, stats.max, "right"):
            yield group


def _to_array(table: Any, key: str, shape: tuple[int, ...]) -> Array:
    """Vectors may be fixed or variable lists, nested, or an extension type over those."""
    rows = len(table)
    values = getattr(table[key], "storage", table[key])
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
    """Return a text, or an image's bytes, or the image's path if it is not embedded."""
    if isinstance(value, dict):
        return value["bytes"] or Path(value["path"])
    return value
