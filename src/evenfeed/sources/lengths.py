"""The lengths of the documents that `Packed` packs, and how those of files are cached.

There are three kinds of entry. A **part** holds the measurements of some rows of one file, and
outlasts changes to the other files. A **table** joins those of one corpus or selection, so that a
later start maps one entry. If documents have failed, each start tries them again, and leaves a
**verdict**, which the other ranks of that start take over so that all have the same rows.
"""

import copy
import functools
import itertools
import logging
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from evenfeed.arrays import Array, pieces
from evenfeed.engine.base import MachineBound
from evenfeed.errors import ConfigError, printable
from evenfeed.fetch.reader import Refusal
from evenfeed.plan.seeds import digest
from evenfeed.sources.documents import Document, Documents
from evenfeed.sources.files.base import FileDataset
from evenfeed.sources.files.cache import name_of, read_table, write_table
from evenfeed.sources.measuring import (
    FAILED,
    LENGTH,
    MASKED,
    PART_DOCUMENTS,
    Part,
    measure,
    measure_together,
)
from evenfeed.sources.recipes import Unknowable, additions_to, fingerprint

_DOCUMENTS_TRIED_FIRST = 16
# A part is measured whole, for any other selection to use, if this share of it is wanted.
_SHARE_WORTH_A_PART = 1 / 16

_log = logging.getLogger("evenfeed")
_verdicts_used: set[tuple[str, str]] = set()


class _Facts(NamedTuple):
    digest: str
    longest_masked: list[int]  # These are its length and its place.
    failed: int
    error: str = ""


class Lengths(MachineBound):
    """The length at each place. Those of files are measured once, cached, and then mapped."""

    def __init__(self, documents: Documents, given: Array | None, version: str | None) -> None:
        self._documents = documents
        self._values: Array | None
        self._entry: str | None = None
        self._recipe = None
        if given is None and documents.files is not None:
            self._recipe = _find_recipe(documents, version)

        if given is not None:
            self.remedy = "Correct lengths=, or leave it out."
            facts, self._values = _Facts(digest(given), [0, 0], 0), given
        elif self._recipe is None:
            self.remedy = "Make its tokens the same each time."
            facts, self._values = _measure_uncached(documents)
        else:
            self.remedy = (
                "Make its tokens the same each time. If something that decides them has changed, "
                "pass a new tokens_version= to measure again. A state from the middle of an epoch "
                "will not fit the new rows."
            )
            facts, self._values, self._entry = _load(documents, self._recipe)
        self.digest = facts.digest
        self.longest_masked = facts.longest_masked
        if facts.failed:
            _log.warning(
                "%s document(s) gave no tokens when they were measured. %s\nEach has a row of its "
                'own. If it fails again, on_error="skip" leaves it out.',
                f"{facts.failed:,}",
                printable(facts.error),
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_values": None if self._entry else self._values}

    def for_other_machine(self) -> "Lengths":
        """Without the cache, that machine would measure every document again."""
        if self._entry is None:
            return self
        lengths = copy.copy(self)
        vars(lengths).update(_entry=None, _values=self.values)
        return lengths

    @property
    def values(self) -> Array:
        if self._values is None:
            self._values = self._map_again()
        return self._values

    def _map_again(self) -> Array:
        assert self._entry is not None
        assert self._recipe is not None
        cache = self._documents.cache
        entry = cache.find(self._entry)
        if entry is not None:
            facts, values = _read(entry)
        else:
            facts, values, _ = _load(self._documents, self._recipe)
        if facts.digest != self.digest:
            raise ConfigError(
                f"The documents' lengths were removed from {cache.folder} during the run, and "
                "measuring gave other ones. Start the program again."
            )
        return values


def _find_recipe(documents: Documents, version: str | None) -> str | None:
    """Names all that turns the stored samples into tokens. It is None if that cannot be known."""
    if version is not None:
        return name_of("named", version)
    dataset = documents.whole.dataset
    try:
        additions = additions_to(dataset) if isinstance(dataset, FileDataset) else dataset
        return fingerprint([documents.tokens, additions])
    except Unknowable as reason:
        _say_once(
            "Packed cannot tell whether the code that gives the tokens has changed, because it "
            f"{reason}. So all documents are measured at each start. To cache their lengths, pass "
            'tokens_version="1", and change that whenever the tokens change.'
        )
        return None


@functools.cache
def _say_once(message: str) -> None:
    _log.warning("%s", printable(message))


# Measuring


def _measure_uncached(documents: Documents) -> tuple[_Facts, Array]:
    _require_some_tokens(documents)
    facts, lengths = _to_lengths(measure(documents, range(documents.count))[0], [0, 0])
    return _try_again(documents, facts, lengths) if facts.failed else (facts, lengths)


def _require_some_tokens(documents: Documents) -> None:
    """This reports a wrong `tokens` at once, rather than after all documents have failed."""
    for place in np.linspace(0, documents.count - 1, _DOCUMENTS_TRIED_FIRST).astype(np.int64):
        [result] = documents.try_each(np.array([place]))
        if isinstance(result, Document):
            return
        if isinstance(result, Refusal):
            raise result
        error = result
    raise ConfigError(f"Most documents give no tokens. {error}") from error


def _try_again(documents: Documents, facts: _Facts, lengths: Array) -> tuple[_Facts, Array]:
    """The same `lengths` come back if all of the failed documents fail again."""
    places = np.flatnonzero(lengths == FAILED)
    measured, error = measure(documents, places)
    if (measured != FAILED).any():
        lengths = lengths.copy()
        lengths[places] = measured
        facts, lengths = _to_lengths(lengths, facts.longest_masked)
    # A few failures are the documents' fault, and many are the fault of `tokens`.
    if facts.failed > len(lengths) / 2:
        raise ConfigError(f"Most documents give no tokens. {error}")
    return facts._replace(error=error), lengths


def _to_lengths(measured: Array, longest_masked: list[int]) -> tuple[_Facts, Array]:
    """This works in place, since there may be billions."""
    failed = 0
    for piece in pieces(len(measured)):
        some = measured[piece]
        failed += int((some == FAILED).sum())
        is_masked = (some >= MASKED) & (some != FAILED)
        some[is_masked] -= MASKED
        if is_masked.any():
            longest = int(np.argmax(some * is_masked))
            longest_masked = max(longest_masked, [int(some[longest]), piece.start + longest])
    return _Facts(digest(measured), longest_masked, failed), measured


# The cache


def _load(documents: Documents, recipe: str) -> tuple[_Facts, Array, str]:
    """Also returns the name of the entry that holds the lengths."""
    cache = documents.cache
    stretches = documents.whole.stretches()
    holder = table = name_of("lengths", recipe, stretches, documents.blocks.name)
    entry = cache.find(table)
    if entry is None:
        # No lock is held meanwhile, so that ranks which start together share the parts.
        found = _to_lengths(_join_parts(documents, recipe, stretches), [0, 0])
        entry = cache.get(table, lambda sink: _write(sink, *found))
    facts, lengths = _read(entry)

    def judge(sink: Any) -> None:
        new_facts, new = _try_again(documents, facts, lengths)
        _write(sink, new_facts, new[:0] if new is lengths else new)

    for verdict in (name_of(table, number) for number in itertools.count()):
        if not facts.failed:
            break
        is_new = cache.find(verdict) is None
        entry = cache.get(verdict, judge)
        facts, mended = _read(entry)
        if len(mended):
            lengths, holder = mended, verdict
        is_of_this_start = _is_of_this_start(cache.folder, verdict, read_table(entry)[0]["time"])
        if is_new or is_of_this_start:
            break
    return facts, lengths, holder


def _is_of_this_start(folder: str, verdict: str, made: float) -> bool:
    """Ranks are launched together, even if they then wait for each other to build a dataset."""
    was_used = (folder, verdict) in _verdicts_used
    _verdicts_used.add((folder, verdict))
    # A record tells how long ago the program imported `logging`, which is as it begins.
    now = logging.makeLogRecord({})
    return not was_used and made > now.created - now.relativeCreated / 1000


def _write(sink: Any, facts: _Facts, lengths: Array) -> None:
    write_table(sink, {"facts": facts, "time": time.time()}, lengths)


def _read(entry: memoryview) -> tuple[_Facts, Array]:
    header, lengths = read_table(entry)
    return _Facts(*header["facts"]), lengths


def _join_parts(documents: Documents, recipe: str, stretches: list[tuple[str, int]]) -> Array:
    """The measurement at each place."""
    whole = documents.whole
    is_wanted = np.zeros(whole.count, bool)
    for piece in pieces(documents.count):
        is_wanted[documents.places_in_whole(piece)] = True

    measured = np.zeros(whole.count, LENGTH)
    missing = []
    for choices in _parts_of(recipe, stretches, is_wanted):
        for part in choices:
            if (entry := documents.cache.find(str(part.name))) is not None:
                measured[_as_index(part)] = read_table(entry)[1]
                break
        else:
            missing.append(choices[-1])
    if missing:
        _require_some_tokens(documents)
    for part, found in measure_together(whole, missing):
        measured[_as_index(part)] = found

    if whole is documents:
        return measured
    selected = np.empty(documents.count, LENGTH)
    for piece in pieces(documents.count):
        selected[piece] = measured[documents.places_in_whole(piece)]
    return selected


def _parts_of(
    recipe: str, stretches: list[tuple[str, int]], is_wanted: Array
) -> Iterator[list[Part]]:
    """For each run of rows that is wanted, the parts that would serve, the cheapest last."""
    first = 0
    for stretch, count in stretches:
        for row in range(0, count, PART_DOCUMENTS):
            places = range(first + row, first + min(row + PART_DOCUMENTS, count))
            wanted = np.flatnonzero(is_wanted[places.start : places.stop])
            name = name_of("part", recipe, stretch, row, len(places))
            full = Part(places, name, len(wanted) == len(places))
            if len(wanted) >= _SHARE_WORTH_A_PART * len(places):
                yield [full]
            elif len(wanted):
                yield [full, Part(places.start + wanted, name_of(name, digest(wanted)))]
        first += count


def _as_index(part: Part) -> slice | Array:
    """NumPy would go through a range one number at a time."""
    places = part.places
    return slice(places.start, places.stop) if isinstance(places, range) else places
