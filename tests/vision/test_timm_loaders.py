"""timm's two loader functions, called as its train.py calls them, beside the originals."""

import inspect
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm.data
import torch
from accelerate import Accelerator
from timm.data import FastCollateMixup, NaFlexMixup, create_dataset
from torch.distributed import HashStore

import evenfeed.accelerate
from evenfeed import ConfigError, StateError, vision
from evenfeed.vision import naflex_loader
from tests.support import on_ranks
from tests.vision.images import RAW, cat, cats, distance, encoded, picture

COMMON = {
    "mean": (0.5, 0.4, 0.3),
    "std": (0.3, 0.3, 0.3),
    "pin_memory": False,
    "device": torch.device("cpu"),
    "distributed": False,
    "num_workers": 0,
}
TRAINING = {
    "batch_size": 8,
    "is_training": True,
    "no_aug": False,
    "re_prob": 0.25,
    "re_mode": "pixel",
    "re_count": 1,
    "re_split": False,
    "train_crop_mode": None,
    "scale": [0.08, 1.0],
    "ratio": [3 / 4, 4 / 3],
    "hflip": 0.5,
    "vflip": 0.1,
    "color_jitter": 0.4,
    "color_jitter_prob": None,
    "grayscale_prob": None,
    "gaussian_blur_prob": None,
    "auto_augment": "rand-m9-mstd0.5-inc1",
    "num_aug_repeats": 0.0,
    "num_aug_splits": 0,
    "interpolation": "random",
    "worker_seeding": "all",
}
MIXUP = {"mixup_alpha": 0.8, "cutmix_alpha": 1.0, "label_smoothing": 0.1, "num_classes": 40}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for data, target in cats(40):
        (folder / str(target)).mkdir()
        (folder / f"{target}/0.jpg").write_bytes(data)
    return str(folder)


def both(name, root, mode="RGB", **options):
    """evenfeed's batches and timm's."""
    return [
        list(getattr(module, name)(create_dataset("", root, input_img_mode=mode), **options))
        for module in (vision, timm.data)
    ]


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(
    "options",
    [
        {"input_size": (3, 32, 32), "crop_pct": 0.95, "interpolation": "bicubic"},
        {"input_size": (3, 24, 40), "img_dtype": torch.float64},
        {"input_size": (1, 32, 32), "mode": "L"},
        {"input_size": (3, 32, 32), "crop_mode": "squash"},
        {"input_size": 32, "use_prefetcher": False},
    ],
    ids=str,
)
def test_validation_equals_timms(root, options):
    options = {**COMMON, "batch_size": 16, **options}
    for ours, theirs in zip(*both("create_loader", root, **options), strict=True):
        assert (ours[0].dtype, ours[1].tolist()) == (theirs[0].dtype, theirs[1].tolist())
        assert distance(ours[0], theirs[0]) < 0.01


@pytest.mark.parametrize(
    "options",
    [
        {"patch_size": (8, 8), "img_dtype": torch.float64},
        {"patch_size": (4, 12)},
        {"patch_size": (4, 12), "patchify_channels_last": False},
        {"channels": 1, "mode": "L"},
        {"use_prefetcher": False},
    ],
    ids=str,
)
def test_naflex_validation_equals_timms(root, options):
    options = {**COMMON, "batch_size": 12, "max_seq_len": 20, **options}
    for ours, theirs in zip(*both("create_naflex_loader", root, **options), strict=True):
        valid = ours[0]["patch_valid"]
        patches = ours[0].pop("patches"), theirs[0].pop("patches")
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert patches[0].dtype == patches[1].dtype
        assert distance(patches[0][valid], patches[1][valid]) < 0.01


def test_training_has_timms_shapes_and_its_mixing_stops_when_told(root):
    mixup = FastCollateMixup(**MIXUP, mode="elem")
    options = {**COMMON, **TRAINING, "batch_size": 12, "input_size": (3, 32, 32), "num_workers": 1}
    ours, theirs = both("create_loader", root, **options, collate_fn=mixup)
    assert [[part.shape for part in batch] for batch in ours] == [
        [part.shape for part in batch] for batch in theirs
    ]

    loader = vision.create_loader(create_dataset("", root), **options, collate_fn=mixup)
    assert loader.mixup_enabled
    assert min(targets.amax(1).min() for _, targets in loader) < 0.8
    loader.mixup_enabled = False
    assert min(targets.amax(1).min() for _, targets in loader) > 0.9


@pytest.mark.parametrize("size", [32, (3, 32, 32)])
def test_training_without_augmentation_equals_timms(root, size):
    options = {**COMMON, **TRAINING, "no_aug": True, "input_size": size, "batch_size": 40}
    [ours], [theirs] = both("create_loader", root, **options)
    assert distance(ours[0][ours[1].argsort()], theirs[0][theirs[1].argsort()]) < 0.01


def test_a_dataset_that_makes_images_grey_still_does(root):
    dataset = create_dataset("", root, input_img_mode="L")
    images, _ = vision.create_loader(dataset, (3, 16, 16), 4, **COMMON | RAW).peek()
    assert images[:, 0].equal(images[:, 2])


def test_a_dataset_may_rely_on_being_given_a_transform():
    class Cats:
        transform = None

        def __len__(self):
            return 4

        def __getitem__(self, id):
            return self.transform(cat()), id

    ours, theirs = (
        next(iter(module.create_loader(Cats(), 32, 4, **COMMON))) for module in (vision, timm.data)
    )
    assert distance(ours[0], theirs[0]) < 0.01


def test_mixing_may_halve_a_batch_that_is_erased(root):
    options = {**COMMON, **TRAINING, "collate_fn": FastCollateMixup(**MIXUP, mode="half")}
    assert len(vision.create_loader(create_dataset("", root), 16, **options).peek()[0]) == 4


def test_naflex_refuses_to_train_every_rank_on_everything_unless_told(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="every rank would train on all images"):
        vision.create_naflex_loader(cats(8), **COMMON, **TRAINING)
    alone = vision.create_naflex_loader(cats(8), **COMMON, **TRAINING, world_size=1)
    assert sorted(alone.peek()[1].tolist()) == list(range(8))


def test_colours_change_only_when_timm_would_change_them(root):
    def colours(**options):
        dataset = [(np.full((20, 20, 3), (200, 90, 30), np.uint8), 0)] * 8
        loader = vision.create_loader(dataset, 16, **COMMON | TRAINING | {"re_prob": 0} | options)
        return len(loader.peek()[0].mean((2, 3)).unique(dim=0))

    assert colours(auto_augment=None) == 8
    assert colours(color_jitter=None) > 1
    assert colours(auto_augment=None, color_jitter=None) == colours(no_aug=True) == 1


@pytest.mark.skipif(
    "sampler_seed" not in inspect.signature(timm.data.create_loader).parameters,
    reason="This timm has no sampler_seed.",
)
@pytest.mark.parametrize("distributed", [False, True])
def test_the_samplers_seed_decides_the_order_unless_a_state_has_another(root, distributed):
    def build(seed):
        options = COMMON | TRAINING | {"distributed": distributed, "sampler_seed": seed}
        return vision.create_loader(create_dataset("", root), input_size=16, **options)

    def ids(loader, epoch):
        if distributed:
            loader.sampler.set_epoch(epoch)
        return [step.ids.tolist() for _, step in loader.steps()]

    if distributed:
        torch.distributed.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    try:
        assert ids(build(1), 0) == ids(build(1), 0) != ids(build(2), 0)
        unseeded, resumed = build(None), build(2)
        unseeded.seek(1)
        resumed.load_state_dict(unseeded.state_dict())
        assert [ids(resumed, epoch) for epoch in (0, 1)] == [ids(unseeded, n) for n in (0, 1)]
    finally:
        if distributed:
            torch.distributed.destroy_process_group()


def test_repeats_and_the_runs_seed(root):
    def first(function, seed, **options):
        torch.manual_seed(seed)
        return function(create_dataset("", root), **COMMON | TRAINING | options).peek()

    _, targets = first(vision.create_loader, 0, input_size=16, num_aug_repeats=4.0)
    assert targets.unique(return_counts=True)[1].tolist() == [4, 4]
    one, same, other = (
        first(vision.create_naflex_loader, n, train_seq_lens=[4]) for n in (0, 0, 1)
    )
    assert one[1].equal(other[1])
    assert one[0]["patches"].equal(same[0]["patches"])
    assert not one[0]["patches"].equal(other[0]["patches"])


def test_naflex_training_has_timms_batches_on_each_rank(root):
    options = {**COMMON, **TRAINING, "distributed": True, "world_size": 2}
    options |= {"train_seq_lens": (4, 8), "patch_size_choices": [4, 8], "batch_size": 8}
    dataset = torch.utils.data.ConcatDataset([create_dataset("", root)] * 6)
    seen = []
    for rank in range(2):
        mixup = NaFlexMixup(**MIXUP)
        loader = vision.create_naflex_loader(dataset, **options, rank=rank, mixup_fn=mixup, epoch=5)
        for (inputs, targets), step in loader.steps():
            seq_len, side = step.spec
            assert (
                inputs["patches"].shape == (64 // seq_len, seq_len, side, side, 3) or step.is_last
            )
            assert (step.epoch, targets.shape[1]) == (5, 40)
            seen += step.ids[step.mask].tolist()
    assert sorted(seen) == list(range(240))
    assert loader.mixup_enabled
    assert loader.peek()[1].amax(1).min() < 0.9
    loader.mixup_enabled = False
    assert loader.peek()[1].amax(1).min() > 0.9


def test_a_damaged_file_is_passed_over_as_in_timm(tmp_path, caplog):
    for name, data in {
        "a/0.jpg": encoded(cat()),
        "a/1.jpg": b"",
        "a/2.jpg": encoded(cat()),
    }.items():
        (tmp_path / "a").mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    loader = vision.create_loader(create_dataset("", str(tmp_path)), 16, 3, **COMMON)
    assert [step.ids[step.mask].tolist() for _, step in loader.steps()] == [[0, 2]]
    assert "sample 1" in caplog.text


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ["create_loader", "create_naflex_loader"])
def test_an_unreadable_image_moves_no_other_in_validation(name, workers, root, tmp_path):
    sizes = {"input_size": 16} if name == "create_loader" else {"max_seq_len": 4}
    options = {**COMMON, **sizes, "batch_size": 6, "num_workers": workers}
    copy = Path(shutil.copytree(root, tmp_path / "copy"))
    sound, broken = (
        getattr(vision, name)(create_dataset("", str(each)), **options) for each in (root, copy)
    )
    emptied = {0, 7, 8, 10, *range(18, 24), 37}
    for id in emptied:
        (copy / f"{id}/0.jpg").write_bytes(b"")
    (copy / "13/0.jpg").unlink()  # timm's dataset would give the next image for this one.

    for (expected, ids), ((images, targets), step) in zip(sound, broken.steps(), strict=True):
        assert step.mask.tolist() == [id not in {*emptied, 13} for id in ids.tolist()]
        assert targets.equal(step.ids)
        assert targets[step.mask].equal(ids[step.mask])
        if name == "create_naflex_loader":
            images, expected = images["patches"], expected["patches"]
        assert images[step.mask].equal(expected[step.mask])


@pytest.mark.parametrize("kind", [torch.Tensor.clone, torch.Tensor.tolist])
def test_metrics_leave_out_the_row_of_an_unreadable_image(kind):
    dataset = cats(8)
    dataset[1] = b"", 1
    accelerator = Accelerator(cpu=True)
    loader = evenfeed.accelerate.prepare(
        accelerator, vision.create_loader(dataset, 16, 4, **COMMON)
    )
    gathered = [list(accelerator.gather_for_metrics(kind(targets))) for _, targets in loader]
    assert gathered == [[0, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("no_aug", [False, True])
@pytest.mark.parametrize("mode", ["batch", "pair", "elem"])
@pytest.mark.parametrize("bad", [{2}, {0, 5}, {1, 2, 3}])
def test_filler_is_not_mixed_into_real_rows(bad, mode, no_aug):
    dataset = [(b"" if id in bad else np.full((9, 9, 3), 20 * id, np.uint8), id) for id in range(8)]
    mixup = FastCollateMixup(mixup_alpha=5.0, label_smoothing=0, num_classes=8, mode=mode)
    options = {"is_training": True, "no_aug": no_aug, "color_jitter": None, "collate_fn": mixup}
    loader = vision.create_loader(dataset, 8, 8, **COMMON | RAW | options)
    (images, targets), step = next(iter(loader.steps()))
    real = targets[step.mask]
    assert (real[range(len(real)), step.ids[step.mask]] > 0).all()
    # Each image is in its own row and in its partner's, and in no third.
    assert (real > 0).sum(0).max() == 2
    assert (real[:, step.ids[step.mask]] > 0).equal((real[:, step.ids[step.mask]] > 0).T)
    assert distance(images.mean((1, 2, 3)), targets @ torch.arange(0.0, 160, 20)) < 0.6


@pytest.mark.parametrize(
    "options",
    [
        {"num_aug_splits": 3},
        {"train_crop_mode": "rkrc"},
        {"crop_mode": "border"},
        {"num_aug_repeats": 3, "no_aug": True},
        {"collate_fn": list, "use_prefetcher": False},
    ],
    ids=str,
)
def test_what_has_no_equivalent_is_refused_by_name(options):
    with pytest.raises(ConfigError, match=f"timm's {next(iter(options))}="):
        vision.create_loader(cats(8), 16, **COMMON | TRAINING | options)


# The same arguments, given to naflex_loader


def test_batch_size_is_for_one_rank_and_micro_batch():
    options = {"seq_lens": (4, 12), "micro_batches": 4, "seed": 0, "patch_size": 2}
    ours, _ = on_ranks(cats(7) * 99, 2, naflex_loader, **options, batch_size=12)
    sizes = {(s.spec.seq_len, len(b[1]), s.global_size) for b, s in ours.steps() if s.update < 2}
    assert sizes <= {(4, 32, 256), (12, 8, 64)}
    # One rank continues with the same steps, if it accumulates twice as many batches.
    naflex_loader(cats(7) * 99, **options | {"micro_batches": 8}, batch_size=12).load_state_dict(
        ours.state_dict()
    )


def test_a_state_of_two_ranks_names_the_arguments_that_resume_it_on_one():
    options = {"seq_lens": (4, 9, 16), "seed": 0, "patch_size": 2}
    two, _ = on_ranks(cats(7) * 99, 2, naflex_loader, **options, batch_size=8)
    two.seek(2)
    with pytest.raises(StateError, match=r"batch_divisor .* double micro_batches\. Doubling both"):
        naflex_loader(cats(7) * 99, **options, batch_size=16).load_state_dict(two.state_dict())
    one = naflex_loader(cats(7) * 99, **options, batch_size=16, batch_divisor=16)
    one.load_state_dict(two.state_dict())
    assert one.ids_at(2).tolist() == two.ids_at(2).tolist()


def test_a_square_pair_is_its_side():
    options = {"seq_lens": [8], "global_max_tokens": 64, "seed": 0}
    pair, side = (naflex_loader(cats(9), **options, patch_size=size) for size in ((16, 16), 16))
    assert pair.state_dict() == side.state_dict()
    torch.testing.assert_close(pair.peek(), side.peek(), rtol=0, atol=0)


def test_timm_is_never_asked_to_mix_one_row():
    class Strict(NaFlexMixup):
        def __call__(self, images, targets):
            assert len(images) > 1
            return super().__call__(images, targets)

    loader = naflex_loader(cats(33), seq_lens=[8], batch_size=32, mixup_fn=Strict(**MIXUP))
    assert [targets.shape for _, targets in loader] == [(32, 40), (1, 40)]


def test_flips_and_erasing_with_channels_first():
    options = {"seq_lens": [24], "batch_size": 1, "scale": (1, 1), "ratio": (1, 1), "seed": 0}
    inputs, _ = naflex_loader([(cat(), 0)], **options, **RAW, hflip=0, vflip=1).peek()
    assert distance(picture(inputs), np.asarray(cat())[::-1]) < 0.01

    options |= {"re_prob": 1, "re_mode": "rand"}
    last, first = (
        naflex_loader([(cat(), 0)], **options, patchify_channels_last=flag).peek()[0]["patches"]
        for flag in (True, False)
    )
    assert last.view(24, 256, 3).equal(first.view(24, 3, 256).transpose(1, 2))
