"""An image folder gives each image once, or names what it leaves out."""

import os

import pytest

from evenfeed import ConfigError, EvenfeedWarning, SampleError
from evenfeed.vision import ImageFolder, image_loader
from tests.vision.images import cat, encoded


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(cat()))


def listed(folder):
    return [(os.path.relpath(path, folder.root), target) for path, target in folder]


def test_names_need_not_be_utf8(tmp_path):
    good, bad = map(os.fsdecode, (b"caf\xe9/\xff.jpg", b"caf\xe9/\xfe\x1b[2J.jpg"))
    make(tmp_path, good)
    assert image_loader(ImageFolder(tmp_path), batch_size=1, num_workers=1).peek()[1] == 0
    (tmp_path / bad).write_bytes(b"")
    with pytest.raises(SampleError, match=r"\\x1b\[2J\.jpg is in no format") as caught:
        image_loader(ImageFolder(tmp_path), batch_size=2).peek()
    assert "\x1b" not in str(caught.value).encode().decode()


def test_a_stray_image_or_note_is_no_error(tmp_path):
    make(tmp_path, "cats/a.jpg", "cats/README.md", "README", "b.jpg")
    with pytest.warns(EvenfeedWarning, match=r"b\.jpg, lie directly in"):
        assert listed(ImageFolder(tmp_path)) == [("cats/a.jpg", 0)]


def test_other_endings_are_named_and_can_be_read(tmp_path):
    make(tmp_path, "cats/a.jpg", "cats/a.txt", "cats/b.jpg_large")
    with pytest.warns(EvenfeedWarning, match=r"1 file\(s\).*cats/b\.jpg_large"):
        assert len(ImageFolder(tmp_path)) == 1
    make(tmp_path, "cats/c.JP2")
    with pytest.raises(ConfigError, match=r"cats/c\.JP2.*endings"):
        ImageFolder(tmp_path)
    assert len(ImageFolder(tmp_path, endings=[".jpg"])) == 1
    assert len(ImageFolder(tmp_path, endings=[".JPG", ".jp2", "_large"])) == 3


def test_links_give_an_image_once_for_each_class(tmp_path):
    make(tmp_path, "root/cats/2024/a.jpg", "root/pets/c.jpg", "elsewhere/b.jpg")
    root = tmp_path / "root"
    (root / "cats/more").symlink_to(tmp_path / "elsewhere")
    assert len(ImageFolder(root)) == 3
    (root / "cats/latest").symlink_to("2024")
    (root / "cats/z.jpg").symlink_to("more/b.jpg")
    (root / "pets/a.jpg").symlink_to("../cats/2024/a.jpg")
    with pytest.warns(EvenfeedWarning, match=r"3 second name.*cats/latest/a\.jpg"):
        folder = ImageFolder(root)
    expected = [
        ("cats/2024/a.jpg", 0),
        ("cats/more/b.jpg", 0),
        ("pets/a.jpg", 1),
        ("pets/c.jpg", 1),
    ]
    assert listed(folder) == expected


def test_equal_images_that_share_a_blob_are_separate_samples(tmp_path):
    make(tmp_path, "blobs/5f3a", "snapshot/cats/c.jpg")
    for name in ("a.jpg", "b.jpg"):
        (tmp_path / "snapshot/cats" / name).symlink_to("../../blobs/5f3a")
    assert len(ImageFolder(tmp_path / "snapshot")) == 3


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("felines", "cats", "felines is the same folder as cats"),
        ("all", ".", "all is the same folder as"),
        ("bats", "/not/mounted", "bats cannot be followed"),
        ("cats/more", "/not/mounted", "more cannot be followed"),
        ("cats/loop", "loop", "loop cannot be followed"),
    ],
)
def test_a_link_that_would_repeat_or_lose_a_folder_is_refused(link, target, message, tmp_path):
    make(tmp_path, "cats/a.jpg")
    (tmp_path / link).symlink_to(target)
    with pytest.raises(ConfigError, match=message):
        ImageFolder(tmp_path)


def test_a_class_cannot_be_named_twice(tmp_path):
    make(tmp_path, "cats/a.jpg")
    with pytest.raises(ConfigError, match="would come twice"):
        ImageFolder(tmp_path, ["cats", "cats"])


@pytest.mark.skipif(os.getuid() == 0, reason="root can list any folder")
def test_a_subfolder_that_cannot_be_listed_is_an_error(tmp_path):
    make(tmp_path, "cats/a.jpg")
    (tmp_path / "cats/private").mkdir(0)
    with pytest.raises(ConfigError, match="private cannot be listed"):
        ImageFolder(tmp_path)
    (tmp_path / "cats/private").rmdir()
