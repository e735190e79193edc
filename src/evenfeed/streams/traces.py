"""What a reader remembers of its samples, to find out whether another reading gives the same.

A **trace** follows a stream's first sample and the last of each batch, with a checksum for each
field. So it can tell other samples from the same ones with another augmentation.
"""

import zlib
from itertools import zip_longest
from typing import Any, NamedTuple

from evenfeed.fetch.fingerprints import fingerprint
from evenfeed.util import tree

# For each field: its checksum, the fingerprint of its latest value, and how often it has changed
# and not changed from one sample to the next. States hold this, so the tuples are plain ones.
Trace = tuple[tuple[int, int, int, int], ...]

_UNSEEN_FIELD = (0, 0, 0, 0)
# A longer list is one value, such as a text's tokens.
_MOST_FIELDS = 32


class Reading(NamedTuple):
    """How far a reader is, and a checksum of what it has read. Equal streams have equal ones."""

    place: int
    checksum: int


def add_batch(trace: Trace | None, batch: list[Any]) -> Trace | None:
    """A trace that is not known stays so."""
    if trace is None:
        return None
    if not trace and len(batch) > 1:
        trace = _add_sample(trace, batch[0])
    if batch:
        trace = _add_sample(trace, batch[-1])
    return trace


def is_of_other_samples(trace: Trace, saved: Trace) -> bool:
    """Whether they differ by more than augmentation.

    The samples are taken to be the same if both agree in a field that tells samples apart, such as
    an id or a label. One that seldom changes, such as a file's name, says nothing of their order.
    """
    agreeing = [field for field, other in zip(trace, saved, strict=False) if field == other]
    # The first sample counts as a change, although it shows none.
    is_confirmed = any(4 * (changes - 1) > repeats for _, _, changes, repeats in agreeing)
    return trace != saved and not is_confirmed


def _add_sample(trace: Trace, sample: Any) -> Trace:
    fields = []
    values = map(fingerprint, _fields_of(sample))
    for field, value in zip_longest(trace, values):
        checksum, latest, changes, repeats = field or _UNSEEN_FIELD
        value = value or 0
        if value == latest:
            repeats += 1
        else:
            changes += 1
        fields.append((zlib.crc32(value.to_bytes(4, "little"), checksum), value, changes, repeats))
    return tuple(fields)


def _fields_of(sample: Any) -> list[Any]:
    is_long = isinstance(sample, list | tuple | dict) and len(sample) > _MOST_FIELDS
    fields = None if is_long else tree.children(sample)
    if fields is None:
        return [sample]
    return [fields[name] for name in sorted(fields, key=str)]
