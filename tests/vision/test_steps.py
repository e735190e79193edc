"""Which images a step holds, and how many."""

import itertools
import re
import warnings

import numpy as np
import pytest

from evenfeed import ConfigError, SampleError
from evenfeed.handle import Handle
from evenfeed.vision import naflex_loader
from tests.support import Calls, flat, on_ranks
from tests.vision.images import cats

SMALL = {"seq_lens": (4, 9, 16), "global_max_tokens": 200, "batch_divisor": 4}
SEQ_LENS = (128, 256, 576, 784, 1024)


def planned_steps(loader):
    """The real loader's steps. Reading 38 million images would add nothing to them."""
    plan = Handle(loader).plan()
    for index in range(len(loader)):
        record = plan.record(0, index)
        yield record.ids_and_draws()[0], record.real, record.spec


@pytest.mark.parametrize("size", [3, 17, 100, 1000, 1001, 4096, 10007, 50000])
def test_the_sweep(size):
    """With the sizes, 576 configurations. Budget and divisor are per rank, as timm's are."""
    refused = 0
    for world, divisor, budget in itertools.product(
        (1, 2, 3, 4, 7, 8), (1, 8, 16, 32), (4096, 16384, 65536)
    ):
        options = {"global_max_tokens": budget * world, "batch_divisor": divisor * world}
        options |= {"seq_lens": SEQ_LENS, "last_batch": "pad", "seed": 0}
        if budget < divisor * 1024:
            refused += 1
            with pytest.raises(ConfigError, match=f"global_max_tokens={divisor * 1024 * world} "):
                on_ranks(Calls(size, None), world, naflex_loader, **options)
            continue
        with warnings.catch_warnings(action="error"):
            loaders = on_ranks(Calls(size, None), world, naflex_loader, **options)
            steps = list(zip(*map(planned_steps, loaders), strict=True))
        for parts in steps:
            ((rows, spec),) = {(len(ids), spec) for ids, _, spec in parts}
            assert rows % divisor == 0
            assert budget - divisor * spec.seq_len < rows * spec.seq_len <= budget
        seen = np.concatenate([ids[:real] for parts in steps for ids, real, _ in parts])
        assert np.array_equal(np.sort(seen), np.arange(size))
    assert refused == 24


@pytest.mark.parametrize("last_batch", ["short", "pad"])
def test_ranks_deliver_each_image_once_in_equal_shapes(last_batch):
    options = {**SMALL, "micro_batches": 2, "seed": 1, "last_batch": last_batch}
    seen, weights, lengths = [], 0, set()
    loaders = on_ranks(cats(203), 2, naflex_loader, **options, mask_key="mask")
    for parts in zip(*(loader.steps() for loader in loaders), strict=True):
        assert len({inputs["patches"].shape for (inputs, _), _ in parts}) == 1
        for (inputs, targets), step in parts:
            assert inputs["patches"].shape[1] == inputs["seq_len"] == step.spec.seq_len
            assert 4 * len(targets) * inputs["seq_len"] <= 200
            seen += targets[inputs["mask"]].tolist()
            weights += step.weights.sum().item()
            lengths.add(inputs["seq_len"])
    assert sorted(seen) == list(range(203)) != seen
    assert weights == pytest.approx(len(loaders[0]) / 2)
    assert lengths == {4, 9, 16}


def test_validation_is_in_order_at_the_longest_length_without_augmentation():
    options = {**SMALL, "re_prob": 1, "mixup_alpha": 1, "num_classes": 50, "training": False}
    loader = naflex_loader(cats(50), **options, patch_size_choices=(8, 12))
    first, second = list(loader), list(loader)
    assert flat(targets.tolist() for _, targets in first) == list(range(50))
    assert {inputs["patches"].shape[1:] for inputs, _ in first} == {(16, 768)}
    assert all(
        a["patches"].equal(b["patches"]) for (a, _), (b, _) in zip(first, second, strict=True)
    )


def test_patch_sizes_come_in_their_shares():
    choices = {"patch_size_choices": (4, 8, 12), "patch_size_choice_probs": (3, 1, 0)}
    loader = naflex_loader(cats(160), seq_lens=[6], global_max_tokens=48, **choices)
    shapes = [inputs["patches"].shape for inputs, _ in loader]
    assert sorted(shapes) == [(8, 6, 4, 4, 3)] * 15 + [(8, 6, 8, 8, 3)] * 5


def test_the_loss_factor_follows_the_steps_real_size():
    loader = naflex_loader(cats(97), **SMALL, rank=1, world_size=2, seed=0, mask_key="mask")
    steps = [step for _, step in loader.steps()]
    assert {48, 20, 12} < {step.global_size for step in steps}
    for step in steps:
        factors = [loader.loss_factor(step, mode) for mode in ("linear", "sqrt", "none")]
        assert factors == pytest.approx([step.global_size / 12, (step.global_size / 12) ** 0.5, 1])
    with pytest.raises(ConfigError, match="'linear' or 'sqrt' or 'none'"):
        loader.loss_factor(steps[0], "square")


@pytest.mark.parametrize(
    "options",
    [
        {"world_size": 3},
        {"world_size": 5},
        {"world_size": 7, "micro_batches": 2},
        {"world_size": 1, "global_max_tokens": 50},
    ],
)
def test_a_refusal_names_values_that_work(options):
    options = {**SMALL, "rank": 0, "seed": 0, **options}
    with pytest.raises(ConfigError) as caught:
        naflex_loader(cats(99), **options)
    advice = re.findall(r"(\w+)=(\d+)", re.split(r"\. |, or", str(caught.value))[1])
    assert len(naflex_loader(cats(99), **options | {name: int(value) for name, value in advice}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_lens": []}, "seq_lens must list"),
        ({"seq_lens": (4, 0)}, "Each of seq_lens"),
        ({"patch_size": (16, 16, 3)}, "patch_size must be an integer or"),
        ({"patch_size_choice_probs": [1]}, "needs patch_size_choices"),
        ({"patch_size_choices": [8, 16], "patch_size_choice_probs": [1]}, "2 numbers"),
        ({"patch_size_choices": [8], "patch_size_choice_probs": [0]}, "all 0"),
        ({"scale": (1, 0.5)}, "scale must be"),
        ({"hflip": 2}, "hflip must be"),
        ({"mean": (124, 116, 104)}, "by 255"),
        ({"std": (1, 0, 1)}, "std above 0"),
        ({"mixup_alpha": 0.8}, "Pass num_classes"),
        ({"num_classes": 0}, "num_classes must be"),
        ({"re_mode": "noise"}, "re_mode must be"),
        ({"batch_size": 8}, "exactly one of global_max_tokens"),
        ({"global_batch_size": 8}, "follow from seq_lens"),
        ({"mask_key": "patch_valid"}, "another mask_key"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ConfigError, match=message):
        naflex_loader(cats(9), **SMALL | options)


def test_a_transform_makes_other_samples_into_pairs():
    records = [("name", image, target) for image, target in cats(5)]
    with pytest.raises(SampleError, match=r"must be a pair.*transform="):
        naflex_loader(records, **SMALL).peek()
    loader = naflex_loader(records, **SMALL, transform=lambda r, _: r[1:])
    assert sorted(loader.peek()[1].tolist()) == [0, 1, 2, 3, 4]
