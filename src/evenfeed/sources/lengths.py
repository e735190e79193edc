"""The lengths of the documents that `Packed` packs, and how those of files are cached.

A **part** holds the measurements of some rows of one file, and outlasts changes to the other files.
A **table** joins those of one corpus or selection, so that a later start maps one entry. In both,
`FAILED` only says that a length is not known, and each start tries those documents again.
"""

import copy
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from evenfeed.engine.base import MachineBound
from evenfeed.errors import ConfigError, printable
from evenfeed.plan.seeds import digest
from evenfeed.sources.base import has_no_columns
from evenfeed.sources.documents import Documents
from evenfeed.sources.files.base import Files
from evenfeed.sources.files.cache import name_of, read_table, write_table
from evenfeed.sources.measuring import (
    CARRYING,
    FAILED,
    LENGTH,
    MASKED,
    PART_DOCUMENTS,
    Part,
    measure,
    measure_together,
)
from evenfeed.sources.recipes import Unknowable, additions_to, fingerprint
from evenfeed.sources.tokenizing import Document
from evenfeed.util import checks
from evenfeed.util.arrays import Array, pieces

_DOCUMENTS_TRIED_FIRST = 16

_log = logging.getLogger("evenfeed")


class _Facts(NamedTuple):
    digest: str
    longest_masked: Sequence[int] = (0, 0)  # These are its length and its place.
    failed: int = 0
    error: str = ""
    longest_carrying: Sequence[int] = (0, 0)


class Lengths(MachineBound):
    """The length at each place, without `eos_id`. Those of files are cached, and then mapped."""

    def __init__(self, documents: Documents, given: Any, version: str | None) -> None:
        self._documents = documents
        self._values: Array | None
        self._entry: str | None = None
        self._recipe = ""
        if given is None:
            given = documents.lengths_column
        self.are_given = given is not None
        self._column = given if isinstance(given, str) else None
        if self._column is not None:
            facts, self._values, self._entry = _load_column(documents, self._column)
        elif given is not None:
            facts, self._values, self._entry = _keep(
                documents, _by_place(documents, "lengths", given)
            )
        elif recipe := _find_recipe(documents, version):
            self._recipe = recipe
            facts, self._values, self._entry = _load(documents, recipe)
        else:
            _require_some_tokens(documents)
            measured, error = measure(documents, range(documents.count))
            facts, self._values = _to_lengths(measured, _Facts("", error=error))
        self.digest = facts.digest
        self.longest_masked = facts.longest_masked
        self.longest_carrying = facts.longest_carrying
        self.failed = facts.failed
        if self.are_given:
            # Only a format that knows its lengths is known to hold nothing but tokens.
            self.rule_out_masks = documents.lengths_column is not None
        else:
            self.rule_out_masks = not (facts.failed or facts.longest_masked[0])
        # A few failures are the documents' fault, and many are the fault of `tokens`.
        if facts.failed > documents.count / 2:
            raise ConfigError(f"Most documents give no tokens. {facts.error}")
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
        if self._column is not None:
            return _load_column(self._documents, self._column)[1]
        cache = self._documents.cache
        entry = cache.find(str(self._entry))
        if entry is None and self.are_given:
            raise ConfigError(
                f"The documents' lengths were removed from {cache.folder} during the run. Start "
                "the program again."
            )
        facts, values = _read(entry) if entry else _load(self._documents, self._recipe)[:2]
        if facts.digest != self.digest:
            raise ConfigError(
                f"The documents' lengths were removed from {cache.folder} during the run, and "
                "measuring gave other ones. Start the program again."
            )
        return values


def _by_place(documents: Documents, name: str, lengths: Any) -> Array:
    given = checks.uncopied_counts(name, lengths)
    if len(given) != documents.count or given.max() >= FAILED:
        raise ConfigError(
            f"There are {len(given):,} lengths for {documents.count:,} documents. Give one "
            f"below {FAILED} for each, taken after any filter or split."
        )
    if documents.blocks.to_ids is not None:
        given = given[documents.ids(np.arange(documents.count))]
    return given.astype(LENGTH, copy=False)


def _keep(documents: Documents, given: Array) -> tuple[_Facts, Array, str | None]:
    """Those of files go into the cache, where all ranks and workers of a node map one copy."""
    facts = _Facts(digest(given))
    if documents.files is None:
        return facts, given.copy(), None
    table = name_of("given lengths", facts.digest)
    entry = documents.cache.get(table, lambda sink: _write(sink, facts, given))
    return *_read(entry), table


def _load_column(documents: Documents, name: str) -> tuple[_Facts, Array, str]:
    """A later start maps the table, and neither reads the column nor hashes it."""
    if documents.files is None:
        raise has_no_columns(name)

    def make(sink: Any) -> None:
        lengths = _by_place(documents, name, documents.column(name))
        _write(sink, _Facts(digest(lengths)), lengths)

    table = name_of("column", name, documents.files.samples_by_file(), documents.blocks.name)
    return *_read(documents.cache.get(table, make)), table


def _find_recipe(documents: Documents, version: str | None) -> str | None:
    """Names all that turns the stored samples into tokens. It is None if that cannot be known."""
    if documents.files is None:
        return None
    if version is not None:
        return name_of("named", version, *documents.tokenizing.carry)
    dataset = documents.whole.dataset
    try:
        additions = additions_to(dataset) if isinstance(dataset, Files) else dataset
        return fingerprint([documents.tokenizing, additions])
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


def _require_some_tokens(documents: Documents) -> None:
    """This reports a wrong `tokens` at once, rather than after all documents have failed."""
    for place in np.linspace(0, documents.count - 1, _DOCUMENTS_TRIED_FIRST).astype(np.int64):
        [result] = documents.try_each(np.array([place]))
        if isinstance(result, Document):
            return
        error = result
    raise ConfigError(f"Most documents give no tokens. {error}") from error


def _to_lengths(measured: Array, known: _Facts) -> tuple[_Facts, Array]:
    """This works in place, since there may be billions. It adds to what is `known`."""
    failed = 0
    longest = {MASKED: list(known.longest_masked), CARRYING: list(known.longest_carrying)}
    for piece in pieces(len(measured)):
        some = measured[piece]
        is_read = some != FAILED
        failed += len(some) - int(is_read.sum())
        marked = {mark: is_read & (some & mark > 0) for mark in longest}
        some[is_read & (some >= CARRYING)] %= CARRYING
        for mark, is_marked in marked.items():
            if is_marked.any():
                place = int(np.argmax(some * is_marked))
                longest[mark] = max(longest[mark], [int(some[place]), piece.start + place])
    facts = _Facts(digest(measured), longest[MASKED], failed, known.error, longest[CARRYING])
    return facts, measured


def _load(documents: Documents, recipe: str) -> tuple[_Facts, Array, str]:
    """Also returns the name of the entry that holds the lengths."""
    cache = documents.cache
    stretches = documents.whole.stretches()
    table = name_of("lengths", recipe, stretches, documents.blocks.name)
    entry = cache.find(table)
    if entry is None:
        # No lock is held meanwhile, so that ranks which start together share the parts.
        found = _to_lengths(_join_parts(documents, recipe, stretches), _Facts(""))
        entry = cache.get(table, lambda sink: _write(sink, *found))
    facts, lengths = _read(entry)
    if not facts.failed:
        return facts, lengths, table

    places = np.flatnonzero(lengths == FAILED)
    measured, error = measure(documents, places)
    if (measured != FAILED).any():
        lengths = lengths.copy()
        lengths[places] = measured
        facts, lengths = _to_lengths(lengths, facts)
        table = name_of(table, facts)
        lengths = _read(cache.get(table, lambda sink: _write(sink, facts, lengths)))[1]
    return facts._replace(error=error), lengths, table


def _write(sink: Any, facts: _Facts, lengths: Array) -> None:
    write_table(sink, {"facts": facts}, lengths)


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
    """For each run of rows that is wanted, the parts that would serve, the one to measure last."""
    first = 0
    for stretch, count in stretches:
        for row in range(0, count, PART_DOCUMENTS):
            places = range(first + row, first + min(row + PART_DOCUMENTS, count))
            wanted = np.flatnonzero(is_wanted[places.start : places.stop])
            full = Part(places, name_of("part", recipe, stretch, row, len(places)))
            if len(wanted) == len(places):
                yield [full]
            elif len(wanted):
                yield [full, Part(places.start + wanted, name_of(full.name, digest(wanted)))]
        first += count


def _as_index(part: Part) -> slice | Array:
    """NumPy would go through a range one number at a time."""
    places = part.places
    return slice(places.start, places.stop) if isinstance(places, range) else places
