"""Augmentation does what it says, and the same on any hardware."""

import pickle
import random

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from timm.data import rand_augment_transform

from evenfeed import ConfigError, SampleError
from evenfeed.vision import naflex_loader
from tests.support import on_ranks, take, through_json
from tests.vision.images import RAW, cat, cats, distance, encoded, picture

SMALL = {"seq_lens": (9, 16), "global_max_tokens": 200, "batch_divisor": 4, "seed": 3}
WHOLE = {"seq_lens": [24], "global_max_tokens": 24 * 64, "scale": (1, 1), "ratio": (1, 1)}
ERASED = {"re_prob": 0.7, "re_mode": "pixel", "re_count": 2}
MIXED = {"mixup_alpha": 0.8, "cutmix_alpha": 1.0, "label_smoothing": 0.1, "num_classes": 61}


def rows(*loaders):
    """The bytes of each real row, by update and id."""
    return {
        (step.update, id): (inputs["patches"][row].numpy().tobytes(), targets[row].tolist())
        for loader in loaders
        for (inputs, targets), step in loader.steps()
        for row, id in enumerate(step.ids[step.mask].tolist())
    }


def test_rows_are_the_same_on_any_ranks_and_workers():
    options = {**SMALL, **ERASED, "augment": rand_augment_transform("rand-m9-n2", {})}
    loader = naflex_loader(cats(61), **options)
    alone = rows(loader)
    assert not set(alone.values()) & set(rows(loader).values())
    assert rows(*on_ranks(cats(61), 2, naflex_loader, **options, micro_batches=2)) == alone
    assert rows(*on_ranks(cats(61), 7, naflex_loader, **options, uneven=True)) == alone
    assert rows(naflex_loader(cats(61), **options, num_workers=2)) == alone


def test_threads_and_forks_work_after_opencv_has_started_its_own():
    cv2.setNumThreads(4)
    cv2.resize(np.asarray(cat()), (2000, 2000))
    alone = rows(naflex_loader(cats(61), **SMALL, **ERASED))
    for kind in ("process", "thread"):
        workers = {"num_workers": 2, "worker_type": kind, "timeout": 60}
        assert rows(naflex_loader(cats(61), **SMALL, **ERASED, **workers)) == alone


def test_a_resume_repeats_mixing_and_erasing_and_the_callers_generators_stay():
    def generators():
        return pickle.dumps(
            [random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()]
        )

    before, options = generators(), {**SMALL, **ERASED, **MIXED}
    first, second = naflex_loader(cats(61), **options), naflex_loader(cats(61), **options)
    take(first.steps(), 2)
    second.load_state_dict(through_json(first.state_dict()))
    assert second.peek()[0]["patches"].equal(second.peek()[0]["patches"])
    whole = rows(naflex_loader(cats(61), **options, num_workers=1))
    assert rows(pickle.loads(pickle.dumps(second))) == {k: v for k, v in whole.items() if k[0] >= 2}
    assert generators() == before


def test_batches_that_are_kept_stay_as_they_were():
    loader = naflex_loader(cats(200), **SMALL, num_workers=1)
    kept = [(inputs["patches"], inputs["patches"].clone()) for inputs, _ in loader]
    assert all(patches.equal(copy) for patches, copy in kept)


@pytest.mark.parametrize("side", [200, 1600])
def test_crops_and_flips_are_in_their_ranges(side):
    ramp = np.linspace(0, 255, side) * np.ones((side // 2, 1))
    down = np.linspace(0, 255, side // 2)[:, None] * np.ones(side)
    jpeg = encoded(Image.fromarray(np.dstack([ramp, down, down]).round().astype(np.uint8)))
    options = {**WHOLE, **RAW, "scale": (0.2, 0.5), "ratio": (0.5, 1), "hflip": 0.25, "seed": 0}
    inputs, _ = naflex_loader([(jpeg, 0)] * 64, **options).peek()
    crops = [picture(inputs, row) / 255 for row in range(64)]
    widths, heights = np.array([(crop[-1, -1] - crop[0, 0])[:2] for crop in crops]).T
    areas, ratios = abs(widths) * heights, abs(widths) / heights
    assert (areas.min(), areas.max()) == pytest.approx((0.2, 0.5), abs=0.04)
    assert (ratios.min(), ratios.max()) == pytest.approx((0.5, 1), abs=0.05)
    assert 8 <= (widths < 0).sum() <= 24
    assert min(crop.min() for crop in crops) < 0.03
    assert max(crop[..., 0].max() for crop in crops) > 0.97


def test_the_hook_gets_and_gives_a_pil_image():
    loader = naflex_loader([(cat(), 0)], **WHOLE, **RAW, hflip=1, augment=ImageOps.invert)
    assert distance(picture(loader.peek()[0]), 255 - np.asarray(cat())[:, ::-1]) < 0.01
    with pytest.raises(SampleError, match="must return one of that size"):
        naflex_loader([(cat(), 0)], **WHOLE, augment=lambda image: image.reduce(2)).peek()


@pytest.mark.parametrize("mode", ["const", "rand", "pixel"])
def test_erasing_fills_one_rectangle_of_valid_patches(mode):
    options = {**WHOLE, "seq_lens": [27], "batch_divisor": 1, "seed": 0}
    plain, _ = naflex_loader([(cat(), 0)] * 56, **options).peek()
    erased, _ = naflex_loader([(cat(), 0)] * 56, **options, re_prob=0.5, re_mode=mode).peek()
    assert erased.keys() == plain.keys()
    changed = (plain["patches"] != erased["patches"]).any(2)
    assert 18 <= changed.any(1).sum() <= 38
    assert not (changed & ~plain["patch_valid"]).any()
    for row in changed.any(1).nonzero()[:, 0]:
        coords, fill = plain["patch_coord"][row, changed[row]], erased["patches"][row, changed[row]]
        assert len(coords) == (coords.amax(0) - coords.amin(0) + 1).prod() <= 12
        assert min(len(fill.unique()), 4) == {"const": 1, "rand": 3, "pixel": 4}[mode]


@pytest.mark.parametrize("alpha", ["mixup_alpha", "cutmix_alpha"])
def test_targets_say_what_was_mixed_and_filler_is_left_out(alpha):
    # Class c is all of channel c, so an image's mean colour is its true target.
    colours = 255 * np.eye(3, dtype=np.uint8)
    dataset = [(np.tile(colours[id % 3], (40 + 9 * id, 60, 1)), id % 3) for id in range(6)]
    options = {**WHOLE, **RAW, alpha: 50.0, "num_classes": 3, "mixup_off_epoch": 4, "seed": 0}
    for (inputs, targets), step in naflex_loader(dataset, **options, last_batch="pad").steps(5):
        means = [picture(inputs, row).mean((0, 1)) / 255 for row in range(64)]
        assert np.abs(means - targets.numpy()).max() < 0.01
        pure = targets.amax(1) > 0.999
        assert pure[~step.mask].all()
        assert pure.all() == (step.epoch == 4)


def test_smoothing_alone_and_targets_that_are_no_class():
    loader = naflex_loader(cats(2), **SMALL, label_smoothing=0.2, num_classes=2, shuffle=False)
    assert loader.peek()[1].numpy() == pytest.approx(np.array([[0.9, 0.1], [0.1, 0.9]]))
    with pytest.raises(SampleError, match=r"sample 2 .*below num_classes=2"):
        naflex_loader(cats(3), **SMALL, mixup_alpha=1, num_classes=2).peek()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_workers_send_bytes_and_the_device_gets_floats(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    def note_type(batch, step):
        return {"patches": batch[0]["patches"], "sent": str(batch[0]["patches"].dtype)}, batch[1]

    options = {**SMALL, "re_prob": 0.5}
    placed = {"device": device, "num_workers": 1, "batch_transform": note_type}
    loaders = naflex_loader(cats(61), **options, **placed), naflex_loader(cats(61), **options)
    for (inputs, _), (expected, _) in zip(*loaders, strict=True):
        assert (inputs["sent"], inputs["patches"].device.type) == ("torch.uint8", device)
        torch.testing.assert_close(inputs["patches"].cpu(), expected["patches"])
    noisy = [naflex_loader(cats(61), **SMALL, **ERASED, device=device).peek() for _ in range(2)]
    assert noisy[0][0]["patches"].equal(noisy[1][0]["patches"])


def test_a_batch_transform_may_add_items_but_must_keep_the_inputs_first():
    def peek(transform):
        return naflex_loader(cats(9), **SMALL, batch_transform=transform).peek()

    assert peek(lambda batch, step: (*batch, "more"))[2] == "more"
    with pytest.raises(ConfigError, match="begins with the inputs"):
        peek(lambda batch, step: batch[0])
