"""Goes on from a checkpoint of the stock Trainer, with the samples that its epoch had left.

Such a checkpoint has no position, only counts. Its order is found by repeating what made it.
"""

import math
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from evenfeed.accelerate.checkpoint import read_json
from evenfeed.errors import StateError
from evenfeed.handle import Handle
from evenfeed.indexed.listing import Listing
from evenfeed.indexed.planned import PlannedFeed
from evenfeed.indexed.sampled import SampledFeed
from evenfeed.loader import Loader
from evenfeed.sources.stream import Stream
from evenfeed.streams import hugging_face
from evenfeed.transformers import loaders
from evenfeed.transformers.stock_order import StockOrder, is_sentence_trainer, save_generators

_ROUNDING = 1e-9
_OTHER_SIZE = "its updates had another number of samples than these settings give"


def order_of(trainer: Any, folder: str) -> StockOrder:
    """Call this when training begins, which is when the stock run drew its first epoch."""
    args = trainer.args
    counts = _counts(folder)
    processes = _count_processes(folder) or args.world_size
    drops = args.dataloader_drop_last or (processes > 1 and is_sentence_trainer(trainer))
    # An evaluation before the first epoch would have drawn from the generators too.
    generators = None if _epochs(counts)[0] or args.eval_on_start else save_generators()
    batch_size = counts.get("train_batch_size") or args.train_batch_size
    return StockOrder(processes, batch_size, drops, generators)


def resume(trainer: Any, loader: Loader, folder: str) -> None:
    counts = _counts(folder)
    epoch, fraction = _epochs(counts)
    handle = Handle(loader)
    accumulated = trainer.args.gradient_accumulation_steps
    # Without a length, the Trainer counts as if each epoch had `max_steps` updates.
    update = round(fraction * counts.get("max_steps", 0))
    if isinstance(loader.dataset, Stream):
        if update and (reason := _why_not_replayed(trainer, loader, folder, epoch)):
            raise _cannot_resume(folder, reason)
        if loaders.generates(trainer.args) or not update:
            handle.move_to(epoch, update * accumulated)
        else:
            _replay_stream(loader, folder, counts["train_batch_size"], epoch, update)
        return

    if fraction and isinstance(handle.current.feed, PlannedFeed):
        raise _cannot_resume(folder, "this dataset or loader_options ask for another order")
    if has_length(loader):
        update = _update_in_epoch(folder, counts, math.ceil(len(loader) / accumulated))
    draws = replay_to(handle, epoch, update * accumulated)
    if update and draws and (epoch or trainer.args.eval_on_start):
        raise _cannot_resume(folder, f"it did not save the order of epoch {epoch}")


def replay_to(handle: Handle, epoch: int, index: int) -> bool:
    """Move to where an unbroken run would be. Return whether a sampler draws from the globals."""
    is_sampled = isinstance(handle.current.feed, SampledFeed)
    # A sampler may carry a generator from each epoch into the next.
    for earlier in range(epoch if is_sampled else 0):
        handle.move_to(earlier)
        _list_whole(handle)
    handle.move_to(epoch, index)
    return is_sampled and _list_whole(handle).has_drawn


def _list_whole(handle: Handle) -> Listing:
    own = handle.current
    own.cursor = own.feed.enter(own.cursor)
    listing: Listing = own.cursor.extra
    if not listing.is_stateful:
        listing.reach((listing.claimed_length or 0) + 1)
    return listing


def _update_in_epoch(folder: str, counts: dict[str, Any], per_epoch: int) -> int:
    """Raises unless the counts show that an epoch then had `per_epoch` updates too."""
    epoch, fraction = _epochs(counts)
    update: int = counts.get("global_step", 0) - epoch * per_epoch
    # The fraction is of the epoch's batches, and the last update may have fewer than the others.
    least = update / per_epoch - _ROUNDING
    most = update / max(per_epoch - 1, 1)
    if not (least <= fraction <= most and update < per_epoch):
        raise _cannot_resume(folder, _OTHER_SIZE)
    return update


def _count_processes(folder: str) -> int:
    return len(list(Path(folder).glob("rng_state*.pth")))


def _counts(folder: str) -> dict[str, Any]:
    path = Path(folder, TRAINER_STATE_NAME)
    return dict(read_json(path)) if path.exists() else {}


def _epochs(counts: dict[str, Any]) -> tuple[int, float]:
    """The whole epochs that are done, and the fraction of the next."""
    whole, fraction = divmod((counts.get("epoch") or 0) + _ROUNDING, 1)
    return int(whole), fraction - _ROUNDING if fraction > 2 * _ROUNDING else 0


def _replay_stream(loader: Loader, folder: str, rows: int, epoch: int, update: int) -> None:
    """Reads the stream as the stock Trainer's first process did, and takes over from there."""
    handle = Handle(loader)
    config = handle.config
    stream = loader.dataset
    [size] = config.step_sizes(handle.current.feed.split)
    if size % rows:
        raise _cannot_resume(folder, _OTHER_SIZE)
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
    processes = _count_processes(folder)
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
