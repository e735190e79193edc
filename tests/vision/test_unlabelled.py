"""`ResizedCrop` on samples without a target."""

import io

import numpy as np
import pytest
from PIL import Image

from evenfeed import Loader, SampleError
from evenfeed.vision import ResizedCrop, image_loader


def jpeg(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(40, 50, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG")
    return encoded.getvalue()


JPEGS = [jpeg(seed) for seed in range(3)]


def cropped(samples, **options):
    return Loader(samples, 3, transform=ResizedCrop(16, **options)).peek()


def expected():
    return cropped([(data, 0) for data in JPEGS])[0]


@pytest.mark.parametrize(
    "form",
    [bytes, lambda data: Image.open(io.BytesIO(data)), lambda data: {"bytes": data, "path": None}],
)
def test_a_bare_image_gives_the_pixels(form):
    assert np.array_equal(cropped(list(map(form, JPEGS))), expected())


@pytest.mark.parametrize(("key", "options"), [("jpg", {}), ("photo", {"image_key": "photo"})])
def test_a_dict_keeps_its_other_fields(key, options):
    samples = [{"__key__": "a", key: data, "txt": b"2019"} for data in JPEGS]
    batch = cropped(samples, **options)
    assert np.array_equal(batch.pop(key), expected())
    assert batch == {"__key__": ["a"] * 3, "txt": [b"2019"] * 3}
    assert samples[0][key] is JPEGS[0]


def test_a_target_that_is_asked_for_must_be_there():
    samples = [{"jpg": data, "txt": b"a cat"} for data in JPEGS]
    with pytest.raises(SampleError, match="target_key='kind'"):
        cropped(samples, target_key="kind")
    with pytest.raises(SampleError, match="target_key=None"):
        image_loader(samples, batch_size=3, size=16, num_workers=0).peek()


def test_the_image_loader_replaces_a_damaged_image():
    samples = [(JPEGS[0][:-200] if id == 1 else JPEGS[0], id) for id in range(24)]
    options = {"size": 16, "num_workers": 0, "on_error": "replace"}
    for (_, targets), step in image_loader(samples, batch_size=4, **options).steps():
        assert step.mask.all()
        assert targets.tolist() == step.ids.tolist()
        assert len(set(targets.tolist()) - {1}) == 4
