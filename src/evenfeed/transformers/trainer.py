"""The Trainer's methods that evenfeed replaces."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch.utils import data
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from evenfeed.accelerate.gathering import gather_for_metrics, may_be_uneven
from evenfeed.accelerate.prepared import Prepared
from evenfeed.errors import ConfigError, warn
from evenfeed.handle import Handle
from evenfeed.loader import Loader
from evenfeed.sources.base import Wrapper, rewrap, unwrap
from evenfeed.step import record_of
from evenfeed.transformers import loaders, older
from evenfeed.transformers.loaders import Request
from evenfeed.transformers.packing import (
    Arrangement,
    arrangement_for,
    is_packed,
    refuse_context_parallelism,
)
from evenfeed.transformers.resuming import Checkpoint, Position
from evenfeed.transformers.stock_order import StockOrder, is_sentence_trainer
from evenfeed.transformers.updates import Update, gathering_real_rows
from evenfeed.transformers.weighing import LossWeights
from evenfeed.util import private
from evenfeed.util.private import replaced

if TYPE_CHECKING:
    _Base: Any = transformers.Trainer
else:
    _Base = object

# If the Trainer lost one of these, its replacement here would never be called.
_OVERRIDDEN = (
    "_get_dataloader",
    "_inner_training_loop",
    "set_initial_training_values",
    "_save_checkpoint",
    "get_batch_samples",
    "_get_num_items_in_batch",
)


class TrainerMixin(_Base):  # type: ignore[misc]
    """Feeds any `Trainer` from evenfeed. List it first: `class T(TrainerMixin, SFTTrainer)`.

    Args:
        loader_options: Further arguments for the training `DataLoader`, such as `transform`.
            `batching` and `balance` may be functions, which get the dataset as it is trained on.
        keep_documents_apart: Whether the documents of a `Packed` row must not see each other. The
            model is then tried on a tiny row, and one that mixes them is an error.

    Examples:
        >>> from transformers import Seq2SeqTrainer
        >>> from evenfeed.transformers import TrainerMixin
        >>> class Trainer(TrainerMixin, Seq2SeqTrainer):
        ...     pass
    """

    train_dataset: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise ConfigError(f"TrainerMixin has no effect in {cls.__name__}. List it first.")

    def __init__(
        self,
        *args: Any,
        loader_options: Mapping[str, Any] | None = None,
        keep_documents_apart: bool = True,
        **kwargs: Any,
    ) -> None:
        for name in (*_OVERRIDDEN, *older.hooks_of_this_version()):
            private.require(transformers.Trainer, name, "transformers", "resume and weigh batches")
        self._loader_options = loaders.check_options(loader_options)
        self._keeps_documents_apart = keep_documents_apart
        self._kept_loaders: dict[str, Any] = {}
        # While a loader is being built, this is the dataset with its wrappers.
        self._wrapped: Any = None
        # These belong to the current call of `train`.
        self._checkpoint: Checkpoint | None = None
        self._saved_order: StockOrder | None = None
        self._train_loader: Prepared | None = None
        self._position: Position | None = None
        self._update: Update | None = None
        self._loss_weights = LossWeights(self)
        self._arrangement: Arrangement | None = None

        # TRL's trainers have their arguments in other places than the stock one.
        positional = (each for each in args if isinstance(each, transformers.TrainingArguments))
        options = kwargs.get("args", next(positional, None))
        given = {name: kwargs[name] for name in ("train_dataset", "eval_dataset") if name in kwargs}
        loaders.refuse_endless_evaluation(given.get("eval_dataset"))
        bare = {name: loaders.for_constructor(self, each, options) for name, each in given.items()}
        super().__init__(*args, **kwargs | bare)
        for name, dataset in given.items():
            is_stand_in = bare[name] is not unwrap(dataset)
            setattr(self, name, dataset if is_stand_in else rewrap(dataset, getattr(self, name)))

    # Loaders

    def get_train_dataloader(self) -> Any:
        if self.train_dataset is None and self._is_stock("get_train_dataloader"):
            raise ConfigError("Training needs a train_dataset. Pass one to the Trainer.")
        return self._own_training_loader(super().get_train_dataloader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        key = eval_dataset if isinstance(eval_dataset, str) else ""
        own = self.eval_dataset[key] if key else self.eval_dataset
        dataset = own if key or eval_dataset is None else eval_dataset
        if dataset is None and self._is_stock("get_eval_dataloader"):
            raise ConfigError("Evaluation needs an eval_dataset. Pass one to the Trainer.")
        is_kept = dataset is own and self.args.dataloader_persistent_workers
        loader = self._kept_loaders.get(key) if is_kept else None
        if loader is None:
            given = unwrap(dataset) if isinstance(dataset, Wrapper) else eval_dataset
            get_loader = partial(super().get_eval_dataloader, given)
            loader = self._adopt(get_loader, dataset, self._evaluation_loader)
        if is_kept and isinstance(loader, Prepared):
            self._kept_loaders[key] = loader
            loader.set_epoch(0)
        return loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        get_loader = partial(super().get_test_dataloader, unwrap(test_dataset))
        return self._adopt(get_loader, test_dataset, self._evaluation_loader)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Prepared:
        source = self._with_wrappers(dataset)
        request = Request.of_trainer(self, source, description, batch_size, sampler_fn)
        return self._training_loader(request) if is_training else self._evaluation_loader(request)

    def num_examples(self, dataloader: Any) -> Any:
        # A dataset's own length may be that of one rank's share. A stream has no plan.
        if isinstance(dataloader, Prepared):
            with contextlib.suppress(TypeError):
                return Handle(dataloader.loader).plan().layout.samples
        return super().num_examples(dataloader)

    def _is_stock(self, method: str) -> bool:
        return getattr(super(), method).__func__ is getattr(transformers.Trainer, method)

    def _own_training_loader(self, get_loader: Callable[[], Any]) -> Any:
        dataset = self.train_dataset
        # A trainer decides what to do with its dataset by its type, which a wrapper would hide.
        self.train_dataset = unwrap(dataset)
        try:
            return self._adopt(get_loader, dataset, self._training_loader)
        finally:
            is_unchanged = self.train_dataset is unwrap(dataset)
            self.train_dataset = dataset if is_unchanged else rewrap(dataset, self.train_dataset)

    def _adopt(
        self, get_loader: Callable[[], Any], dataset: Any, build: Callable[[Request], Prepared]
    ) -> Any:
        """Calls a trainer's getter. A loader that it prepares by itself becomes evenfeed's."""
        if self._wrapped is not None:
            # `train` wraps the outermost getter, which may in turn call the mixin's.
            return get_loader()
        adopted = []

        def prepare(stock: Callable[..., Any], *objects: Any, **options: Any) -> Any:
            loader = objects[0] if len(objects) == 1 else None
            if not isinstance(loader, data.DataLoader) or isinstance(loader, Loader):
                return stock(*objects, **options)
            request = Request.of_loader(loader)
            request.dataset = self._with_wrappers(request.dataset)
            adopted.append(build(request))
            return adopted[-1]

        accelerator = self.accelerator
        with replaced(self, "_wrapped", dataset):
            with contextlib.ExitStack() as stack:
                for name in ("prepare", "prepare_data_loader"):
                    method = partial(prepare, getattr(accelerator, name))
                    stack.enter_context(replaced(accelerator, name, method))
                loader = get_loader()
            # Inside an object of the trainer's own, filler would go unnoticed.
            return get_loader() if adopted and not isinstance(loader, Prepared) else loader

    def _with_wrappers(self, dataset: Any) -> Any:
        return dataset if isinstance(dataset, Wrapper) else rewrap(self._wrapped, dataset)

    def _training_loader(self, request: Request) -> Prepared:
        self._check_packing(request)
        return loaders.training_loader(self, request, self._loader_options, self._order())

    def _evaluation_loader(self, request: Request) -> Prepared:
        self._check_packing(request)
        return loaders.evaluation_loader(self, request)

    # Packed rows

    def _check_packing(self, request: Request) -> None:
        if self._keeps_documents_apart and is_packed(request.dataset):
            refuse_context_parallelism(self)

    def _arrangement_for(self, loader: Any) -> Arrangement | None:
        if not isinstance(loader, Prepared):
            return None
        return arrangement_for(self, loader.loader, keeps_apart=self._keeps_documents_apart)

    # Position

    def _order(self) -> StockOrder | None:
        is_new = self._saved_order is None and is_sentence_trainer(self)
        return StockOrder.of(self.args) if is_new else self._saved_order

    def _inner_training_loop(self, batch_size: int | None = None, **options: Any) -> Any:
        folder = options.get("resume_from_checkpoint")
        checkpoint = Checkpoint(folder) if folder and not self.args.ignore_data_skip else None
        order = None if checkpoint is None else checkpoint.stock_order(self)
        if order is not None and is_sentence_trainer(self):
            order.go_on_with_sentences(self)
        if folder and not self.args.auto_find_batch_size:
            # Older versions take the checkpoint's batch size, whatever the arguments say.
            batch_size = self._train_batch_size = self.args.train_batch_size

        # Set on the instance, these also wrap what a subclass has overridden.
        changes = {
            "_checkpoint": checkpoint,
            "_saved_order": order,
            "get_train_dataloader": partial(self._own_training_loader, self.get_train_dataloader),
            "get_batch_samples": partial(self._fetch_update, self.get_batch_samples),
            "training_step": partial(self._train_on, self.training_step),
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(older.without_skipping())
            for name, value in changes.items():
                stack.enter_context(replaced(self, name, value))
            return super()._inner_training_loop(batch_size=batch_size, **options)

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any) -> Any:
        """The first that the Trainer does with the loader that it is going to train on."""
        self._train_loader = dataloader if isinstance(dataloader, Prepared) else None
        self._position = self._update = None
        self._loss_weights = LossWeights(self, self._checkpoint.loss if self._checkpoint else None)
        self._arrangement = self._arrangement_for(dataloader)
        if self._train_loader is None:
            warn(
                f"{type(self).__name__} builds its own training loader, so evenfeed neither splits "
                "the data nor saves the position. Return self.accelerator.prepare(loader), with a "
                "torch.utils.data.DataLoader, or super().get_train_dataloader()."
            )
        else:
            resumes = self._checkpoint is not None
            older.start_without_hook(self._train_loader, self._start, resumes=resumes)
        values = super().set_initial_training_values(args, dataloader, *rest)
        if self._train_loader is None or not loaders.follows_epochs(dataloader):
            return values
        if args.max_steps > 0:
            # As over a stream, the epochs go on for as long as those steps take.
            return sys.maxsize, *values[1:]
        return *values[:-1], loaders.count_updates(dataloader, args.num_train_epochs)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        start = super()._init_training_state(*args, **kwargs)
        if self._train_loader is None:
            return start
        self._start(start[0])
        if self.args.max_steps <= 0 and loaders.follows_epochs(self._train_loader):
            # A mixture's new weights change the number of steps that its epochs have.
            epochs = self.args.num_train_epochs
            self.state.max_steps = loaders.count_updates(self._train_loader, epochs)
        # The Trainer would derive these from global_step, which a stream's epochs do not follow.
        return self._train_loader.epoch, self._train_loader.index

    def _run_epoch(self, *args: Any, **options: Any) -> Any:
        loader = self._train_loader
        if loader is not None and loaders.follows_epochs(loader):
            plan = Handle(loader.loader).plan()
            options["steps_in_epoch"] = plan.batches_in(options["epoch"])
            options["num_update_steps_per_epoch"] = plan.steps_in(options["epoch"])
        return super()._run_epoch(*args, **options)

    def _start(self, epoch: int) -> None:
        assert self._train_loader is not None
        loader = self._train_loader.loader
        if self._checkpoint is None:
            loader.set_epoch(epoch)
        else:
            self._checkpoint.resume(self, loader)
        self._position = Position(loader, self._order())

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._train_loader is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        return dataloader

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # The position is written first, before the Trainer uploads or rotates checkpoints.
        if self._position is not None:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            folder = os.path.join(self._get_output_dir(trial=trial), name)
            self._position.save(self, folder, self._loss_weights.state())
        super()._save_checkpoint(model, trial)

    # Filler

    def _fetch_update(self, get_samples: Any, batches: Any, count: int, device: Any) -> Any:
        if self._train_loader is None or self._position is None:
            return get_samples(batches, count, device)
        update = self._update = Update(self, self._train_loader)
        result = update.fetch(lambda *given: get_samples(*given, device), batches, count)
        if update.last_step is not None:
            self._position.note_fetched(self.state.global_step, update.last_step)
        # A loss of the trainer's own may have been scaled in any way.
        if self._is_stock("compute_loss"):
            self._loss_weights.count(update)
        return result

    def _train_on(
        self, training_step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._arrangement is not None:
            inputs = self._arrangement(model, inputs)
        step = partial(training_step, model, inputs, *args, **kwargs)
        if self._update is None:
            return step()
        # TRL sums a count over all processes, and itself divides by the tensor-parallel peers.
        gather = partial(gather_for_metrics, self.accelerator, scalars_of_peers=True)
        with replaced(self.accelerator, "gather_for_metrics", gather):
            return self._update.train(step)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        compute = partial(super().compute_loss, model, inputs, *args, **kwargs)
        if self._update is None or not torch.is_grad_enabled():
            return compute()
        count = args[1] if len(args) > 1 else kwargs.get("num_items_in_batch")
        return self._loss_weights.weigh(self._update, compute, model, count)

    def floating_point_ops(self, inputs: Any) -> Any:
        is_filler = self._update is not None and self._update.is_at_filler
        return 0 if is_filler else super().floating_point_ops(inputs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, Prepared):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        # Seq2SeqTrainer has just set this to a plain gather, which keeps filler.
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        # Each batch's loss is then its own mean, as in one process, and is weighed by real rows.
        handle = Handle(dataloader.loader)
        data_parallel = handle.current.feed.split.world_size == self.args.world_size
        across = self.args.average_tokens_across_devices and not data_parallel
        predict = partial(self._predict_on, handle, self.prediction_step)
        if arrangement := self._arrangement_for(dataloader):
            predict = partial(_arranging, arrangement, predict)
        with (
            replaced(self.args, "average_tokens_across_devices", across),
            replaced(self, "prediction_step", predict),
        ):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        return output._replace(num_samples=dataloader.samples_in_pass)

    def _predict_on(self, handle: Handle, prediction_step: Any, *args: Any, **kwargs: Any) -> Any:
        _, step = handle.position.steps
        config = handle.config
        if step is None or not (config.trims_filler and may_be_uneven(config, record_of(step))):
            return prediction_step(*args, **kwargs)
        with gathering_real_rows(self, step):
            return prediction_step(*args, **kwargs)


def _arranging(
    arrangement: Arrangement, step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    return step(model, arrangement(model, inputs), *args, **kwargs)


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, fed by evenfeed. See `TrainerMixin`.

    Examples:
        >>> import torch, transformers
        >>> from evenfeed.transformers import Trainer
        >>> args = transformers.TrainingArguments("out", use_cpu=True, report_to="none")
        >>> trainer = Trainer(torch.nn.Linear(1, 1), args, train_dataset=[{"input": [1.0]}] * 20)
        >>> len(trainer.get_train_dataloader())
        3
    """
