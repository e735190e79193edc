import numpy as np
import pytest
import torch

from evenfeed import ConfigError, Loader
from evenfeed.torch import DataLoader
from evenfeed.vision import CropFlipNormalize
from tests.support import on_ranks, updates

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
IMAGES = np.random.default_rng(0).integers(256, size=(200, 6, 9, 3), dtype=np.uint8)


def in_numpy(images, draws, mean, std, padding, flip):
    padded = np.pad(images, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    crops = []
    for image, (y, x, coin) in zip(padded, draws, strict=True):
        top, left = int(y * (2 * padding + 1)), int(x * (2 * padding + 1))
        crop = image[top : top + images.shape[1], left : left + images.shape[2]]
        crops.append(crop[:, ::-1] if flip and coin < 0.5 else crop)
    return (np.stack(crops) / 255 - mean) / std


@pytest.mark.parametrize(
    ("padding", "flip", "layout", "input_layout"),
    [
        (2, True, "NHWC", "NHWC"),
        (2, True, "NCHW", "NHWC"),
        (7, True, "NHWC", "NCHW"),
        (0, False, "NCHW", "NCHW"),
    ],
)
def test_it_equals_its_statement_in_numpy(padding, flip, layout, input_layout):
    given = IMAGES if input_layout == "NHWC" else IMAGES.transpose(0, 3, 1, 2)
    transform = CropFlipNormalize(
        MEAN, STD, padding=padding, flip=flip, layout=layout, input_layout=input_layout
    )
    for batch, step in Loader(given, 128, shuffle=True, batch_transform=transform).steps(2):
        draws = step.random(3, key="CropFlipNormalize")
        expected = in_numpy(IMAGES[step.ids], draws, MEAN, STD, padding, flip)
        assert batch.dtype == np.float32
        ours = batch if layout == "NHWC" else batch.transpose(0, 2, 3, 1)
        np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_grey_images_gain_a_channel_and_every_crop_and_flip_occurs():
    grey = np.tile(np.arange(1, 26, dtype=np.uint8).reshape(5, 5), (2000, 1, 1))
    batch = Loader(grey, 2000, batch_transform=CropFlipNormalize(0, 1, padding=1)).peek()
    assert batch.shape == (2000, 5, 5, 1)
    counts = np.unique(batch, axis=0, return_counts=True)[1]
    assert (len(counts), counts.min() > 70) == (3 * 3 * 2, True)


def test_it_is_the_same_on_any_hardware_and_gives_torch_tensors():
    options = {
        "global_batch_size": 24,
        "shuffle": True,
        "batch_transform": CropFlipNormalize(MEAN, STD, padding=2),
    }
    expected = updates(on_ranks(IMAGES, 1, **options))
    assert updates(on_ranks(IMAGES, 2, micro_batches=3, num_workers=1, **options)) == expected
    images, labels = DataLoader(
        [(torch.from_numpy(image), 7) for image in IMAGES], seed=0, **options
    ).peek()
    assert (images.tolist(), labels.tolist()) == (expected[0], [7] * 24)


def test_a_key_chooses_among_several_images():
    transform = CropFlipNormalize(MEAN, STD, padding=2, key="b")
    batch = Loader({"a": IMAGES, "b": IMAGES}, 4, batch_transform=transform).peek()
    assert (batch["a"].dtype, batch["b"].dtype) == (np.uint8, np.float32)


@pytest.mark.parametrize(
    ("dataset", "arguments", "match"),
    [
        (IMAGES, [(125, 123, 114), STD], "Divide byte values by 255"),
        (IMAGES, [MEAN, 0], "scale from 0 to 1"),
        (IMAGES, [MEAN, STD[:2]], "one a channel"),
        (IMAGES / 255, [MEAN, STD], "no ToTensor"),
        ({"a": IMAGES, "b": IMAGES}, [MEAN, STD], "found 2 uint8 arrays"),
        (IMAGES.transpose(0, 3, 1, 2), [MEAN, STD], "9 channels.*input_layout"),
        (IMAGES.transpose(0, 3, 1, 2), [0.5, 0.5], "9 channels.*input_layout"),
    ],
)
def test_bad_use(dataset, arguments, match):
    with pytest.raises(ConfigError, match=match):
        Loader(dataset, 4, batch_transform=CropFlipNormalize(*arguments)).peek()
