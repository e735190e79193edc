"""Depth, language, uint8 and image transforms, on a dataset that lerobot 0.7.1 wrote."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torchvision import transforms
from torchvision.transforms import v2

from evenfeed import ConfigError, EvenfeedWarning, Loader, Mix, Ranges, SampleError
from evenfeed.lerobot import episodes
from evenfeed.torch import DataLoader
from tests.lerobot.support import (
    FIXTURES,
    assert_equal,
    copy_of,
    editing_info,
    everything,
    recorded,
)
from tests.lerobot.write_sensors import DEPTH, LANGUAGE, METRES, MILLIMETRES, READINGS, RGB

SENSORS = FIXTURES / "sensors"
ALL = np.arange(12)


@pytest.fixture
def root(tmp_path):
    return copy_of("sensors", tmp_path)


def test_depth_is_one_channel_of_millimetres():
    batch = everything(episodes(SENSORS))
    assert batch[DEPTH][7].shape == (1, 64, 64)
    assert batch[DEPTH][7, 0, 0, 0] == 1600
    assert batch[METRES][7, 0, 0, 0] == 1500
    assert batch[MILLIMETRES][7, 0, 0].tolist() == [2331 + 9001 * n for n in range(6)]


@pytest.mark.parametrize("name", READINGS)
@pytest.mark.parametrize("kind", [Loader, DataLoader])
@pytest.mark.parametrize("transform", [None, lambda sample, _: sample])
def test_every_key_equals_lerobots(name, kind, transform):
    expected = recorded(SENSORS, name)
    loader = kind(episodes(SENSORS, **READINGS[name]), 6, shuffle=True, transform=transform)
    for batch, step in loader.steps():
        assert batch.keys() == expected.keys()
        assert_equal(batch, expected, np.asarray(step.ids))


@pytest.mark.parametrize("name", READINGS)
def test_statistics_are_in_the_unit_of_the_frames(name):
    stats = episodes(SENSORS, **READINGS[name]).meta.stats
    for path, expected in recorded(SENSORS, f"{name} stats").items():
        key, kind = path.split("/")
        assert stats[key][kind].tolist() == expected.tolist(), path


def test_tool_calls_may_be_stored_as_json(root):
    path = root / "data/chunk-000/file-000.parquet"
    table = pq.read_table(path)
    frames = table["language_events"].to_pylist()
    for event in (event for events in frames for event in events):
        event["tool_calls"] = [json.dumps(call) for call in event["tool_calls"]]
    table = table.drop_columns("language_events").append_column("language_events", pa.array(frames))
    pq.write_table(table, path)
    batch = everything(episodes(root, columns=LANGUAGE))
    assert batch["language_events"][2][0]["tool_calls"][0]["function"]["name"] == "say"
    assert_equal(batch, recorded(root, "plain"), ALL)


@pytest.mark.parametrize("place", ["info", "video_info"])
def test_older_marks_of_depth_are_understood(root, place):
    with editing_info(root) as info:
        del info["features"][DEPTH]["info"]["is_depth_map"]
        info["features"][DEPTH].setdefault(place, {})["video.is_depth_map"] = True
    assert_equal(everything(episodes(root, columns=DEPTH)), recorded(root, "plain"), ALL)


def test_the_range_of_depths_is_the_one_in_info_json(root):
    # The video was made with the usual settings, which give 1,600 mm this code.
    code = round(4095 * np.log(5.1 / 3.51) / np.log(13.5 / 3.51))
    linear = {"video.use_log": False, "video.depth_min": 1.0, "video.depth_max": 5.095}
    with editing_info(root) as info:
        info["features"][DEPTH]["info"] |= linear
    assert everything(episodes(root, columns=DEPTH))[DEPTH][7, 0, 0, 0] == 1000 + code


@pytest.mark.parametrize(
    ("key", "change", "match"),
    [
        (METRES, {"depth_unit": "cm"}, "unknown depth_unit 'cm'"),
        (RGB, {"is_depth_map": True}, "depth map of yuv420p pixels"),
        (DEPTH, {"video.shift": -1}, "no range of depths"),
    ],
)
def test_depth_that_is_not_understood_is_refused(root, key, change, match):
    with editing_info(root) as info:
        info["features"][key]["info"] |= change
    with pytest.raises(ConfigError, match=rf"info\.json, '{key}' .*{match}"):
        episodes(root)
    assert everything(episodes(root, columns="action"))["action"][3].tolist() == [3, -3]


def test_a_colour_video_is_not_taken_for_depth_on_the_word_of_info_json(root):
    with editing_info(root) as info:
        info["features"][RGB]["info"] = {"is_depth_map": True}
    with pytest.raises(SampleError, match="marks it as depth, but its pixels are yuv420p"):
        everything(episodes(root))


def test_a_depth_image_without_a_unit_comes_as_stored_with_a_warning(root):
    with editing_info(root) as info:
        del info["features"][METRES]["info"]["depth_unit"]
    with pytest.warns(EvenfeedWarning, match="no depth_unit"):
        assert everything(episodes(root))[METRES][7, 0, 0, 0] == 1.5


@pytest.mark.parametrize(("kind", "given"), [(Loader, np.ndarray), (DataLoader, torch.Tensor)])
def test_image_transforms_get_whole_windows_of_colour_cameras_only(kind, given):
    def crop(pictures):
        assert type(pictures) is given
        assert pictures.shape == (3, 3, 64, 64)
        return pictures[..., :8]

    expected = recorded(SENSORS, "other")
    expected[RGB] = expected[RGB][..., :8]
    dataset = episodes(SENSORS, image_transforms=crop, **READINGS["other"])
    assert_equal(kind(dataset, 12).peek(), expected, ALL)
    assert_equal(kind(Ranges(dataset, [5], [9]), 4).peek(), expected, ALL[5:9])


def test_a_torch_module_gets_tensors_from_any_loader():
    for transform in (torch.nn.AvgPool2d(2), transforms.Compose([v2.Resize(32)])):
        batch = everything(episodes(SENSORS, image_transforms=transform))
        assert batch[RGB].shape == (12, 3, 32, 32)


def test_image_transforms_draw_by_sample_on_any_ranks_and_workers():
    def draws(world_size, epoch=0, **options):
        found = {}
        for rank in range(world_size):
            dataset = episodes(SENSORS, columns=RGB, image_transforms=lambda _: torch.rand(()))
            sizes = {"global_batch_size": 4, "rank": rank, "world_size": world_size}
            loader = DataLoader(dataset, shuffle=True, seed=0, **sizes, **options)
            loader.set_epoch(epoch)
            for batch in loader:
                found |= zip(batch["index"].tolist(), batch[RGB].tolist(), strict=True)
        return found

    assert draws(1) == draws(2, num_workers=1)
    assert len({*draws(1).values(), *draws(1, epoch=1).values()}) == 24


def test_a_mixture_keeps_each_sources_weights_transforms_and_language():
    first = episodes(SENSORS, episode_weights=[1, 0], image_transforms=lambda picture: 0 * picture)
    second = episodes(SENSORS, episodes=[1])
    batch = DataLoader(Mix({"a": first, "b": second}, {"a": 1, "b": 1}, 16), 16).peek()
    is_first = batch["episode_index"] == 0
    assert is_first.sum() == 8
    assert batch.pop(RGB).flatten(1).any(1).tolist() == (~is_first).tolist()
    assert_equal(batch, recorded(SENSORS, "plain"), batch["index"].numpy())
