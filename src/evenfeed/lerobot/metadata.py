"""What is known of one or several folders without reading a frame, under LeRobot's names."""

import importlib
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from evenfeed.errors import ConfigError
from evenfeed.lerobot import pictures
from evenfeed.lerobot.folder import Feature, Folder, Stats, reading
from evenfeed.util.arrays import Array, Ids, starts_of


class Metadata:
    """Has the members of `LeRobotDatasetMetadata` that training reads.

    It describes whole folders, whichever episodes are chosen. Several folders lie end to end, and
    have the features that are in all of them.
    """

    storage_format = "lerobot"

    def __init__(self, folders: list[Folder], depth_unit: str) -> None:
        first = folders[0]
        self.folders = folders
        self._depth_unit = depth_unit
        self.root = first.root
        self.info = first.info
        self.robot_type: str | None = first.info.get("robot_type")
        # A folder does not record where on the Hub it came from.
        self.repo_id = first.root.name
        self.revision: str | None = None
        self.subfolder: str | None = None

        self.features: dict[str, Feature] = {
            key: feature
            for key, feature in first.features.items()
            if all(key in folder.features for folder in folders)
        }
        self.names = {key: feature.get("names") for key, feature in self.features.items()}
        self.shapes = {key: feature["shape"] for key, feature in self.features.items()}
        self.image_keys = self._keys_of("image")
        self.video_keys = self._keys_of("video")
        self.camera_keys = self._keys_of("image", "video")
        self.depth_keys = [key for key in self.features if pictures.is_depth(self.features[key])]
        self.has_language_columns = bool(self._keys_of("language"))

        # These two have an entry for each episode of each folder.
        self.lengths: Ids = np.concatenate([folder.lengths for folder in folders])
        self.episode_indices: Ids = np.concatenate([folder.episode_indices for folder in folders])
        # This is where each folder's episodes begin among those.
        self.first_rows = starts_of(np.array([len(folder.lengths) for folder in folders]))
        self.total_episodes = len(self.lengths)
        self.total_frames = int(self.lengths.sum())
        self.total_tasks = sum(len(folder.tasks) for folder in folders)

    @property
    def fps(self) -> float:
        rates = [folder.fps for folder in self.folders]
        if len(set(rates)) > 1:
            raise ConfigError(f"The datasets have no one fps, but {rates}. Ask each for its own.")
        return rates[0]

    @cached_property
    def stats(self) -> Stats:
        """Each feature's statistics over all frames. Those of depth are in the output unit."""
        by_folder = []
        for folder in self.folders:
            with reading(folder.stats_path):
                by_folder.append(self._stats_of(folder))
        if len(by_folder) == 1:
            return by_folder[0]
        pooled = {}
        for key in self.features:
            parts = [stats[key] for stats in by_folder if key in stats]
            if len(parts) == len(by_folder) and len({part["mean"].shape for part in parts}) == 1:
                # v2.0 has no counts. If one is missing, frames are the only common measure.
                if not all("count" in part for part in parts):
                    counts = [np.array([folder.lengths.sum()]) for folder in self.folders]
                    parts = [part | {"count": n} for part, n in zip(parts, counts, strict=True)]
                pooled[key] = _pool(parts)
        return pooled

    @cached_property
    def episodes(self) -> "EpisodeTable":
        tables = [folder.episode_table() for folder in self.folders]
        if len(tables) == 1:
            return EpisodeTable(tables[0])
        names = ["episode_index", "length"]
        if all("tasks" in table.column_names for table in tables):
            names.append("tasks")
        columns = {name: [v for table in tables for v in table[name].to_pylist()] for name in names}
        counts = [len(table) for table in tables]
        starts = starts_of(self.lengths)
        places = {
            "dataset_index": np.repeat(np.arange(len(tables)), counts),
            "dataset_from_index": starts,
            "dataset_to_index": starts + self.lengths,
        }
        return EpisodeTable(pa.table(columns | places))

    @cached_property
    def tasks(self) -> Any:
        """A pandas frame, as in LeRobot, whose index is the text. Only this needs pandas."""
        pandas = importlib.import_module("pandas")
        numbers = [number for folder in self.folders for number in folder.tasks]
        texts = [text for folder in self.folders for text in folder.tasks.values()]
        return pandas.DataFrame({"task_index": numbers}, pandas.Index(texts, name="task"))

    def picture_files(self) -> Ids:
        """A row of file numbers for each episode. A folder with fewer cameras repeats its own."""
        by_folder = [folder.picture_files() for folder in self.folders]
        columns = np.arange(max(map(len, by_folder)))
        parts = [
            first + np.stack(numbers, axis=1)[:, columns % len(numbers)]
            for first, numbers in zip(self.first_rows, by_folder, strict=True)
        ]
        return np.concatenate(parts).astype(np.int64)

    def _keys_of(self, *dtypes: str) -> list[str]:
        return [key for key, feature in self.features.items() if feature["dtype"] in dtypes]

    def _stats_of(self, folder: Folder) -> Stats:
        parts = folder.stats()
        if len(parts) == 1:
            stats = parts[0]
        else:
            keys = dict.fromkeys(key for part in parts for key in part)
            stats = {key: _pool([part[key] for part in parts if key in part]) for key in keys}
        for key in stats.keys() & folder.features.keys():
            factor = pictures.depth_factor(folder.features[key], self._depth_unit)
            if factor != 1:
                for name in stats[key].keys() - {"count"}:
                    stats[key][name] = stats[key][name] * factor
        return stats


class EpisodeTable:
    """`table["length"]` is a column and `table[3]` is a row, as in a Hugging Face dataset."""

    def __init__(self, table: Any) -> None:
        self._table = table
        self.column_names: list[str] = table.column_names

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, key: str | int) -> Any:
        if isinstance(key, str):
            return self._table[key].to_pylist()
        return self._table.slice(range(len(self))[key], 1).to_pylist()[0]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        yield from self._table.to_pylist()

    def to_pandas(self) -> Any:
        return self._table.to_pandas()


def _pool(parts: list[dict[str, Array]]) -> dict[str, Array]:
    """Combine one feature's statistics of some parts into those of all their frames."""
    minima, maxima, means, stds, counts = (
        np.array([part[name] for part in parts]) for name in ("min", "max", "mean", "std", "count")
    )
    mean = np.average(means, axis=0, weights=counts.ravel())
    variance = np.average(stds**2 + (means - mean) ** 2, axis=0, weights=counts.ravel())
    pooled = {
        "min": minima.min(axis=0),
        "max": maxima.max(axis=0),
        "mean": mean,
        "std": np.sqrt(variance),
        "count": counts.sum(axis=0),
    }
    # Quantiles cannot be combined exactly. LeRobot takes the outermost, which is a bound.
    for name in parts[0]:
        if re.fullmatch(r"q\d+", name) and all(name in part for part in parts):
            outermost = np.min if int(name[1:]) <= 50 else np.max
            pooled[name] = outermost([part[name] for part in parts], axis=0)
    return pooled
