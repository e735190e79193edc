"""A small file cannot take gigabytes, and the largest photographs still load."""

import re
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from evenfeed import SampleError
from evenfeed.vision import image_loader, pixels
from tests.support import run_script
from tests.vision.images import cat, cats, encoded, shown

pytestmark = pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")


def black_png(width, height):
    """It has one bit a pixel, and all of it is transparent."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0),
        b"tRNS": bytes(2),
        b"IDAT": zlib.compress(bytes((1 + -(-width // 8)) * height), 1),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        len(data).to_bytes(4) + name + data + zlib.crc32(name + data).to_bytes(4)
        for name, data in chunks.items()
    )


def grey_jpeg(width, height):
    """Every block of a flat image has the same code, which for 16 by 16 pixels fills 4 bytes."""
    data = encoded(Image.new("RGB", (16, 16), (128, 128, 128)), subsampling=2)
    place = data.index(b"\xff\xc0") + 5
    header = data[:place] + struct.pack(">HH", height, width) + data[place + 4 : -6]
    return header + data[-6:-2] * (width // 16 * height // 16) + data[-2:]


@pytest.mark.parametrize("size", [(13_000, 13_000), (15_000, 15_000), (5_000_000, 1)])
def test_an_image_beyond_the_limit_is_refused_or_skipped(size):
    dataset = [*cats(1), (black_png(*size), 1)]
    with pytest.raises(SampleError, match=r"sample 1 .*too large.*MAX_IMAGE_PIXELS"):
        image_loader(dataset, batch_size=2).peek()
    loader = image_loader(dataset, batch_size=2, training=False, on_error="skip")
    assert [step.mask.tolist() for _, step in loader.steps()] == [[True, False]]


@pytest.mark.parametrize(
    ("format", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("WEBP", {}), ("TIFF", {})],
)
def test_the_setting_that_a_refusal_names_is_enough(format, options, monkeypatch):
    data = encoded(cat(400, 300), format, **({"quality": None} if format == "TIFF" else options))
    expected = shown(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 30_000 if format == "JPEG" else 65_000)
    with pytest.raises(SampleError, match="400 by 300 pixels") as caught:
        shown(data)
    Image.MAX_IMAGE_PIXELS = int(re.search(r"of ([\d_]+) or more", str(caught.value))[1])
    assert np.array_equal(shown(data), expected)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "I"])
def test_bands_give_the_pixels_of_the_whole(mode, monkeypatch):
    image = cat(300, 200).convert(mode)
    expected = shown(image)
    monkeypatch.setattr(pixels, "_PIXELS_OF_A_BAND", 7 * 200)
    assert np.array_equal(shown(image), expected)


@pytest.mark.slow
def test_large_images_within_the_limit_take_little_memory(tmp_path):
    (tmp_path / "phone.jpg").write_bytes(grey_jpeg(16320, 12240))
    (tmp_path / "scan.png").write_bytes(black_png(7000, 7000))
    script = f"""
        from pathlib import Path
        import evenfeed
        from evenfeed.vision import ResizedCrop

        def peak():
            return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

        dataset = [(Path({str(tmp_path)!r}, name), 0) for name in ("phone.jpg", "scan.png")]
        loader = evenfeed.Loader(dataset, 2, transform=ResizedCrop(training=False))
        before = peak()
        print(loader.peek()[0].mean((1, 2, 3)).tolist(), peak() - before < 150e6)
    """
    assert run_script(tmp_path, script) == "[128.0, 255.0] True\n"
