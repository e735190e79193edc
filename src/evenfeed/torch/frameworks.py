"""What only the PyTorch loader takes from the Lightning that is using it."""

from dataclasses import replace
from typing import Any

from evenfeed import callers
from evenfeed.handle import Handle


def loader_being_copied(batch_sampler: Any) -> Any:
    """For predictions, Lightning builds a loader anew, around a copy of its batch sampler."""
    copied = getattr(batch_sampler, "_batch_sampler", None)
    is_view = type(copied).__module__ == "evenfeed.torch.views"
    return copied.sampler.loader if is_view else None  # type: ignore[union-attr]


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
