"""Beside the installed lerobot, and inside its training script. See `make test-lerobot`."""

import copy
import json
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from evenfeed import ConfigError
from evenfeed.lerobot import episodes, pictures
from evenfeed.torch import DataLoader
from tests.lerobot.support import FIXTURES, copy_of
from tests.lerobot.write_sensors import DEPTH, LANGUAGE, RGB
from tests.support import ROOT, flat

lerobot = pytest.importorskip("lerobot", reason="see make test-lerobot")

SENSORS = FIXTURES / "sensors"
TINY_POLICY = [
    *("--policy.type=act", "--policy.device=cpu", "--policy.push_to_hub=false"),
    *("--policy.pretrained_backbone_weights=null", "--policy.use_vae=false"),
    *("--policy.chunk_size=3", "--policy.n_action_steps=3", "--policy.n_encoder_layers=1"),
    *("--policy.dim_model=16", "--policy.n_heads=2", "--policy.dim_feedforward=16"),
]
# The batch is noted where the script first uses it.
WATCHER = """
import json, os, sys
import evenfeed.lerobot.training
import lerobot.scripts.ported as script

def watch(batch, *rest, usual=script._preprocess_dataset_batch):
    names = sys._getframe(1).f_locals
    if batch is names["batch"]:
        loader = names["dataloader"]
        real = batch["index"].tolist()[: int(loader.step.mask.sum())]
        line = [names["step"], real, len(batch["index"]), loader.dataset.groups]
        with open(f"{os.environ['NOTES']}.{os.environ.get('RANK', 0)}", "a") as file:
            print(json.dumps(line), file=file)
    return usual(batch, *rest)

if __name__ == "__main__":
    script._preprocess_dataset_batch = watch
    script.main()
"""


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(ours[key], value, rtol=0, atol=0, msg=key)
        else:
            assert ours[key] == value, key


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
@pytest.mark.parametrize("as_uint8", [False, True])
def test_batches_equal_lerobots_with_its_collation_and_a_transform(backend, as_uint8):
    from lerobot.datasets import LeRobotDataset
    from lerobot.utils.collate import lerobot_collate_fn
    from torchvision.transforms import v2

    options = {
        "delta_timestamps": {RGB: [-0.3, 0.0], DEPTH: [0.1]},
        "image_transforms": v2.Resize(20),
        "return_uint8": as_uint8,
    }
    theirs = LeRobotDataset("local/sensors", SENSORS, video_backend=backend, **options)
    expected = lerobot_collate_fn(theirs[:])
    assert set(LANGUAGE) < expected.keys()
    assert_same(DataLoader(episodes(SENSORS, **options), 12).peek(), expected)


@pytest.mark.parametrize("unit", ["mm", "m"])
@pytest.mark.parametrize(
    "settings", [{}, {"use_log": False}, {"depth_min": 0.2, "depth_max": 80.0, "shift": 0.0}]
)
def test_every_code_of_depth_is_lerobots(settings, unit):
    from lerobot.datasets.depth_utils import dequantize_depth

    codes = torch.arange(4096).reshape(1, 64, 64)
    theirs = dequantize_depth(codes, output_unit=unit, **settings).ravel().numpy()
    info = {f"video.{name}": value for name, value in settings.items()}
    ours = pictures.depth_of_codes({"info": info}, unit)
    if unit == "mm":
        assert np.array_equal(ours, theirs)
    else:
        assert ours == pytest.approx(theirs, rel=2e-7, abs=1e-6)


def test_metadata_equals_lerobots():
    from lerobot.datasets import LeRobotDataset

    theirs = LeRobotDataset("local/sensors", SENSORS, episodes=[1])
    ours = episodes(SENSORS, episodes=[1])
    names = "num_frames num_episodes episodes fps features root absolute_to_relative_idx"
    for name in names.split():
        assert getattr(ours, name) == getattr(theirs, name), name
    names = "camera_keys video_keys image_keys depth_keys has_language_columns names shapes "
    names += "robot_type total_episodes total_frames total_tasks storage_format"
    for name in names.split():
        assert getattr(ours.meta, name) == getattr(theirs.meta, name), name
    assert list(ours.meta.episodes) == list(theirs.meta.episodes)
    assert ours.meta.tasks.to_dict() == theirs.meta.tasks.to_dict()


def test_several_datasets_equal_lerobots(tmp_path):
    from lerobot.datasets import MultiLeRobotDataset

    roots = [copy_of("v3.0", tmp_path), copy_of("sensors", tmp_path)]
    theirs = MultiLeRobotDataset(["v3.0", "sensors"], tmp_path, {"v3.0": [1, 2], "sensors": [1]})
    ours = episodes(roots, columns="action", episodes=[[1, 2], [1]])
    expected = torch.utils.data.default_collate([theirs[n] for n in range(len(theirs))])
    assert_same(DataLoader(ours, len(ours)).peek(), expected)
    for name, values in theirs.stats["action"].items():
        assert ours.stats["action"][name] == pytest.approx(values), name


# The training script


def config(root, **dataset):
    from lerobot.configs.default import DatasetConfig
    from lerobot.configs.train import TrainPipelineConfig
    from lerobot.policies import make_policy_config

    policy = make_policy_config("diffusion", device="cpu", drop_n_last_frames=1)
    dataset = DatasetConfig("local/tiny", root=str(root), **dataset)
    return TrainPipelineConfig(dataset, policy=policy, batch_size=5, num_workers=0)


@pytest.mark.parametrize(
    ("options", "most_to_evaluate"),
    [
        ({"exclude_episodes": [2], "use_imagenet_stats": False}, 0),
        ({"eval_split": 0.5}, 0),
        ({"eval_split": 0.5, "episodes": [2, 0, 1, 3]}, 6),
    ],
)
def test_the_two_functions_give_the_samples_of_lerobots(options, most_to_evaluate):
    from lerobot.distributed import ParallelDims
    from lerobot.scripts import lerobot_train

    from evenfeed.lerobot import training

    def samples(loader):
        rows = [{key: b[key][n] for key in b} for b in loader or () for n in range(len(b["task"]))]
        return sorted(rows, key=lambda row: row["index"])

    cfg = config(FIXTURES / "v3.0", **options)
    cfg.max_eval_samples = most_to_evaluate
    cfg.parallelism.resolve(1)
    dims = ParallelDims.from_config(cfg.parallelism, 1, "cpu")
    results = []
    for module in (training, lerobot_train):
        datasets = module.make_train_eval_datasets(copy.deepcopy(cfg))
        loaders = module.make_dataloaders(cfg, *datasets, 0, dims)
        results.append((flat(map(samples, loaders)), datasets[0]))
    (ours, our_dataset), (theirs, their_dataset) = results
    assert len(ours) == len(theirs) > 10
    for pair in zip(ours, theirs, strict=True):
        assert_same(*pair)
    assert our_dataset.num_frames == their_dataset.num_frames
    for key, stats in their_dataset.meta.stats.items():
        for name, values in stats.items():
            assert our_dataset.meta.stats[key][name].tolist() == values.tolist()


def test_a_rank_asks_lerobot_only_for_its_own_missing_files(tmp_path, monkeypatch):
    from evenfeed.lerobot import training

    root = copy_of("v3.0", tmp_path)
    for path in root.glob("videos/*/*/file-002.mp4"):
        path.unlink()
    asked = []
    monkeypatch.setattr(training, "LeRobotDataset", lambda _, root, rows, **hub: asked.append(rows))
    cfg = config(root)
    lacking = []
    for rank in range(4):
        datasets = training.make_train_eval_datasets(copy.deepcopy(cfg), by_file=True)
        dims = SimpleNamespace(dp_world_size=4, dp_rank=rank, device_type="cpu")
        loader, _ = training.make_dataloaders(cfg, *datasets, 0, dims)
        own = datasets[0].episodes_for(loader)
        if 3 in own:
            lacking.append(own)
        else:
            assert set(loader.peek()["episode_index"].tolist()) <= set(own)
    assert asked == lacking
    assert 0 < len(lacking) < 4


def test_streaming_is_refused():
    from evenfeed.lerobot import training

    with pytest.raises(ConfigError, match=r"without --dataset\.streaming"):
        training.make_train_eval_datasets(config(SENSORS, streaming=True))


def ported_script():
    """The installed script, with the manual's own lines applied to it."""
    manual = (ROOT / "docs/robots.md").read_text()
    (diff,) = re.findall(r"^```diff\n(.*?)^```", manual, re.DOTALL | re.MULTILINE)
    assert len(re.findall(r"^\+", diff, re.MULTILINE)) <= 5
    source = Path(lerobot.__file__).with_name("scripts").joinpath("lerobot_train.py").read_text()
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != mark) for mark in "+-")
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def write_arm(root, lengths):
    from lerobot.datasets import LeRobotDataset

    vector = {"dtype": "float32", "shape": (2,), "names": None}
    camera = {"dtype": "video", "shape": (64, 64, 3), "names": ["height", "width", "channels"]}
    features = {"observation.state": vector, "action": vector, RGB: camera}
    dataset = LeRobotDataset.create("local/arm", 10, features, root)
    rng = np.random.default_rng(0)
    for length in lengths:
        for state, action in rng.random((length, 2, 2), np.float32):
            picture = rng.integers(0, 256, camera["shape"], np.uint8)
            frame = {"observation.state": state, "action": action, RGB: picture}
            dataset.add_frame(frame | {"task": "reach"})
        dataset.save_episode()
    dataset.finalize()


def test_the_manuals_port_trains_on_two_ranks_and_resumes_on_one(tmp_path, monkeypatch):
    # The last episode is held out. The others have 27 frames, which make 7 steps of 4.
    write_arm(tmp_path / "arm", [4, 6, 3, 5, 4, 5, 3])
    (tmp_path / "ported.py").write_text(ported_script())
    # The script imports from its own package, so it must seem to be a part of that.
    finder = f"import lerobot.scripts; lerobot.scripts.__path__.append({str(tmp_path)!r})"
    (tmp_path / "train.py").write_text(finder + WATCHER)

    def train(name, ranks, *arguments):
        monkeypatch.setenv("NOTES", str(tmp_path / name))
        launcher = []
        if ranks > 1:
            with socket.create_server(("127.0.0.1", 0)) as server:
                port = server.getsockname()[1]
            launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        command = [sys.executable, *launcher, "train.py", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    def notes(name, rank):
        return [json.loads(line) for line in (tmp_path / f"{name}.{rank}").read_text().splitlines()]

    data = ["--dataset.repo_id=local/arm", "--dataset.root=arm", "--dataset.eval_split=0.1"]
    data += ["--dataset.image_transforms.enable=true", "--num_workers=1", "--batch_size=2"]
    schedule = ["--steps=14", "--save_freq=9", "--eval_steps=7", "--output_dir=run"]
    schedule += ["--trackio.enable=false"]
    run = train("first", 2, *TINY_POLICY, *data, *schedule)
    assert run.returncode == 0, run.stderr
    assert "eval_loss=" in run.stderr
    by_rank = [notes("first", rank) for rank in range(2)]
    steps = [left[1] + right[1] for left, right in zip(*by_rank, strict=True)]
    assert sorted(flat(steps[:7])) == sorted(flat(steps[7:])) == list(range(27))
    assert steps[:7] != steps[7:]
    assert all(len(lines[-1][3]) <= 4 for lines in by_rank)

    checkpoint = "--config_path=run/checkpoints/000009/pretrained_model/train_config.json"
    resume = [checkpoint, "--resume=true", "--parallelism.dp_replicate=1", "--num_workers=0"]
    assert "Pass --batch_size=4." in train("refused", 1, *resume).stderr
    run = train("second", 1, *resume, "--batch_size=4")
    assert run.returncode == 0, run.stderr
    resumed = [line[:3] for line in notes("second", 0)]
    assert resumed == [[step, steps[step], len(steps[step])] for step in range(9, 14)]
