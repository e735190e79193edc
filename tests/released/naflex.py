"""A NaFlex run that uses every kind of draw: crops, flips, `augment`, mixing and erasing."""

import numpy as np
from timm.data import rand_augment_transform

from evenfeed.vision import naflex_loader
from tests.support import take
from tests.vision.images import RAW, cat, encoded

SAVED_AFTER = 2
AUGMENTATIONS = {
    "erased": {"re_prob": 0.6, "re_mode": "pixel", "re_count": 2},
    "mixed": {"mixup_alpha": 0.8, "cutmix_alpha": 1, "label_smoothing": 0.1, "num_classes": 3},
    "augmented": {"augment": rand_augment_transform("rand-m3-n1", {}, ["Invert", "TranslateX"])},
}


def build(name):
    dataset = [(encoded(cat(90 + 9 * id, 200 - 5 * id)), id % 3) for id in range(21)]
    sizes = {"seq_lens": (6, 9), "global_max_tokens": 36, "batch_divisor": 2}
    options = {"patch_size_choices": (8, 12), "seed": 5, **RAW, **AUGMENTATIONS[name]}
    return naflex_loader(dataset, **sizes, **options)


def state(name):
    loader = build(name)
    take(loader.steps(), SAVED_AFTER)
    return loader.state_dict()


def steps(loader):
    """A patch's mean tells its crop and its flip, but not the filter that resized it."""
    return [
        {
            "ids": step.ids.tolist(),
            "coords": inputs["patch_coord"].amax(1).tolist(),
            "means": np.round(inputs["patches"].flatten(2).double().mean(2).numpy(), 3).tolist(),
            "targets": np.round(targets.double().numpy(), 4).tolist(),
        }
        for (inputs, targets), step in loader.steps()
    ]
