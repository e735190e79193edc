"""`naflex_loader` checks its arguments and puts the stages together."""

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal

from PIL import Image

from evenfeed import checks
from evenfeed.errors import ConfigError
from evenfeed.handle import Handle
from evenfeed.step import Step
from evenfeed.torch import DataLoader
from evenfeed.vision.naflex.budget import Budget
from evenfeed.vision.naflex.erasing import Erasing, Mode
from evenfeed.vision.naflex.fitting import Augmentation, Fit
from evenfeed.vision.naflex.mixing import Mixing
from evenfeed.vision.naflex.patches import Finish, Patchify, transform_batch
from evenfeed.vision.naflex.resizing import Interpolation, stop_opencv_threads

_POWERS = {"linear": 1.0, "sqrt": 0.5, "none": 0.0}
_REJECTED_OPTIONS = {
    **dict.fromkeys(
        ("batch_size", "global_batch_size", "batching", "batch_sampler"),
        "Batch sizes follow from global_max_tokens and seq_lens",
    ),
    "collate_fn": "It makes the batches itself, and batch_transform can change them",
    "is_training": "Pass training",
    **dict.fromkeys(("auto_augment", "color_jitter"), "Pass the transform itself as augment"),
}


class NaFlexLoader(DataLoader[Any]):
    """The `DataLoader` that `naflex_loader` returns. It normalises each batch on its device."""

    def __init__(self, dataset: Any, budget: Budget, finish: Finish, **rest: Any) -> None:
        self._fewest = min(budget.rows.values())
        super().__init__(dataset, batching=budget, **rest)
        handle = Handle(self)
        own = handle.config.batch_transform
        wrapped = None if own is None else partial(transform_batch, own)
        # `finish` adds the mask to the inputs, so the workers must not.
        handle.configure(finish=finish, mask_key=None, batch_transform=wrapped)

    def loss_factor(self, step: Step, mode: Literal["linear", "sqrt", "none"] = "linear") -> float:
        """What to multiply the step's mean loss by, so that larger steps count for more.

        "linear" gives `step.global_size` divided by the size of a full step of the longest
        length. "sqrt" gives the square root of that, and "none" gives 1.
        """
        power = _POWERS[checks.one_of("mode", mode, tuple(_POWERS))]
        return math.pow(step.global_size / self._fewest, power)


def naflex_loader(
    dataset: Any,
    *,
    seq_lens: Sequence[int],
    global_max_tokens: int,
    patch_size: int = 16,
    training: bool = True,
    patch_size_choices: Sequence[int] | None = None,
    patch_size_choice_probs: Sequence[float] | None = None,
    batch_divisor: int = 8,
    interpolation: Interpolation = "bicubic",
    mean: Sequence[float] = (0.485, 0.456, 0.406),
    std: Sequence[float] = (0.229, 0.224, 0.225),
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    hflip: float = 0.5,
    augment: Callable[[Image.Image], Image.Image] | None = None,
    mixup_alpha: float = 0.0,
    cutmix_alpha: float = 0.0,
    mixup_prob: float = 1.0,
    mixup_off_epoch: int = 0,
    label_smoothing: float = 0.0,
    num_classes: int | None = None,
    re_prob: float = 0.0,
    re_mode: Mode = "const",
    re_count: int = 1,
    **loader_options: Any,
) -> NaFlexLoader:
    """Normalised `(inputs, targets)` for timm's `NaFlexVit`, from `(image, target)` samples.

    Args:
        dataset: An image in it is encoded bytes, a path, a PIL image or an array.
        seq_lens: Each step takes one, and its images are resized to at most that many patches.
        global_max_tokens: The most that rows times length may be in an update, over all ranks.
        training: False gives whole images, in order, at the longest length and `patch_size`.
        patch_size_choices: In training, each step takes one of these in place of `patch_size`.
        patch_size_choice_probs: Their shares of the steps. Equal by default.
        batch_divisor: Divides the rows of every full step, over all ranks.
        scale: The range of the random crop's share of the area.
        ratio: The range of its aspect ratio, relative to the image's.
        hflip: The probability of mirroring.
        augment: Takes and returns a PIL image, after resizing. RandAugment goes here.
        mixup_prob: The probability that a batch is mixed, if either alpha is above 0.
        mixup_off_epoch: The first epoch without mixing. With 0, it never stops.
        num_classes: Needed to mix or smooth, which makes targets `[rows, num_classes]`.
        re_prob: The probability of erasing from 1 to `re_count` rectangles of an image's patches.
        re_mode: Fill them with zeros (`"const"`), a random colour (`"rand"`) or noise (`"pixel"`).
        loader_options: Those of `evenfeed.torch.DataLoader`. `shuffle` defaults to `training`.
    """
    for name in sorted(_REJECTED_OPTIONS.keys() & loader_options.keys()):
        raise ConfigError(f"naflex_loader takes no {name}. {_REJECTED_OPTIONS[name]}.")
    lengths = _check_sizes("seq_lens", seq_lens)
    one_size = {checks.integer("patch_size", patch_size, 1): 1.0}
    choices = _patch_size_probs(patch_size_choices, patch_size_choice_probs)
    mixing = _make_mixing(
        num_classes, mixup_alpha, cutmix_alpha, mixup_prob, mixup_off_epoch, label_smoothing
    )
    erasing: Erasing | None = Erasing(
        _check_number("re_prob", re_prob, 0, 1),
        checks.one_of("re_mode", re_mode, ("const", "rand", "pixel")),
        checks.integer("re_count", re_count, 1),
    )
    augmentation: Augmentation | None = Augmentation(
        _check_range("scale", scale, 1),
        _check_range("ratio", ratio),
        _check_number("hflip", hflip, 0, 1),
        checks.function("augment", augment),
        mixing,
        erasing,
    )
    if not checks.flag("training", training):
        lengths = [max(lengths)]
        choices = {}
        augmentation = mixing = erasing = None

    budget = Budget(
        lengths,
        checks.integer("global_max_tokens", global_max_tokens, 1),
        checks.integer("batch_divisor", batch_divisor, 1),
        choices or one_size,
    )
    fit = Fit(
        checks.function("transform", loader_options.pop("transform", None)),
        checks.one_of("interpolation", interpolation, ("bicubic", "bilinear")),
        augmentation,
    )
    finish = Finish(
        *_check_statistics(mean, std), erasing, _check_mask_key(loader_options.get("mask_key"))
    )
    if loader_options.get("sampler") is None and loader_options.get("shuffle") is None:
        loader_options["shuffle"] = training
    stop_opencv_threads()  # This must happen before any worker is forked.
    collate = Patchify(flat=not choices, mixing=mixing)
    return NaFlexLoader(
        dataset, budget, finish, transform=fit, collate_fn=collate, **loader_options
    )


def _patch_size_probs(choices: Any, probs: Any) -> dict[int, float]:
    if choices is None:
        if probs is not None:
            raise ConfigError("patch_size_choice_probs needs patch_size_choices. Pass both.")
        return {}
    sides = _check_sizes("patch_size_choices", choices)
    given = [1] * len(sides) if probs is None else probs
    shares = _check_numbers("patch_size_choice_probs", given, len(sides))
    if not any(shares):
        raise ConfigError("patch_size_choice_probs are all 0. Make one of them positive.")
    return dict(zip(sides, shares, strict=True))


def _make_mixing(
    classes: Any, mixup: Any, cutmix: Any, prob: Any, off_epoch: Any, smoothing: Any
) -> Mixing | None:
    mixing = Mixing(
        0 if classes is None else checks.integer("num_classes", classes, 1),
        _check_number("mixup_alpha", mixup),
        _check_number("cutmix_alpha", cutmix),
        _check_number("mixup_prob", prob, 0, 1),
        checks.integer("mixup_off_epoch", off_epoch, 0),
        _check_number("label_smoothing", smoothing, 0, 1),
    )
    if not (mixup or cutmix or smoothing):
        return None
    if classes is None:
        raise ConfigError("Mixing and label smoothing make soft targets. Pass num_classes.")
    return mixing


def _check_statistics(mean: Any, std: Any) -> tuple[list[float], list[float]]:
    means = _check_numbers("mean", mean, 3, -math.inf)
    stds = _check_numbers("std", std, 3)
    if max(means) > 1 or not all(stds):
        raise ConfigError(
            f"mean={mean} and std={std} must be for pixels from 0 to 1, with std above 0. Divide "
            "values that are for 0 to 255 by 255."
        )
    return means, stds


def _check_mask_key(key: Any) -> Any:
    if key in ("patches", "patch_coord", "patch_valid", "seq_len"):
        raise ConfigError(f"Batches already have a {key!r}. Choose another mask_key.")
    return key


def _check_number(name: str, value: Any, minimum: float = 0, maximum: float = math.inf) -> float:
    real = isinstance(value, numbers.Real) and math.isfinite(value)
    if not (real and minimum <= float(value) <= maximum):
        if minimum == -math.inf:
            bound = ""
        elif maximum == math.inf:
            bound = f" of at least {minimum}"
        else:
            bound = f" from {minimum} to {maximum}"
        raise ConfigError(f"{name} must be a finite number{bound}, not {value!r}.")
    return float(value)


def _check_numbers(name: str, values: Any, count: int, minimum: float = 0) -> list[float]:
    listed = _as_list(values)
    if len(listed) != count:
        raise ConfigError(f"{name} must have {count} numbers, not {values!r:.100}.")
    return [_check_number(f"Each of {name}", value, minimum) for value in listed]


def _check_range(name: str, values: Any, maximum: float = math.inf) -> tuple[float, float]:
    low, high = _check_numbers(name, values, 2)
    if not 0 < low <= high <= maximum:
        bound = f" <= {maximum}" if maximum < math.inf else ""
        raise ConfigError(f"{name} must be (low, high) with 0 < low <= high{bound}, not {values}.")
    return low, high


def _check_sizes(name: str, values: Any) -> list[int]:
    listed = [checks.integer(f"Each of {name}", value, 1) for value in _as_list(values)]
    if not listed or len(set(listed)) < len(listed):
        raise ConfigError(f"{name} must list one or more different integers, not {values!r:.100}.")
    return listed


def _as_list(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, Iterable) else [values]
