"""Images are normalised and erased on a CUDA device just as they are on the CPU."""

import unittest

import numpy as np
import torch

from evenfeed import vision
from tests.gpu.test_frameworks import needs
from tests.gpu.test_torch import DEVICE, HAS_GPU

PIXELS = np.random.default_rng(0).integers(256, size=(50, 90, 120, 3), dtype=np.uint8)
IMAGES = list(zip(PIXELS, range(50), strict=True))
AUGMENTED = {"seed": 0, "re_prob": 0.5, "mixup_alpha": 1, "cutmix_alpha": 1, "num_classes": 50}


@unittest.skipUnless(HAS_GPU, "needs a CUDA device")
@needs("simplejpeg")
class Images(unittest.TestCase):
    def test_image_loader(self):
        for options in ({}, {"img_dtype": torch.bfloat16, "channels_last": True}):
            options |= {"batch_size": 8, **AUGMENTED}
            on_device = vision.image_loader(IMAGES, **options, num_workers=2, device=DEVICE)
            on_host = vision.image_loader(IMAGES, **options)
            for found, expected in zip(on_device, on_host, strict=True):
                assert found[0].device == found[1].device == DEVICE
                assert found[0].stride() == expected[0].stride()
                torch.testing.assert_close(found, expected, check_device=False)

    def test_noise_is_the_same_for_any_batch_size(self):
        def images(rows):
            options = {"seed": 0, "re_prob": 1, "re_mode": "pixel", "device": DEVICE}
            return torch.cat(
                [x for x, _ in vision.image_loader(IMAGES, batch_size=rows, **options)]
            )

        assert images(8).equal(images(5))

    @needs("timm")
    def test_naflex_loader(self):
        for options in ({}, {"img_dtype": torch.float16, "patchify_channels_last": False}):
            options |= {"batch_size": 8, "seq_lens": (16, 64), **AUGMENTED}
            on_device = vision.naflex_loader(IMAGES, **options, num_workers=2, device=DEVICE)
            on_host = vision.naflex_loader(IMAGES, **options)
            for found, expected in zip(on_device, on_host, strict=True):
                assert found[0]["patches"].device == DEVICE
                torch.testing.assert_close(found, expected, check_device=False)
