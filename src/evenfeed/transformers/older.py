"""Stands in for two hooks of the Trainer that older versions of transformers lack."""

import contextlib
from collections.abc import Callable
from typing import Any

import transformers
import transformers.trainer

from evenfeed.accelerate.prepared import Prepared
from evenfeed.util.private import replaced

_VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
_HOOKS_SINCE = {"_init_training_state": (5, 3), "get_resumed_dataloader": (5, 25)}


def hooks_of_this_version() -> list[str]:
    return [name for name, version in _HOOKS_SINCE.items() if version <= _VERSION]


def without_skipping() -> contextlib.AbstractContextManager[None]:
    """While a trainer runs, keeps it from skipping batches of a loader that has resumed already."""
    if hasattr(transformers.Trainer, "get_resumed_dataloader"):
        return contextlib.nullcontext()
    stock = transformers.trainer.skip_first_batches

    def skip_first_batches(loader: Any, batches: int = 0) -> Any:
        return loader if isinstance(loader, Prepared) else stock(loader, batches)

    return replaced(transformers.trainer, "skip_first_batches", skip_first_batches)


def start_without_hook(loader: Prepared, start: Callable[[int], None], *, resumes: bool) -> None:
    """Calls `start` with the trainer's first epoch, unless the trainer has a hook for that.

    Such a trainer takes any resumed stream to be in epoch 0, so its later epochs are shifted too.
    """
    if hasattr(transformers.Trainer, "_init_training_state"):
        return
    if resumes:
        # With a checkpoint that does not fit, the trainer may count that it has no epoch left.
        start(0)
    shift: int | None = None

    def set_epoch(epoch: int) -> None:
        nonlocal shift
        if shift is None:
            # `include_tokens_per_second` reads the loader before the training does.
            if not resumes or loader.step is not None:
                start(epoch)
            shift = loader.epoch - epoch
        loader.loader.set_epoch(epoch + shift)

    vars(loader)["set_epoch"] = set_epoch
