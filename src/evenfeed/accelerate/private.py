"""Everything that evenfeed uses of Accelerate beyond its public interface. A test pins each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from accelerate import Accelerator

from evenfeed.accelerate.shard import EvenBatches
from evenfeed.handle import Handle
from evenfeed.step import Step
from evenfeed.util.private import require


@dataclass(eq=False)
class Progress:
    """Stands in for a loader in Accelerate's `GradientState`, which reads the last two fields."""

    handle: Handle
    step: Step | None = None
    even_batches: EvenBatches | None = None
    end_of_dataloader: bool = False
    # Accelerate must trim nothing: it can only cut the end off a last batch.
    remainder: int = 0


def activate(accelerator: Accelerator, progress: Progress) -> None:
    if accelerator.gradient_state.active_dataloader is not progress:
        deactivate(accelerator, progress)
        accelerator.gradient_state._add_dataloader(progress)


def deactivate(accelerator: Accelerator, progress: Progress) -> None:
    # A state that was reset has forgotten its loaders.
    if accelerator.gradient_state.initialized:
        accelerator.gradient_state._remove_dataloader(progress)


def active_progress(accelerator: Accelerator) -> Progress | None:
    active = accelerator.gradient_state.active_dataloader
    return active if isinstance(active, Progress) else None


def prepared_loaders(accelerator: Accelerator) -> list[Any]:
    return list(accelerator._dataloaders)


def prepared_schedulers(accelerator: Accelerator) -> list[Any]:
    return list(accelerator._schedulers)


def set_batches_accumulated(accelerator: Accelerator, count: int) -> None:
    require(accelerator, "step", "Accelerate", "resume within an update")
    accelerator.step = count


def replace_gather_for_metrics(accelerator: Accelerator, gather: Callable[..., Any]) -> None:
    """On this instance only. `gather` takes the accelerator first."""
    require(accelerator, "gather_for_metrics", "Accelerate", "leave filler out of metrics")
    accelerator.gather_for_metrics = partial(gather, accelerator)
