"""Turns the attributes that PyTorch's loader keeps into what evenfeed reads, and a `Config`."""

import multiprocessing
from dataclasses import dataclass, replace
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils import data

from evenfeed.config import Config
from evenfeed.errors import ConfigError
from evenfeed.fetch.reader import Reader
from evenfeed.sources.base import as_source, has_own_order, is_endless
from evenfeed.sources.stream import Stream
from evenfeed.torch import samplers
from evenfeed.torch.backend import Torch
from evenfeed.torch.samplers import Sampling
from evenfeed.torch.views import BatchView, real_sampler
from evenfeed.util import checks
from evenfeed.util.arrays import is_zarr

# A sampler without a length may follow the training, so it is not drawn far ahead.
_PREFETCH_OF_PYTORCH = 2
WORKER_ATTRIBUTES = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


@dataclass(frozen=True, eq=False)
class Indexing:
    """What PyTorch would iterate. `batch_size` is None if that yields batches or single samples."""

    dataset: Any
    sampler: Any
    batch_size: int | None
    drop_last: bool
    yields_batches: bool = False

    @classmethod
    def of(cls, attributes: dict[str, Any], before: "Indexing | None") -> "Indexing":
        dataset = attributes["dataset"]
        batches = attributes["batch_sampler"]
        if type(batches) is BatchView and before is not None:
            return replace(before, dataset=dataset)
        if batches is None:
            return cls(dataset, real_sampler(attributes["sampler"]), None, False)
        if samplers.is_plain_batch_sampler(batches):
            sampler = samplers.without_second_split(real_sampler(batches.sampler))
            return cls(dataset, sampler, batches.batch_size, batches.drop_last)
        return cls(dataset, batches, None, bool(getattr(batches, "drop_last", False)), True)

    def is_same_as(self, other: "Indexing") -> bool:
        same_objects = self.dataset is other.dataset and self.sampler is other.sampler
        same_sizes = (self.batch_size, self.drop_last) == (other.batch_size, other.drop_last)
        return same_objects and same_sizes


def read_sampling(
    indexing: Indexing, *, shuffle: bool, is_split: bool, has_seed: bool, may_call: bool
) -> Sampling:
    """`shuffle` is for the datasets that take no sampler, and `may_call` for `set_epoch`."""
    dataset = indexing.dataset
    if is_iterable(dataset):
        stream = Stream(dataset) if is_split else Stream.unsplit(dataset)
        return Sampling(stream, {"shuffle": shuffle and is_split})
    if isinstance(dataset, Stream) or is_endless(dataset):
        return Sampling(dataset, {"shuffle": shuffle})
    length = len(as_source(dataset)) if has_own_order(dataset) else length_of(dataset)
    kind = None if indexing.yields_batches else samplers.kind_of(indexing.sampler, length)
    if has_own_order(dataset) and kind == "sequential":
        return Sampling(dataset, {"shuffle": shuffle})
    if has_own_order(dataset) and kind not in ("random", "distributed", "weighted"):
        raise ConfigError(
            f"A {type(dataset).__name__} decides which samples each rank reads, so it cannot "
            f"follow this {type(indexing.sampler).__name__}. Use shuffle=, Ranges or Weighted."
        )
    if kind is not None:
        assert length is not None
        return samplers.read_known(indexing.sampler, kind, dataset, length, may_call=may_call)
    sampling = samplers.read_unknown(
        indexing.sampler,
        dataset,
        yields_batches=indexing.yields_batches,
        has_seed=has_seed,
        may_call=may_call,
    )
    if sampling.data.length() is None:
        sampling.config["prefetch_factor"] = _PREFETCH_OF_PYTORCH
    return sampling


def is_iterable(dataset: Any) -> bool:
    return isinstance(dataset, data.IterableDataset)


def length_of(dataset: Any) -> int | None:
    """A dataset that a sampler indexes need not have one."""
    try:
        return Reader(dataset, Torch(), needs_length=False).length()
    except ConfigError:
        # A dict that has no columns may hold samples, whose names a sampler gives.
        if not isinstance(dataset, dict):
            raise
        return None


def stand_in_for(dataset: Any) -> Any:
    """What PyTorch's constructor can build its samplers on."""
    if is_iterable(dataset):
        return dataset
    if isinstance(dataset, Stream) or is_endless(dataset):
        return range(1)
    # A dict's length is not that of its columns, and a Zarr array has none.
    is_columns = is_zarr(dataset) or (
        isinstance(dataset, dict) and Torch().columns(dataset) is not None
    )
    return as_source(dataset) if is_columns or has_own_order(dataset) else dataset


def worker_config(config: Config, changed: dict[str, Any]) -> dict[str, Any]:
    """The fields of `config` that follow from these of the `WORKER_ATTRIBUTES`."""
    fields = dict(changed)
    # PyTorch takes any value for its flags.
    fields |= {n: bool(fields[n]) for n in ("pin_memory", "persistent_workers") if n in fields}
    for_backend = {n: fields.pop(n) for n in ("pin_memory", "worker_init_fn") if n in fields}
    if for_backend:
        checks.function("worker_init_fn", for_backend.get("worker_init_fn"))
        assert isinstance(config.backend, Torch)
        fields["backend"] = replace(config.backend, **for_backend)
    if fields.get("collate_fn") is data.default_collate and not config.unbatched:
        fields["collate_fn"] = None
    if "timeout" in fields:
        fields["timeout"] = fields["timeout"] or None
    return fields


def check_context(context: Any) -> BaseContext | None:
    if context is None:
        return None
    if isinstance(context, BaseContext):
        process: Any = context.Process  # type: ignore[attr-defined]
        if not (isinstance(process, type) and issubclass(process, BaseProcess)):
            raise ConfigError(
                f"The workers of {type(context).__name__} are not processes. For threads, leave "
                'multiprocessing_context out, and pass worker_type="thread".'
            )
        return context
    methods = multiprocessing.get_all_start_methods()
    method: str = checks.one_of("multiprocessing_context", context, methods)
    return multiprocessing.get_context(method)


def agree(name: str, given: Any, found: Any, source: str) -> Any:
    if given is not None and given != found:
        raise ConfigError(f"{name}={given} contradicts the {source}'s {found}. Remove one.")
    return found


# Seeds


def draw_seed(generator: Any) -> int:
    if generator is not None and not isinstance(generator, torch.Generator):
        raise ConfigError(f"generator must be a torch.Generator or None, not {generator!r}.")
    device = "cpu" if generator is None else generator.device
    # 53 bits survive JSON readers that keep numbers as doubles.
    return int(torch.randint(2**53, (), generator=generator, device=device))
