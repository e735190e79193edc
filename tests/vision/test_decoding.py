"""Decoding a part of a JPEG and resizing it give what Pillow gives for the whole."""

import io

import numpy as np
import pytest
import simplejpeg
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from evenfeed.vision.boxes import Span
from evenfeed.vision.decoding import Picture
from evenfeed.vision.jpeg import Jpeg
from tests.support import run_script
from tests.vision.images import cat, distance, encoded

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
KINDS = {
    "4:4:4": {},
    "4:2:2": {"subsampling": 1},
    "4:2:0": {"subsampling": 2},
    "with a thumbnail's header": {"comment": b"\xff\xc0\x00\x11\x08\x00\x08\x00\x08"},
    "progressive": {"progressive": True},
    "restart markers": {"restart_marker_rows": 1},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(203, 171), (5, 90)])
def test_the_first_rows_are_those_of_a_whole_decode(kind, channels, size):
    data = encoded(cat(*size), **KINDS[kind])
    header = Image.open(io.BytesIO(data))
    for factor in (1, 2, 4, 8):
        whole = Jpeg(data, header, may_stop_early=False).decode(channels, factor, 1)
        assert whole.shape == (-(-size[1] // factor), -(-size[0] // factor), channels)
        known = Jpeg(data, header, may_stop_early=True)
        known.decode(channels, factor, 1)
        for rows in range(1, len(whole)):
            part = known.decode(channels, factor, rows)
            assert np.array_equal(part[:rows], whole[:rows])
            assert len(part) == (len(whole) if kind == "progressive" else min(rows + 2, len(whole)))


def test_a_jpeg_is_decoded_no_finer_and_no_further_than_needed(monkeypatch, record):
    shapes = []
    decode = simplejpeg.decode_jpeg

    def noting(*arguments, **options):
        shapes.append((options["min_height"], options["min_width"]))
        return decode(*arguments, **options)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", noting)
    picture = Picture(encoded(cat(800, 400)), partial_decode=True)
    for side in (80, 320, 81, 80, 21, 4):
        picture.resized(Span(0, 160), Span(0, 160), (side, side), "bilinear", 1)
    assert shapes == [(200, 400), (163, 800), (164, 800), (83, 400), (44, 200), (27, 100)]


def spans(side):
    ends = st.lists(st.integers(0, side * 4), min_size=2, max_size=2, unique=True).map(sorted)
    return st.builds(
        lambda at, back: Span(at[0] / 4, (at[1] - at[0]) / 4, back), ends, st.booleans()
    )


@given(
    spans(64),
    spans(96),
    st.tuples(st.integers(1, 150), st.integers(1, 150)),
    st.sampled_from(list(FILTERS)),
    st.sampled_from(["RGB", "L"]),
)
def test_any_box_and_size_match_pillow(rows, columns, size, filter, mode):
    image = cat().convert(mode)
    box = (columns.start, rows.start, columns.start + columns.length, rows.start + rows.length)
    expected = image.resize(size[::-1], FILTERS[filter], box)
    expected = ImageOps.flip(expected) if rows.is_reversed else expected
    expected = ImageOps.mirror(expected) if columns.is_reversed else expected
    found = Picture(image, len(mode)).resized(rows, columns, size, filter, 1)
    # The two round between their passes, and take the axes in opposite orders.
    assert np.abs(found - np.atleast_3d(expected).astype(int)).max() <= 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_of_a_turned_photograph_stays_in_place_at_a_reduced_scale(orientation):
    stored = cat(903, 605)
    exif = Image.Exif()
    exif[274] = orientation
    data = encoded(stored, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    expected = upright.resize((60, 50), FILTERS["bilinear"], (101, 33, 541, 463))
    found = Picture(data, partial_decode=True).resized(
        Span(33, 430), Span(101, 440), (50, 60), "bilinear", 1
    )
    assert distance(found, expected) < 0.7


@pytest.mark.slow
def test_the_crops_need_neither_torch_nor_timm(tmp_path):
    (tmp_path / "cat.jpg").write_bytes(encoded(cat()))
    script = f"""
        import sys
        sys.modules["torch"] = sys.modules["timm"] = None  # This is as if they were not installed.
        from evenfeed.jax import DataLoader
        from evenfeed.vision import CropFlipNormalize, ResizedCrop

        normalize = CropFlipNormalize(0.5, 0.5, padding=0, flip=False)
        dataset = [({str(tmp_path / "cat.jpg")!r}, 7)] * 4
        loader = DataLoader(dataset, 4, transform=ResizedCrop(32), batch_transform=normalize)
        images, targets = loader.peek()
        sums = images.sum((1, 2, 3)).tolist()
        print(images.shape, images.dtype, targets.tolist(), len(set(sums)))
    """
    assert run_script(tmp_path, script) == "(4, 32, 32, 3) float32 [7, 7, 7, 7] 4\n"
