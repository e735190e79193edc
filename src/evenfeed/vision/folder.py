"""A folder of images, with a subfolder for each class."""

import array
import os
from collections.abc import Iterable, Iterator, MutableSequence
from pathlib import Path

import numpy as np

from evenfeed.errors import ConfigError, warn
from evenfeed.sources.shared_list import SharedList
from evenfeed.util.arrays import Array, Ids

SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
# These are images too, but most need a plugin for Pillow, or a transform that reads them.
_OTHER_IMAGES = (".dcm", ".exr", ".heic", ".heif", ".j2k", ".jp2", ".jxl", ".mpo", ".pnm", ".tga")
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

    Examples:
        >>> import evenfeed.vision, os, PIL.Image
        >>> os.makedirs("train/cat", exist_ok=True)
        >>> PIL.Image.new("RGB", (64, 64)).save("train/cat/0.jpg")
        >>> evenfeed.vision.ImageFolder("train").class_to_idx
        {'cat': 0}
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
        if isinstance(endings, str):
            endings = [endings]
        wanted = SUFFIXES if endings is None else tuple(each.lower() for each in endings)
        listed = array.array("q")
        names = SharedList(self._list_images(wanted, listed, is_told=endings is not None))
        if not names:
            raise ConfigError(
                f"{self.root} has no image in a subfolder. Lay it out as CLASS/NAME.jpg, or pass "
                f"endings if they are not among {', '.join(wanted)}."
            )
        files = [entry.name for entry in entries if not entry.is_dir()]
        if loose := [name for name in files if name.lower().endswith(wanted)]:
            warn(
                f"{len(loose):,} image(s), such as {loose[0]}, lie directly in {self.root}. They "
                "have no class and are left out. Move them into a subfolder, or elsewhere."
            )
        self._names, self.targets = _once_a_class(names, np.array(listed).reshape(-1, 2))

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, id: int) -> tuple[str, int]:
        return os.path.join(self.root, self._names[id]), int(self.targets[id])

    def __repr__(self) -> str:
        return f"<ImageFolder of {len(self):,} images in {len(self.classes):,} classes>"

    def _list_images(
        self, endings: tuple[str, ...], listed: MutableSequence[int], is_told: bool
    ) -> Iterator[str]:
        """Their paths below the root. `listed` gets each one's class and its real path's hash."""
        prefix = os.path.join(self.root, "")
        others = []
        for number, name in enumerate(self.classes):
            if not os.path.isdir(prefix + name):
                continue
            for path, real in _walk(prefix + name, {os.path.realpath(self.root)}):
                if path.lower().endswith(endings):
                    listed.extend((number, hash(real)))
                    yield path.removeprefix(prefix)
                elif not is_told and not path.lower().endswith(_NOTES):
                    others.append(path)
        _name_other_files(others)


def _class_names(root: Path, folders: list[str], given: Iterable[str] | None) -> list[str]:
    classes = folders if given is None else list(given)
    if unknown := sorted(set(folders) - set(classes)):
        raise ConfigError(f"{root} has folders that classes lacks: {unknown[:8]}. Add them.")
    seen = {os.path.realpath(root): str(root)}
    for name in classes:
        real = os.path.realpath(root / name)
        if real in seen and name in folders:
            raise ConfigError(
                f"The class {name} is the same folder as {seen[real]}, so its images would come "
                f"twice. Remove the link from {root}, or the second name from classes."
            )
        seen[real] = name
    return classes


def _name_other_files(paths: list[str]) -> None:
    remedy = "Pass endings=[...] with all the endings to read"
    if images := [path for path in paths if path.lower().endswith(_OTHER_IMAGES)]:
        raise ConfigError(
            f"{len(images):,} image(s), such as {images[0]}, have an ending that is not read by "
            f"default. {remedy}, with or without theirs."
        )
    if paths:
        warn(f"{len(paths):,} file(s), such as {paths[0]}, do not end like images. {remedy}.")


def _once_a_class(names: SharedList[str], listed: Array) -> tuple[SharedList[str], Ids]:
    targets, files = listed.T
    _, first_ids = np.unique(files, return_index=True)
    if len(first_ids) == len(files):
        return names, targets.copy()
    second_ids = np.delete(np.arange(len(files)), first_ids).tolist()
    warn(
        f"Links give {len(second_ids):,} second name(s) to images, such as {names[second_ids[0]]}. "
        "An image is read once for each class that it is in. To repeat some, use evenfeed.Weighted."
    )
    kept = np.sort(np.unique(listed, axis=0, return_index=True)[1])
    return SharedList(names[id] for id in kept.tolist()), targets[kept]


def _walk(folder: str, ancestors: set[str]) -> Iterator[tuple[str, str]]:
    """Each file's path, and its path without links."""
    real = os.path.realpath(folder)
    if real in ancestors:  # A link to a parent folder would cause endless recursion.
        return
    for entry in _entries(folder):
        if _is_folder(entry):
            yield from _walk(entry.path, ancestors | {real})
        # Hugging Face's cache and DVC link separate but equal images to one file with no ending.
        elif entry.is_symlink() and os.path.splitext(file := os.path.realpath(entry))[1]:
            yield entry.path, file
        else:
            yield entry.path, f"{real}/{entry.name}"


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


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown = [entry for entry in entries if not entry.name.startswith(_HIDDEN)]
    except OSError as error:
        raise ConfigError(f"{folder} cannot be listed: {error}. Make it readable.") from error
    return sorted(shown, key=lambda entry: entry.name)
