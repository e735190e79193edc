"""Keeps the documents of packed rows apart under the Trainer.

transformers finds them by `position_ids`, but only in a batch that has no `attention_mask`. Its
flash attention also needs the batch to be one row.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import transformers

from evenfeed.errors import warn
from evenfeed.fetch.wrappers import parts_of
from evenfeed.sources.base import unwrap
from evenfeed.sources.packed import Packed

Collator = Callable[[Any], Any]

_EFFECT = "so the documents of a packed row see each other."
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def is_packed(dataset: Any) -> bool:
    dataset = unwrap(dataset)
    # A dataset of the caller's own may hold the rows in any attribute.
    held = (dataset, *getattr(dataset, "__dict__", {}).values())
    return any(isinstance(each, Packed) for each in held) or any(map(is_packed, parts_of(dataset)))


def collator_for_packed_rows(
    trainer: Any, without_unused: Callable[[Collator], Collator]
) -> Collator:
    config = getattr(trainer.model, "config", None)
    is_flash = "flash" in str(getattr(config, "_attn_implementation", ""))
    _check_model(trainer)

    collator = trainer.data_collator
    flattening = transformers.DataCollatorWithFlattening
    if _only_pads(collator):
        # The rows need no padding and have their labels. It would only add a mask, or spoil those.
        collator = flattening() if is_flash else transformers.default_data_collator
    if isinstance(collator, flattening) or getattr(collator, "padding_free", False):
        # The trainer may count `position_ids` among the unused columns.
        return _Checked(partial(_collate_documents, collator), is_flash)
    return without_unused(_Checked(collator, is_flash))


def _check_model(trainer: Any) -> None:
    if getattr(trainer.args, "use_cache", False):
        warn(f"With use_cache=True the model ignores packing, {_EFFECT} Remove it.")
    config = getattr(trainer.model, "config", None)
    if isinstance(config, transformers.PretrainedConfig):
        if not hasattr(trainer.args, "use_cache"):
            # Later versions of the Trainer do this themselves.
            config.get_text_config().use_cache = False
        layers = set(getattr(config.get_text_config(), "layer_types", None) or ())
        if layers - _ATTENTION_LAYERS or getattr(trainer.model, "_is_stateful", False):
            warn(
                "This model has layers that are not plain attention and may ignore position_ids, "
                f"{_EFFECT} Train it on documents that are not packed, unless you accept that."
            )


def _only_pads(collator: Any) -> bool:
    if type(collator) is transformers.DataCollatorForLanguageModeling:
        return not collator.mlm
    padders = (transformers.DataCollatorWithPadding, transformers.DataCollatorForSeq2Seq)
    return type(collator) in padders or collator is transformers.default_data_collator


def _collate_documents(collator: Collator, rows: list[Any]) -> Any:
    """A collator that joins its samples numbers their positions anew, so it gets documents."""
    documents = []
    for row in rows:
        starts = np.flatnonzero(np.asarray(row.get("position_ids", ())) == 0)[1:]
        keys = [key for key in ("input_ids", "labels") if key in row]
        parts = zip(*(np.split(np.asarray(row[key]), starts) for key in keys), strict=True)
        documents += [dict(zip(keys, map(np.ndarray.tolist, part), strict=True)) for part in parts]
    return collator(documents)


class _Checked:
    """Looks at the first batch."""

    def __init__(self, collator: Collator, is_flash: bool) -> None:
        self._collator = collator
        self._is_flash = is_flash
        self._has_checked = False

    def __call__(self, rows: Any) -> Any:
        batch = self._collator(rows)
        if isinstance(batch, Mapping) and not self._has_checked:
            self._has_checked = True
            if fault := self._fault(rows, batch):
                warn(fault)
        return batch

    def _fault(self, rows: Any, batch: Mapping[str, Any]) -> str | None:
        if getattr(batch.get("attention_mask"), "ndim", 0) == 2:
            return f"data_collator adds an attention_mask, {_EFFECT} Leave that out."
        # A model or collator that has one of these keeps the documents apart in its own way.
        if {"attention_mask", "segment_ids", "cu_seq_lens_q"} & batch.keys():
            return None
        positions = batch.get("position_ids")
        starts = sum(int((np.asarray(row.get("position_ids", ())) == 0).sum()) for row in rows)
        if positions is None or (positions == positions.min()).sum() < starts:
            return (
                f"The model is not given the rows' position_ids, {_EFFECT} Use a model that takes "
                "them, and a data_collator that keeps them."
            )
        if self._is_flash and len(positions) > 1:
            return (
                f"Flash attention ignores position_ids in a batch of several rows, {_EFFECT} Use "
                "DataCollatorWithFlattening."
            )
        return None
