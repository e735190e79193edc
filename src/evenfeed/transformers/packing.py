"""Keeps the documents of packed rows apart under the Trainer.

transformers finds them by `position_ids`, but only in a batch that has no `attention_mask`, and
with no cache. Its flash attention also needs the batch to be one row. Whether all that suffices for
a model is found by trying it.
"""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from evenfeed.batchings.flattening import Flatten
from evenfeed.batchings.padding import Pad
from evenfeed.errors import ConfigError
from evenfeed.fetch.context import Context
from evenfeed.fetch.wrappers import parts_of
from evenfeed.handle import Handle
from evenfeed.loader import Loader
from evenfeed.sources.base import unwrap
from evenfeed.sources.packed import Packed
from evenfeed.transformers.trial import try_model

Collator = Callable[[Any], Any]

_ACCEPT = "or give the Trainer keep_documents_apart=False"


def is_packed(dataset: Any) -> bool:
    dataset = unwrap(dataset)
    # A dataset of the caller's own may hold the rows in any attribute.
    held = (dataset, *getattr(dataset, "__dict__", {}).values())
    return any(isinstance(each, Packed) for each in held) or any(map(is_packed, parts_of(dataset)))


def collator_for_packed_rows(
    trainer: Any, without_unused: Callable[[Collator], Collator]
) -> Collator:
    collator = trainer.data_collator
    flattening = transformers.DataCollatorWithFlattening
    if isinstance(collator, Flatten):
        # The trial collates outside a loader, where Flatten would give no tensors.
        collator = flattening(return_flash_attn_kwargs=True)
    # The rows need no padding and have their labels. Padding would add a mask, or spoil those.
    if _only_pads(collator) or _is_trls_padding(collator):
        if _uses_flash_attention(trainer.model):
            collator = flattening()
        elif _is_trls_padding(collator):
            return _stack_for_trl
        else:
            collator = transformers.default_data_collator
    if isinstance(collator, flattening) or getattr(collator, "padding_free", False):
        # The trainer may count `position_ids` among the unused columns.
        return partial(_collate_documents, collator)
    return without_unused(collator)


def _configs(model: Any) -> list[Any]:
    """Each part of a model reads its own config, which may be nested in that of the whole."""
    found = (getattr(module, "config", None) for module in model.modules())
    return [config for config in found if isinstance(config, transformers.PretrainedConfig)]


def _uses_flash_attention(model: Any) -> bool:
    text_configs = (config.get_text_config() for config in _configs(model)[:1])
    return any("flash" in str(config._attn_implementation) for config in text_configs)


def _only_pads(collator: Any) -> bool:
    if type(collator) is transformers.DataCollatorForLanguageModeling:
        return not collator.mlm
    padders = (transformers.DataCollatorWithPadding, transformers.DataCollatorForSeq2Seq, Pad)
    return type(collator) in padders or collator is transformers.default_data_collator


def _is_trls_padding(collator: Any) -> bool:
    kind = type(collator)
    is_trls = (
        kind.__module__.startswith("trl.") and kind.__name__ == "DataCollatorForLanguageModeling"
    )
    return is_trls and not collator.padding_free


def _stack_for_trl(rows: list[Any]) -> Any:
    keys = ("input_ids", "labels", "position_ids")
    return transformers.default_data_collator([{key: row[key] for key in keys} for row in rows])


def _collate_documents(collator: Collator, rows: list[Any]) -> Any:
    """A collator that joins its samples numbers their positions anew, so it gets documents."""
    documents = []
    for row in rows:
        starts = np.flatnonzero(np.asarray(row.get("position_ids", ())) == 0)[1:]
        keys = [key for key in ("input_ids", "labels") if key in row]
        parts = zip(*(np.split(np.asarray(row[key]), starts) for key in keys), strict=True)
        documents += [dict(zip(keys, map(np.ndarray.tolist, part), strict=True)) for part in parts]
    return collator(documents)


def refuse_context_parallelism(trainer: Any) -> None:
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if parallelism is not None and parallelism.cp_enabled:
        raise ConfigError(
            "Context parallelism attends across a whole row, so the documents of a packed row "
            f"would see each other. Train without it, use documents that are not packed, {_ACCEPT}."
        )


class Separation:
    """Gives the batches of one loop a form in which the model keeps their documents apart.

    The model is tried at the first batch. It is wrapped and on its device by then, and all ranks
    are there together.
    """

    def __init__(self, trainer: Any, loader: Loader) -> None:
        self._trainer = trainer
        self._config = Handle(loader).config
        self._arrange: Callable[[Any], Any] | None = None

    def __call__(self, model: Any, batch: Any) -> Any:
        if self._arrange is None:
            self._arrange = self._find_arrangement(model, batch)
        return self._arrange(batch)

    def _find_arrangement(self, model: Any, batch: Any) -> Callable[[Any], Any]:
        for config in _configs(model):
            if getattr(config, "use_cache", False):
                config.use_cache = False

        name = type(self._trainer.model).__name__
        trial = partial(try_model, self._trainer, model, self._collate, batch)
        try:
            fault, compared = trial(_as_it_is)
        except Exception as error:
            raise ConfigError(
                f"{name} could not be tried on a tiny packed row, so its documents might see each "
                f"other: it raised {type(error).__name__}: {error}. Make it take such a row, use "
                f"documents that are not packed, {_ACCEPT}."
            ) from error
        if self._holds_on_all_ranks(fault is None):
            return _as_it_is

        with contextlib.suppress(Exception):
            other_fault, count = trial(_with_four_axes)
            # A model that only broadcasts these positions gives tensors that cannot be watched.
            if self._holds_on_all_ranks(other_fault is None and count >= compared):
                return _with_four_axes
        raise ConfigError(
            f"The documents of a packed row would see each other in {name}. In a trial, "
            f"{fault or 'that was so on another rank'}. {_advice(model, batch)}, {_ACCEPT}."
        )

    def _collate(self, rows: list[Any]) -> Any:
        if self._config.transform is not None:
            # It may make the mask. If it needs a real row, what it adds is taken from the batch.
            with contextlib.suppress(Exception):
                rows = [self._config.transform(row, Context(0, 0, None, 0)) for row in rows]
        return (self._config.collate_fn or transformers.default_data_collator)(rows)

    def _holds_on_all_ranks(self, holds: bool) -> bool:
        own = torch.tensor([int(holds)], device=self._trainer.args.device)
        return bool(self._trainer.accelerator.gather(own).all())


def _as_it_is(batch: Any) -> Any:
    return batch


def _with_four_axes(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Qwen2-VL and its kin look for documents only in positions of text, time, height and width."""
    return {**batch, "position_ids": batch["position_ids"].expand(4, -1, -1).contiguous()}


def _advice(model: Any, batch: Mapping[str, Any]) -> str:
    if getattr(batch.get("attention_mask"), "ndim", 0) == 2:
        return "The batch has an attention_mask, which hides the documents' starts. Leave that out"
    if "position_ids" not in batch:
        return (
            "The model is not given the rows' position_ids. Use a model that takes them and a "
            "data_collator that keeps them, or documents that are not packed"
        )
    if _uses_flash_attention(model) and len(batch["input_ids"]) > 1:
        return "Flash attention needs a batch of one row. Use DataCollatorWithFlattening"
    return "Use documents that are not packed, with a TokenBudget to save padding"
