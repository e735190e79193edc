"""Weighs each batch's loss so that an update has the loss of one batch with all its samples.

The Trainer goes by a model's signature. It takes a `forward` with `**kwargs` to divide by the
update's labels, and so adds up the means of Whisper. It takes any other to give a mean over rows.
"""

import enum
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.utils import is_compiled_module

from evenfeed.batchings.padding import IGNORED_LABEL
from evenfeed.transformers.reductions import Reductions
from evenfeed.transformers.updates import MicroBatch, Update


class Kind(enum.Enum):
    """How a loss was reduced. The first that fits on all ranks holds."""

    SUM = enum.auto()
    MEAN_OF_LABELS = enum.auto()
    MEAN_OF_NEXT_LABELS = enum.auto()  # Nothing predicts a row's first label.
    MEAN_OF_ROWS = enum.auto()
    OTHER = enum.auto()  # The model uses the Trainer's count, or what it does could not be seen.


class LossWeights:
    """Corrects what the stock `compute_loss` gives during one call of `train`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._kind: Kind | None = None
        self._total: tuple[Update, torch.Tensor] | None = None

    def weigh(self, update: Update, compute_loss: Callable[[], Any], model: Any, count: Any) -> Any:
        """Call `compute_loss`, which has `count` as its `num_items_in_batch`."""
        part = update.current
        if part is None or not self._may_need_weights(update):
            return compute_loss()
        if self._kind is None:
            result, self._kind = self._watch(compute_loss, model, count, part)
        else:
            result = compute_loss()
        if self._kind is Kind.OTHER or (self._kind is Kind.MEAN_OF_ROWS and not update.is_counted):
            return result

        # All ranks ask for this, but the update itself leaves filler out.
        wanted = self._wanted_factor(update, part, self._kind)
        if not part.real:
            return result
        factor = wanted / (self._stock_factor(update, count) * part.loss_factor)
        # A mean over no labels is NaN.
        loss = torch.where(factor > 0, _loss_in(result) * factor, 0)
        return (loss, *result[1:]) if isinstance(result, tuple) else loss

    def _may_need_weights(self, update: Update) -> bool:
        trainer = self._trainer
        # With either of these, the caller has said how the loss is scaled.
        if trainer.compute_loss_func or getattr(trainer, "loss_is_scaled_for_ga", None) is not None:
            return False
        if len(update.parts) * trainer.accelerator.num_processes == 1:
            return False
        return all(_has_labels(part.batch) for part in update.parts)

    def _watch(
        self, compute_loss: Callable[[], Any], model: Any, count: Any, part: MicroBatch
    ) -> tuple[Any, Kind]:
        trainer = self._trainer
        if is_compiled_module(model) or is_compiled_module(trainer.model):
            compute_loss = torch.compiler.set_stance("force_eager")(compute_loss)
        with Reductions(count) as seen:
            result = compute_loss()

        labels = part.batch["labels"]
        fits = [
            seen.is_sum(_loss_in(result)),
            seen.has_mean_of(int(_count_labels(labels))),
            seen.has_mean_of(int(_count_labels(labels[..., 1:]))) and labels.ndim > 1,
            seen.has_only_means,
        ]
        own = [*(fit and not seen.uses_count for fit in fits), True]
        table = trainer.accelerator.gather(torch.tensor([own], device=trainer.args.device).long())
        return result, list(Kind)[table.all(0).tolist().index(True)]

    def _wanted_factor(self, update: Update, part: MicroBatch, kind: Kind) -> torch.Tensor:
        """It also makes up for the averaging of the ranks' gradients."""
        accelerator = self._trainer.accelerator
        if kind is Kind.SUM:
            return torch.tensor(self._ranks(), device=accelerator.device)
        if self._total is None or self._total[0] is not update:
            own = torch.stack([_items_in(each, kind) for each in update.parts]).sum()
            of_all = accelerator.gather(own.to(accelerator.device))
            self._total = (update, of_all.sum().clamp(min=1) / accelerator.num_processes)
        return _items_in(part, kind) / self._total[1]

    def _stock_factor(self, update: Update, count: Any) -> float:
        """What the Trainer's `compute_loss` and `training_step` multiply the model's loss by."""
        trainer = self._trainer
        if not update.is_counted:
            return 1 / len(update.parts)
        if count is not None and trainer.args.average_tokens_across_devices:
            return self._ranks()
        return 1

    def _ranks(self) -> int:
        return int(self._trainer.accelerator.num_processes // self._trainer.get_tp_size())


def _loss_in(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def _has_labels(batch: Any) -> bool:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return isinstance(labels, torch.Tensor) and labels.ndim > 0


def _count_labels(labels: torch.Tensor) -> torch.Tensor:
    return (labels != IGNORED_LABEL).sum()


def _items_in(part: MicroBatch, kind: Kind) -> torch.Tensor:
    labels: torch.Tensor = part.batch["labels"]
    if kind is Kind.MEAN_OF_ROWS or not part.real:
        return labels.new_full((), part.real, dtype=torch.float32)
    if kind is Kind.MEAN_OF_NEXT_LABELS:
        labels = labels[..., 1:]
    return _count_labels(labels).float()
