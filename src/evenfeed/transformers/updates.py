"""Keeps filler out of one update's loss, token counts and gathered metrics."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from evenfeed.accelerate.gathering import gather_uneven, may_be_uneven
from evenfeed.accelerate.prepared import Prepared
from evenfeed.batchings.padding import IGNORED_LABEL
from evenfeed.errors import warn
from evenfeed.handle import Handle
from evenfeed.private import replaced
from evenfeed.step import Step, record_of

_LABELS = ("labels", "shift_labels")


@dataclass
class MicroBatch:
    """A batch has either real rows alone or, so that its rank stays in step, filler alone."""

    batch: Any
    step: Step
    real: int
    # These say whether any rank has real rows in this micro-batch, and whether all have as many.
    is_needed: bool = True
    is_even: bool = True
    loss_factor: float = 1.0


class Update:
    """The micro-batches that one call of the trainer's `get_batch_samples` takes."""

    def __init__(self, trainer: Any, loader: Prepared) -> None:
        self._trainer = trainer
        self._loader = loader
        self.steps: list[Step] = []
        # These have not been trained on yet.
        self._waiting: list[MicroBatch] = []
        self._labels: dict[int, dict[str, torch.Tensor]] = {}
        self.is_at_filler = False

    def fetch(self, get_samples: Callable[[Iterator[Any]], Any], batches: Iterator[Any]) -> Any:
        """What `get_samples` returns: the update's batches, and its count of tokens or None."""
        samples, count = get_samples(self._watch(batches))
        if not self.steps:
            return samples, count
        if count is not None and not any(part.real for part in self._waiting):
            # If the Trainer counts this rank's tokens alone, there are none to divide by.
            count = count.clamp(min=1) if isinstance(count, torch.Tensor) else max(count, 1)

        are_matched = self._match(samples)
        if may_be_uneven(Handle(self._loader.loader).config, record_of(self.steps[0])):
            self._compare_with_ranks()
            self._weigh(counted=count is not None, are_matched=are_matched)
        if not are_matched:
            self._waiting = []
            return samples, count
        # Gradients are synchronised by the last micro-batch, so that one must not be left out.
        self._waiting.sort(key=lambda part: part.is_needed)
        return [part.batch for part in self._waiting], count

    def train(self, training_step: Callable[[], Any]) -> Any:
        """Run the trainer's own step on the next micro-batch."""
        if not self._waiting:
            return training_step()
        trainer = self._trainer
        part = self._waiting.pop(0)
        self._loader.attend_to(part.step)
        self.is_at_filler = not part.real
        if not part.is_needed and self._waiting:
            return torch.zeros((), device=trainer.args.device)
        with contextlib.ExitStack() as stack:
            if not part.is_even:
                stack.enter_context(gathering_real_rows(trainer, part.step))
            if part.loss_factor != 1:
                scaled = partial(_scaled, trainer.compute_loss, part.loss_factor)
                stack.enter_context(replaced(trainer, "compute_loss", scaled))
            return training_step()

    def _watch(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Filler has no labels while the trainer counts tokens."""
        for batch in batches:
            step = Handle(self._loader.loader).last_steps[1]
            assert step is not None
            part = MicroBatch(batch, step, record_of(step).real)
            if not part.real and isinstance(batch, MutableMapping):
                names = [name for name in _LABELS if self._may_be_counted(batch.get(name))]
                self._labels[step.index] = {name: batch[name] for name in names}
                batch.update({n: torch.full_like(batch[n], IGNORED_LABEL) for n in names})
            self.steps.append(step)
            self._waiting.append(part)
            yield batch

    def _may_be_counted(self, labels: Any) -> bool:
        counts = self._trainer.model_accepts_loss_kwargs or self._trainer.compute_loss_func
        return isinstance(labels, torch.Tensor) and bool(counts or labels.ndim > 1)

    def _match(self, samples: Any) -> bool:
        """The trainer may have changed or reordered the batches. Returns whether each is known."""
        if len(samples) != len(self._waiting):
            return False
        by_identity = {id(part.batch): part for part in self._waiting}
        if by_identity.keys() == set(map(id, samples)) and len(by_identity) == len(samples):
            self._waiting = [by_identity[id(batch)] for batch in samples]
        for part, batch in zip(self._waiting, samples, strict=True):
            part.batch = batch
            # A model's mean over no tokens at all would be NaN.
            for name, labels in self._labels.get(part.step.index, {}).items():
                if isinstance(batch, MutableMapping) and _are_ignored(batch.get(name), labels):
                    batch[name] = labels
        return True

    def _compare_with_ranks(self) -> None:
        trainer = self._trainer
        own = [
            [part.real, 0 if part.real else self._tokens_in(part.batch)] for part in self._waiting
        ]
        table = trainer.accelerator.gather(torch.tensor([own], device=trainer.args.device))
        for part, rows in zip(self._waiting, table[..., 0].T.tolist(), strict=True):
            part.is_needed = any(rows)
            part.is_even = len(set(rows)) == 1
        # The Trainer will add the tokens of every batch, filler included.
        trainer.state.num_input_tokens_seen -= int(table[..., 1].sum())

    def _tokens_in(self, batch: Any) -> int:
        """As the Trainer counts them for `include_num_input_tokens_seen`."""
        trainer = self._trainer
        mode = trainer.args.include_num_input_tokens_seen
        name = getattr(trainer.model, "main_input_name", "input_ids")
        if mode in ("no", False) or not isinstance(batch, Mapping) or name not in batch:
            return 0
        padding = getattr(trainer.processing_class, "pad_token_id", None)
        if mode == "non_padding" and "attention_mask" in batch:
            return int(batch["attention_mask"].sum())
        if mode == "non_padding" and padding is not None:
            return int((batch[name] != padding).sum())
        return int(batch[name].numel())

    def _weigh(self, *, counted: bool, are_matched: bool) -> None:
        """Makes the update's loss the mean over its real samples."""
        trainer = self._trainer
        by_tokens = getattr(trainer, "loss_is_scaled_for_ga", None)
        if by_tokens is None:
            by_tokens = (trainer.model_accepts_loss_kwargs and counted) or trainer.compute_loss_func
        split = record_of(self.steps[0]).split
        global_size = self.steps[0].global_size
        own = sum(part.real for part in self._waiting)
        for part in self._waiting:
            if not part.real:
                part.loss_factor = 0.0
            elif not by_tokens:
                # The loss is a mean over the batch, which the Trainer averages over all batches.
                part.loss_factor = part.real * split.batches / global_size
            elif not trainer.args.average_tokens_across_devices:
                # The loss is a mean over this rank's tokens, which is averaged over the ranks.
                part.loss_factor = own * split.world_size / global_size
        if not (are_matched or by_tokens) and any(not part.real for part in self._waiting):
            warn(
                "get_batch_samples returned another number of batches than it took, so the filler "
                "of a partial update counts in the loss. Set dataloader_drop_last=True."
            )


def gathering_real_rows(trainer: Any, step: Step) -> contextlib.AbstractContextManager[None]:
    """Trainers such as TRL's gather a value for each row, and expect equally many on all ranks."""
    accelerator = trainer.accelerator
    gather = partial(gather_uneven, accelerator, is_filler=not record_of(step).real)
    return replaced(accelerator, "gather", gather)


def _scaled(compute_loss: Callable[..., Any], factor: float, *args: Any, **kwargs: Any) -> Any:
    result = compute_loss(*args, **kwargs)
    return (result[0] * factor, *result[1:]) if isinstance(result, tuple) else result * factor


def _are_ignored(labels: Any, original: torch.Tensor) -> bool:
    has_same_shape = isinstance(labels, torch.Tensor) and labels.shape == original.shape
    return has_same_shape and bool((labels == IGNORED_LABEL).all())
