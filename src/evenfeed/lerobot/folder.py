"""Reads a LeRobot folder's `meta/`, and hides the differences between v3.0, v2.1 and v2.0."""

import contextlib
import json
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from evenfeed.errors import ConfigError, EvenfeedError
from evenfeed.util.arrays import Array, Ids, starts_of

Feature = dict[str, Any]
Stats = dict[str, dict[str, Array]]

# Every frame has these, whether or not info.json lists them.
INDEX_FEATURES = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}
_VERSIONS = ("v3.0", "v2.1", "v2.0")
_V2_FIELDS = {"episode_index", "episode_chunk"}
_V3_FIELDS = {"chunk_index", "file_index"}
_LONGEST_FORMAT = len("0>6d")
_V3_PATHS = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


def require_file(path: Path) -> None:
    if not path.is_file():
        raise ConfigError(f"{path} is missing. Download the dataset's files, or check its root.")


def inside(root: Path, named: str) -> Path:
    """The file that a dataset's own metadata names, which must not lead to the user's others.

    A link in the folder may lead anywhere, as those of Hugging Face's cache do.
    """
    path = root / named
    is_below = path.is_relative_to(root) and ".." not in path.relative_to(root).parts
    # An absolute path may spell the same folder in another way than `root` does.
    if not (is_below or path.parent.resolve().is_relative_to(root.resolve())):
        raise ConfigError(
            f"The dataset in {root} names the file {named}, which is not a path below its folder. "
            "Move the file into it, and name it from there."
        )
    return path


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any error in reading the file into a `ConfigError` that names the file."""
    require_file(path)
    try:
        yield
    except EvenfeedError:
        raise
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        pa.ArrowException,
    ) as error:
        raise ConfigError(
            f"{path} is cut short, damaged or not as LeRobot writes it ({type(error).__name__}: "
            f"{error}). Download or convert it again."
        ) from error


class Video(NamedTuple):
    path: Path
    start: float  # The episode starts this many seconds into the file.


class Folder:
    """A dataset's features, tasks and episodes. A `row` is a position in the sorted episodes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.info_path = root / "meta/info.json"
        with reading(self.info_path):
            self.info: dict[str, Any] = json.loads(self.info_path.read_text(encoding="utf-8-sig"))
            self.version = self.info["codebase_version"]
            self._check_format()
            self.fps: float = self.info["fps"]
            if not float(self.fps) == self.fps > 0:
                raise ValueError(f"fps is {self.fps!r}")
            self.features = _read_features(self.info)
            self.videos = [key for key in self.features if self.features[key]["dtype"] == "video"]
            self._templates = {"data_path": self._read_template("data_path")}
            if self.videos:
                self._templates["video_path"] = self._read_template("video_path")
            self._chunk_size = int(self.info.get("chunks_size") or 1000)
            total = int(self.info.get("total_episodes") or 0)

        if self.version == "v3.0":
            self._table = self._read_locations_v3()
        else:
            self._table = self._read_locations_v2()
        self.episode_indices: Ids = self._table["episode_index"].astype(np.int64)
        self.lengths: Ids = self._table["length"].astype(np.int64)
        if len(self.lengths) < total:
            raise ConfigError(
                f"{self.info_path} counts {total} episodes, but {root / 'meta'} lists "
                f"{len(self.lengths)}: a file of episodes is missing or cut short. Download it "
                "again."
            )
        repeated = self.episode_indices[1:][np.diff(self.episode_indices) == 0]
        if repeated.size:
            raise ConfigError(
                f"{root / 'meta'} lists episode {repeated[0]} twice. Remove the stale entry, or "
                "download the dataset again."
            )
        self.tasks = self._read_texts("task")
        has_subtasks = (root / "meta/subtasks.parquet").exists()
        self.subtasks = self._read_texts("subtask") if has_subtasks else {}

    # Where an episode's files are

    def data_file(self, row: int) -> Path:
        return self._locate("data_path", row, "data")[0]

    def video(self, row: int, key: str) -> Video:
        path, is_of_one_episode = self._locate("video_path", row, f"videos/{key}", video_key=key)
        starts = self._table.get(f"videos/{key}/from_timestamp")
        start = 0.0 if starts is None else float(starts[row])
        if is_of_one_episode and start:
            raise ConfigError(
                f"{self.info_path} has a video_path with one file for each episode, but "
                f"meta/episodes says that episode {self.episode_indices[row]} starts {start} s "
                "into its file. Correct video_path, or convert the dataset again."
            )
        return Video(path, start)

    def picture_files(self) -> list[Ids]:
        """For each kind of file that holds pictures, the number of each episode's file.

        Beside videos, the tables are so small that it is not worth keeping to their files too.
        """
        prefixes = [f"videos/{key}" for key in sorted(self.videos)]
        if not prefixes or any(each["dtype"] == "image" for each in self.features.values()):
            prefixes.append("data")
        numbers = []
        for prefix in prefixes:
            names = [f"{prefix}/chunk_index", f"{prefix}/file_index"]
            if not all(name in self._table for name in names):
                names = ["episode_index"]
            places = np.stack([self._table[name] for name in names], axis=1)
            numbers.append(np.unique(places, axis=0, return_inverse=True)[1].ravel())
        return numbers

    def _locate(self, name: str, row: int, prefix: str, **fields: object) -> tuple[Path, bool]:
        """A file, and whether its name says that it holds only this episode."""
        template = self._templates[name]
        episode = int(self.episode_indices[row])
        fields |= {"episode_index": episode, "episode_chunk": episode // self._chunk_size}
        has_v3_fields = all(f"{prefix}/{field}" in self._table for field in _V3_FIELDS)
        if has_v3_fields:
            fields |= {field: int(self._table[f"{prefix}/{field}"][row]) for field in _V3_FIELDS}
        path = inside(self.root, template.format(**fields))
        if self.version != "v3.0" or not _fields_of(template) & _V2_FIELDS:
            return path, False

        # Some converters leave v2's template behind. meta/episodes describes v3.0's files.
        if has_v3_fields:
            usual = inside(self.root, _V3_PATHS[name].format(**fields))
            if usual.is_file():
                return usual, False
        if not path.is_file():
            raise ConfigError(
                f"{self.info_path} says v3.0, but its {name} is of v2 and leads to {path}, which "
                f"is missing. Download the dataset's files, or correct {name}: v3.0 has "
                f"{_V3_PATHS[name]!r}."
            )
        return path, "episode_index" in _fields_of(template)

    # What only some callers need

    @property
    def stats_path(self) -> Path:
        name = "episodes_stats.jsonl" if self.version == "v2.1" else "stats.json"
        return self.root / "meta" / name

    def stats(self) -> list[Stats]:
        """The statistics of the whole, or in v2.1 those of each episode."""
        with reading(self.stats_path):
            if self.version != "v2.1":
                return [_as_arrays(json.loads(self.stats_path.read_text(encoding="utf-8-sig")))]
            lines = self._read_jsonl("episodes_stats", "stats")
            if len(lines) < len(self.lengths):
                raise ValueError(f"it has {len(lines)} of {len(self.lengths)} episodes")
            return [_as_arrays(line["stats"]) for line in lines]

    def episode_table(self) -> Any:
        """An Arrow table of all that is known about the episodes, apart from their statistics."""
        if self.version == "v3.0":
            tables = []
            for path in self._episode_files():
                with reading(path), pq.ParquetFile(path) as file:
                    names = [n for n in file.schema_arrow.names if not n.startswith("stats/")]
                    tables.append(file.read(names, use_threads=False))
            table = pa.concat_tables(tables, promote_options="permissive")
        else:
            table = pa.Table.from_pylist(self._read_jsonl("episodes"))
        table = table.sort_by("episode_index")
        if "dataset_from_index" not in table.column_names:
            starts = starts_of(self.lengths)
            table = table.append_column("dataset_from_index", pa.array(starts))
            table = table.append_column("dataset_to_index", pa.array(starts + self.lengths))
        return table

    # Reading

    def _check_format(self) -> None:
        if self.version not in _VERSIONS:
            raise ConfigError(
                f"{self.info_path} has codebase_version {self.version!r}, and only "
                f"{', '.join(_VERSIONS)} can be read. Convert the dataset with lerobot."
            )
        storage = self.info.get("storage_format") or "lerobot"
        if storage != "lerobot":
            raise ConfigError(
                f"{self.info_path} has storage_format {storage!r}, and only LeRobot's Parquet and "
                "video files can be read. Convert the dataset, or put LeRobotDataset behind "
                "evenfeed.Partitioned."
            )

    def _read_template(self, name: str) -> str:
        known = _V2_FIELDS | ({"video_key"} if name == "video_path" else set())
        if self.version == "v3.0":
            known |= _V3_FIELDS
            template = self.info.get(name, _V3_PATHS[name])
        else:
            template = self.info[name]
        if not isinstance(template, str) or not _fields_of(template) <= known:
            raise ConfigError(
                f"{self.info_path} has the {name} {template!r}. In {self.version} it must be a "
                f"path with no fields but {', '.join(sorted(known))}. Correct it or "
                "codebase_version."
            )
        # A field that is padded to any width could fill the memory.
        formats = [spec for _, _, spec, _ in string.Formatter().parse(template) if spec]
        if any(len(spec) > _LONGEST_FORMAT for spec in formats):
            raise ValueError(f"{name} has a field whose format is not like 06d")
        # This raises for a wrong format of a field, while info.json can still be named.
        template.format(**dict.fromkeys(known, 0) | {"video_key": ""})
        return template

    def _episode_files(self) -> list[Path]:
        folder = self.root / "meta/episodes"
        paths = sorted(folder.glob("*/[!.]*.parquet"))
        if not paths and (self.root / "meta/episodes.jsonl").exists():
            raise ConfigError(
                f"{self.info_path} says v3.0, but the folder has v2's meta/episodes.jsonl and no "
                "meta/episodes/. Correct codebase_version, or convert the dataset with lerobot."
            )
        return paths or [folder / "chunk-000/file-000.parquet"]

    def _read_locations_v3(self) -> dict[str, Array]:
        places = {"data_path": ["data/chunk_index", "data/file_index"], "video_path": []}
        for key in self.videos:
            for name in ("chunk_index", "file_index", "from_timestamp"):
                places["video_path"].append(f"videos/{key}/{name}")
        parts: dict[str, list[Array]] = {}
        for path in self._episode_files():
            with reading(path), pq.ParquetFile(path) as file:
                if not parts:
                    parts = {name: [] for name in self._location_names(places, file)}
                table = file.read(list(parts), use_threads=False)
                for name, arrays in parts.items():
                    if table[name].null_count:
                        raise ValueError(f"{name!r} has missing values")
                    arrays.append(table[name].to_numpy())
        return _sort_by_episode({name: np.concatenate(parts[name]) for name in parts})

    def _location_names(self, places: dict[str, list[str]], file: Any) -> list[str]:
        names = ["episode_index", "length"]
        stored = set(file.schema_arrow.names)
        for name, template in self._templates.items():
            # A template of v2 needs none of the columns that say which file an episode is in.
            are_optional = not _fields_of(template) & _V3_FIELDS
            names += [each for each in places[name] if each in stored or not are_optional]
        return names

    def _read_locations_v2(self) -> dict[str, Array]:
        names = ("episode_index", "length")
        lines = self._read_jsonl("episodes", *names)
        with reading(self.root / "meta/episodes.jsonl"):
            table = {name: np.array([line[name] for line in lines], np.int64) for name in names}
        return _sort_by_episode(table)

    def _read_texts(self, kind: str) -> dict[int, str]:
        index = f"{kind}_index"
        if self.version == "v3.0":
            path = self.root / f"meta/{kind}s.parquet"
            with reading(path), pq.ParquetFile(path) as file:
                table = file.read(use_threads=False).to_pydict()
                # The text is the index of a pandas frame, which may or may not have a name.
                texts = table[kind if kind in table else "__index_level_0__"]
                pairs = list(zip(table[index], texts, strict=True))
        else:
            lines = self._read_jsonl(f"{kind}s", index, kind)
            pairs = [(line[index], line[kind]) for line in lines]
        return {number: text for number, text in pairs if text is not None}

    def _read_jsonl(self, name: str, *fields: str) -> list[dict[str, Any]]:
        """Each line's `fields`, which it must have, or else all of its fields."""
        path = self.root / f"meta/{name}.jsonl"
        with reading(path), path.open(encoding="utf-8-sig") as file:
            lines = [json.loads(line) for line in file if line.strip()]
            return [{field: line[field] for field in fields or line} for line in lines]


def _read_features(info: dict[str, Any]) -> dict[str, Feature]:
    features = {
        key: {**feature, "shape": tuple(map(int, feature["shape"]))}
        for key, feature in dict(info["features"]).items()
    }
    for key, dtype in INDEX_FEATURES.items():
        features.setdefault(key, {"dtype": dtype, "shape": (1,), "names": None})
    return features


def _fields_of(template: str) -> set[str]:
    return {field for _, field, _, _ in string.Formatter().parse(template) if field is not None}


def _as_arrays(saved: dict[str, dict[str, Any]]) -> Stats:
    return {
        key: {name: np.atleast_1d(value) for name, value in stats.items()}
        for key, stats in saved.items()
    }


def _sort_by_episode(table: dict[str, Array]) -> dict[str, Array]:
    order = np.argsort(table["episode_index"], kind="stable")
    return {name: column[order] for name, column in table.items()}
