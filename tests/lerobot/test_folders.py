"""Folders of other versions, odd ones, several together, and what a rank keeps of them."""

import io
import json
import shutil
import tracemalloc
from collections import Counter

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from evenfeed import ConfigError, EvenfeedWarning, Loader, Ranges, StateError, Weighted
from evenfeed.lerobot import episodes
from tests.lerobot.support import (
    FIXTURES,
    assert_equal,
    copy_of,
    editing_info,
    everything,
    recorded,
)
from tests.lerobot.write_fixture import LENGTHS, WINDOWS
from tests.lerobot.write_sensors import DEPTH, METRES, MILLIMETRES, RGB
from tests.support import flat

V3, V2, SENSORS = (FIXTURES / name for name in ("v3.0", "v2.1", "sensors"))
WRIST = "observation.images.wrist"
ALL = np.arange(24)


def assert_is_read(root):
    batch = everything(episodes(root, delta_timestamps=WINDOWS))
    assert batch.keys() == recorded(root, "windows").keys()
    assert_equal(batch, recorded(root, "windows"), ALL)


def edit_tables(root, pattern, edit):
    for path in root.glob(pattern):
        pq.write_table(edit(pq.read_table(path)), path)


def use_v2_templates(root):
    old = json.loads((V2 / "meta/info.json").read_text())
    with editing_info(root) as info:
        info |= {name: old[name] for name in ("data_path", "video_path")}


# Versions and oddities


def test_v2_0_is_read_with_its_statistics(tmp_path):
    root = copy_of("v2.1", tmp_path)
    with editing_info(root) as info:
        info["codebase_version"] = "v2.0"
    (root / "meta/episodes_stats.jsonl").unlink()
    stats = {"min": [0, 0], "max": [8, 9], "mean": [1, 2], "std": [3, 4]}
    (root / "meta/stats.json").write_text(json.dumps({"action": stats}))
    assert_is_read(root)
    assert episodes(root).stats["action"]["std"].tolist() == [3, 4]
    mean = (recorded(V3, "stats")["action/mean"] + [1, 2]) / 2
    assert episodes([root, V3]).stats["action"]["mean"] == pytest.approx(mean)


@pytest.mark.parametrize("name", ["data_path", "video_path", "image"])
@pytest.mark.parametrize("is_absolute", [False, True])
def test_metadata_cannot_lead_out_of_its_folder(tmp_path, name, is_absolute):
    root = copy_of("v3.0", tmp_path)
    shutil.copytree(V3, root.parent / "private")
    outside = f"{root.parent if is_absolute else '..'}/private"

    def point_outside(table):
        Image.new("RGB", (8, 8)).save(root.parent / "private/a.png")
        images = pa.array([{"bytes": b"", "path": f"{outside}/a.png"}] * len(table))
        return table.drop_columns(WRIST).append_column(WRIST, images)

    if name == "image":
        edit_tables(root, "data/*/*", point_outside)
    else:
        with editing_info(root) as info:
            info[name] = f"{outside}/{info[name]}"
    with pytest.raises(ConfigError, match="not a path below its folder"):
        everything(episodes(root))


def test_an_absolute_path_may_spell_the_folder_in_another_way(tmp_path):
    root = copy_of("v3.0", tmp_path)
    with editing_info(root) as info:
        info["data_path"] = f"{root}/{info['data_path']}"
    (tmp_path / "link").symlink_to(root)
    linked = everything(episodes(tmp_path / "link"))
    assert linked["index"].tolist() == everything(episodes(root))["index"].tolist()


def test_a_template_cannot_pad_a_field_to_gigabytes(tmp_path):
    root = copy_of("v3.0", tmp_path)
    with editing_info(root) as info:
        info["data_path"] = "data/{file_index:03000000000d}.parquet"
    with pytest.raises(ConfigError, match=r"info\.json.*data_path has a field whose format"):
        episodes(root)


def test_a_v2_template_that_was_left_in_a_v3_folder_is_passed_over(tmp_path):
    root = copy_of("v3.0", tmp_path)
    use_v2_templates(root)
    assert_is_read(root)
    shutil.rmtree(root / "data")
    with pytest.raises(ConfigError, match=r"info\.json says v3\.0, but its data_path is of v2"):
        everything(episodes(root))


def test_v2_files_under_v3_metadata_are_read_unless_the_two_disagree(tmp_path):
    root = copy_of("v2.1", tmp_path)
    shutil.rmtree(root / "meta")
    shutil.copytree(V3 / "meta", root / "meta")
    use_v2_templates(root)
    with pytest.raises(ConfigError, match=r"info\.json has a video_path .* episode 1 starts 0\.7"):
        everything(episodes(root))
    edit_tables(root, "meta/episodes/*/*", lambda table: table.select(["episode_index", "length"]))
    assert_is_read(root)


def test_index_features_need_not_be_listed_but_must_be_stored(root):
    with editing_info(root) as info:
        for key in ("timestamp", "frame_index", "episode_index", "index", "task_index"):
            del info["features"][key]
    assert_is_read(root)
    edit_tables(root, "data/*/*", lambda table: table.drop_columns("frame_index"))
    with pytest.raises(ConfigError, match=r"no column 'frame_index'.*info\.json"):
        everything(episodes(root))


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"storage_format": "lance"}, "storage_format 'lance'"),
        ({"data_path": "data/{shard}.parquet"}, r"data_path 'data/\{shard\}"),
        ({"data_path": "data/{episode_index:s}.parquet"}, "not as LeRobot writes it"),
        ({"video_path": None}, "video_path None"),
        ({"features": {"x": {"dtype": "audio", "shape": [1]}}}, "'x' has the unknown dtype"),
        ({"features": {"x": {"dtype": "image_list", "shape": [1]}}}, "dtype 'image_list'"),
        ({"features": {"x": {"dtype": "float32", "shape": [1]}}}, "lists the feature 'x'"),
    ],
)
def test_what_is_not_understood_is_blamed_on_info_json(root, change, match):
    with editing_info(root) as info:
        info |= change
    with pytest.raises(ConfigError, match=rf"info\.json.* {match}"):
        everything(episodes(root))


def test_a_wrong_version_is_blamed_on_info_json(root):
    with editing_info(root) as info:
        info["codebase_version"] = {"v3.0": "v2.1", "v2.1": "v3.0"}[root.name]
    with pytest.raises(ConfigError, match=r"info\.json .*codebase_version"):
        episodes(root)


@pytest.mark.parametrize(
    ("name", "edit", "match"),
    [
        ("episodes_stats", lambda lines: lines[:-1], "3 of 4 episodes"),
        ("episodes_stats", lambda lines: [t.replace("[7]", "[null]") for t in lines], "damaged"),
        ("episodes", lambda lines: [*lines, lines[1]], "episode 1 twice"),
        ("tasks", lambda lines: [t.replace('"pick the cube"', "null") for t in lines], "not list"),
    ],
)
def test_lines_that_would_give_wrong_values_are_named(tmp_path, name, edit, match):
    root = copy_of("v2.1", tmp_path)
    path = root / f"meta/{name}.jsonl"
    path.write_text("\n".join(edit(path.read_text().splitlines())))
    with pytest.raises(ConfigError, match=f"meta.*{match}"):
        everything(episodes(root)), episodes(root).stats


# What training reads


def test_training_finds_its_attributes_without_any_frames(root):
    shutil.rmtree(root / "data")
    shutil.rmtree(root / "videos")
    dataset = episodes(root, episodes=[3, 1], drop_n_last_frames=1)
    assert (dataset.num_frames, dataset.num_episodes, len(dataset)) == (8, 2, 6)
    assert (dataset.episodes, episodes(root).episodes) == ([1, 3], None)
    places = dict(zip([7, 8, 9, *range(19, 24)], range(8), strict=True))
    assert dict(dataset.absolute_to_relative_idx) == places
    assert 10 not in dataset.absolute_to_relative_idx
    meta = dataset.meta
    assert (meta.total_frames, meta.total_episodes, meta.fps) == (24, 4, 10)
    assert meta.camera_keys == [*meta.video_keys, WRIST]
    assert meta.episodes["dataset_from_index"] == [0, 7, 10, 19]
    assert meta.episodes[-1]["dataset_to_index"] == 24
    assert meta.episodes["tasks"][1] == ["déposer"]
    assert list(meta.tasks.index) == ["pick the cube", "déposer"]


# Several datasets


@pytest.mark.parametrize("by_root", [False, True])
def test_several_datasets_are_read_as_one(by_root):
    chosen = {V2: [1, 3]} if by_root else [None, [1, 3]]
    frames = np.array([*range(24), 7, 8, 9, *range(19, 24)])
    parts = [recorded(V3, "windows"), recorded(V2, "windows")]
    expected = {
        key: np.concatenate([parts[0][key], parts[1][key][frames[24:]]]) for key in parts[0]
    }
    expected["dataset_index"] = np.repeat([0, 1], [24, 8])
    seen = []
    for rank in range(2):
        dataset = episodes([V3, V2], episodes=chosen, delta_timestamps=WINDOWS)
        loader = Loader(dataset, 8, shuffle=True, rank=rank, world_size=2)
        for batch, step in loader.steps():
            assert batch.keys() == expected.keys()
            assert_equal(batch, expected, step.ids)
            seen += step.ids.tolist()
        assert len(dataset.groups) < 6
    assert sorted(seen) == list(range(32))
    assert_equal(everything(dataset), expected, np.arange(32))
    assert dataset.meta.episodes["dataset_to_index"][3:5] == [24, 31]


def test_several_datasets_keep_their_common_features_and_pool_their_statistics():
    with pytest.warns(EvenfeedWarning, match=r"'next\.done'.* are left out"):
        dataset = episodes([V3, SENSORS])
    batch = everything(dataset)
    assert batch["task"][22:26] == ["déposer"] * 2 + ["reach"] * 2
    assert dataset.stats["action"]["mean"] == pytest.approx(batch["action"].mean(0), rel=1e-5)
    assert dataset.stats["action"]["std"] == pytest.approx(batch["action"].std(0), rel=1e-5)
    with pytest.raises(ConfigError, match=r"'note', which .*sensors does not have"):
        episodes([V3, SENSORS], columns=["note"])
    with pytest.raises(ConfigError, match="With 2 roots, episodes must be a list with an entry"):
        episodes([V3, V2], episodes=[0, 1, 2])


def test_windows_are_in_seconds_whatever_each_datasets_rate(tmp_path):
    faster = copy_of("v3.0", tmp_path)
    with editing_info(faster) as info:
        info["fps"] = 20
    dataset = episodes([V3, faster], columns=[], delta_timestamps={"index": [0.1]})
    assert everything(dataset)["index"][[0, 24], 0].tolist() == [1, 2]
    with pytest.raises(ConfigError, match="no one fps"):
        _ = dataset.fps


def test_cameras_of_several_datasets_must_be_alike_or_be_resized(tmp_path):
    other = copy_of("sensors", tmp_path)
    with editing_info(other) as info:
        info["features"][WRIST] = info["features"].pop(RGB)
    (other / "videos" / RGB).rename(other / "videos" / WRIST)
    edit_tables(
        other,
        "meta/episodes/*/*",
        lambda table: table.rename_columns([n.replace(RGB, WRIST) for n in table.column_names]),
    )
    with pytest.raises(ConfigError, match=r"\[4, 6, 3\] in .*v3\.0, but .*\[64, 64, 3\] in"):
        episodes([V3, other], columns=[WRIST])
    crop = {"columns": [WRIST], "image_transforms": lambda picture: picture[:, :4, :4]}
    assert everything(episodes([V3, other], **crop))[WRIST].shape == (36, 3, 4, 4)
    with pytest.raises(ConfigError, match=r"colour in float32 in .*, but colour in uint8 in"):
        episodes([V3, other], return_uint8=True, **crop)


def test_depth_in_other_units_comes_in_one(tmp_path):
    other = copy_of("sensors", tmp_path)
    with editing_info(other) as info:
        info["features"][MILLIMETRES]["info"]["depth_unit"] = "m"
    dataset = episodes([SENSORS, other], columns=[DEPTH, METRES, MILLIMETRES])
    assert everything(dataset)[MILLIMETRES][[1, 13], 0, 0, 0].tolist() == [333, 333_000]
    assert dataset.stats[MILLIMETRES]["max"].item() == 1000 * (333 * 11 + 9001 * 5)


# Weights


def drawn(dataset, rank=0, world_size=1):
    loader = Loader(dataset, global_batch_size=4, rank=rank, world_size=world_size)
    return [step.ids[step.mask].tolist() for _, step in loader.steps(30)]


@pytest.mark.parametrize(
    "options",
    [
        {"episode_weights": [0, 3, 1, 0]},
        {"episode_weights": {0: 0, 1: 3, 3: 0}},
        {"episode_weights": [1, 0, 0, 3], "episodes": [2, 0, 3, 1]},
    ],
)
def test_frames_are_drawn_by_their_episodes_weight(options):
    counts = Counter(flat(drawn(episodes(V3, columns=[], **options))))
    assert sorted(counts) == list(range(7, 19))
    assert sum(counts[id] for id in (7, 8, 9)) == counts.total() / 2 == 360


def test_weighted_draws_are_those_of_weighted_on_any_ranks():
    def build():
        return episodes([V3, V2], columns=[], episode_weights=[3, [1, 2, 0, 5]])

    weights = np.repeat([3, 3, 3, 3, 1, 2, 0, 5], LENGTHS * 2)
    halves = zip(drawn(build(), 0, 2), drawn(build(), 1, 2), strict=True)
    expected = drawn(Weighted(episodes([V3, V2], columns=[]), weights, 48))
    assert [flat(step) for step in halves] == expected


def test_weights_are_never_lost_without_a_word():
    dataset = episodes(V3, columns=[], episode_weights=[1, 2, 3, 4])
    with pytest.raises(ConfigError, match="Ranges would ignore episode_weights"):
        Ranges(dataset, [0], [5])
    with pytest.raises(ConfigError, match="Weighted would ignore episode_weights"):
        Loader(Weighted(dataset, [1] * 24, 8), 4).peek()
    other = Loader(episodes(V3, columns=[], episode_weights=[4, 3, 2, 1]), 4)
    with pytest.raises(StateError, match="weighted draws"):
        other.load_state_dict(Loader(dataset, 4).state_dict())


# Memory


def test_many_folders_share_one_temporary_file():
    before = psutil.Process().num_fds()
    loader = Loader(episodes([V3] * 20, columns=[]), 480)
    assert loader.peek()["index"].tolist() == list(range(24)) * 20
    assert psutil.Process().num_fds() <= before + 2


def test_a_program_may_set_the_attributes_that_lerobot_reads():
    dataset = episodes(V3)
    dataset.episodes = dataset.root = dataset.repo_id = "mine"
    assert dataset.episodes == "mine"


def test_embedded_images_are_not_held(tmp_path):
    root = copy_of("v2.1", tmp_path)
    rng = np.random.default_rng(0)

    def picture():
        file = io.BytesIO()
        Image.fromarray(rng.integers(0, 256, (400, 400, 3), np.uint8)).save(file, "BMP")
        return {"bytes": file.getvalue(), "path": None}

    def enlarge(table):
        images = pa.array([picture() for _ in range(len(table))])
        return table.drop_columns(WRIST).append_column(WRIST, images)

    edit_tables(root, "data/*/*", enlarge)
    dataset = episodes(root, columns=WRIST, cache_dir=tmp_path / "scratch")
    in_arrow = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        assert Loader(dataset, 1).peek()[WRIST].shape == (1, 3, 400, 400)
        held = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - in_arrow
    finally:
        tracemalloc.stop()
    assert dataset.groups == [0, 1, 2, 3]
    assert held < 24 * 400 * 400 * 3 / 3
    assert list((tmp_path / "scratch").iterdir()) == []


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"cannot be written to .*file.*another cache_dir"):
        everything(episodes(V3, cache_dir=tmp_path / "file"))
