"""Reads a LeRobot folder's `meta/`, and hides the differences between v3.0 and v2.1."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from evenfeed.arrays import Array, Ids
from evenfeed.errors import ConfigError, EvenfeedError

Stats = dict[str, dict[str, Array]]


def require_file(path: Path) -> None:
    if not path.is_file():
        raise ConfigError(f"{path} is missing. Download the dataset's files, or check its root.")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any error in reading the file into a `ConfigError` that names the file."""
    require_file(path)
    try:
        yield
    except EvenfeedError:
        raise
    except (OSError, ValueError, LookupError, TypeError, OverflowError, pa.ArrowException) as error:
        raise ConfigError(
            f"{path} is cut short, damaged or not as LeRobot writes it ({type(error).__name__}: "
            f"{error}). Download or convert it again."
        ) from error


class Video(NamedTuple):
    path: Path
    start: float  # The episode starts this many seconds into the file.


class Metadata:
    """A dataset's features, tasks and episodes. A `row` is a position in the sorted episodes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        path = root / "meta/info.json"
        with reading(path):
            info = json.loads(path.read_text(encoding="utf-8-sig"))
            self.version = info["codebase_version"]
            if self.version not in ("v3.0", "v2.1"):
                raise ConfigError(
                    f"{path} has codebase_version {self.version!r}, and only v3.0 and v2.1 can be "
                    "read. Convert the dataset with lerobot."
                )
            self.fps: float = info["fps"]
            if not float(self.fps) == self.fps > 0:
                raise ValueError(f"fps is {self.fps!r}")
            self.features: dict[str, dict[str, Any]] = {
                key: {**feature, "shape": tuple(map(int, feature["shape"]))}
                for key, feature in dict(info["features"]).items()
            }
            self.videos = [key for key in self.features if self.features[key]["dtype"] == "video"]
            self._data_path: str = info["data_path"]
            self._video_path: str = info["video_path"] if self.videos else ""
            self._chunk_size = int(info["chunks_size"]) if self.version == "v2.1" else None
            total = int(info.get("total_episodes") or 0)

        if self.version == "v3.0":
            self._table = self._read_episodes_v3()
        else:
            self._table = self._read_episodes_v2()
        self.episode_indices: Ids = self._table["episode_index"].astype(np.int64)
        self.lengths: Ids = self._table["length"].astype(np.int64)
        if len(self.lengths) < total:
            raise ConfigError(
                f"{path} counts {total} episodes, but {root / 'meta'} lists {len(self.lengths)}: "
                "a file of episodes is missing or cut short. Download it again."
            )
        self.tasks = self._read_texts("task")
        has_subtasks = (root / "meta/subtasks.parquet").exists()
        self.subtasks = self._read_texts("subtask") if has_subtasks else {}

    def data_file(self, row: int) -> Path:
        return self._path(self._data_path, row, "data")

    def video(self, row: int, key: str) -> Video:
        starts = self._table.get(f"videos/{key}/from_timestamp")
        path = self._path(self._video_path, row, f"videos/{key}", video_key=key)
        return Video(path, 0.0 if starts is None else float(starts[row]))

    def stats(self) -> Stats:
        if self.version == "v2.1":
            return _pool_stats(
                [line["stats"] for line in self._read_jsonl("episodes_stats", "stats")]
            )
        path = self.root / "meta/stats.json"
        with reading(path):
            saved = json.loads(path.read_text(encoding="utf-8-sig"))
            return {
                key: {name: np.array(value) for name, value in stats.items()}
                for key, stats in saved.items()
            }

    def _path(self, template: str, row: int, prefix: str, **fields: object) -> Path:
        if self._chunk_size is None:
            for name in ("chunk_index", "file_index"):
                fields[name] = int(self._table[f"{prefix}/{name}"][row])
        else:
            episode = int(self.episode_indices[row])
            fields |= {"episode_index": episode, "episode_chunk": episode // self._chunk_size}
        return self.root / template.format(**fields)

    def _read_episodes_v3(self) -> dict[str, Array]:
        names = ["episode_index", "length", "data/chunk_index", "data/file_index"]
        for key in self.videos:
            for name in ("chunk_index", "file_index", "from_timestamp"):
                names.append(f"videos/{key}/{name}")
        folder = self.root / "meta/episodes"
        paths = sorted(folder.glob("*/[!.]*.parquet")) or [folder / "chunk-000/file-000.parquet"]
        parts: dict[str, list[Array]] = {name: [] for name in names}
        for path in paths:
            with reading(path), pq.ParquetFile(path) as file:
                table = file.read(names, use_threads=False)
                for name in names:
                    parts[name].append(table[name].to_numpy())
        return _sort_by_episode({name: np.concatenate(parts[name]) for name in names})

    def _read_episodes_v2(self) -> dict[str, Array]:
        names = ("episode_index", "length")
        lines = self._read_jsonl("episodes", *names)
        return _sort_by_episode({name: np.array([line[name] for line in lines]) for name in names})

    def _read_texts(self, kind: str) -> dict[int, str]:
        index = f"{kind}_index"
        if self.version == "v2.1":
            return {line[index]: line[kind] for line in self._read_jsonl(f"{kind}s", index, kind)}
        path = self.root / f"meta/{kind}s.parquet"
        with reading(path), pq.ParquetFile(path) as file:
            table = file.read(use_threads=False).to_pydict()
            # The text is the index of a pandas frame, which may or may not have a name.
            texts = table[kind if kind in table else "__index_level_0__"]
            return dict(zip(table[index], texts, strict=True))

    def _read_jsonl(self, name: str, *fields: str) -> list[dict[str, Any]]:
        path = self.root / f"meta/{name}.jsonl"
        with reading(path), path.open(encoding="utf-8-sig") as file:
            lines = [json.loads(line) for line in file if line.strip()]
            return [{field: line[field] for field in fields} for line in lines]


def _sort_by_episode(table: dict[str, Array]) -> dict[str, Array]:
    order = np.argsort(table["episode_index"], kind="stable")
    return {name: column[order] for name, column in table.items()}


def _pool_stats(episodes: list[dict[str, dict[str, Any]]]) -> Stats:
    """Combine the statistics of each episode into those of all frames."""
    pooled = {}
    for key in dict.fromkeys(key for episode in episodes for key in episode):
        per_episode = [episode[key] for episode in episodes if key in episode]
        minima, maxima, means, stds, counts = (
            np.array([stats[name] for stats in per_episode])
            for name in ("min", "max", "mean", "std", "count")
        )
        mean = np.average(means, axis=0, weights=counts.ravel())
        variance = np.average(stds**2 + (means - mean) ** 2, axis=0, weights=counts.ravel())
        pooled[key] = {
            "min": minima.min(axis=0),
            "max": maxima.max(axis=0),
            "mean": mean,
            "std": np.sqrt(variance),
            "count": counts.sum(axis=0),
        }
    return pooled
