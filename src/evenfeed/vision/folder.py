"""A folder of images, with a subfolder for each class."""

import array
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from evenfeed.arrays import Array, Ids
from evenfeed.errors import ConfigError, warn
from evenfeed.sources.shared_list import SharedList

SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
# These are images too, but most need a plugin for Pillow, or a transform that reads them.
_OTHER_IMAGES = (
    *(".apng", ".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".heic", ".heif", ".j2k", ".jp2"),
    *(".jxl", ".mpo", ".nef", ".pbm", ".pcx", ".pnm", ".qoi", ".tga"),
)
# Annotations and the like often lie beside images, and nobody takes them for samples.
_NOTES = (".csv", ".db", ".ini", ".json", ".jsonl", ".md", ".txt", ".xml", ".xmp", ".yaml")
# macOS, Jupyter and Synology create these. They hold copies of images, or files named like images.
_HIDDEN = (".", "__MACOSX", "@eaDir")


class ImageFolder:
    """Sample i is `(path, class number)` for the files under `root/CLASS/`, at any depth.

    Classes and files are sorted by name, so every rank and file system gives the same ids. No
    image is opened, and workers share the list of paths.

    Args:
        root: The folder of class folders. Hidden files are left out, and a class folder without
            images keeps its number.
        classes: The class names in the order of their numbers, if that is not the sorted order of
            the subfolders. It may name more than there are.
        endings: The endings of the files to read, in any case, if they are not the usual ones of
            images. `[""]` takes every file.

    Attributes:
        classes: The class names, by number.
        class_to_idx: The class numbers, by name.
        targets: Each sample's class number.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        classes: Iterable[str] | None = None,
        *,
        endings: Iterable[str] | None = None,
    ) -> None:
        self.root = Path(root).expanduser().absolute()
        if not self.root.is_dir():
            raise ConfigError(f"{self.root} is not a folder. Pass one with a subfolder a class.")
        entries = _entries(str(self.root))
        folders = [entry.name for entry in entries if _is_folder(entry)]
        self.classes = _class_names(self.root, folders, classes)
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        listing = _Listing(self.root, endings)
        names = SharedList(listing.images_in(self.classes))
        if not names:
            raise ConfigError(
                f"{self.root} has no image in a subfolder. Lay it out as CLASS/NAME.jpg, or pass "
                f"endings if they are not among {', '.join(listing.endings)}."
            )
        if endings is None:
            _name_other_files(self.root, listing.others)
        if loose := [entry.name for entry in entries if listing.is_image(entry)]:
            fact = f"{len(loose):,} image(s), such as {loose[0]}, lie directly in {self.root}"
            if classes is None:
                raise ConfigError(
                    f"{fact}, and have no class. Move them into a subfolder or elsewhere, or pass "
                    "classes to read only the subfolders."
                )
            warn(f"{fact}. They have no class and are left out.")

        targets = np.array(listing.targets, np.int64)
        repeats = _second_names(self.root, names, targets, np.array(listing.inodes, np.uint64))
        if repeats:
            names = SharedList(name for id, name in enumerate(names) if id not in repeats)
        self._names = names
        self.targets = np.delete(targets, list(repeats))

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, id: int) -> tuple[str, int]:
        return os.path.join(self.root, self._names[id]), int(self.targets[id])

    def __repr__(self) -> str:
        return f"<ImageFolder of {len(self):,} images in {len(self.classes):,} classes>"


class _Listing:
    """Walks the class folders, and notes each image's class and inode, and the other files."""

    def __init__(self, root: Path, endings: Iterable[str] | None) -> None:
        self._root = root
        if isinstance(endings, str):
            endings = [endings]
        self.endings = SUFFIXES if endings is None else tuple(each.lower() for each in endings)
        self.targets = array.array("q")
        self.inodes = array.array("Q")
        self.others: list[str] = []

    def is_image(self, entry: os.DirEntry[str]) -> bool:
        return entry.name.lower().endswith(self.endings) and not entry.is_dir()

    def images_in(self, classes: list[str]) -> Iterator[str]:
        """Their paths below the root."""
        prefix = os.path.join(self._root, "")
        for number, name in enumerate(classes):
            if not os.path.isdir(prefix + name):
                continue
            for entry in _walk(prefix + name, {os.path.realpath(self._root)}):
                if self.is_image(entry):
                    self.targets.append(number)
                    self.inodes.append(_inode(entry))
                    yield entry.path.removeprefix(prefix)
                elif not entry.name.lower().endswith(_NOTES):
                    self.others.append(entry.path.removeprefix(prefix))


def _class_names(root: Path, folders: list[str], given: Iterable[str] | None) -> list[str]:
    classes = folders if given is None else list(given)
    if unknown := sorted(set(folders) - set(classes)):
        raise ConfigError(f"{root} has folders that classes lacks: {unknown[:8]}. Add them.")
    seen = {os.path.realpath(root): str(root)}
    for name in classes:
        if not (root / name).is_dir():
            continue
        real = os.path.realpath(root / name)
        if real in seen:
            raise ConfigError(
                f"The class {name} is the same folder as {seen[real]}, so its images would come "
                f"twice. Remove the link from {root}, or the second name from classes."
            )
        seen[real] = name
    return classes


def _name_other_files(root: Path, others: list[str]) -> None:
    remedy = "Pass endings=[...] with all the endings to read"
    if images := [name for name in others if name.lower().endswith(_OTHER_IMAGES)]:
        raise ConfigError(
            f"{len(images):,} image(s) in {root}, such as {images[0]}, have an ending that is not "
            f"read by default. {remedy}, with or without theirs."
        )
    if others:
        warn(
            f"{len(others):,} file(s) in {root}, such as {others[0]}, do not end like images and "
            f"are left out. {remedy}."
        )


def _second_names(root: Path, names: SharedList[str], targets: Ids, inodes: Array) -> set[int]:
    """The ids that symbolic links add for a file that their class has already."""
    # Resolving a path is slow, and only files that share an inode can be the same.
    _, groups, counts = np.unique(inodes, return_inverse=True, return_counts=True)
    first_ids: dict[str, int] = {}
    samples = set()
    pairs = []
    repeats = set()
    for id in np.flatnonzero(counts[groups] > 1).tolist():
        real = os.path.realpath(root / names[id])
        if first_ids.setdefault(real, id) != id:
            pairs.append((first_ids[real], id))
        if (real, targets[id]) in samples:
            repeats.add(id)
        samples.add((real, targets[id]))
    if pairs:
        first, second = pairs[0]
        warn(
            f"Links give {len(pairs):,} second name(s) to images in {root}, such as "
            f"{names[second]} for {names[first]}. An image is read once for each class that it is "
            "in. To repeat images, use evenfeed.Weighted."
        )
    return repeats


def _walk(folder: str, ancestors: set[str]) -> Iterator[os.DirEntry[str]]:
    real = os.path.realpath(folder)
    if real in ancestors:  # A link to a parent folder would cause endless recursion.
        return
    for entry in _entries(folder):
        if _is_folder(entry):
            yield from _walk(entry.path, ancestors | {real})
        else:
            yield entry


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """A broken link that is named like a file is one, and an image's fails when it is read."""
    if entry.is_symlink() and not entry.name.lower().endswith(SUFFIXES + _NOTES):
        try:
            entry.stat()
        except OSError as error:
            raise ConfigError(
                f"The link {entry.path} cannot be followed, and may be a folder of images: "
                f"{error.strerror}. Mend or remove it."
            ) from error
    return entry.is_dir()


def _inode(entry: os.DirEntry[str]) -> int:
    """That of the file that a link leads to. The listing has fetched it already."""
    if entry.is_symlink() and entry.is_file():
        return entry.stat().st_ino
    return entry.inode()


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown = [entry for entry in entries if not entry.name.startswith(_HIDDEN)]
    except OSError as error:
        raise ConfigError(f"{folder} cannot be listed: {error}. Make it readable.") from error
    return sorted(shown, key=lambda entry: entry.name)
