"""Keeps the documents of packed rows apart under the Trainer.

transformers finds them by `position_ids`, but only in a batch that has no `attention_mask`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import transformers

from evenfeed.errors import warn
from evenfeed.fetch.wrappers import parts_of
from evenfeed.sources.base import unwrap
from evenfeed.sources.packed import Packed

_CAUSE_AND_EFFECT = "so the documents of a packed row attend to each other."


def is_packed(dataset: Any) -> bool:
    dataset = unwrap(dataset)
    return isinstance(dataset, Packed) or any(map(is_packed, parts_of(dataset)))


def collator_for_packed_rows(trainer: Any) -> Callable[[Any], Any]:
    collator = trainer.data_collator
    if trainer.args.use_cache:
        warn(f"With use_cache=True the model ignores packing, {_CAUSE_AND_EFFECT} Remove it.")
    # The rows need no padding and have their labels. These would only add a mask, or spoil those.
    is_causal = type(collator) is transformers.DataCollatorForLanguageModeling and not collator.mlm
    padders = (transformers.DataCollatorWithPadding, transformers.DataCollatorForSeq2Seq)
    if is_causal or type(collator) in padders:
        collator = transformers.default_data_collator
    return _Checked(collator)


class _Checked:
    def __init__(self, collator: Callable[[Any], Any]) -> None:
        self._collator = collator
        self._has_checked = False

    def __call__(self, samples: Any) -> Any:
        batch = self._collator(samples)
        if isinstance(batch, Mapping) and not self._has_checked:
            self._has_checked = True
            mask_axes = getattr(batch.get("attention_mask"), "ndim", 0)
            if mask_axes == 2:
                warn(f"data_collator adds an attention_mask, {_CAUSE_AND_EFFECT} Leave that out.")
            elif not mask_axes and not {"position_ids", "segment_ids"} & batch.keys():
                warn(
                    f"The model is not given position_ids, {_CAUSE_AND_EFFECT} Use a model that "
                    "takes them, and a data_collator that keeps them."
                )
        return batch
