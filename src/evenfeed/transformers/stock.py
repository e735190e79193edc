"""Goes on from a checkpoint of the stock Trainer, with the samples that its epoch had left.

Such a checkpoint has no position, only counts. Its order is found by repeating what made it.
"""

import math
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from evenfeed.checkpoint import read_json
from evenfeed.errors import StateError, warn
from evenfeed.handle import Handle
from evenfeed.loader import Loader
from evenfeed.sources import hugging_face
from evenfeed.sources.base import has_own_order
from evenfeed.sources.stream import Stream
from evenfeed.transformers import loaders

_ROUNDING = 1e-9


def is_within_epoch(folder: str) -> bool:
    return _epochs(_counts(folder))[1] > 0


def resume(trainer: Any, loader: Loader, folder: str) -> None:
    counts = _counts(folder)
    epoch, fraction = _epochs(counts)
    accumulated = trainer.args.gradient_accumulation_steps
    if isinstance(loader.dataset, Stream):
        # With a stream, the Trainer counts as if each epoch had `max_steps` updates.
        update = round(fraction * counts.get("max_steps", 0))
        if loaders.generates(trainer.args) or not update:
            go_to(loader, epoch, update * accumulated)
        else:
            _replay_stream(trainer, loader, folder, epoch, update)
        return

    handle = Handle(loader)
    if fraction and (handle.config.batching is not None or has_own_order(loader.dataset)):
        raise _cannot_resume(folder, "this dataset or batching has an order of its own")
    update = _update_in_epoch(trainer, loader, folder, counts)
    go_to(loader, epoch, update * accumulated)
    if update and not handle.has_order_of_its_sampler():
        warn(
            f"The stock Trainer did not save the order of epoch {epoch} in {folder}, so the rest "
            "of that epoch repeats some samples and leaves out others, as it would under the stock "
            "Trainer. Later epochs are whole."
        )


def go_to(loader: Loader, epoch: int, index: int) -> None:
    if isinstance(loader.dataset, Stream) or index < len(loader):
        Handle(loader).replay_to(epoch, index)
    else:
        # The stock Trainer had a last, partial update, which `drop_last` leaves out here.
        Handle(loader).replay_to(epoch + 1, 0)


def _counts(folder: str) -> dict[str, Any]:
    path = Path(folder, TRAINER_STATE_NAME)
    return dict(read_json(path)) if path.exists() else {}


def _epochs(counts: dict[str, Any]) -> tuple[int, float]:
    """The whole epochs that are done, and the fraction of the next."""
    whole, fraction = divmod((counts.get("epoch") or 0) + _ROUNDING, 1)
    return int(whole), fraction - _ROUNDING if fraction > 2 * _ROUNDING else 0


def _update_in_epoch(trainer: Any, loader: Loader, folder: str, counts: dict[str, Any]) -> int:
    """Raises unless the counts show that an epoch then had as many updates as it has now."""
    epoch, fraction = _epochs(counts)
    args = trainer.args
    updates = math.ceil(len(loader) / args.gradient_accumulation_steps)
    drops = Handle(loader).config.last_batch == "drop"
    for per_epoch in (updates, updates + 1) if drops else (updates,):
        update = counts.get("global_step", 0) - epoch * per_epoch
        if not fraction and not update:
            return 0
        if fraction and per_epoch - 1 < update / fraction - 1e-6 <= per_epoch:
            return int(update)
    raise _cannot_resume(folder, "its updates had another number of samples than these settings")


def _replay_stream(trainer: Any, loader: Loader, folder: str, epoch: int, update: int) -> None:
    """Reads the stream as the stock Trainer's first process did, and takes over from there."""
    handle = Handle(loader)
    config = handle.config
    stream = loader.dataset
    if reason := _why_not_replayed(trainer, loader, folder, epoch):
        raise _cannot_resume(folder, reason)
    [size] = config.step_sizes(handle.split)
    rows = _counts(folder)["train_batch_size"]
    if size % rows:
        raise _cannot_resume(
            folder, "its updates had another number of samples than these settings"
        )
    with Loader(
        stream,
        rows,
        micro_batches=size // rows,
        seed=config.seed,
        augmentation_seed=config.augmentation_seed,
        last_batch=config.last_batch,
        collate_fn=len,
        num_workers=config.num_workers,
        distributed=False,
    ) as stock:
        stock.set_epoch(epoch)
        Handle(stock).note_filler_handled()
        for _, step in stock.steps():
            if step.index + 1 == update * size // rows:
                break
        loader.load_state_dict(stock.state_dict())


def _why_not_replayed(trainer: Any, loader: Loader, folder: str, epoch: int) -> str | None:
    config = Handle(loader).config
    stream = loader.dataset
    if config.shuffle or stream.presplit or hugging_face.split_by_node(stream.dataset):
        return "this stream is shuffled or split in another way than it was there"
    if not hugging_face.is_hugging_face(stream.dataset):
        is_known = config.most_workers <= 1 or stream.splits_workers
        return None if is_known else "it is not known how the workers shared this stream"
    processes = len(list(Path(folder).glob("rng_state*.pth")))
    is_dispatched = trainer.args.accelerator_config.dispatch_batches is not False
    if 1 < processes <= stream.dataset.num_shards and not is_dispatched:
        return "Accelerate gave the ranks other shards than evenfeed does"
    if epoch and stream.dataset.num_shards > 1:
        return "after its first epoch, it shuffled the shards in a way of its own"
    return None


def _cannot_resume(folder: str, reason: str) -> StateError:
    return StateError(
        f"{folder} is from the stock Trainer, and evenfeed cannot find the samples that it had "
        f"left: {reason}. Either set ignore_data_skip=True to keep the weights and start the "
        "interrupted epoch again, or finish that epoch with the stock Trainer."
    )
