"""Notices that Accelerate, Lightning or Ray Train has taken a loader. None is patched.

They offer no hook for that, so the one that is calling is found on the stack.
"""

import math
import sys
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from evenfeed.distributed.group import TorchGroup
from evenfeed.distributed.ranks import LIGHTNING, Ranks, process_ranks
from evenfeed.errors import outside_caller
from evenfeed.handle import Handle
from evenfeed.util import private


def check_caller() -> None:
    """Raise if the framework that is calling no longer has a name that evenfeed looks for."""
    frame, _ = outside_caller()
    package = frame and _package_of(frame)
    if package == "accelerate":
        _check_accelerate()
    elif package in LIGHTNING:
        _check_lightning(package)


@cache
def _check_accelerate() -> None:
    cause = ("Accelerate", "split a prepared loader once")
    accelerator = import_module("accelerate").Accelerator
    private.require(accelerator, "prepare_data_loader", *cause)
    private.require_use(accelerator.prepare_data_loader, "_is_accelerate_prepared", *cause)
    loaders = import_module("accelerate.data_loader")
    private.require(loaders, "skip_first_batches", *cause)
    private.require_use(loaders.skip_first_batches, "SkipBatchSampler", *cause)


@cache
def _check_lightning(package: str) -> None:
    cause = ("Lightning", "keep a loader's arguments and position")
    fabric = "lightning.fabric" if package == "lightning" else "lightning_fabric"
    private.require(import_module(f"{fabric}.wrappers"), "_FabricDataLoader", *cause)
    data = import_module(f"{fabric}.utilities.data")
    uses = {
        "_get_dataloader_init_args_and_kwargs": "__pl_saved_kwargs",
        "_reinstantiate_wrapped_cls": "__pl_attrs_record",
    }
    for function, name in uses.items():
        private.require(data, function, *cause)
        private.require_use(getattr(data, function), name, *cause)
    strategy = import_module(f"{fabric}.strategies").DDPStrategy
    private.require(strategy, "distributed_sampler_kwargs", "Lightning", "find the ranks")


def calling_accelerator() -> Any:
    """The accelerator whose `prepare` is asking the loader something, if one is."""
    check_caller()
    frame, _ = outside_caller()
    if frame is None or frame.f_code.co_qualname != "Accelerator.prepare_data_loader":
        return None
    return frame.f_locals["self"]


def calling_device_placement() -> bool | None:
    """What that call of `prepare` was told for this loader."""
    frame, _ = outside_caller()
    return None if frame is None else frame.f_locals.get("device_placement")


def is_called_by_accelerate() -> bool:
    frame, _ = outside_caller()
    return frame is not None and frame.f_code.co_name == "skip_first_batches"


def is_adding_ray_trains_sampler(frame: Any) -> bool:
    """Whether this frame is about to build a plain loader with a DistributedSampler."""
    is_preparing = _is_rays(frame, "prepare_data_loader")
    return is_preparing and bool(frame.f_locals["add_dist_sampler"])


def is_called_by_ray_trains_wrapper() -> bool:
    return "ray" in sys.modules and _is_rays(outside_caller()[0], "_WrappedDataLoader.__iter__")


def _is_rays(frame: Any, function: str) -> bool:
    is_in_ray = frame is not None and _package_of(frame) == "ray"
    return is_in_ray and bool(frame.f_code.co_qualname.endswith(function))


def loader_being_copied(batch_sampler: Any) -> Any:
    """For predictions, Lightning builds a loader anew, around a copy of its batch sampler."""
    copied = getattr(batch_sampler, "_batch_sampler", None)
    is_view = type(copied).__module__ == "evenfeed.torch.views"
    return copied.sampler.loader if is_view else None  # type: ignore[union-attr]


def is_called_by_lightning() -> bool:
    if LIGHTNING.isdisjoint(sys.modules):
        return False
    frame, _ = outside_caller()
    return frame is not None and _package_of(frame) in LIGHTNING


def is_called_by_lightnings_trainer() -> bool:
    """Fabric, unlike the Trainer, saves only what the script has asked it to."""
    frame, _ = outside_caller()
    return frame is not None and is_called_by_lightning() and not _is_fabrics(frame)


def is_called_by_counting_loader() -> bool:
    """Fabric's loader counts its passes from 0, as does `skip_first_batches`'s before 1.15."""
    frame, _ = outside_caller()
    caller = frame and frame.f_back
    loops = ("_FabricDataLoader.__iter__", "DataLoaderShard.__iter__")
    return caller is not None and caller.f_code.co_qualname in loops


def batches_skipped_by_caller() -> int | None:
    """Accelerate's function `skip_first_batches` wraps the loader's batch sampler."""
    frame, _ = outside_caller()
    if frame is None or frame.f_code.co_qualname != "SkipBatchSampler.__iter__":
        return None
    return int(frame.f_locals["self"].skip_batches)


def follow_lightning(handle: Handle) -> None:
    """Take up the data-parallel ranks and the accumulation of a calling Trainer or Fabric."""
    if is_called_by_lightning():
        check_caller()
    trainer = _calling_trainer()
    if trainer is None:
        return
    config = handle.config
    given = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
    everyone = process_ranks()
    ranks = Ranks(given.get("rank", everyone.rank), given.get("num_replicas", everyone.world_size))
    if ranks != everyone and config.may_split and config.ranks is None:
        backend = replace(config.backend, group=TorchGroup(compares_all_processes=True))  # type: ignore[type-var]
        handle.configure(backend=backend, peers_share_batches=True)
        handle.split_among(ranks)

    # Lightning divides a loss by its count of batches, as the weights of micro-batches do already.
    accumulated = getattr(trainer, "accumulate_grad_batches", None)
    if accumulated is not None and not (trainer.evaluating or trainer.sanity_checking):
        divisor = math.gcd(accumulated, config.micro_batches)
        if divisor != config.loss_divisor:
            handle.configure(loss_divisor=divisor)


def _calling_trainer() -> Any:
    frame = outside_caller()[0] if is_called_by_lightning() else None
    while frame is not None:
        owner = frame.f_code.co_qualname.partition(".")[0]
        is_method = owner in ("Trainer", "Fabric") and _package_of(frame) in LIGHTNING
        if is_method and "self" in frame.f_locals:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def _is_fabrics(frame: Any) -> bool:
    module = str(frame.f_globals.get("__name__", ""))
    return module.startswith(("lightning.fabric.", "lightning_fabric."))


def _package_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
