"""Builds a trainer's loaders from its `TrainingArguments`. What cannot be honoured is refused."""

import sys
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from evenfeed.accelerate.parallelism import data_parallel_ranks
from evenfeed.accelerate.prepared import Prepared
from evenfeed.errors import ConfigError
from evenfeed.handle import Handle
from evenfeed.sources.base import rewrap, unwrap
from evenfeed.sources.stream import as_stream
from evenfeed.torch import DataLoader
from evenfeed.torch.samplers import kind_of
from evenfeed.transformers.packing import collator_for_packed_rows, is_packed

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


def check_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    for name in _NOT_OPTIONS.keys() & (options or {}).keys():
        remedy = f"Set {_NOT_OPTIONS[name]} instead" if _NOT_OPTIONS[name] else "Remove it"
        raise ConfigError(f"loader_options cannot have {name!r}: the Trainer decides it. {remedy}.")
    return dict(options or {})


def training_loader(trainer: Any, options: Mapping[str, Any]) -> Prepared:
    args = trainer.args
    dataset = trainer.train_dataset
    if dataset is None:
        raise ConfigError("Training needs a train_dataset. Pass one to the Trainer.")
    if args.train_sampling_strategy not in ("random", "sequential"):
        raise ConfigError(
            f"train_sampling_strategy={args.train_sampling_strategy!r} is not supported, since it "
            'cannot resume on other hardware. Use "random" or "sequential". To group by length, '
            'pass loader_options={"batching": evenfeed.TokenBudget(lengths, max_tokens)}.'
        )
    if isinstance(dataset, IterableDataset) and args.max_steps <= 0:
        raise ConfigError(
            "An IterableDataset is read as a stream, whose steps are not known ahead even if it "
            "has a length. Set max_steps to the updates that you want."
        )
    sizes: dict[str, Any] = {"micro_batches": args.gradient_accumulation_steps}
    if not options.keys() & {"global_batch_size", "batching"}:
        sizes["batch_size"] = trainer._train_batch_size
    if "last_batch" not in options:
        sizes["drop_last"] = args.dataloader_drop_last
    return _build(trainer, dataset, "Training", trainer._get_train_sampler, {**sizes, **options})


def evaluation_loader(trainer: Any, dataset: Any, description: str) -> Prepared:
    if dataset is None:
        raise ConfigError("Evaluation needs an eval_dataset. Pass one to the Trainer or evaluate.")
    # Padding, whose filler is then removed, gives each rank the very batches of one process.
    last_batch = "drop" if trainer.args.dataloader_drop_last else "pad"
    sizes = {"batch_size": trainer.args.eval_batch_size, "last_batch": last_batch}
    return _build(trainer, dataset, description, trainer._get_eval_sampler, sizes)


def _build(
    trainer: Any, source: Any, description: str, get_sampler: Any, options: Mapping[str, Any]
) -> Prepared:
    args = trainer.args
    dataset = unwrap(source)
    collator = collator_for_packed_rows(trainer) if is_packed(dataset) else trainer.data_collator
    if trainer.get_sp_size() > 1:
        raise ConfigError(
            "DeepSpeed's sequence parallelism regroups batches in a way that evenfeed's Trainer "
            "cannot follow. Use context parallelism, or transformers.Trainer."
        )
    if isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ())):
        dataset = trainer._remove_unused_columns(dataset, description=description)
    else:
        collator = trainer._get_collator_with_removed_columns(collator, description=description)
    source = rewrap(source, dataset)
    stream = as_stream(source, wraps_iterables=True)
    if stream is not None:
        stream.uses_length = False
        stream.keeps_order |= description != "Training"

    ranks = data_parallel_ranks(trainer.accelerator, trainer.get_tp_size())
    if args.accelerator_config.split_batches and "batch_size" in options:
        options = dict(options)
        options["global_batch_size"] = options.pop("batch_size") * options.get("micro_batches", 1)
    arguments = {
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "collate_fn": collator,
        "num_workers": args.dataloader_num_workers,
        "pin_memory": args.dataloader_pin_memory,
        "persistent_workers": args.dataloader_persistent_workers,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        "rank": ranks.rank,
        "world_size": ranks.world_size,
    }
    # As in the stock Trainer, a stream keeps its own order.
    if stream is None:
        arguments |= _from_sampler(get_sampler(dataset), dataset)
    loader: DataLoader[Any] = DataLoader(stream or source, **{**arguments, **options})
    handle = Handle(loader)
    handle.configure(trims_filler=True, peers_share_batches=True, strided=False, may_be_empty=False)
    handle.note_filler_handled()
    return Prepared(trainer.accelerator, loader)


def _from_sampler(sampler: Any, dataset: Any) -> dict[str, Any]:
    if sampler is None:
        return {}
    kind = kind_of(sampler, len(dataset))
    if kind is None:
        raise ConfigError(
            f"evenfeed's Trainer cannot apply a {type(sampler).__name__}. Use PyTorch's own "
            "samplers, or torch.utils.data.Subset(dataset, indices) to select or order samples."
        )
    if kind == "distributed" or getattr(sampler, "generator", None) is not None:
        # A subclass of the Trainer has brought a sampler with a seed of its own.
        return {"sampler": sampler, "seed": None}
    if kind in ("sequential", "random"):
        return {"shuffle": kind == "random"}
    return {"sampler": sampler}
