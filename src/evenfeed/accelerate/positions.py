"""Keeps the positions of prepared loaders in `save_state` and `load_state`.

`register_for_checkpointing` would keep only rank 0's state, and a stream's differs by rank.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from accelerate import Accelerator
from torch.utils.data import DataLoader

from evenfeed.accelerate import private
from evenfeed.accelerate.checkpoint import find_state, first_of, save_state
from evenfeed.accelerate.prepared import Prepared
from evenfeed.errors import StateError, warn
from evenfeed.handle import Handle, attached_to

_REMEDY = (
    "To go on without that position, prepare the loader after load_state, or with "
    "evenfeed.accelerate.prepare(accelerator, loader, checkpoint=False)."
)

# This counts the loaders that each accelerator has had, by the beginning of their files' names.
_counts: weakref.WeakKeyDictionary[Accelerator, Counter[str]] = weakref.WeakKeyDictionary()


def keep_as_asked(prepared: Prepared) -> None:
    """For evenfeed's `prepare`, whose loaders have their numbers by the order of its calls."""
    name = f"evenfeed_{_count(prepared.accelerator, 'evenfeed')}"
    _register(prepared.accelerator, partial(list, [(prepared, name)]))


def keep_unasked(prepared: Prepared) -> None:
    """For `accelerator.prepare`, which lists PyTorch's loaders itself, but no others."""
    accelerator = prepared.accelerator
    if not isinstance(prepared.loader, DataLoader):
        name = f"evenfeed_loader_{_count(accelerator, 'evenfeed_loader')}"
        _register(accelerator, partial(_unless_asked, prepared, name))
    elif _count(accelerator, "evenfeed_prepared") == 0:
        _register(accelerator, partial(_listed_by, accelerator))


def _listed_by(accelerator: Accelerator) -> Iterator[tuple[Prepared, str]]:
    for number, loader in enumerate(private.prepared_loaders(accelerator)):
        if (prepared := attached_to(loader)) is not None:
            yield from _unless_asked(prepared, f"evenfeed_prepared_{number}")


def _unless_asked(prepared: Prepared, name: str) -> Iterator[tuple[Prepared, str]]:
    if prepared.is_saved_unasked:
        yield prepared, name


def _is_needed(prepared: Prepared) -> bool:
    """Whether the program relies on the checkpoint for the position."""
    is_stateful = prepared.is_drop_in and prepared.accelerator.use_stateful_dataloader
    return is_stateful or not prepared.is_saved_unasked


def _count(accelerator: Accelerator, prefix: str) -> int:
    counts = _counts.setdefault(accelerator, Counter())
    counts[prefix] += 1
    return counts[prefix] - 1


def _register(accelerator: Accelerator, find_loaders: Callable[[], Any]) -> None:
    # Unlike closures, these can be pickled with the accelerator.
    accelerator.register_save_state_pre_hook(partial(_for_each, _save, find_loaders))
    accelerator.register_load_state_pre_hook(partial(_for_each, _load, find_loaders))


def _for_each(action: Any, find_loaders: Callable[[], Any], *arguments_of_hook: Any) -> None:
    folder = arguments_of_hook[-1]
    for prepared, name in find_loaders():
        action(prepared, name, folder)


def _save(prepared: Prepared, name: str, folder: str) -> None:
    if not prepared.accelerator.gradient_state.in_dataloader:
        prepared.next_pass.end_lent_epoch()
    try:
        state = Handle(prepared.loader).state()
    except StateError as error:
        if _is_needed(prepared):
            raise
        # The weights are still worth saving. It is a resume that would repeat samples.
        warn(f"The checkpoint leaves out a loader's position, so it cannot resume that. {error}")
        state = {"left_out": str(error)}
    # Every process writes, since each may have been given a folder of its own.
    save_state(prepared.loader, state, folder, name)


def _load(prepared: Prepared, name: str, folder: str) -> None:
    state = find_state(prepared.loader, folder, name)
    if state is None and not _is_needed(prepared):
        # This checkpoint was made without evenfeed, or before the loader was prepared.
        return
    first = first_of(state)
    if state is None:
        raise StateError(
            f"{folder} has no {name}.json, so it holds no position for {prepared.loader!r}. "
            f"Prepare the loaders that were saved, in the same order. {_REMEDY} Then call "
            "set_epoch, seek or skip_first_batches."
        )
    if "left_out" in first:
        raise StateError(f"{folder} holds no position in {name}: {first['left_out']} {_REMEDY}")

    is_between_epochs = first.get("offset", first.get("step")) == 0
    # Between its passes, an evaluation loader has nothing that another size would disturb.
    may_resize = prepared.is_drop_in or (is_between_epochs and not first.get("shuffle"))
    try:
        Handle(prepared.loader).load(state, resize=may_resize)
    except StateError as error:
        raise StateError(f"{error} {_REMEDY}") from error
    starts_again = prepared.is_drop_in and not _is_needed(prepared)
    prepared.next_pass.note_loaded(starts_epoch_again=starts_again)
