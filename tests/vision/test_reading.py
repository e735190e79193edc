"""Images as people have them come out right, or are refused by name."""

import io
import os
import pickle

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from evenfeed import ConfigError, SampleError
from evenfeed.vision import ImageFolder, naflex_loader
from tests.support import run_script
from tests.vision.images import RAW, cat, cats, distance, encoded, picture, shown

COLOUR, GREY = np.asarray(cat()), np.asarray(cat().convert("L"))
DEEP = GREY.astype(np.uint16) * 257

IN_COLOUR = {
    "JPEG": lambda: encoded(cat()),
    "progressive": lambda: encoded(cat(), progressive=True),
    "trailing bytes": lambda: encoded(cat()) + b"\r\n",
    "broken EXIF": lambda: encoded(cat(), exif=b"Exif\0\0nonsense"),
    "CMYK": lambda: encoded(cat().convert("CMYK")),
    "palette": lambda: encoded(cat().quantize(method=Image.Quantize.MEDIANCUT), "GIF"),
    "WebP": lambda: encoded(cat(), "WEBP", lossless=True),
    "bytes in an array": lambda: np.frombuffer(encoded(cat()), np.uint8),
    "PIL": cat,
    "PIL, not yet loaded": lambda: Image.open(io.BytesIO(encoded(cat()))),
    "array": lambda: COLOUR,
    "floats": lambda: COLOUR / 255,
    "tensor, channels first": lambda: torch.tensor(COLOUR).permute(2, 0, 1),
}
IN_GREY = {
    "JPEG": lambda: encoded(Image.fromarray(GREY)),
    "opaque alpha": lambda: encoded(cat().convert("LA"), "PNG"),
    "16-bit PNG": lambda: encoded(Image.fromarray(DEEP), "PNG"),
    "16-bit PGM": lambda: b"P5 96 64 65535\n" + DEEP.astype(">u2").tobytes(),
    "16-bit array": lambda: DEEP,
}


@pytest.mark.parametrize("form", IN_COLOUR)
def test_colour(form):
    assert distance(shown(IN_COLOUR[form]()), COLOUR) < 2.5


@pytest.mark.parametrize("form", IN_GREY)
def test_grey(form):
    assert distance(shown(IN_GREY[form]()), np.dstack([GREY] * 3)) < 2


def test_what_is_transparent_is_white():
    alpha = np.repeat(np.array([255, 102, 0], np.uint8), 32) * np.ones((64, 1), np.uint8)
    expected = 255 - (255 - COLOUR) * (alpha[..., None] / 255)
    png = encoded(Image.fromarray(np.dstack([COLOUR, alpha])), "PNG")
    assert distance(shown(png), expected) < 0.3
    assert shown(encoded(Image.new("P", (96, 64)), "PNG", transparency=0)).min() > 254.9


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("format", "factor"), [("JPEG", 1), ("JPEG", 8), ("PNG", 1), ("WEBP", 1), ("TIFF", 1)]
)
def test_exif_orientation(orientation, format, factor):
    stored = cat(96 * factor, 64 * factor).copy()
    (exif := stored.getexif())[274] = orientation
    stored.info["exif"] = exif.tobytes()
    stored.save(out := io.BytesIO(), format, exif=exif)
    upright = ImageOps.exif_transpose(stored).reduce(factor)
    assert distance(shown(out.getvalue()), upright) < 6
    assert distance(shown(Image.open(out)), upright) < 6


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (5000, 2), (17, 4001)])
@pytest.mark.parametrize("training", [True, False])
def test_extreme_shapes(size, training):
    dataset = [(encoded(Image.new("RGB", size, (200, 100, 50))), 0)] * 16
    loader = naflex_loader(dataset, seq_lens=[32], global_max_tokens=512, training=training, **RAW)
    inputs, _ = loader.peek()
    for row in range(16):
        assert np.abs(picture(inputs, row) - (200, 100, 50)).max() < 3


def test_shrinking_does_not_alias():
    stripes = np.tile(np.array([0, 255], np.uint8), (333, 250))
    for image in (stripes, encoded(Image.fromarray(stripes))):
        assert np.abs(shown(image)[:, 2:-2] - 127.5).max() < 8


def giant():
    jpeg = bytearray(encoded(cat()))
    at = jpeg.index(b"\xff\xc0") + 5
    jpeg[at : at + 4] = (60000).to_bytes(2) * 2
    return bytes(jpeg)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (encoded(cat())[:2000], "truncated"),
        (encoded(cat())[:100], "[Tt]runcated"),
        (encoded(cat(), "PNG")[:2000], "truncated"),
        (b"", "0 bytes"),
        (b"<html>Not found", "no format.*<html>"),
        (giant(), "too large.*MAX_IMAGE_PIXELS"),
        ("missing.jpg", "missing.jpg"),
        (None, "NoneType is not an image"),
        (COLOUR - 0.5, "floats from 0 to 1"),
        (np.zeros((9, 9, 9), np.uint8), r"shape \(9, 9, 9\)"),
        (np.zeros((0, 9, 3), np.uint8), "9 by 0 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_names_its_sample(image, message):
    loader = naflex_loader([*cats(5), (image, 0)], seq_lens=[16], global_max_tokens=128)
    with pytest.raises(SampleError, match=f"sample 5 .*{message}") as caught:
        loader.peek()
    assert caught.value.ids == (5,)


def test_a_jpeg_with_data_missing_is_an_error_and_one_with_stray_bytes_is_not():
    jpeg = encoded(cat())
    with pytest.raises(SampleError, match="truncated or damaged"):
        shown(jpeg[: len(jpeg) // 3] + jpeg[-2:])
    assert distance(shown(jpeg[:-2] + b"stray" * 9 + jpeg[-2:]), shown(jpeg)) < 0.01


def test_eight_bit_values_in_a_wide_mode_are_not_black():
    assert distance(shown(cat().convert("I")), shown(cat().convert("L"))) == 0


def test_a_folder(tmp_path):
    names = ["Émus/b/1.JPG", "Émus/a.jpeg", "cats/png.jpg", "cats/cut.jpg", "cats/notes.txt"]
    names += ["cats/._png.jpg", ".ipynb_checkpoints/x.jpg", "__MACOSX/cats/x.jpg", "bats/Thumbs.db"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(encoded(cat(), "PNG" if "png" in name else "JPEG"))
    (tmp_path / "cats/cut.jpg").write_bytes(encoded(cat())[:2000])
    (tmp_path / "cats/again").symlink_to(tmp_path / "cats")
    folder = pickle.loads(pickle.dumps(ImageFolder(tmp_path)))
    assert folder.classes == ["bats", "cats", "Émus"]
    assert [(os.path.relpath(path, tmp_path), target) for path, target in folder] == [
        ("cats/cut.jpg", 1),
        ("cats/png.jpg", 1),
        ("Émus/a.jpeg", 2),
        ("Émus/b/1.JPG", 2),
    ]
    assert distance(shown(folder[1][0]), COLOUR) < 0.01
    with pytest.raises(SampleError, match=r"cats/cut\.jpg is truncated"):
        shown(folder[0][0])

    assert ImageFolder(tmp_path, ["Émus", "rats", "cats", "bats"]).targets.tolist() == [0, 0, 2, 2]
    with pytest.raises(ConfigError, match=r"classes lacks: \['bats'"):
        ImageFolder(tmp_path, ["cats"])
    with pytest.raises(ConfigError, match="no image in a subfolder"):
        ImageFolder(tmp_path / "bats")
    with pytest.raises(ConfigError, match="not a folder"):
        ImageFolder(tmp_path / "rats")


def test_the_package_imports_little_and_names_its_extra(tmp_path):
    script = """
        import sys
        from evenfeed.vision import ImageFolder
        print({"torch", "timm", "cv2", "PIL"} & set(sys.modules))
        sys.modules["cv2"] = None  # as if it were not installed
        try:
            from evenfeed.vision import naflex_loader
        except ImportError as error:
            print(error)
    """
    imported, error = run_script(tmp_path, script).splitlines()
    assert imported == "set()"
    assert "naflex extra" in error
