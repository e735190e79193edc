"""A file's episodes stay together, so that a rank needs about its share of the files."""

import shutil

import numpy as np
import pytest

from evenfeed import Buckets, ConfigError, Loader, Ranges, StateError, Weighted
from evenfeed.lerobot import episodes
from tests.lerobot.filed import video_path, write_folder, write_video
from tests.lerobot.support import FIXTURES
from tests.support import flat, take, through_json

EPISODES = np.arange(600)
LENGTHS = np.random.default_rng(0).integers(2, 9, len(EPISODES))
LAYOUTS = {
    "one camera": {"top": EPISODES // 6},
    "cameras that end together": {"top": EPISODES // 6, "wrist": EPISODES // 12},
    "cameras that end apart": {"top": EPISODES // 6, "wrist": (EPISODES + 3) // 6 % 100},
    "cameras of other rates": {"top": EPISODES // 6, "wrist": EPISODES // 7, "far": EPISODES // 11},
    "files that take turns": {"top": EPISODES % 100},
    "few large files": {"top": EPISODES // 200},
}


def loaders(dataset, world_size, seed=0):
    options = {"global_batch_size": 64, "shuffle": True, "seed": seed, "world_size": world_size}
    return [Loader(dataset, rank=rank, **options) for rank in range(world_size)]


def steps_of(ranks, count=None):
    by_rank = [
        take((batch["index"][step.mask].tolist() for batch, step in loader.steps()), count)
        for loader in ranks
    ]
    return [flat(parts) for parts in zip(*by_rank, strict=True)]


def count_files(dataset, loader, folder):
    return sum(path.is_relative_to(folder) for path in dataset.files_for(loader))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_of_8_ranks_needs_at_most_16_of_100_files(tmp_path, layout):
    dataset = episodes(write_folder(tmp_path, LENGTHS, LAYOUTS[layout]))
    most = 2 if layout == "few large files" else 16
    for seed in range(3):
        for loader in loaders(dataset, 8, seed):
            for camera in LAYOUTS[layout]:
                assert 1 <= count_files(dataset, loader, tmp_path / "videos" / camera) <= most


def test_without_videos_it_keeps_to_the_tables_and_by_file_turns_it_off(tmp_path):
    write_folder(tmp_path, LENGTHS, {}, EPISODES // 6)
    for by_file, counts in ((True, range(17)), (False, range(40, 101))):
        dataset = episodes(tmp_path, by_file=by_file)
        assert all(len(dataset.files_for(loader)) in counts for loader in loaders(dataset, 8))


def test_selections_weights_and_several_folders_keep_to_files_too(tmp_path):
    first = write_folder(tmp_path / "first", LENGTHS[:300], {"top": EPISODES[:300] // 6})
    cameras = {"top": EPISODES[:300] // 6, "wrist": EPISODES[:300] // 12}
    second = write_folder(tmp_path / "second", LENGTHS[300:], cameras)
    whole = episodes([first, second], columns=[])
    file_of = (EPISODES // 6).repeat(LENGTHS)
    weighted = Weighted(whole, np.arange(len(whole)) % 2, len(whole))
    for data, first_id in ((whole, 0), (weighted, 0), (Ranges(whole, [5], [len(whole) - 5]), 5)):
        for loader in loaders(data, 8):
            ids = flat(step.ids[step.mask].tolist() for _, step in loader.steps())
            assert len(set(file_of[first_id:][ids])) <= 16
    with pytest.raises(ConfigError, match="inside a Ranges"):
        whole.files_for(loader)


def test_under_buckets_it_lists_the_files_that_a_rank_reads(tmp_path):
    dataset = episodes(write_folder(tmp_path, LENGTHS, {}, EPISODES // 6))
    buckets = Buckets(np.arange(len(dataset)) % 2, 16)
    loader = Loader(dataset, batching=buckets, shuffle=True, rank=3, world_size=8)
    read = set((EPISODES // 6).repeat(LENGTHS)[flat(steps_of([loader]))].tolist())
    assert {int(path.stem[-3:]) for path in dataset.files_for(loader)} == read
    assert len(read) <= 16


def test_under_buckets_a_state_goes_on_in_its_own_order(tmp_path):
    write_folder(tmp_path, LENGTHS, {}, EPISODES // 6)
    options = {"batching": Buckets(np.arange(LENGTHS.sum()) % 2, 16), "shuffle": True}
    dealt, filed = (Loader(episodes(tmp_path, by_file=each), **options) for each in (False, True))
    steps_of([dealt], 3)
    filed.load_state_dict(dealt.state_dict())
    assert filed.peek()["index"].tolist() == dealt.peek()["index"].tolist()


def test_a_rank_runs_with_only_its_own_files(tmp_path):
    cameras = {"top": EPISODES[:200] // 2, "wrist": (EPISODES[:200] + 1) // 3}
    root = write_folder(tmp_path / "all", [2] * 200, cameras, EPISODES[:200] // 50)
    for camera, files in cameras.items():
        for number, count in enumerate(np.bincount(files)):
            write_video(video_path(root, camera, number), 2 * count, 2 * number)

    seen = []
    for rank in range(8):
        node = tmp_path / f"node{rank}"
        shutil.copytree(root / "meta", node / "meta")
        dataset = episodes(node, return_uint8=True)
        loader = loaders(dataset, 8)[rank]
        for path in dataset.files_for(loader):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.hardlink_to(root / path.relative_to(node))
        assert len(list(node.glob("videos/top/*/*"))) <= 16
        for batch, step in loader.steps():
            seen += batch["index"][step.mask].tolist()
            for camera, files in cameras.items():
                greys = batch[camera].mean(axis=(1, 2, 3))
                assert greys == pytest.approx(2 * files[batch["episode_index"]], abs=3)
    assert sorted(seen) == list(range(400))


@pytest.mark.parametrize("layout", ["one camera", "cameras of other rates", "few large files"])
def test_steps_are_the_same_on_any_ranks_and_mix_as_well_as_before(tmp_path, layout):
    write_folder(tmp_path, LENGTHS, LAYOUTS[layout])
    dataset = episodes(tmp_path, columns=[])
    [alone] = loaders(dataset, 1)
    steps = steps_of([alone])
    assert sorted(flat(steps)) == list(range(len(dataset)))
    assert steps != steps_of([alone])
    assert steps != steps_of(loaders(dataset, 1, seed=1))

    first = loaders(dataset, 8)
    assert steps_of(first, 9) == steps[:9]
    second = loaders(dataset, 4)
    for loader in second:
        loader.load_state_dict(through_json(first[0].state_dict()))
    assert steps_of(second) == steps[9:]

    # The episodes are sorted by task, as when recordings are joined.
    task_of = (EPISODES // 20).repeat(LENGTHS)
    dealt = steps_of(loaders(episodes(tmp_path, columns=[], by_file=False), 1))
    ours, theirs = (np.mean([len(set(task_of[ids])) for ids in run]) for run in (steps, dealt))
    assert ours >= 0.97 * theirs
    rows = [sum(step.mask.sum() for _, step in loader.steps()) for loader in loaders(dataset, 8)]
    assert max(rows) - min(rows) <= 8


def test_a_state_notices_episodes_that_have_moved_to_other_files(tmp_path):
    states = []
    for layout in ("one camera", "few large files"):
        [loader] = loaders(episodes(write_folder(tmp_path, LENGTHS, LAYOUTS[layout])), 1)
        states.append(loader.state_dict())
    with pytest.raises(StateError, match="by file"):
        loader.load_state_dict(states[0])


def test_with_a_file_for_each_episode_the_order_and_the_state_are_as_without():
    datasets = [episodes(FIXTURES / "v2.1", by_file=by_file) for by_file in (True, False)]
    ours, plain = (Loader(each, 2, shuffle=True, rank=0, world_size=4) for each in datasets)
    assert ours.state_dict() == plain.state_dict()
    assert ours.peek()["index"].tolist() == plain.peek()["index"].tolist()
    assert len(datasets[0].files_for(ours)) == 3 * len(datasets[0].groups) < 12
