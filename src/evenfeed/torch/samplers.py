"""Reads a loader's sampler: for its settings if evenfeed knows its class, and else as it is."""

import sys
from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch.utils import data

from evenfeed.config import SamplerRules
from evenfeed.distributed.ranks import Ranks, group_ranks, process_ranks
from evenfeed.errors import ConfigError, warn
from evenfeed.fetch.generators import draw_from_each
from evenfeed.indexed.samplers import Sampled, SamplerEpochs
from evenfeed.sources.drawn import Drawn
from evenfeed.sources.weighted import Weighted
from evenfeed.torch.views import real_sampler
from evenfeed.util.arrays import Array

Kind = Literal["sequential", "random", "distributed", "weighted", "subset", "drawn"]

_DEEPEST_NESTING = 5
_SETTINGS = ("num_samples", "replacement", "shuffle", "seed", "drop_last", "rank", "num_replicas")


@dataclass
class Sampling:
    """What a sampler asks for: the `data` that the loader reads, and fields of its `Config`."""

    data: Any
    config: dict[str, Any]
    kind: Kind | None = None
    epochs: SamplerEpochs = field(default_factory=lambda: SamplerEpochs([]))
    generator: torch.Generator | None = None
    settings: tuple[object, ...] = ()


def kind_of(sampler: Any, length: int | None) -> Kind | None:
    """None for a sampler that has to be iterated. `length` is the dataset's."""
    if _acts_as(sampler, "DistributedSampler", "StatefulDistributedSampler"):
        share = len(sampler.dataset) / sampler.num_replicas
        is_padded = sampler.total_size == sampler.num_samples * sampler.num_replicas
        is_as_built = is_padded and abs(sampler.num_samples - share) < 1
        return "distributed" if is_as_built and len(sampler.dataset) == length else None
    if _acts_as(sampler, "SequentialSampler"):
        return "sequential" if len(sampler.data_source) == length else None
    if _acts_as(sampler, "WeightedRandomSampler"):
        return "weighted" if len(sampler.weights) == length else None
    if _acts_as(sampler, "RandomSampler") and length is not None:
        is_whole = len(sampler.data_source) == sampler.num_samples == length
        if is_whole and not sampler.replacement:
            return "random"
        return "drawn" if 0 < len(sampler.data_source) <= length else None
    if _acts_as(sampler, "SubsetRandomSampler") and length is not None:
        return "subset" if _indices_of(sampler, length) is not None else None
    return None


def is_plain_batch_sampler(batch_sampler: Any) -> bool:
    return _acts_as(batch_sampler, "BatchSampler")


def read_known(sampler: Any, kind: Kind, dataset: Any, length: int, *, may_call: bool) -> Sampling:
    settings = _settings_of(sampler, kind)
    config: dict[str, Any]
    if kind == "distributed":
        config = {
            "shuffle": bool(sampler.shuffle),
            "seed": sampler.seed,
            "rank": sampler.rank,
            "world_size": sampler.num_replicas,
            "sampler_rules": SamplerRules(not sampler.shuffle, bool(sampler.drop_last)),
        }
        epochs = SamplerEpochs([sampler], may_call=may_call)
        return Sampling(dataset, config, kind, epochs, settings=settings)
    if kind == "weighted":
        count = sampler.num_samples
        dataset = Weighted(dataset, sampler.weights, count, replacement=sampler.replacement)
    elif kind == "drawn":
        dataset = Drawn(dataset, len(sampler.data_source), sampler.num_samples, sampler.replacement)
    elif kind == "subset":
        count = len(sampler.indices)
        dataset = Drawn(dataset, count, count, indices=_indices_of(sampler, length))
    generator = getattr(sampler, "generator", None)
    config = {"shuffle": kind != "sequential"}
    return Sampling(dataset, config, kind, generator=generator, settings=settings)


def read_unknown(
    sampler: Any, dataset: Any, *, yields_batches: bool, has_seed: bool, may_call: bool
) -> Sampling:
    if not hasattr(sampler, "__iter__") and not hasattr(sampler, "__getitem__"):
        raise ConfigError(f"A sampler must be iterable, and {sampler!r:.100} is not.")
    nested = _nested(sampler)
    # An endless sampler that repeats another, as in timm's MultiEpochsDataLoader, has no epochs.
    has_own_epochs = callable(getattr(sampler, "set_epoch", None))
    spans_epochs = not isinstance(sampler, Sized) and not has_own_epochs
    named = [ranks for each in nested if (ranks := _ranks_of(each))]
    shares = [each for each in nested if _ranks_of(each) and isinstance(each, Sized)]
    config: dict[str, Any] = {"shuffle": False}
    if _is_lightnings_wrapper(nested[0]):
        # It splits a list that every rank must draw alike.
        has_seed = True
        config["seed"] = sampler.seed
    sampled = Sampled(
        dataset,
        sampler,
        yields_batches,
        SamplerEpochs(nested, may_call=may_call),
        spans_epochs,
        own_ranks=named[0] if named else None,
        is_uneven_on_purpose=isinstance(nested[0], data.DistributedSampler),
        # Ranks whose generators are seeded alike then list alike, and others differently.
        seeds=None if has_seed else draw_from_each(),
        inner_share=shares[0] if shares and spans_epochs else None,
    )
    epochs = SamplerEpochs([], moves_loader=False) if spans_epochs else sampled.epochs
    return Sampling(sampled, config, epochs=epochs)


def warn_if_ranks_read_alike(sampler: Any, *, asks_for_split: bool) -> None:
    """The ranks that a sampler names are followed, because only the script knows its layout."""
    named = next(filter(None, map(_ranks_of, _nested(sampler))), None)
    if named is None:
        return
    processes = process_ranks().world_size
    group = group_ranks()
    if asks_for_split and named.world_size == 1 and processes > 1:
        warn(
            f"The sampler says that there is one rank, so all {processes} processes get the same "
            "samples. To have the loader split them, delete the sampler's rank and num_replicas. "
            "If the processes share one model, pass rank=0 and world_size=1 to silence this."
        )
    elif group is not None and named.world_size == group.world_size and named != group:
        warn(
            f"The sampler says that this is rank {named.rank}, but it is rank {group.rank} of the "
            "process group, so two ranks may get the same samples. Give the sampler the global "
            "rank, or pass the same rank and world_size to the loader to silence this."
        )


def without_second_split(sampler: Any) -> Any:
    """Lightning splits a sampler that names its rank again, unless it is a DistributedSampler."""
    if _is_lightnings_wrapper(sampler):
        inner = real_sampler(sampler.dataset._sampler)  # noqa: SLF001
        if any(map(_ranks_of, _nested(inner))):
            return inner
    return sampler


def has_changed(sampler: Any, sampling: Sampling) -> bool:
    """Whether the script has edited a known sampler since it was read."""
    if sampling.kind is None:
        return False
    if sampling.kind == "weighted":
        same_values = np.array_equal(np.asarray(sampler.weights), sampling.data.weights)
    elif sampling.kind == "subset":
        same_values = np.array_equal(np.asarray(sampler.indices), sampling.data.indices)
    else:
        same_values = True
    return not same_values or _settings_of(sampler, sampling.kind) != sampling.settings


def _settings_of(sampler: Any, kind: Kind) -> tuple[object, ...]:
    # A RandomSampler's count follows the dataset, unless it is set.
    names = ("_num_samples", "replacement") if kind == "random" else _SETTINGS
    return tuple(getattr(sampler, name, None) for name in names)


def _acts_as(sampler: Any, *names: str) -> bool:
    """Whether it iterates as PyTorch's or torchdata's class of one of these names does."""
    modules = (data, sys.modules.get("torchdata.stateful_dataloader.sampler"))
    kinds = [getattr(module, name, None) for module in modules for name in names]
    iterate = getattr(type(sampler), "__iter__", None)
    return any(kind and isinstance(sampler, kind) and iterate is kind.__iter__ for kind in kinds)


def _indices_of(sampler: Any, length: int) -> Array | None:
    if not len(sampler.indices) or not np.isscalar(np.asarray(sampler.indices[0])[()]):
        return None
    indices = np.asarray(sampler.indices)
    is_usable = indices.dtype.kind in "iu" and 0 <= indices.min() <= indices.max() < length
    return indices.astype(np.int64) if is_usable else None


def _nested(sampler: Any) -> list[Any]:
    """The sampler and those inside it, outermost first."""
    found = [real_sampler(sampler)]
    while len(found) < _DEEPEST_NESTING:
        members = getattr(found[-1], "__dict__", {})
        inner = [members.get(name) for name in ("sampler", "batch_sampler", "_batch_sampler")]
        inner = [each for each in inner if each is not None]
        if not inner:
            break
        found.append(real_sampler(inner[0]))
    return found


def _ranks_of(sampler: Any) -> Ranks | None:
    """The rank that a sampler names, and how many there are."""
    rank = getattr(sampler, "rank", None)
    count = getattr(sampler, "num_replicas", getattr(sampler, "world_size", None))
    if not isinstance(rank, int) and not isinstance(getattr(sampler, "num_replicas", None), int):
        return None
    process = process_ranks()
    count = count if isinstance(count, int) else process.world_size
    # With fewer replicas than processes, the later processes must still count as having a share.
    rank = rank if isinstance(rank, int) else process.rank % max(count, 1)
    return Ranks(rank, count) if 0 <= rank < count else None


def _is_lightnings_wrapper(sampler: Any) -> bool:
    kind = type(sampler)
    return "lightning" in kind.__module__ and kind.__name__.startswith("DistributedSamplerWrapper")
