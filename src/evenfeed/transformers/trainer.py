"""The Trainer's methods that evenfeed replaces."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from evenfeed import private
from evenfeed.accelerate.prepared import Prepared
from evenfeed.checkpoint import save_state
from evenfeed.errors import ConfigError, warn
from evenfeed.handle import Handle
from evenfeed.sources.base import rewrap, unwrap
from evenfeed.step import Step, record_of
from evenfeed.transformers import loaders, weighing
from evenfeed.transformers.resuming import STATE_NAME, resume

if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError("evenfeed.transformers needs transformers 5.25 or later. Upgrade it.")

if TYPE_CHECKING:
    _Base: Any = transformers.Trainer
else:
    _Base = object

_GETTERS = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader")
# If the Trainer lost one of these, its replacement here would never be called.
_OVERRIDDEN = (
    "set_initial_training_values",
    "_init_training_state",
    "_save_checkpoint",
    "get_batch_samples",
)


class TrainerMixin(_Base):  # type: ignore[misc]
    """Feeds any `Trainer` from evenfeed. List it first: `class T(TrainerMixin, SFTTrainer)`.

    Args:
        loader_options: Further arguments for the training `DataLoader`, such as `transform`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        place = cls.__mro__.index(TrainerMixin)
        if transformers.Trainer in cls.__mro__[:place]:
            raise ConfigError(f"TrainerMixin has no effect in {cls.__name__}. List it first.")
        for base, name in itertools.product(cls.__mro__[place + 1 :], _GETTERS):
            if name in vars(base) and base is not transformers.Trainer:
                raise ConfigError(
                    f"{base.__name__} has a {name} of its own, which TrainerMixin would silently "
                    "replace. Use that trainer without the mixin."
                )

    def __init__(
        self, *args: Any, loader_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        for name in _OVERRIDDEN:
            private.require(transformers.Trainer, name, "transformers", "resume and weigh batches")
        self._loader_options = loaders.check_options(loader_options)
        self._train_loader: Prepared | None = None
        self._kept_loaders: dict[str, Prepared] = {}
        # These steps have been fetched but not trained on. Each has its loss factor.
        self._waiting: deque[tuple[Step, float]] = deque()
        # The key is the Trainer's global step that the step completes.
        self._last_steps: dict[int, Step] = {}
        self._first_state: dict[str, Any] = {}

        # Trainers such as TRL's check and preprocess their datasets, so they get the bare ones.
        given = {name: kwargs[name] for name in ("train_dataset", "eval_dataset") if name in kwargs}
        super().__init__(*args, **kwargs | {name: unwrap(d) for name, d in given.items()})
        for name, dataset in given.items():
            setattr(self, name, rewrap(dataset, getattr(self, name)))

    # Loaders

    def get_train_dataloader(self) -> Any:
        return loaders.training_loader(self, self._loader_options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        key = eval_dataset if isinstance(eval_dataset, str) else ""
        own = self.eval_dataset[key] if key else self.eval_dataset
        dataset = own if key or eval_dataset is None else eval_dataset
        if dataset is not own or not self.args.dataloader_persistent_workers:
            return loaders.evaluation_loader(self, dataset, "Evaluation")
        if key not in self._kept_loaders:
            self._kept_loaders[key] = loaders.evaluation_loader(self, dataset, "Evaluation")
        self._kept_loaders[key].set_epoch(0)
        return self._kept_loaders[key]

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return loaders.evaluation_loader(self, test_dataset, "test")

    def num_examples(self, dataloader: Any) -> Any:
        # A dataset's own length may be that of one rank's share. A stream has no plan.
        if isinstance(dataloader, Prepared):
            with contextlib.suppress(TypeError):
                return Handle(dataloader.loader).plan().layout.samples
        return super().num_examples(dataloader)

    # Position

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any) -> Any:
        """The first that the Trainer does with the loader that it is going to train on."""
        self._train_loader = dataloader if isinstance(dataloader, Prepared) else None
        if self._train_loader is None:
            warn(
                f"{type(self).__name__} builds its own training loader, so evenfeed neither splits "
                "the data nor saves the position. Return super().get_train_dataloader() instead."
            )
        return super().set_initial_training_values(args, dataloader, *rest)

    def _init_training_state(
        self, max_steps: int, steps: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> Any:
        start = super()._init_training_state(max_steps, steps, epochs, checkpoint, trial)
        loader = self._train_loader
        if loader is None:
            return start
        if checkpoint is not None and not self.args.ignore_data_skip:
            resume(loader.loader, checkpoint, self.args)
        else:
            loader.set_epoch(start[0])
        self._first_state = loader.state_dict()
        self._last_steps = {}
        # The Trainer would derive these from global_step, which a stream's epochs do not follow.
        return loader.epoch, loader.index

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._train_loader is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        return dataloader

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # The state is written first, before the Trainer uploads or rotates checkpoints.
        loader = self._train_loader
        if loader is not None:
            # A just-in-time save comes when the next update has been fetched but not applied.
            last = self._last_steps.get(self.state.global_step)
            state = self._first_state if last is None else loader.state_dict(after=last)
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            folder = os.path.join(self._get_output_dir(trial=trial), name)
            save_state(loader.loader, state, folder, STATE_NAME, leads_node=self.args.should_save)
        super()._save_checkpoint(model, trial)

    # Filler

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        loader = self._train_loader
        if loader is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        fetched = [(batch, loader.step) for batch in itertools.islice(epoch_iterator, num_batches)]
        update = [step for _, step in fetched]
        to_count = (weighing.without_labels_if_filler(*pair) for pair in fetched)
        _, count = super().get_batch_samples(to_count, num_batches, device)
        if count is not None and not any(record_of(step).real for step in update):
            # If the Trainer counts this rank's tokens alone, there are none to divide by.
            count = count.clamp(min=1)

        factor = partial(weighing.loss_factor, self, update=update, counted=count is not None)
        self._waiting = deque((step, factor(step)) for step in update)
        if update:
            done = self.state.global_step
            kept = {done: self._last_steps[done]} if done in self._last_steps else {}
            self._last_steps = {**kept, done + 1: update[-1]}
        return [batch for batch, _ in fetched], count

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._train_loader is None or not self._waiting:
            return super().training_step(*args, **kwargs)
        step, factor = self._waiting.popleft()
        self._train_loader.attend_to(step)
        if factor == 1:
            return super().training_step(*args, **kwargs)
        # Setting it on the instance also wraps a compute_loss that a subclass has overridden.
        compute_loss = self.compute_loss
        with _replaced(self, "compute_loss", lambda *a, **k: compute_loss(*a, **k) * factor):
            return super().training_step(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, Prepared):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        # Seq2SeqTrainer has just set this to a plain gather, which keeps filler.
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        # Each batch's loss is then its own mean, as in one process, and is weighed by real rows.
        data_parallel = Handle(dataloader.loader).split.world_size == self.args.world_size
        across = self.args.average_tokens_across_devices and not data_parallel
        with _replaced(self.args, "average_tokens_across_devices", across):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        return output._replace(num_samples=dataloader.samples_in_pass)


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, fed by evenfeed. See `TrainerMixin`."""


@contextlib.contextmanager
def _replaced(instance: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(instance)
    original = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(original)
