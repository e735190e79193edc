"""Decides by their names which of the files that a path covers are data, and what the rest are."""

import enum
import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from evenfeed.errors import FileError
from evenfeed.sources.files.backends import Entry
from evenfeed.sources.files.patterns import Covered, is_hidden

COMPRESSED_SUFFIXES = ("", ".gz", ".zst", ".zstd", ".bz2", ".xz")

# A format's files have one of these endings. If a folder has files of several, the first wins.
Suffixes = tuple[tuple[str, ...], ...]

# Hugging Face, Kaggle, Megatron and evenfeed's own cache write these among the data, some under the
# data's own endings.
_OF_TOOLS = re.compile(
    r"/dataset[_-](infos?|dict|metadata)\.json$"
    r"|(doc|document|sample|shuffle)_(idx|index)\.npy$"
    r"|/(datasets|models)--[^/]+/(blobs|refs)/"
    r"|/indexes/v\d+-[0-9a-f]{32}|/blocks/(v\d+-[0-9a-f]{32}|(evenfeed-)?usage$)"
)
_NOTE_NAMES = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|authors|changelog|version|makefile|dockerfile"
    r"|manifest|success|requirements|(md5|sha\d+|check)sums?|thumbs)(\.[a-z]+)?|licen[cs]e-[a-z]+"
)
# These are the endings of notes, code, checksums and indexes, and of formats that have a source.
_COMPANION_ENDINGS = re.compile(
    r"\.(md|rst|html?|pdf|bib|cff|py|pyc|sh|ipynb|ya?ml|toml|cfg|ini|lock|dvc|md5|sha\d*|crc"
    r"|idx|index|info|meta|metadata|pkl|model|vocab"
    r"|parquet|parq|pq|json|jsonl|ndjson|jsonlines|tar|tgz|bin|npy)"
)
_ENDINGS_OF_OTHER_DATA = re.compile(
    r"\.(txt|log|out|err|csv|tsv|xml|xlsx?|arrow|feather|avro|orc|h5|hdf5|db|sqlite|tfrecords?|mds"
    r"|npz|pt|pth|pickle|safetensors|zip|7z|rar"
    r"|jpe?g|png|gif|webp|bmp|tiff?|svg|wav|flac|mp3|ogg|opus|m4a|mp4|mkv|webm|avi|mov)"
)
# A .json file with such a name, beside JSON Lines, describes them.
_DESCRIPTION = re.compile(
    r"(.*[._-])?(infos?|meta|metadata|stats|statistics|config|manifest|index|schema|state|summary"
    r"|tokenizer|vocab|labels|map|features|card)"
)


class _Role(enum.Enum):
    COMPANION = "It belongs beside data, and nobody expects it to be read."
    OTHER = "It holds something, but hardly samples of this format."
    DOUBTFUL = "It may be samples of this format under another ending."


class Choice(NamedTuple):
    data: list[Entry]
    others: list[Entry]
    doubtful: list[Entry]


def choose(covered: Covered, suffixes: Suffixes) -> Choice:
    """A pattern's own matches may have any ending. A folder's files need the format's."""
    if covered.named is not None:
        return Choice([covered.named], [], [])
    hidden_by_choice = is_hidden(covered.last_part)
    hidden = [entry for entry in covered.inside if is_hidden(_name(entry))]
    if not hidden_by_choice:
        hidden += [entry for entry in covered.matched if is_hidden(_name(entry))]
    matched = _without(covered.matched, hidden)
    inside = _without(covered.inside, hidden)
    in_folders = _with_best_ending(inside, suffixes)
    stems = {_stem(entry) for entry in matched + in_folders if _has_ending(entry, suffixes)}

    # `*.parquet` says what is meant. `*` also matches a README, and folders that may not be meant.
    if not re.search(r"\.[^*]+$", covered.last_part):
        wanted = [each for each in matched if _role(each, suffixes, stems) is not _Role.COMPANION]
        if wanted or in_folders:
            matched = wanted
        if matched and in_folders:
            raise FileError(
                f"{covered} matches files, such as {matched[0].below}, and also folders with data, "
                f"such as {posixpath.dirname(in_folders[0].below)}. Pass a pattern with the files' "
                "ending to read only those, or one with ** to read all."
            )

    data = sorted(matched + in_folders, key=lambda entry: entry.path)
    if not data and covered.last_part and not covered.inside:
        raise FileError(f"There is no file at {covered}. Check the path.")
    if not data:
        raise FileError(
            f"{covered} has no file that ends in {' or '.join(suffixes[0][:2])}. "
            "Check the path, or pass a pattern that matches the files."
        )
    choice = Choice(data, [entry for entry in hidden if _has_ending(entry, suffixes[:1])], [])
    for entry in _without(inside, in_folders):
        role = _role(entry, suffixes, stems)
        if role is _Role.OTHER:
            choice.others.append(entry)
        elif role is _Role.DOUBTFUL:
            choice.doubtful.append(entry)
    return choice


def without_compression(path: str) -> str:
    stem, ending = posixpath.splitext(path)
    if ending.lower() == ".tgz":
        return f"{stem}.tar"
    return stem if ending.lower() in COMPRESSED_SUFFIXES else path


def _with_best_ending(entries: list[Entry], suffixes: Suffixes) -> list[Entry]:
    for endings in suffixes:
        found = [entry for entry in entries if _has_ending(entry, (endings,))]
        if found := [entry for entry in found if not _is_of_a_tool(entry)]:
            return found
    return []


def _role(entry: Entry, suffixes: Suffixes, stems: set[str]) -> _Role:
    """`stems` are the paths of the data without their endings, which a sidecar shares."""
    name = without_compression(_name(entry)).lower()
    stem, ending = posixpath.splitext(name)
    is_sidecar = _stem(entry) in stems and ending[1:2].isalpha()
    if _is_of_a_tool(entry):
        return _Role.COMPANION
    if name.endswith(suffixes[0]):
        return _Role.DOUBTFUL
    if _has_ending(entry, suffixes):
        return _Role.OTHER if is_sidecar or _DESCRIPTION.fullmatch(stem) else _Role.DOUBTFUL
    if _NOTE_NAMES.fullmatch(name) or _COMPANION_ENDINGS.fullmatch(ending):
        return _Role.COMPANION
    # This is a name such as a.jsonl.zip, a.parquet.snappy or a.tar.001.
    if stem.endswith(suffixes[0]):
        return _Role.DOUBTFUL
    if _ENDINGS_OF_OTHER_DATA.fullmatch(ending):
        return _Role.COMPANION if is_sidecar else _Role.OTHER
    return _Role.OTHER if is_sidecar else _Role.DOUBTFUL


def _without(entries: list[Entry], unwanted: Iterable[Entry]) -> list[Entry]:
    paths = {entry.path for entry in unwanted}
    return [entry for entry in entries if entry.path not in paths]


def _is_of_a_tool(entry: Entry) -> bool:
    return bool(_OF_TOOLS.search(f"/{entry.path}"))


def _has_ending(entry: Entry, suffixes: Suffixes) -> bool:
    return any(entry.path.lower().endswith(endings) for endings in suffixes)


def _name(entry: Entry) -> str:
    return entry.path.rpartition("/")[2]


def _stem(entry: Entry) -> str:
    return posixpath.splitext(without_compression(entry.path))[0]
