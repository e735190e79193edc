"""`decode="gpu"` on a CUDA device. Without one, the same programs run on the CPU, and are short."""

import io
import unittest
import warnings

import torch

import evenfeed
from evenfeed import vision
from tests.gpu.test_frameworks import needs
from tests.gpu.test_torch import DEVICE, HAS_GPU

RAW = {"seed": 0, "mean": (0, 0, 0), "std": (1 / 255,) * 3}  # Normalising then leaves 0 to 255.
SIDE = 224 if HAS_GPU else 24
COUNT = 256 if HAS_GPU else 7
MIXED = {"re_prob": 0.5, "mixup_alpha": 1, "cutmix_alpha": 1, "num_classes": COUNT}


def photographs(subsampling="4:4:4"):
    """These are too small for the CPU's path to decode them at a reduced scale."""
    from benchmarks.photographs import jpegs

    files = jpegs(SIDE * 2 - 2, 95, subsampling)
    return [(files[id % len(files)], id) for id in range(COUNT)]


def resaved(data, mode, format="JPEG", orientation=1, **options):
    from PIL import Image

    exif = Image.Exif()
    exif[274] = orientation
    out = io.BytesIO()
    Image.open(io.BytesIO(data)).convert(mode).save(out, format, exif=exif, **options)
    return out.getvalue()


@needs("simplejpeg")
@needs("skimage")
@needs("sklearn")
@needs("torchcodec")
@needs("triton")
class Decoding(unittest.TestCase):
    def setUp(self):
        # A file that the GPU refuses would only warn.
        self.enterContext(
            warnings.catch_warnings(action="error", category=evenfeed.EvenfeedWarning)
        )

    def compare(self, make, dataset, levels=0.5, **options):
        options |= {"batch_size": 32, "device": DEVICE, **RAW}
        on_gpu = make(dataset, decode="gpu", **options)
        worst = 0
        for batches in zip(on_gpu, make(dataset, **options), strict=True):
            found, expected = (x["patches"] if isinstance(x, dict) else x for x, _ in batches)
            assert found.device == DEVICE
            assert found.stride() == expected.stride()
            torch.testing.assert_close(batches[0][1], batches[1][1])
            worst = max(worst, (found - expected).abs().flatten(1).mean(1).max().item())
        assert worst < levels, worst

    def test_crops_match_the_cpus(self):
        for options in (
            {"interpolation": "random", "vflip": 0.5, "channels_last": True},
            {"training": False, "interpolation": "bicubic"},
            {"channels": 1},
            MIXED,
        ):
            with self.subTest(options):
                self.compare(vision.image_loader, photographs(), size=SIDE, **options)

    def test_subsampled_colour_is_close(self):
        # nvJPEG repeats the samples of colour where libjpeg interpolates them.
        for subsampling in ("4:2:2", "4:2:0"):
            with self.subTest(subsampling):
                self.compare(vision.image_loader, photographs(subsampling), 2, size=SIDE)

    def test_odd_images_are_in_their_rows(self):
        data = photographs()[1][0]
        files = [resaved(data, "L"), resaved(data, "CMYK"), resaved(data, "RGBA", "PNG")]
        files += [resaved(data, "RGB", progressive=True), resaved(data, "RGB", keep_rgb=True)]
        files += [resaved(data, "RGB", subsampling=0, restart_marker_rows=1), data + b"\r\n"]
        files += [resaved(data, "RGB", orientation=n, subsampling=0) for n in range(1, 9)]
        self.compare(vision.image_loader, [(x, id) for id, x in enumerate(files)], size=SIDE)

    def test_a_damaged_file_names_its_sample(self):
        dataset = photographs()[:4]
        dataset[2] = (dataset[2][0][:-200] + b"\xff\xd9", 2)
        loader = vision.image_loader(dataset, batch_size=4, decode="gpu", device=DEVICE)
        with self.assertRaisesRegex(evenfeed.SampleError, "sample 2"):  # noqa: PT027
            loader.peek()

    @needs("timm")
    def test_naflex_matches_the_cpus(self):
        options = {"seq_lens": [256], "patch_size": max(SIDE // 16, 2)}
        self.compare(vision.naflex_loader, photographs(), **options)
        # timm's Mixup rounds bytes down, which the kernel rounds to the nearest.
        self.compare(vision.naflex_loader, photographs(), 1, **options, **MIXED)

    def test_batches_reach_a_busy_device_intact(self):
        """Memory that was reused too early would show, since the trainer's stream lags behind."""
        dataset = photographs()
        dataset[::5] = [(resaved(data, "RGB", "PNG"), id) for data, id in dataset[::5]]
        options = {"size": SIDE, "batch_size": 8 if HAS_GPU else 2, "decode": "gpu", **RAW}
        expected = [x.cpu() for x, _ in vision.image_loader(dataset, device=DEVICE, **options)]
        work = torch.randn((8192, 8192) if HAS_GPU else (8, 8), device=DEVICE)
        found = []
        with vision.image_loader(dataset, device=DEVICE, num_workers=2, **options) as loader:
            for images, _ in loader:
                work @ work
                found.append(images.clone())
        assert torch.cat(found).cpu().equal(torch.cat(expected))
