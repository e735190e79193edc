"""Damage in an image file is an error by default, and a harmless oddity changes no pixel."""

import errno
import io
import re
import shutil
from functools import cache

import datasets
import numpy as np
import PIL
import pytest
import simplejpeg
import timm.data
import torch
import torchvision
from PIL import Image

from evenfeed import SampleError, vision
from evenfeed.errors import FileError
from evenfeed.vision import image_loader, naflex_loader, sound_jpegs
from evenfeed.vision.boxes import Span
from evenfeed.vision.decoding import Picture
from tests.vision.images import cat, cats, distance, encoded

KINDS = {
    "baseline": ("RGB", {"subsampling": 2}),
    "progressive": ("RGB", {"progressive": True}),
    "grey": ("L", {}),
    "restart markers": ("RGB", {"restart_marker_rows": 1}),
    "CMYK": ("CMYK", {}),
    # Only Pillow decodes these three.
    "subsampled CMYK": ("CMYK", {"subsampling": 2}),
    "progressive subsampled CMYK": ("CMYK", {"subsampling": 2, "progressive": True}),
    "subsampled CMYK with restarts": ("CMYK", {"subsampling": 2, "restart_marker_rows": 1}),
}
SCAN = b"\xff\xda"


@cache
def sound(kind="baseline"):
    mode, options = KINDS[kind]
    image = cat(320, 240).convert(mode)
    if mode == "CMYK":  # Pillow's conversion uses no black ink.
        image = Image.merge(mode, [*image.split()[:3], image.getchannel("C")])
    return encoded(image, **options)


def before(marker, data, extra):
    place = data.rindex(marker)
    return data[:place] + extra + data[place:]


def without_coefficients(data):
    """Some phones leave zeros where a sequential scan should say that it has all coefficients."""
    start = data.index(SCAN) + 2
    stop = start + int.from_bytes(data[start : start + 2])
    return data if b"\xff\xc2" in data else data[: stop - 3] + bytes(3) + data[stop:]


ODDITIES = {
    "none": lambda data: data,
    "JFIF 2": lambda data: data[:2] + b"\xff\xe0\0\x10JFIF\0\2\1\0\0\1\0\1\0\0" + data[2:],
    "bytes in the header": lambda data: before(b"\xff\xdb", data, b"\x93\x07 junk"),
    "a broken profile": lambda data: data[:2] + b"\xff\xe2\0\x12ICC_PROFILE\0\5\1ab" + data[2:],
    "an incomplete scan header": without_coefficients,
    "zeros before the end": lambda data: before(b"\xff\xd9", data, bytes(3000)),
    "text before the end": lambda data: before(b"\xff\xd9", data, b"Written by a camera. " * 3),
    "a few bytes before the end": lambda data: before(b"\xff\xd9", data, bytes(range(15))),
    "a pattern before the end": lambda data: before(b"\xff\xd9", data, b"\xaa\x55" * 9),
    "zeros before the last tables": lambda data: before(b"\xff\xc4", data, bytes(40)),
    "aligned intervals": lambda data: data.replace(b"\xff\xd3", bytes(9) + b"\xff\xd3"),
    "a second image after the end": lambda data: data + sound() + b"\r\n",
}


def cut(data, place=None):
    """By default, the end of the last scan is missing."""
    if place is None:
        return data[:-1500] + data[-2:]
    return data[:place] + data[place + 1500 :]


def top(data, side=40):
    """A crop that lies above all damage."""
    picture = Picture(data, partial_decode=True)
    return picture.resized(Span(0, 40), Span(0, 320), (side, side), "bilinear", 1)


def whole(data):
    return Picture(data).resized(Span(0, 240), Span(0, 320), (240, 320), "bilinear", 1)


def oddities(kind):
    """A check of a file that only Pillow decodes starts a process, so those get few."""
    names = ["none", "JFIF 2", "zeros before the end"] if "subsampled" in kind else ODDITIES
    return [(name, ODDITIES[name]) for name in names]


@pytest.mark.parametrize("kind", KINDS)
def test_an_oddity_changes_no_pixel(kind):
    expected = whole(sound(kind))
    assert distance(expected, Image.open(io.BytesIO(sound(kind))).convert("RGB")) <= 1
    for name, change in oddities(kind):
        # Pillow decodes a file with an odd header, and rounds CMYK differently.
        most = 2 if kind == "CMYK" else 0
        assert np.abs(whole(change(sound(kind))) - expected.astype(int)).max() <= most, name


@pytest.mark.parametrize("kind", KINDS)
def test_missing_data_is_found_below_the_crop_and_behind_any_oddity(kind):
    top(sound(kind))
    for name, change in oddities(kind):
        # libjpeg complains of the first interval that is aligned, and so of nothing after it.
        if name != "aligned intervals":
            with pytest.raises(ValueError, match="truncated or damaged"):
                top(change(cut(sound(kind))))


@pytest.mark.parametrize("kind", ["baseline", "grey", "CMYK", "progressive"])
def test_every_flipped_bit_that_libjpeg_reports_is_found(kind):
    reported = 0
    for place in range(1000, len(sound(kind)) - 100, len(sound(kind)) // 150):
        damaged = bytearray(sound(kind))
        damaged[place] ^= 0x10
        try:
            simplejpeg.decode_jpeg(damaged)
        except ValueError:
            reported += 1
            with pytest.raises(ValueError, match="truncated or damaged"):
                top(damaged)
    assert reported > 10


@pytest.mark.parametrize("kind", list(KINDS)[5:])
def test_repeated_data_is_found_in_a_file_that_only_pillow_decodes(kind):
    with pytest.raises(ValueError, match="truncated or damaged"):
        top(sound(kind)[:4500] + sound(kind)[3000:])


@pytest.mark.parametrize("side", [40, 20, 10, 5])
@pytest.mark.parametrize("kind", list(KINDS)[:5])
def test_lost_and_repeated_data_are_found_at_every_scale(kind, side):
    data = sound(kind)
    for place in range(3000, len(data) - 3000, 2500):
        for damaged in (cut(data, place), data[: place + 1500] + data[place:], data[:place]):
            with pytest.raises(ValueError, match="truncated or damaged"):
                top(damaged, side)


@pytest.mark.skipif(PIL.__version__ == "10.1.0", reason="It cannot write restart markers.")
def test_a_webcam_may_align_every_interval_but_bytes_after_one_are_damage():
    data = encoded(cat(320, 240), restart_marker_blocks=5)
    junk = np.random.default_rng(0)
    aligned = re.sub(
        rb"(?=\xff[\xd0-\xd7])", lambda _: bytes(junk.integers(128, 255, 3, "u1")), data
    )
    with pytest.raises(ValueError, match="extraneous bytes"):
        simplejpeg.decode_jpeg(aligned)
    assert np.array_equal(whole(aligned), whole(data))
    with pytest.raises(ValueError, match="truncated or damaged"):
        whole(before(b"\xff\xd3", data, bytes(range(200, 210))))


def test_a_png_is_held_to_its_checksums():
    data = bytearray(encoded(cat(), "PNG", compress_level=0))
    data[5000] ^= 0x40
    with pytest.raises(ValueError, match=r"truncated or damaged.*checksum"):
        Picture(data)


@pytest.mark.parametrize("training", [True, False])
def test_every_loader_finds_damage_in_every_form(training, tmp_path, request):
    path = tmp_path / "cats/0.jpg"
    path.parent.mkdir()
    path.write_bytes(cut(sound()))
    folder = torchvision.datasets.ImageFolder(tmp_path)
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "cats")
    urls = datasets.Dataset.from_dict({"image": [f"zip://0.jpg::{archive}"], "label": [0]})
    # It cannot be loaded, so its file would stay open until a collection in some later test.
    opened = Image.open(path)
    request.addfinalizer(opened.close)
    forms = [
        [(path, 0)],
        [(opened, 0)],
        torch.utils.data.Subset(folder + folder, [1]),
        timm.data.ImageDataset(str(tmp_path)),
        urls.cast_column("image", datasets.Image()),
    ]
    options = {"batch_size": 1, "scale": (0.05, 0.05)}
    timms = {**options, "is_training": training, "num_workers": 0, "use_prefetcher": False}
    for dataset in forms:
        for loader in (
            image_loader(dataset, training=training, **options),
            naflex_loader(dataset, training=training, seq_lens=[4], **options),
            vision.create_loader(dataset, 16, **timms),
            vision.create_naflex_loader(dataset, **timms),
        ):
            with pytest.raises(SampleError, match="truncated or damaged"):
                loader.peek()


@pytest.mark.parametrize("training", [True, False])
def test_real_rows_come_first_unless_timms_scripts_match_them_with_files(training):
    dataset = [(b"", 0), *cats(2)]
    options = {"batch_size": 3, "shuffle": False, "training": training, "on_error": "skip"}
    timms = {"is_training": True, "no_aug": True, "num_workers": 0, "use_prefetcher": False}
    for loader in (
        image_loader(dataset, **options),
        naflex_loader(dataset, seq_lens=[4], **options),
        vision.create_loader(dataset, 16, 3, **timms),
    ):
        assert [step.mask.tolist() for _, step in loader.steps()] == [[True, True, False]]


def test_a_missing_file_is_skipped_and_a_failing_disk_is_not(tmp_path):
    options = {"batch_size": 3, "training": False, "on_error": "skip"}
    loader = image_loader([*cats(2), (tmp_path / "gone.jpg", 2)], **options)
    assert [step.mask.tolist() for _, step in loader.steps()] == [[True, True, False]]
    # Reading the start of this file fails as a bad disk does.
    with pytest.raises(FileError, match=f"Errno {errno.EIO}"):
        image_loader([*cats(2), ("/proc/self/mem", 2)], **options).peek()


# The record of sound files


@pytest.mark.parametrize(
    "engine", [{"worker_type": "thread"}, {"persistent_workers": False}], ids=str
)
def test_workers_share_what_they_know_and_batches_do_not_depend_on_it(engine, record):
    options = {"size": 24, "batch_size": 4, "seed": 0, "num_workers": 2, **engine}
    unrecorded = list(image_loader(cats(16), **options, partial_decode=False))
    assert not record.exists()
    for _ in range(2):
        batches = list(image_loader(cats(16), **options))
        torch.testing.assert_close(batches, unrecorded, rtol=0, atol=0)
        assert all(sound_jpegs.Entry(data).exists() for data, _ in cats(7))
    assert record.stat().st_mode & 0o777 == 0o600


def test_a_file_that_is_damaged_after_an_epoch_is_found(record, tmp_path):
    path = tmp_path / "cat.jpg"
    path.write_bytes(sound())
    loader = image_loader([(path, 0)], batch_size=1, scale=(0.05, 0.05), seed=0)
    list(loader)
    path.write_bytes(cut(sound())[:-2].ljust(len(sound()) - 2, b"\xff") + b"\xff\xd9")
    for _ in range(2):
        with pytest.raises(SampleError, match="truncated or damaged"):
            loader.peek()


def test_the_record_is_bounded_and_keeps_the_newest(record, monkeypatch):
    monkeypatch.setattr(sound_jpegs, "_BUCKETS", 2)
    entries = [sound_jpegs.Entry(b"%d" % number) for number in range(200)]
    for entry in entries:
        entry.add()
    assert record.stat().st_size == 256
    assert sum(entry.exists() for entry in entries) == 32
    assert all(entry.exists() for entry in entries[-16:])


@pytest.mark.parametrize("is_link", [False, True])
def test_a_record_that_is_not_private_is_not_used(is_link, record, tmp_path):
    file = tmp_path / "notes" if is_link else record
    file.touch(0o600 if is_link else 0o644)
    if is_link:
        record.symlink_to(file)
    assert np.array_equal(top(sound()), top(sound()))
    assert not sound_jpegs.Entry(sound()).exists()
    assert file.stat().st_size == 0
