"""Keeps filler out of one update's loss, token counts and gathered metrics."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from evenfeed.accelerate.gathering import gather_uneven, may_be_uneven
from evenfeed.accelerate.prepared import Prepared
from evenfeed.batchings.padding import IGNORED_LABEL
from evenfeed.errors import warn
from evenfeed.handle import Handle
from evenfeed.step import Step, record_of
from evenfeed.util import tree
from evenfeed.util.private import replaced

_LABELS = ("labels", "shift_labels")
_REMEDY = "Set dataloader_drop_last=True, so that there is none."


@dataclass
class MicroBatch:
    """A batch has either real rows alone or, so that its rank stays in step, filler alone."""

    batch: Any
    step: Step
    real: float
    # These are the real rows that each process has in this micro-batch, if they may differ.
    real_of_all: tuple[int, ...] = (1,)
    loss_factor: float = 1.0

    @property
    def is_needed(self) -> bool:
        return any(self.real_of_all)


class Update:
    """The micro-batches that one call of the trainer's `get_batch_samples` takes."""

    def __init__(self, trainer: Any, loader: Prepared) -> None:
        self._trainer = trainer
        self._loader = loader
        self.last_step: Step | None = None
        self.parts: list[MicroBatch] = []
        # This is the index of the part whose training step is running.
        self.place: int | None = None
        self.is_at_filler = False
        # This says whether the Trainer takes the model to divide by the update's labels.
        self.is_counted = False
        self._to_train: deque[MicroBatch] = deque()
        # This is how many batches a training step is told that the update has.
        self.divisor = 0

    def fetch(self, get_samples: Callable[..., Any], batches: Iterator[Any], count: int) -> Any:
        """What `get_samples(batches, count)` returns: the batches, and their tokens or None."""
        coming = self._with_steps(batches)
        parts = list(itertools.islice(coming, count))
        config = Handle(self._loader.loader).config
        is_partial = bool(parts) and may_be_uneven(config, record_of(parts[0].step))
        if is_partial:
            self._count_on_all_ranks(parts)

        needed = [part for part in parts if part.is_needed] or parts[-1:]
        skipped = [part for part in parts if all(part is not each for each in needed)]
        given = (part.batch for part in itertools.chain(needed, coming))
        samples, tokens = get_samples(given, count - len(skipped))
        trained = _match(needed, samples)
        self.is_counted = self._trainer.model_accepts_loss_kwargs and tokens is not None
        # No weight makes up for skipped batches if a counted loss is divided by batches after all.
        self.divisor = len(trained if self.is_counted else skipped + trained)
        if is_partial:
            tokens = self._without_filler(tokens, trained)
            self._weigh(trained)
        # The Trainer counts on a whole update, whose last micro-batch synchronises the gradients.
        self.parts = skipped + trained
        self._to_train = deque(self.parts)
        return [part.batch for part in self.parts], tokens

    def train(self, training_step: Callable[[], Any]) -> Any:
        """Run the trainer's own step on the next micro-batch."""
        if not self._to_train:
            return training_step()
        trainer = self._trainer
        place = len(self.parts) - len(self._to_train)
        part = self._to_train.popleft()
        self._loader.attend_to(part.step)
        self.is_at_filler = not part.real
        if not part.is_needed and self._to_train:
            return torch.zeros((), device=trainer.args.device)
        is_even = len(set(part.real_of_all)) == 1
        gathering = contextlib.nullcontext() if is_even else gathering_real_rows(trainer, part.step)
        dividing = replaced(trainer, "current_gradient_accumulation_steps", self.divisor)
        with gathering, dividing, replaced(self, "place", place):
            if part.loss_factor == 1:
                return training_step()
            return _train_scaled(trainer, training_step, part.loss_factor)

    def _with_steps(self, batches: Iterator[Any]) -> Iterator[MicroBatch]:
        for batch in batches:
            _, self.last_step = Handle(self._loader.loader).position.steps
            assert self.last_step is not None
            yield MicroBatch(batch, self.last_step, record_of(self.last_step).real)

    def _count_on_all_ranks(self, parts: list[MicroBatch]) -> None:
        trainer = self._trainer
        filler_tokens = sum(self._tokens_in(part.batch) for part in parts if not part.real)
        own = [filler_tokens, *(part.real for part in parts)]
        table = trainer.accelerator.gather(torch.tensor([own], device=trainer.args.device))
        filler_of_all, *rows = table.T.tolist()
        for part, real_of_all in zip(parts, rows, strict=True):
            part.real_of_all = tuple(real_of_all)
        # The Trainer will add the tokens of every batch, filler included.
        trainer.state.num_input_tokens_seen -= sum(filler_of_all)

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

    def _without_filler(self, tokens: Any, parts: list[MicroBatch]) -> Any:
        """The count by which the model will divide its loss. All ranks count again, or none."""
        if tokens is None or all(all(part.real_of_all) for part in parts):
            return tokens
        count = partial(self._trainer._get_num_items_in_batch, device=self._trainer.args.device)
        of_all = count([part.batch for part in parts])
        of_real = count([part.batch if part.real else _unlabelled(part.batch) for part in parts])
        if of_all is not None and bool((of_all == tokens).all()):
            # If the Trainer counts this rank's tokens alone, there may be none to divide by.
            return of_real.clamp(min=1)
        warn(
            "get_batch_samples counts tokens in a way of its own, so the filler of a partial "
            f"update cannot be left out of that count exactly. {_REMEDY}"
        )
        return tokens if of_all is None else tokens * of_real.clamp(min=1) / of_all.clamp(min=1)

    def _weigh(self, parts: list[MicroBatch]) -> None:
        """Makes the update's loss the mean over its real samples."""
        trainer = self._trainer
        by_tokens = getattr(trainer, "loss_is_scaled_for_ga", None)
        if by_tokens is None:
            by_tokens = self.is_counted or trainer.compute_loss_func
        own = sum(part.real for part in parts)
        for part in parts:
            per_sample = record_of(part.step).split.world_size / part.step.global_size
            if not part.real:
                part.loss_factor = 0.0
            elif not by_tokens:
                # The loss is a mean over the batch, which the Trainer averages over all batches.
                part.loss_factor = round(part.real * self.divisor * per_sample, 12)
            elif not trainer.args.average_tokens_across_devices:
                # The loss is a mean over this rank's tokens, which is averaged over the ranks.
                part.loss_factor = round(own * per_sample, 12)


def gathering_real_rows(trainer: Any, step: Step) -> contextlib.AbstractContextManager[None]:
    """Trainers such as TRL's gather a value for each row, and expect equally many on all ranks."""
    accelerator = trainer.accelerator
    gather = partial(gather_uneven, accelerator, is_filler=not record_of(step).real)
    return replaced(accelerator, "gather", gather)


def _match(parts: list[MicroBatch], samples: list[Any]) -> list[MicroBatch]:
    """A micro-batch for each of `samples`, which the trainer may have changed or regrouped."""
    if len(samples) != len(parts):
        return _spread(parts, samples)
    by_value = {id(value): part for part in parts for value in _arrays_in(part.batch)}
    found = [next(filter(None, map(by_value.get, map(id, _arrays_in(s)))), None) for s in samples]
    if {id(part) for part in found} != {id(part) for part in parts}:
        found = list(parts)
    return [replace(part, batch=s) for part, s in zip(found, samples, strict=True) if part]


def _arrays_in(batch: Any) -> list[Any]:
    return [value for value in tree.leaves(batch, depth=2) if hasattr(value, "shape")]


def _spread(parts: list[MicroBatch], samples: list[Any]) -> list[MicroBatch]:
    """Which rows are where is not known, so each of `samples` counts as an equal share."""
    if not parts:
        return []
    if len({bool(part.real) for part in parts}) > 1:
        warn(
            "get_batch_samples returned another number of batches than it took, so the filler of "
            f"a partial update counts in the loss. {_REMEDY}"
        )
    real_of_all = tuple(map(sum, zip(*(part.real_of_all for part in parts), strict=True)))
    share = sum(part.real for part in parts) / max(len(samples), 1)
    return [MicroBatch(batch, parts[-1].step, share, real_of_all) for batch in samples]


def _unlabelled(batch: Any) -> Any:
    names = [name for name in _LABELS if isinstance(batch, Mapping) and name in batch]
    ignored = {name: torch.full_like(torch.as_tensor(batch[name]), IGNORED_LABEL) for name in names}
    return {**batch, **ignored} if names else batch


def _train_scaled(trainer: Any, training_step: Callable[[], Any], factor: float) -> Any:
    """Scales what `compute_loss` gives or, if the step does without that, what it propagates."""
    compute_loss = trainer.compute_loss
    backward = trainer.accelerator.backward
    scaled_by = set()

    def compute_scaled(*args: Any, **kwargs: Any) -> Any:
        scaled_by.add(compute_loss)
        result = compute_loss(*args, **kwargs)
        return (result[0] * factor, *result[1:]) if isinstance(result, tuple) else result * factor

    def backward_scaled(loss: torch.Tensor, **options: Any) -> None:
        scaled_by.add(backward)
        backward(loss if compute_loss in scaled_by else loss * factor, **options)

    with (
        replaced(trainer, "compute_loss", compute_scaled),
        replaced(trainer.accelerator, "backward", backward_scaled),
    ):
        loss = training_step()
    if not scaled_by:
        warn(
            "training_step calls neither compute_loss nor accelerator.backward, so the filler of "
            f"a partial update counts in the loss. {_REMEDY}"
        )
    return loss * factor if scaled_by == {backward} else loss
