"""Against datasets that the real lerobot package wrote, and the samples that it read from them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from evenfeed import ConfigError, Loader, Partitioned, SampleError
from evenfeed.lerobot import episodes
from evenfeed.torch import DataLoader
from tests.lerobot.support import FIXTURES, assert_equal, everything, recorded
from tests.lerobot.write_fixture import LENGTHS, WINDOWS
from tests.support import flat


def data_file(root):
    return sorted(root.glob("data/*/*.parquet"))[-1]


@pytest.mark.parametrize("name", ["plain", "windows"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "worker_type": "thread"},
        {"transform": lambda sample, _: sample | {"index": sample["index"].clone()}},
    ],
)
def test_samples_equal_lerobots(root, name, options):
    expected, seen = recorded(root, name), []
    for rank in range(2):
        dataset = episodes(root, delta_timestamps=WINDOWS if name == "windows" else None)
        DataLoader(dataset, 3, True, seed=0, rank=rank, world_size=2).peek()  # decoders, then fork
        loader = DataLoader(dataset, 3, True, seed=0, rank=rank, world_size=2, **options)
        for batch, step in loader.steps():
            assert batch.keys() == expected.keys()
            assert isinstance(batch["action"], torch.Tensor)
            assert_equal(batch, expected, step.ids.numpy())
            seen += batch["index"][step.mask].tolist()
    assert sorted(seen) == list(range(sum(LENGTHS)))


def test_spawned_workers_get_the_same_samples():
    root = FIXTURES / "v3.0"
    loader = DataLoader(episodes(root), 24, num_workers=1, multiprocessing_context="spawn")
    assert_equal(loader.peek(), recorded(root, "plain"), np.arange(24))


def test_chosen_episodes_lose_their_edges_as_samples_but_not_in_windows(root):
    edges = {"drop_n_first_frames": 1, "drop_n_last_frames": 2}
    dataset = episodes(root, episodes=[3, 1, 2], delta_timestamps=WINDOWS, **edges)
    assert (dataset.episode_indices, dataset.group_sizes.tolist()) == ([1, 2, 3], [0, 6, 2])
    assert_equal(everything(dataset), recorded(root, "windows"), [*range(11, 17), 20, 21])


def test_statistics_are_those_of_the_whole_dataset(root):
    stats = episodes(root, episodes=[1], columns=["action"]).stats
    for name, expected in recorded(root, "stats").items():
        key, kind = name.split("/")
        assert stats[key][kind].shape == expected.shape
        assert stats[key][kind] == pytest.approx(expected, rel=1e-5, abs=1e-7)


def test_planning_needs_only_metadata_and_a_rank_only_its_files(root):
    shutil.rmtree(root / "videos")
    data_file(root).unlink()
    dataset = episodes(root, columns=["action"])
    first, last = (Loader(dataset, 1, rank=rank, world_size=3) for rank in (0, 2))
    assert len(last) == 8
    batch = first.peek()
    assert batch.keys() == {
        *("action", "task", "task_index", "timestamp", "index", "frame_index", "episode_index")
    }
    assert dataset.groups == [0, 1]
    with pytest.raises(ConfigError, match=f"{data_file(FIXTURES / root.name).name} is missing"):
        last.peek()
    with pytest.raises(ConfigError, match=r"\.mp4 is missing"):
        Loader(episodes(root), 1, rank=0, world_size=3).peek()


@pytest.mark.parametrize("statistics", [True, False])
def test_any_row_groups_and_variable_lists_are_read(root, statistics):
    for path in root.glob("data/*/*.parquet"):
        table = pq.read_table(path)
        at = table.column_names.index("action")
        table = table.set_column(at, "action", table["action"].cast(pa.list_(pa.float32())))
        pq.write_table(table, path, row_group_size=4, write_statistics=statistics)
    batch = everything(episodes(root, episodes=[1, 3]))
    assert_equal(batch, recorded(root, "plain"), [7, 8, 9, *range(19, 24)])


def test_only_the_ranks_row_groups_are_read(tmp_path):
    root = Path(shutil.copytree(FIXTURES / "v3.0", tmp_path / "v3.0"))
    path = root / "data/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(path), path, row_group_size=LENGTHS[0], use_dictionary=False)
    second = pq.read_metadata(path).row_group(1)
    with path.open("r+b") as file:
        for column in map(second.column, range(second.num_columns)):
            file.seek(column.data_page_offset)
            file.write(b"\xff" * column.total_compressed_size)
    assert everything(episodes(root, episodes=[0]))["index"].tolist() == list(range(7))
    with pytest.raises(ConfigError, match=r"file-000\.parquet is cut short, damaged"):
        everything(episodes(root, episodes=[1]))


def test_a_shape_that_the_data_does_not_have_is_named(root):
    info = json.loads((root / "meta/info.json").read_text())
    info["features"]["action"]["shape"] = [3]
    (root / "meta/info.json").write_text(json.dumps(info))
    with pytest.raises(ConfigError, match=r"'action' has 2 numbers a frame.*shape \[3\]"):
        everything(episodes(root))


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"columns": ["actions"]}, "'actions'.*Did you mean 'action'"),
        ({"delta_timestamps": {"state": [0]}}, "delta_timestamps names 'state'"),
        ({"delta_timestamps": {"action": [0]}, "columns": []}, "Add it to columns"),
        ({"delta_timestamps": {"action": [0.1, 0.15]}}, r"\[0.15\].*multiples of 1/10"),
        ({"delta_timestamps": {"action": 0.1}}, "must list seconds"),
        ({"episodes": [0, 4]}, "no episode 4"),
        ({"drop_n_last_frames": 9}, "longest episode has 9"),
        ({"drop_n_first_frames": -1}, "at least 0"),
        ({"tolerance_s": -1}, "tolerance_s must be a positive"),
        ({"depth_output_unit": "cm"}, "depth_output_unit must be 'mm' or 'm'"),
        ({"image_transforms": [abs]}, "image_transforms must be a function"),
        ({"episode_weights": [1, 2]}, "2 episode_weights for 4 episodes"),
        ({"episode_weights": [1, 2, -1, 1]}, r"episode_weights\[2\] is -1"),
        ({"episode_weights": {7: 1}}, "no episode 7"),
        ({"episode_weights": [0, 1, 0, 0], "drop_n_last_frames": 3}, "weight above 0"),
    ],
)
def test_wrong_arguments_are_named(root, options, match):
    with pytest.raises(ConfigError, match=match):
        episodes(root, **options)


def test_an_unknown_version_or_folder_is_named(root):
    info = json.loads((root / "meta/info.json").read_text())
    (root / "meta/info.json").write_text(json.dumps(info | {"codebase_version": "v1.6"}))
    with pytest.raises(ConfigError, match=r"'v1\.6'"):
        episodes(root)
    with pytest.raises(ConfigError, match=r"data/meta/info\.json is missing"):
        episodes(root / "data")


def test_any_file_that_is_cut_short_is_named(root):
    for path in (path for path in root.rglob("*") if path.is_file()):
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) * 3 // 5])
        with pytest.raises((ConfigError, SampleError), match=str(path.relative_to(root))):
            everything(episodes(root)), episodes(root).stats
        path.write_bytes(whole)


def test_frames_that_the_metadata_does_not_match_are_named(root):
    pq.write_table(pq.read_table(data_file(root))[:-1], data_file(root))
    with pytest.raises(ConfigError, match="holds 4 frames of episode 3, but the metadata says 5"):
        everything(episodes(root))


def test_a_task_that_is_not_listed_is_named(tmp_path):
    root = Path(shutil.copytree(FIXTURES / "v2.1", tmp_path / "v2.1"))
    (root / "meta/tasks.jsonl").write_text("")
    with pytest.raises(ConfigError, match=r"task_index 0, which .*meta/tasks"):
        everything(episodes(root))


def test_a_timestamp_between_video_frames_is_named_or_tolerated(root):
    table = pq.read_table(data_file(root))
    late = pa.array(table["timestamp"].to_numpy() + np.float32(0.03))
    at = table.column_names.index("timestamp")
    pq.write_table(table.set_column(at, "timestamp", late), data_file(root))
    with pytest.raises(SampleError, match=r"\.mp4 .*no frame within 0.0001 s of \d\.\d3"):
        everything(episodes(root, episodes=[3]))
    batch = everything(episodes(root, episodes=[3], tolerance_s=0.04))
    del batch["timestamp"]
    assert_equal(batch, recorded(root, "plain"), np.arange(19, 24))


def test_the_real_lerobot_dataset_works_behind_partitioned(tmp_path):
    real = pytest.importorskip("lerobot.datasets.lerobot_dataset", reason="see make test-lerobot")
    root = FIXTURES / "v3.0"

    def open_episodes(groups):
        options = {"delta_timestamps": WINDOWS, "video_backend": "pyav"}
        return real.LeRobotDataset("local/tiny", root, episodes=groups, **options)

    lengths = real.LeRobotDatasetMetadata("local/tiny", root).episodes["length"]
    seen = []
    for rank in range(3):
        dataset = Partitioned(open_episodes, lengths)
        loader = DataLoader(dataset, 2, True, seed=0, rank=rank, world_size=3, num_workers=1)
        for batch, step in loader.steps():
            assert_equal(batch, recorded(root, "windows"), step.ids.numpy())
            seen.append(batch["index"][step.mask].tolist())
        assert len(dataset.groups) < 4
    assert sorted(flat(seen)) == list(range(24))
