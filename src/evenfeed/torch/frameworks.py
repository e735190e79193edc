"""Gives a loader the ranks, accumulation and device of the Lightning that is using it."""

import math
from dataclasses import replace
from typing import Any

from evenfeed import callers
from evenfeed.distributed.group import TorchGroup
from evenfeed.distributed.ranks import Ranks, process_ranks
from evenfeed.handle import Handle

# The views of a loader's samplers ask these.
is_called_by_lightning = callers.is_called_by_lightning
is_called_by_counting_loader = callers.is_called_by_counting_loader
batches_skipped_by_caller = callers.batches_skipped_by_caller


def loader_being_copied(batch_sampler: Any) -> Any:
    """For predictions, Lightning builds a loader anew, around a copy of its batch sampler."""
    copied = getattr(batch_sampler, "_batch_sampler", None)
    is_view = type(copied).__module__ == "evenfeed.torch.views"
    return copied.sampler.loader if is_view else None  # type: ignore[union-attr]


def follow_lightning(handle: Handle) -> None:
    """Take up the data-parallel ranks and the accumulation of a calling Trainer or Fabric."""
    if not callers.is_called_by_lightning():
        return
    runner = callers.running_in_lightning("Trainer", "Fabric")
    if runner is None:
        return
    config = handle.config
    given = getattr(runner.strategy, "distributed_sampler_kwargs", None) or {}
    everyone = process_ranks()
    ranks = Ranks(given.get("rank", everyone.rank), given.get("num_replicas", everyone.world_size))
    if ranks != everyone and config.may_split and config.ranks is None:
        backend = replace(config.backend, group=TorchGroup(compares_all_processes=True))  # type: ignore[type-var]
        handle.configure(backend=backend, peers_share_batches=True)
        handle.split_among(ranks)

    divisor = _loss_divisor(runner, config.micro_batches)
    if divisor not in (None, config.loss_divisor):
        handle.configure(loss_divisor=divisor)


def _loss_divisor(runner: Any, micro_batches: int) -> int | None:
    """What a loss is divided by too often. The weights of micro-batches have divided it already."""
    is_fabric = not hasattr(runner, "accumulate_grad_batches")
    if is_fabric:
        # Fabric leaves accumulation to the script, or to DeepSpeed's configuration.
        deepspeed = getattr(runner.strategy, "config", None) or {}
        return math.gcd(deepspeed.get("gradient_accumulation_steps", 1), micro_batches)
    if runner.evaluating or runner.sanity_checking:
        return None
    accumulated: int = runner.accumulate_grad_batches
    divisor = math.gcd(accumulated, micro_batches)
    if runner.strategy.handles_gradient_accumulation:
        # The Trainer divides by its count of batches, and then DeepSpeed does so again.
        divisor *= accumulated
    return divisor


def follow_lightnings_device(handle: Handle) -> None:
    """Lightning moves each batch itself, through hooks, so only the steps' tensors are sent."""
    backend: Any = handle.config.backend
    runner = callers.running_in_lightning("Trainer", "_FabricDataLoader")
    if runner is None:
        device = None
    elif not callers.is_called_by_lightning():
        # A hook is looking at the loader, whose pass for Lightning goes on afterwards.
        return
    elif callers.is_called_by_lightnings_trainer():
        device = runner.strategy.root_device
    else:
        device = runner.device

    if device is not None and device.type == "cpu" and backend.device is None:
        device = None
    if device != backend.step_device:
        handle.configure(backend=replace(backend, step_device=device))
