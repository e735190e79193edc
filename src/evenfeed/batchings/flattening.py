"""A collate function that joins packed rows into one, for attention over variable lengths."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from evenfeed.batchings.padding import IGNORED_LABEL
from evenfeed.errors import ConfigError
from evenfeed.fetch.context import batch_context
from evenfeed.fetch.fields import is_array, map_fields
from evenfeed.fetch.joining import Joined
from evenfeed.util.arrays import Array, Ids, starts_of


class Flatten:
    """A `collate_fn` that joins packed rows end to end, into a batch of one row.

    It adds what variable-length attention takes: `cu_seq_lens_q` and `cu_seq_lens_k`, the int32
    bounds of the sequences, and the integers `max_length_q` and `max_length_k`. A row's padding
    stays, as a sequence of its own, and `segment_ids` count on from row to row. Values that do not
    have an item for each token are collated as usual, so those that `Packed` carries are joined.

    Filler rows get the label -100 and the segment 0, so the loss needs no `step.mask`.

    Examples:
        >>> import evenfeed
        >>> rows = evenfeed.Packed([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}], 3)
        >>> (batch,) = evenfeed.Loader(rows, batch_size=2, collate_fn=evenfeed.Flatten())
        >>> batch["input_ids"].tolist(), batch["cu_seq_lens_q"].tolist(), batch["max_length_q"]
        ([[8, 9, 0, 5, 6, 7]], [0, 2, 3, 6], 3)
    """

    def __call__(self, rows: Sequence[Any]) -> dict[str, Any]:
        _, backend, allocate, _ = batch_context.get()
        lengths = np.array([_count_tokens(row) for row in rows])
        columns = map_fields(rows, lambda _, column: list(column))
        joined = {
            key: np.concatenate(column)
            for key, column in columns.items()
            if type(key) is not Joined and _follows_tokens(column, lengths)
        }

        if "segment_ids" in joined:
            joined["segment_ids"] = _count_on(joined["segment_ids"], lengths)
        if "labels" in joined:
            is_real = np.repeat(_find_real_rows(len(rows)), lengths)
            joined["labels"] = np.where(is_real, joined["labels"].astype(np.int64), IGNORED_LABEL)
            if "segment_ids" in joined:
                joined["segment_ids"] *= is_real

        batch = {}
        for key, column in columns.items():
            if key in joined:
                batch[key] = backend.adopt(joined[key][None])
            else:
                # The key says whether the values are stacked or joined.
                batch |= backend.collate([{key: value} for value in column], allocate)
        bounds = np.append(np.flatnonzero(joined["position_ids"] == 0), lengths.sum())
        for side in "qk":
            batch[f"cu_seq_lens_{side}"] = backend.adopt(bounds.astype(np.int32))
            batch[f"max_length_{side}"] = int(np.diff(bounds).max())
        finished: dict[str, Any] = backend.adopt(batch)
        return finished


def _count_tokens(row: Any) -> int:
    positions = np.asarray(row.get("position_ids", ()) if isinstance(row, Mapping) else ())
    if positions.ndim != 1 or positions[:1].tolist() != [0]:
        raise ConfigError(
            "Flatten finds where documents begin by position_ids that restart at 0, and a sample "
            f"has none that begin so: {row!r:.100}. Give it the rows of Packed, or of Tokens with "
            "eos_id. For documents that are not packed, use Pad."
        )
    return len(positions)


def _follows_tokens(column: list[Any], lengths: Ids) -> bool:
    shapes = (np.shape(each) if is_array(each) or type(each) is list else () for each in column)
    return [shape[:1] for shape in shapes] == [(length,) for length in lengths.tolist()]


def _count_on(segments: Array, lengths: Ids) -> Array:
    """Two documents with one number would see each other."""
    in_each_row = np.maximum.reduceat(segments, starts_of(lengths)).astype(np.int64)
    return np.where(segments > 0, segments + np.repeat(starts_of(in_each_row), lengths), 0)


def _find_real_rows(count: int) -> Array:
    step, _, _, ids = batch_context.get()
    if step is None and ids is not None:
        raise ConfigError(
            "A stream collates before its filler is known, so Flatten would count that twice. "
            "Remove Flatten, and join the rows in a batch_transform, which has step.mask."
        )
    if step is None:
        return np.ones(count, bool)
    mask = np.asarray(step.mask)
    if len(mask) == count:
        return mask
    if not mask.all():
        raise ConfigError(
            f"Flatten got {count} rows of a batch of {len(mask)}, so it cannot tell which are "
            "filler. Give it all of the batch's rows, in their order."
        )
    return np.ones(count, bool)
