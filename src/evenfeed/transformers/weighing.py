"""Makes the Trainer's loss of a partial update the mean over that update's real samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from evenfeed.batchings.padding import IGNORED_LABEL
from evenfeed.step import Step, record_of


def without_labels_if_filler(batch: Any, step: Step) -> Any:
    """For counting tokens only: a model's mean over no tokens at all would be NaN."""
    if record_of(step).real or not isinstance(batch, Mapping):
        return batch
    names = [n for n in ("labels", "shift_labels") if isinstance(batch.get(n), torch.Tensor)]
    return {**batch, **{name: torch.full_like(batch[name], IGNORED_LABEL) for name in names}}


def loss_factor(trainer: Any, step: Step, update: Sequence[Step], counted: bool) -> float:
    """What to multiply a micro-batch's loss by. It is 1 throughout a full update."""
    real = record_of(step).real
    split = record_of(step).split
    if real == 0:
        return 0.0
    by_tokens = getattr(trainer, "loss_is_scaled_for_ga", None)
    if by_tokens is None:
        by_tokens = (trainer.model_accepts_loss_kwargs and counted) or trainer.compute_loss_func
    if not by_tokens:
        # The loss is a mean over the batch, which the Trainer averages over all batches.
        return real * split.batches / step.global_size
    if trainer.args.average_tokens_across_devices:
        return 1.0
    # The loss is a mean over this rank's tokens, which is averaged over the ranks.
    return sum(record_of(part).real for part in update) * split.world_size / step.global_size
