"""Builds evenfeed's loader in place of each that a trainer would build for PyTorch."""

import copy
import math
import sys
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import transformers
from torch.utils import data

from evenfeed.accelerate.parallelism import data_parallel_ranks, refuse_regrouping
from evenfeed.accelerate.prepared import Prepared
from evenfeed.distributed.ranks import Ranks
from evenfeed.errors import ConfigError
from evenfeed.handle import Handle
from evenfeed.loader import Loader
from evenfeed.sources.base import HasSource, Source, has_own_order, is_endless, rewrap, unwrap
from evenfeed.sources.stream import as_stream
from evenfeed.torch import DataLoader
from evenfeed.torch.arguments import WORKER_ATTRIBUTES
from evenfeed.torch.samplers import Kind, is_plain_batch_sampler, kind_of
from evenfeed.transformers import sampling
from evenfeed.transformers.packing import collator_for_packed_rows, is_packed
from evenfeed.transformers.stock_order import StockOrder, as_accelerate_has_it, is_sentence_trainer

# The Trainer's own arithmetic depends on these, or its filler is gone before they would act.
_NOT_OPTIONS = {
    "batch_size": "per_device_train_batch_size",
    "micro_batches": "gradient_accumulation_steps",
    "collate_fn": "data_collator",
    "sampler": "train_sampling_strategy",
    "batch_sampler": "train_sampling_strategy",
    "mask_key": None,
    "device": None,
    "distributed": None,
    "rank": None,
    "world_size": None,
}
# These need the samples' lengths, which a trainer may find only in its constructor.
_MAY_BE_FUNCTIONS = ("batching", "balance")


@dataclass
class Request:
    """A loader that a trainer asks for, in PyTorch's terms."""

    dataset: Any
    batch_size: int | None
    drop_last: bool
    sampler: Any = None
    batch_sampler: Any = None
    workers: dict[str, Any] = field(default_factory=dict)

    @property
    def length(self) -> int | None:
        dataset = unwrap(self.dataset)
        return len(dataset) if isinstance(dataset, Sized) and not is_endless(dataset) else None

    @property
    def kind(self) -> Kind | None:
        return kind_of(self.sampler, self.length)

    @classmethod
    def of_loader(cls, loader: data.DataLoader[Any]) -> "Request":
        workers = {name: getattr(loader, name) for name in WORKER_ATTRIBUTES}
        batches: Any = loader.batch_sampler
        if batches is None or isinstance(loader.dataset, data.IterableDataset):
            sampler = None if isinstance(loader.dataset, data.IterableDataset) else loader.sampler
            return cls(loader.dataset, loader.batch_size, loader.drop_last, sampler, None, workers)
        drop_last = getattr(batches, "drop_last", False)
        if is_plain_batch_sampler(batches):
            return cls(
                loader.dataset, batches.batch_size, drop_last, batches.sampler, None, workers
            )
        return cls(loader.dataset, None, drop_last, None, batches, workers)

    @classmethod
    def of_trainer(
        cls, trainer: Any, source: Any, description: str, batch_size: int, get_sampler: Any
    ) -> "Request":
        """What the stock Trainer's `_get_dataloader` would build."""
        args = trainer.args
        dataset = unwrap(source)
        collator = trainer.data_collator
        without_unused = partial(
            trainer._get_collator_with_removed_columns, description=description
        )
        if isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ())):
            dataset = trainer._remove_unused_columns(dataset, description=description)
        elif is_packed(dataset):
            collator = collator_for_packed_rows(trainer, without_unused)
        else:
            collator = without_unused(collator)
        workers = {
            "collate_fn": collator,
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        }
        source = rewrap(source, dataset)
        # As in the stock Trainer, a stream keeps its own order.
        has_sampler = get_sampler is not None and not as_stream(source, wraps_iterables=True)
        sampler = get_sampler(dataset) if has_sampler else None
        return cls(source, batch_size, args.dataloader_drop_last, sampler, None, workers)


def check_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    for name in _NOT_OPTIONS.keys() & (options or {}).keys():
        remedy = f"Set {_NOT_OPTIONS[name]} instead" if _NOT_OPTIONS[name] else "Remove it"
        raise ConfigError(f"loader_options cannot have {name!r}: the Trainer decides it. {remedy}.")
    return dict(options or {})


def generates(args: Any) -> bool:
    """Whether the trainer is like TRL's GRPO, which compares the completions of one prompt.

    Each of its batches is one rank's part of a generation batch. It gathers those parts and finds
    the groups by position, so the rows must keep their order and be equally many on all ranks.
    """
    return hasattr(args, "steps_per_generation")


def training_loader(
    trainer: Any, request: Request, options: Mapping[str, Any], order: StockOrder | None
) -> Prepared:
    """With `order`, it has the stock Trainer's batches, unless `options` ask for others."""
    args = trainer.args
    dataset = unwrap(request.dataset)
    if isinstance(dataset, data.IterableDataset) and args.max_steps <= 0:
        raise ConfigError(
            "An IterableDataset is read as a stream, whose steps are not known ahead even if it "
            "has a length. Set max_steps to the updates that you want."
        )
    if is_endless(dataset) and args.max_steps <= 0:
        raise ConfigError("A Scan never ends. Set max_steps to the updates that you want.")
    _refuse_regrouping(trainer, request, options)
    options = dict(options)
    for name in _MAY_BE_FUNCTIONS:
        if callable(options.get(name)):
            options[name] = options[name](dataset)

    micro_batches = 1 if generates(args) else args.gradient_accumulation_steps
    own: dict[str, Any] = {"micro_batches": micro_batches}
    if not options.keys() & {"global_batch_size", "batching"}:
        own |= _batch_size(trainer, request, micro_batches)
    batches = micro_batches * _ranks_of(trainer).world_size
    size = (own | options).get("global_batch_size", batches * (request.batch_size or 1))

    # sentence-transformers drops by itself on several ranks, which a batching cannot do.
    drops = request.drop_last and not ("batching" in options and is_sentence_trainer(trainer))
    own["last_batch"] = "drop" if drops else "short"
    if "drop_last" in options:
        options.setdefault("last_batch", "drop" if options.pop("drop_last") else "short")
    if order is not None and _can_have_stock_batches(trainer, request, options):
        options.pop("shuffle", None)
        own["last_batch"] = "short"
        if request.sampler is None:
            own |= order.for_batches(request)
        else:
            own |= order.for_keys(trainer, request, size)
    elif request.sampler is not None:
        own |= sampling.arguments_for_training(request.sampler, request.length, size)
    elif is_endless(dataset):
        own["shuffle"] = sampling.shuffles_scan(args)
    loader = _build(trainer, request, own | options, is_training=True)
    if _epochs_differ(loader) and not follows_epochs(loader) and _count_epochs(args, loader) > 1:
        raise ConfigError(
            "Under a ramp, or buckets over a mixture, each epoch has another length, but the "
            "Trainer takes the first epoch's for that of all. Train for at most one epoch, of a "
            "Mix of enough num_samples, or upgrade transformers."
        )
    return loader


def follows_epochs(loader: Prepared) -> bool:
    """Whether the epochs differ in length, and the trainer can be told that of each."""
    return _epochs_differ(loader) and hasattr(transformers.Trainer, "_run_epoch")


def _epochs_differ(loader: Prepared) -> bool:
    return Handle(loader.loader).position.supply.feed.epochs_differ


def count_updates(loader: Prepared, epochs: float) -> int:
    """Those of so many epochs, of which the last may be a fraction."""
    plan = Handle(loader.loader).plan()
    last = max(math.ceil(epochs) - 1, 0)
    return plan.update(last, math.ceil((epochs - last) * plan.steps_in(last)))


def _count_epochs(args: Any, loader: Sized) -> float:
    batches = args.max_steps * args.gradient_accumulation_steps
    return float(batches / len(loader) if args.max_steps > 0 else args.num_train_epochs)


def _refuse_regrouping(trainer: Any, request: Request, options: Mapping[str, Any]) -> None:
    """Some trainers and samplers rely on which samples share a batch."""
    refused: set[str] = set()
    if generates(trainer.args):
        refused = {"global_batch_size", "batching", "balance", "shuffle", "on_error"}
    elif getattr(trainer, "calculate_KL", False):
        refused = {"batching", "balance", "shuffle"}
    if names := refused & {name for name, value in options.items() if value is not False}:
        raise ConfigError(
            f"loader_options cannot have {min(names)!r} under {type(trainer).__name__}, whose loss "
            "relies on which samples share a batch. Remove it."
        )
    if "batching" in options and request.sampler is not None and request.kind is None:
        raise ConfigError(
            "A batching decides which samples share a step, and so does the trainer's "
            f"{type(request.sampler).__name__}. Remove the batching, or set "
            'train_sampling_strategy="random".'
        )


def _can_have_stock_batches(trainer: Any, request: Request, options: Mapping[str, Any]) -> bool:
    shuffles = request.kind == "random"
    return not (
        (request.sampler is None and request.batch_sampler is None)
        or has_own_order(request.dataset)
        or options.keys() & {"batching", "last_batch"}
        or isinstance(options.get("global_batch_size"), Sequence)
        or any(hasattr(each, "num_replicas") for each in (request.sampler, request.batch_sampler))
        or options.get("shuffle", shuffles) != shuffles
        # These have them anyway.
        or generates(trainer.args)
        or sampling.is_rebalancing(request.sampler)
    )


def refuse_endless_evaluation(dataset: Any) -> None:
    if any(map(is_endless, dataset.values() if isinstance(dataset, dict) else [dataset])):
        raise ConfigError(
            "A Scan never ends, and so an evaluation on it would not. Use its files without the "
            "Scan, or bound it, as in Mix([rows], num_samples=1000)."
        )


def evaluation_loader(trainer: Any, request: Request) -> Prepared:
    refuse_endless_evaluation(request.dataset)
    own = _batch_size(trainer, request, 1)
    # Padding, whose filler is then removed, gives each rank the very batches of one process.
    own["last_batch"] = "drop" if request.drop_last else "pad"
    if generates(trainer.args) and _ranks_of(trainer).world_size == 1 and not request.drop_last:
        own["last_batch"] = "short"
    sampler = request.sampler
    if is_sentence_trainer(trainer):
        sampler = as_accelerate_has_it(sampler, request.length, trainer.accelerator)
    own |= sampling.arguments_for(sampler, request.length)
    return _build(trainer, request, own, is_training=False)


def _ranks_of(trainer: Any) -> Ranks:
    return data_parallel_ranks(trainer.accelerator, trainer.get_tp_size())


def _batch_size(trainer: Any, request: Request, micro_batches: int) -> dict[str, Any]:
    if request.batch_sampler is not None:
        return {"batch_sampler": request.batch_sampler}
    if trainer.args.accelerator_config.split_batches and request.batch_size is not None:
        return {"global_batch_size": request.batch_size * micro_batches}
    return {"batch_size": request.batch_size}


def _build(
    trainer: Any, request: Request, options: dict[str, Any], *, is_training: bool
) -> Prepared:
    args = trainer.args
    accelerator = trainer.accelerator
    refuse_regrouping(accelerator)
    stream = as_stream(request.dataset, wraps_iterables=True)
    if stream is not None:
        # It may be the caller's own Stream, which another loader is to read as before.
        stream = copy.copy(stream)
        stream.uses_length = False
        stream.keeps_order |= generates(args) or not is_training
        stream.is_replayed = generates(args)

    seed = args.seed if args.data_seed is None else args.data_seed
    arguments = {"seed": seed, **request.workers, **_ranks_of(trainer)._asdict(), **options}
    # PyTorch takes no drop_last beside a batch sampler.
    last_batch = arguments.pop("last_batch") if "batch_sampler" in arguments else None
    loader: DataLoader[Any] = DataLoader(stream or request.dataset, **arguments)

    handle = Handle(loader)
    backend = handle.config.backend
    if accelerator.device_placement and accelerator.device.type not in ("cpu", "xla"):
        backend = backend.on_device(accelerator.device)
    handle.configure(
        backend=backend,
        last_batch=last_batch or handle.config.last_batch,
        trims_filler=not generates(args),
        peers_share_batches=True,
        sampler_rules=handle.config.unstrided_rules,
        evens_ranks=True,
        may_be_empty=False,
    )
    handle.note_filler_handled()
    return Prepared(accelerator, loader)


def for_constructor(trainer: Any, dataset: Any, args: Any) -> Any:
    """What a trainer's constructor gets for `dataset`, since TRL's check and preprocess theirs."""
    dataset = unwrap(dataset)
    is_trls = any(each.__module__.startswith("trl.") for each in type(trainer).__mro__)
    if not (isinstance(dataset, Source | HasSource) and is_trls):
        return dataset
    if not (hasattr(args, "dataset_kwargs") or generates(args)):
        raise ConfigError(
            f"{type(trainer).__name__} is built only on Hugging Face's datasets, not on a "
            f"{type(dataset).__name__}. Give it one that has all your samples. Then make your "
            "source from trainer.train_dataset, which it has prepared, and assign it there."
        )
    if not generates(args) and not (args.dataset_kwargs or {}).get("skip_prepare_dataset"):
        raise ConfigError(
            f"SFTTrainer cannot prepare a {type(dataset).__name__}. Give it samples that are "
            "tokenised already, as those of Packed are, and set "
            'dataset_kwargs={"skip_prepare_dataset": True}.'
        )
    # It takes only Hugging Face's datasets, and looks at the first sample.
    on_error = trainer._loader_options.get("on_error", "raise")
    with Loader(dataset, 1, collate_fn=list, on_error=on_error, distributed=False) as loader:
        return sys.modules["datasets"].Dataset.from_list(loader.peek())
