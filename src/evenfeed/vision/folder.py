"""A folder of images, with a subfolder for each class."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from evenfeed.arrays import Ids
from evenfeed.errors import ConfigError, warn
from evenfeed.sources.shared_list import SharedList

SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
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

    Attributes:
        classes: The class names, by number.
        class_to_idx: The class numbers, by name.
        targets: Each sample's class number.
    """

    def __init__(self, root: str | os.PathLike[str], classes: Iterable[str] | None = None) -> None:
        self.root = Path(root).expanduser().absolute()
        if not self.root.is_dir():
            raise ConfigError(f"{self.root} is not a folder. Pass one with a subfolder a class.")
        entries = _entries(str(self.root))
        found = [entry.name for entry in entries if entry.is_dir()]
        self.classes = found if classes is None else list(classes)
        if unknown := sorted(set(found) - set(self.classes)):
            raise ConfigError(
                f"{self.root} has folders that classes lacks: {unknown[:8]}. Add them."
            )
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        counts = np.zeros(len(self.classes), np.int64)
        self._names = SharedList(self._list_images(counts))
        if not self._names:
            raise ConfigError(
                f"{self.root} has no image in a subfolder. Lay it out as CLASS/NAME.jpg; known "
                f"endings are {', '.join(SUFFIXES)}."
            )
        if loose := [entry.name for entry in entries if _is_image(entry)]:
            warn(
                f"{len(loose)} image(s), such as {loose[0]}, lie directly in {self.root}. They "
                "have no class and are left out. Move them into a subfolder, or elsewhere."
            )
        self.targets = np.repeat(np.arange(len(counts)), counts)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, id: int) -> tuple[str, int]:
        return os.path.join(self.root, self._names[id]), int(self.targets[id])

    def __repr__(self) -> str:
        return f"<ImageFolder of {len(self):,} images in {len(self.classes):,} classes>"

    def _list_images(self, counts: Ids) -> Iterator[str]:
        prefix = os.path.join(self.root, "")
        for number, name in enumerate(self.classes):
            if not os.path.isdir(prefix + name):
                continue
            for path in _walk(prefix + name, {os.path.realpath(self.root)}):
                counts[number] += 1
                yield path.removeprefix(prefix)


def _walk(folder: str, ancestors: set[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # A link to a parent folder would cause endless recursion.
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry.path, ancestors | {real})
        elif _is_image(entry):
            yield entry.path


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(SUFFIXES) and not entry.is_dir()


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown = [entry for entry in entries if not entry.name.startswith(_HIDDEN)]
    except OSError as error:
        raise ConfigError(f"{folder} cannot be listed: {error}. Make it readable.") from error
    return sorted(shown, key=lambda entry: entry.name)
