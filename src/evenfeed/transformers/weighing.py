"""Weighs each batch's loss so that an update has the loss of one batch with all its samples.

The Trainer goes by a model's signature. It takes a `forward` with `**kwargs` to divide by the
update's labels, and so adds up the means of Whisper. It takes any other to give a mean over rows.
"""

import enum
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from accelerate.utils import gather, is_compiled_module

from evenfeed.batchings.padding import IGNORED_LABEL
from evenfeed.transformers.reductions import Reductions
from evenfeed.transformers.updates import MicroBatch, Update


class Kind(enum.IntEnum):
    """How a loss was reduced. The first that fits on all ranks holds."""

    SUM = 0
    MEAN_OF_LABELS = 1
    MEAN_OF_NEXT_LABELS = 2  # Nothing predicts a row's first label.
    MEAN_OF_ROWS = 3
    OTHER = 4  # The model uses the Trainer's count, or what it does could not be seen.


# These stand for the divisors of the kinds that are no means, and equal no other's.
_OF_A_SUM = -1.0
_OF_OTHERS = -2.0


class LossWeights:
    """Corrects what the stock `compute_loss` gives during one call of `train`."""

    def __init__(self, trainer: Any, saved: Mapping[str, Any] | None = None) -> None:
        self._trainer = trainer
        # These are the kinds that no batch has told apart yet.
        self._kinds: list[Kind] = []
        if saved and saved["settings"] == self._settings():
            self._kinds = [Kind[name] for name in saved["kinds"]]
        # A watched batch runs eagerly, and so a compiled run would not resume bit for bit.
        self._is_known = bool(self._kinds) and (
            trainer.args.torch_compile or is_compiled_module(trainer.model)
        )
        # This is what each kind would divide by, for each micro-batch and rank of the update.
        self._items: torch.Tensor | None = None

    def state(self) -> dict[str, Any] | None:
        if not self._kinds:
            return None
        return {"kinds": [kind.name for kind in self._kinds], "settings": self._settings()}

    def _settings(self) -> list[Any]:
        """With others, the same model may have another kind of loss."""
        trainer = self._trainer
        smoothing = trainer.args.label_smoothing_factor
        return [transformers.__version__, trainer.model_accepts_loss_kwargs, smoothing]

    def count(self, update: Update) -> None:
        """All ranks do this for each update, whatever their own batches hold."""
        self._items = None
        if self._may_need_weights(update):
            own = torch.tensor([[_items_in(part) for part in update.parts]], dtype=torch.float32)
            items = gather(own.to(self._trainer.args.device)).cpu().transpose(0, 1)
            self._items = None if items.isnan().any() else items

    def weigh(self, update: Update, compute_loss: Callable[[], Any], model: Any, count: Any) -> Any:
        """Call `compute_loss`, which has `count` as its `num_items_in_batch`."""
        # A subclass that withholds the count may divide the loss itself, where nothing sees it.
        is_withheld = update.is_counted and count is None
        if update.place is None or self._items is None or is_withheld:
            return compute_loss()
        items = self._items[update.place]
        if self._is_known and _like_the_first(self._kinds, items) == self._kinds:
            result, kind = compute_loss(), self._kinds[0]
        else:
            result, fits = self._watch(compute_loss, model, count, items)
            kind = self._choose(fits, items)
        if kind is Kind.OTHER or (kind is Kind.MEAN_OF_ROWS and not update.is_counted):
            return result

        # These make up for the averaging of the ranks' gradients.
        wanted: float = self._ranks()
        if kind is not Kind.SUM:
            total = max(float(self._items[..., kind].sum()), 1)
            wanted = self._own(items)[kind] * len(items) / total
        part = update.parts[update.place]
        loss = _loss_in(result)
        if wanted and part.real:
            loss = loss * (wanted / (self._stock_factor(update) * part.loss_factor))
        else:
            # A mean over no labels is NaN.
            loss = loss.nan_to_num() * 0
        return (loss, *result[1:]) if isinstance(result, tuple) else loss

    def _may_need_weights(self, update: Update) -> bool:
        trainer = self._trainer
        # With either of these, the caller has said how the loss is scaled.
        if trainer.compute_loss_func or getattr(trainer, "loss_is_scaled_for_ga", None) is not None:
            return False
        # The threads of `nn.DataParallel` cannot be watched.
        if trainer.args.n_gpu > 1 or (self._is_known and self._kinds == [Kind.OTHER]):
            return False
        return bool(len(update.parts) * trainer.accelerator.num_processes > 1)

    def _watch(
        self, compute_loss: Callable[[], Any], model: Any, count: Any, items: torch.Tensor
    ) -> tuple[Any, torch.Tensor]:
        """The result, and for each rank and kind whether it fits."""
        trainer = self._trainer
        if is_compiled_module(model) or is_compiled_module(trainer.model):
            compute_loss = torch.compiler.set_stance("force_eager")(compute_loss)
        with Reductions(count) as seen:
            result = compute_loss()

        own = self._own(items)
        fits = [
            seen.is_sum(_loss_in(result)),
            seen.has_mean_of(own[Kind.MEAN_OF_LABELS]),
            seen.has_mean_of(own[Kind.MEAN_OF_NEXT_LABELS]),
            seen.has_only_means,
        ]
        row = [*(fit and not seen.uses_count for fit in fits), True]
        return result, gather(torch.tensor([row], device=trainer.args.device).long()).cpu()

    def _choose(self, fits: torch.Tensor, items: torch.Tensor) -> Kind:
        # Models treat a batch without labels in ways of their own, so it settles nothing.
        has_labels = items[:, Kind.MEAN_OF_LABELS] > 0
        if has_labels.any():
            fits, items = fits[has_labels], items[has_labels]
        alike = _like_the_first([kind for kind in Kind if fits[:, kind].all()], items)
        kinds = [kind for kind in alike if kind in self._kinds] or alike
        if has_labels.any():
            self._kinds, self._is_known = kinds, True
        return kinds[0]

    def _own(self, items: torch.Tensor) -> list[float]:
        return items[self._trainer.accelerator.process_index].tolist()

    def _stock_factor(self, update: Update) -> float:
        """What the Trainer's `compute_loss` and `training_step` multiply the model's loss by."""
        if not update.is_counted:
            return 1 / update.divisor
        return self._ranks() if self._trainer.args.average_tokens_across_devices else 1

    def _ranks(self) -> int:
        return int(self._trainer.accelerator.num_processes // self._trainer.get_tp_size())


def _loss_in(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def _like_the_first(kinds: list[Kind], items: torch.Tensor) -> list[Kind]:
    """Those that divide this micro-batch by the same number, on each rank."""
    return [kind for kind in kinds if items[:, kind].equal(items[:, kinds[0]])]


def _items_in(part: MicroBatch) -> list[float]:
    """What each kind would divide this micro-batch by."""
    labels = part.batch.get("labels") if isinstance(part.batch, Mapping) else None
    if not (isinstance(labels, torch.Tensor) and labels.ndim > 0):
        return [math.nan] * len(Kind)
    is_label = (labels != IGNORED_LABEL) & bool(part.real)
    next_labels = is_label[..., 1:] if labels.ndim > 1 else is_label
    return [_OF_A_SUM, float(is_label.sum()), float(next_labels.sum()), part.real, _OF_OTHERS]
