"""Copies some episodes' Parquet columns to where a rank and its workers can map them."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from evenfeed.errors import ConfigError
from evenfeed.lerobot.folder import INDEX_FEATURES, Folder, reading
from evenfeed.lerobot.scratch import ScratchColumns, ScratchFile
from evenfeed.util.arrays import Array, Ids, starts_of

_ROWS_PER_READ = 4096
_ROWS_PER_READ_WITH_IMAGES = 16
_BUFFER_BYTES = 1 << 20
# LeRobot passes values through Python numbers, so these are the only dtypes that it gives.
NUMBER_DTYPES = {
    "bool": np.bool_,
    **{f"{kind}{bits}": np.int64 for kind in ("int", "uint") for bits in ("", 8, 16, 32, 64)},
    **{f"float{bits}": np.float32 for bits in ("", 16, 32, 64)},
}


def load_columns(folder: Folder, rows: Ids, keys: list[str], file: ScratchFile) -> ScratchColumns:
    """Load the episodes at `rows`, end to end."""
    lengths = folder.lengths[rows]
    columns = ScratchColumns(file, int(lengths.sum()))
    shapes = {}
    for key in keys:
        feature = folder.features[key]
        if feature["dtype"] in NUMBER_DTYPES:
            shapes[key] = () if feature["shape"] == (1,) else feature["shape"]
            columns.add_numbers(key, shapes[key], NUMBER_DTYPES[feature["dtype"]])
        else:
            columns.add_objects(key)

    episodes = folder.episode_indices[rows].tolist()
    starts = starts_of(lengths).tolist()
    by_file: dict[Path, dict[int, range]] = defaultdict(dict)
    for row, episode, start, length in zip(rows, episodes, starts, lengths.tolist(), strict=True):
        by_file[folder.data_file(row)][episode] = range(start, start + length)

    for path, positions in by_file.items():
        with reading(path):
            for position, table in _read_slices(folder, path, positions, keys):
                for key in keys:
                    if key in shapes:
                        columns.write_numbers(key, position, _to_array(table, key, shapes[key]))
                    else:
                        values = _to_objects(table[key], folder.features[key]["dtype"])
                        columns.write_objects(key, position, values, len(table) // len(values))
    pa.default_memory_pool().release_unused()
    return columns


def _read_slices(
    folder: Folder, path: Path, positions: dict[int, range], keys: list[str]
) -> Iterator[tuple[int, Any]]:
    """Yield slices of the wanted episodes' rows, each with its position in the loaded columns."""
    found = dict.fromkeys(positions, 0)
    has_images = any(folder.features[key]["dtype"] == "image" for key in keys)
    rows_per_read = _ROWS_PER_READ_WITH_IMAGES if has_images else _ROWS_PER_READ
    # Without a buffer, pyarrow would read each column of a row group whole.
    with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        _require_columns(folder, path, file.schema_arrow.names, keys)
        groups = list(_row_groups(file, np.array(sorted(positions))))
        batches: Any = ()
        if groups:
            batches = file.iter_batches(rows_per_read, groups, keys, use_threads=False)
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


def _require_columns(folder: Folder, path: Path, stored: list[str], keys: list[str]) -> None:
    for key in keys:
        if key in INDEX_FEATURES and key not in stored:
            raise ConfigError(
                f"{path} has no column {key!r}, which every frame of a dataset with a "
                f"{folder.info_path} must have. Convert the dataset again."
            )
        if key not in stored:
            raise ConfigError(
                f"{folder.info_path} lists the feature {key!r}, but {path} has no such column. "
                "Remove it from info.json, or leave it out of columns."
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


def _to_objects(column: Any, dtype: str) -> list[Any]:
    """A value for each row, or a single one if the rows are all the same."""
    # A persistent annotation is repeated in every frame of its episode, and is slow to convert.
    if column[1:].equals(column[:-1]):
        column = column[:1]
    values: list[Any] = column.to_pylist()
    if dtype == "image":
        return [_image_content(value) for value in values]
    if dtype == "language":
        for annotation in itertools.chain.from_iterable(filter(None, values)):
            _restore_types(annotation)
    return values


def _image_content(value: Any) -> Any:
    """An image's bytes, or its path if it is not embedded."""
    if isinstance(value, dict):
        return value["bytes"] or value["path"]
    return value


def _restore_types(annotation: dict[str, Any]) -> None:
    """LeRobot's writers store an annotation with various types, and its reader gives these."""
    if annotation.get("timestamp") is not None:
        # A frame's timestamp is float32 too, and the two are compared.
        annotation["timestamp"] = float(np.float32(annotation["timestamp"]))
    if calls := annotation.get("tool_calls"):
        annotation["tool_calls"] = [json.loads(c) if isinstance(c, str) else c for c in calls]
