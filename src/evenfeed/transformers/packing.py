"""Keeps the documents of packed rows apart under the Trainer.

transformers finds them by `position_ids`, but only in a batch that has no `attention_mask`, and
with no cache. Its flash attention also needs the batch to be one row. Whether all that suffices for
a model is found by trying it.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from evenfeed.batchings.flattening import Flatten
from evenfeed.batchings.padding import Pad
from evenfeed.errors import ConfigError
from evenfeed.fetch.context import Context
from evenfeed.fetch.joining import Carried, Joined, PerToken
from evenfeed.fetch.wrappers import parts_of
from evenfeed.handle import Handle
from evenfeed.loader import Loader
from evenfeed.sources.base import unwrap
from evenfeed.sources.packed import Packed
from evenfeed.torch.collate import collate
from evenfeed.transformers.trial import try_model

Collator = Callable[[Any], Any]
# Given the model and a batch, this returns the batch that the model is to get.
Arrangement = Callable[[Any, Any], Any]

_ACCEPT = "or give the Trainer keep_documents_apart=False"


def is_packed(dataset: Any) -> bool:
    return any(True for _ in _packed_in(dataset))


def _packed_in(dataset: Any) -> Iterator[Packed]:
    dataset = unwrap(dataset)
    # A dataset of the caller's own may hold the rows in any attribute.
    held = (dataset, *getattr(dataset, "__dict__", {}).values())
    yield from (each for each in held if isinstance(each, Packed))
    for part in parts_of(dataset):
        yield from _packed_in(part)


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
            return partial(_with_carried, _stack_for_trl)
        else:
            return without_unused(partial(_with_carried, transformers.default_data_collator))
    if isinstance(collator, flattening) or getattr(collator, "padding_free", False):
        # The trainer may count `position_ids` among the unused columns.
        return partial(_with_carried, partial(_collate_documents, collator))
    return without_unused(collator)


def _with_carried(collator: Collator, rows: list[Any]) -> Any:
    """The collators of transformers and TRL would stack the images, or leave them out."""
    own = [{key: row[key] for key in row if not isinstance(key, Carried)} for row in rows]
    carried = [{key: row[key] for key in row if isinstance(key, Carried)} for row in rows]
    batch = collator(own)
    per_token = {key for row in carried for key in row if isinstance(key, PerToken)}
    for key, values in collate(carried, np.empty).items():
        batch[key] = values.reshape(batch["input_ids"].shape) if key in per_token else values
    return batch


def _configs(model: Any) -> list[Any]:
    """Each part of a model reads its own config, which may be nested in that of the whole."""
    found = (getattr(module, "config", None) for module in model.modules())
    return [config for config in found if isinstance(config, transformers.PretrainedConfig)]


def _takes(model: Any, name: str) -> bool:
    parts = (each for each in model.modules() if isinstance(each, transformers.PreTrainedModel))
    return any(name in inspect.signature(part.forward).parameters for part in parts)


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


def arrangement_for(trainer: Any, loader: Loader, *, keeps_apart: bool) -> Arrangement | None:
    """Return None if the loader's batches are right as they are."""
    if keeps_apart and is_packed(loader.dataset):
        return Separation(trainer, loader)
    return _as_whole_rows if _carried_in(loader.dataset) else None


def _carried_in(dataset: Any) -> set[Carried]:
    return {key for rows in _packed_in(dataset) for key in rows.carry}


def _as_whole_rows(_: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """A model that is given positions may misplace its images, and no trial says that it won't."""
    rest = {key: value for key, value in batch.items() if key != "position_ids"}
    # TRL counts tokens by the one or the other.
    return {"attention_mask": torch.ones_like(batch["input_ids"]), **rest}


class Separation:
    """Gives the batches of one loop a form in which the model keeps their documents apart.

    The model is tried at the first batch. It is wrapped and on its device by then, and all ranks
    are there together.
    """

    def __init__(self, trainer: Any, loader: Loader) -> None:
        self._trainer = trainer
        self._config = Handle(loader).config
        self._carried = _carried_in(loader.dataset)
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
        images = {key for key in self._carried if isinstance(key, Joined)}
        text = {key: value for key, value in batch.items() if key not in images}
        # The first batch may lack types of tokens that a later one has.
        types = [key for key in self._carried - images if _takes(model, key)]
        trial = partial(try_model, self._trainer, model, self._collate, text, types)
        try:
            fault, compared = trial(_as_it_is)
        except Exception as error:
            raise ConfigError(
                f"{name} could not be tried on a tiny packed row, so its documents might see each "
                f"other: it raised {type(error).__name__}: {error}. Make it take such a row, use "
                f"documents that are not packed, {_ACCEPT}."
            ) from error
        # A trial has no images, so it cannot show that a model numbers theirs in its own way.
        number_images = _find_rope_index(model) if images else None
        if self._holds_on_all_ranks(fault is None) and number_images is None:
            return _as_it_is

        with contextlib.suppress(Exception):
            other_fault, count = trial(_with_four_axes)
            # A model that only broadcasts these positions gives tensors that cannot be watched.
            if self._holds_on_all_ranks(other_fault is None and count >= compared):
                return partial(_with_images, number_images) if number_images else _with_four_axes
        if fault is None and number_images:
            fault = "it did not take the positions of four axes that its images need"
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


def _find_rope_index(model: Any) -> Callable[..., Any] | None:
    owners = (module for module in model.modules() if hasattr(type(module), "get_rope_index"))
    return next((owner.get_rope_index for owner in owners), None)


def _with_images(get_rope_index: Callable[..., Any], batch: Mapping[str, Any]) -> dict[str, Any]:
    """As `_with_four_axes`, where an image's tokens count their time, height and width."""
    wanted = inspect.signature(get_rope_index).parameters
    inputs = {key: value for key, value in batch.items() if key in wanted}
    if not any(key.endswith("grid_thw") for key in inputs):
        return _with_four_axes(batch)
    inputs["attention_mask"] = torch.ones_like(batch["input_ids"])
    in_row, _ = get_rope_index(**inputs)
    text = batch["position_ids"]
    starts = torch.arange(text.shape[1], device=text.device) - text
    in_document = in_row - in_row.gather(2, starts.expand_as(in_row))
    return {**batch, "position_ids": torch.cat([text[None], in_document])}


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
