"""What a LeRobot folder's `meta/` says, the same for formats v3.0 and v2.1."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from evenfeed.errors import ConfigError, EvenfeedError
from evenfeed.fetch.collate import Array
from evenfeed.plan.hashing import Ids

Stats = dict[str, dict[str, Array]]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever is wrong with a file, the error names it."""
    if not path.is_file():
        raise ConfigError(f"{path} is missing. Download the dataset's files, or check its root.")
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
    start: float  # of the episode in the file, in seconds


class Metadata:
    def __init__(self, root: Path) -> None:
        self.root, path = root, root / "meta/info.json"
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
            self.videos = [key for key, f in self.features.items() if f["dtype"] == "video"]
            self._data_path: str = info["data_path"]
            self._video_path: str = info["video_path"] if self.videos else ""
            self._chunk_size = int(info["chunks_size"]) if self.version == "v2.1" else None
            total = int(info.get("total_episodes") or 0)

        self._table = self._episodes_v3() if self.version == "v3.0" else self._episodes_v2()
        self.episode_indices: Ids = self._table["episode_index"].astype(np.int64)
        self.lengths: Ids = self._table["length"].astype(np.int64)
        if len(self.lengths) < total:
            raise ConfigError(
                f"{path} counts {total} episodes, but {root / 'meta'} lists {len(self.lengths)}: "
                "a file of episodes is missing or cut short. Download it again."
            )
        self.tasks = self._texts("task")
        self.subtasks = self._texts("subtask") if (root / "meta/subtasks.parquet").exists() else {}

    def data_file(self, row: int) -> Path:
        """`row` counts the episodes as they are listed here."""
        return self._path(self._data_path, row, "data")

    def video(self, row: int, key: str) -> Video:
        starts = self._table.get(f"videos/{key}/from_timestamp")
        path = self._path(self._video_path, row, f"videos/{key}", video_key=key)
        return Video(path, 0.0 if starts is None else float(starts[row]))

    def stats(self) -> Stats:
        if self.version == "v2.1":
            return _pooled([line["stats"] for line in self._lines("episodes_stats", "stats")])
        with reading(path := self.root / "meta/stats.json"):
            saved = json.loads(path.read_text(encoding="utf-8-sig"))
            return {key: {n: np.array(v) for n, v in of.items()} for key, of in saved.items()}

    def _path(self, template: str, row: int, prefix: str, **fields: object) -> Path:
        if self._chunk_size is None:
            fields |= {
                n: int(self._table[f"{prefix}/{n}"][row]) for n in ("chunk_index", "file_index")
            }
        else:
            episode = int(self.episode_indices[row])
            fields |= {"episode_index": episode, "episode_chunk": episode // self._chunk_size}
        return self.root / template.format(**fields)

    def _episodes_v3(self) -> dict[str, Array]:
        names = ["episode_index", "length", "data/chunk_index", "data/file_index"]
        for key in self.videos:
            names += [f"videos/{key}/{n}" for n in ("chunk_index", "file_index", "from_timestamp")]
        folder, parts = self.root / "meta/episodes", []
        for path in sorted(folder.glob("*/[!.]*.parquet")) or [
            folder / "chunk-000/file-000.parquet"
        ]:
            with reading(path), pq.ParquetFile(path) as file:
                table = file.read(names, use_threads=False)
                parts.append({name: table[name].to_numpy() for name in names})
        return _by_episode({name: np.concatenate([p[name] for p in parts]) for name in names})

    def _episodes_v2(self) -> dict[str, Array]:
        names = ("episode_index", "length")
        lines = self._lines("episodes", *names)
        return _by_episode({name: np.array([line[name] for line in lines]) for name in names})

    def _texts(self, kind: str) -> dict[int, str]:
        index = f"{kind}_index"
        if self.version == "v2.1":
            return {line[index]: line[kind] for line in self._lines(f"{kind}s", index, kind)}
        with reading(path := self.root / f"meta/{kind}s.parquet"), pq.ParquetFile(path) as file:
            table = file.read(use_threads=False).to_pydict()
            # The text is the index of a pandas frame, which may or may not have a name.
            texts = table[kind if kind in table else "__index_level_0__"]
            return dict(zip(table[index], texts, strict=True))

    def _lines(self, name: str, *fields: str) -> list[dict[str, Any]]:
        with reading(path := self.root / f"meta/{name}.jsonl"):
            with path.open(encoding="utf-8-sig") as file:
                lines = [json.loads(line) for line in file if line.strip()]
            return [{field: line[field] for field in fields} for line in lines]


def _by_episode(table: dict[str, Array]) -> dict[str, Array]:
    order = np.argsort(table["episode_index"], kind="stable")
    return {name: column[order] for name, column in table.items()}


def _pooled(episodes: list[dict[str, dict[str, Any]]]) -> Stats:
    """The statistics of all frames, from those of each episode."""
    pooled = {}
    for key in dict.fromkeys(key for episode in episodes for key in episode):
        having = [episode[key] for episode in episodes if key in episode]
        of = {
            n: np.array([stats[n] for stats in having])
            for n in ("min", "max", "mean", "std", "count")
        }
        counts = of["count"].ravel()
        mean = np.average(of["mean"], axis=0, weights=counts)
        variance = np.average(of["std"] ** 2 + (of["mean"] - mean) ** 2, axis=0, weights=counts)
        pooled[key] = {
            "min": of["min"].min(axis=0),
            "max": of["max"].max(axis=0),
            "mean": mean,
            "std": np.sqrt(variance),
            "count": of["count"].sum(axis=0),
        }
    return pooled
