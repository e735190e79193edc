"""Both `prepare`s. They give a loader the accelerator's ranks, device and checkpoints."""

import weakref
from collections.abc import Sized
from typing import Any

from accelerate import Accelerator, skip_first_batches
from torch.utils.data import BatchSampler

from evenfeed.accelerate import parallelism, positions
from evenfeed.accelerate.prepared import Prepared
from evenfeed.accelerate.schedules import ScheduleCheck
from evenfeed.accelerate.shard import EvenBatches
from evenfeed.accelerate.skipping import Skipping
from evenfeed.distributed.ranks import ALONE
from evenfeed.errors import ConfigError
from evenfeed.handle import Handle, attached_to, is_loader

_SECONDS_TO_WAIT = 1800

_all_prepared: weakref.WeakSet[Prepared] = weakref.WeakSet()


def prepare(accelerator: Accelerator, loader: Any, *, checkpoint: bool = True) -> Any:
    """Make an evenfeed loader work with `accelerator`. Use the result in place of the loader.

    The data is split once, among the data-parallel ranks. Batches arrive on the accelerator's
    device, `accumulate` syncs at the end of an epoch, and `gather_for_metrics` drops filler.
    `accelerator.prepare` does that too, but does not insist on a position in each checkpoint.

    Args:
        accelerator: The run's `Accelerator`.
        loader: Any of evenfeed's loaders.
        checkpoint: Keep the position in `save_state` and `load_state`. Loaders are told apart
            by the order in which they were prepared.
    """
    if isinstance(loader, Prepared):
        return loader
    if not is_loader(loader):
        raise ConfigError(
            f"prepare takes an evenfeed loader, not a {type(loader).__name__}. Build it with "
            "evenfeed.torch.DataLoader, which takes the arguments of PyTorch's."
        )
    prepared = _prepare_once(accelerator, loader, None, is_drop_in=False)
    prepared.is_drop_in = False
    prepared.is_saved_unasked = False
    if checkpoint:
        positions.keep_as_asked(prepared)
    return prepared


def prepare_in_place(
    loader: Any, accelerator: Accelerator, on_device: bool | None, *, is_drop_in: bool
) -> Prepared:
    """What `accelerator.prepare` does. The loader has the result make its passes."""
    prepared = _prepare_once(accelerator, loader, on_device, is_drop_in=is_drop_in)
    positions.keep_unasked(prepared)
    accelerator.skip_first_batches = _skip_first_batches
    return prepared


def _prepare_once(
    accelerator: Accelerator, loader: Any, on_device: bool | None, *, is_drop_in: bool
) -> Prepared:
    """A program may give one loader to both `prepare`s."""
    for prepared in _all_prepared:
        if prepared.loader is loader and prepared.accelerator is accelerator:
            return prepared

    parallelism.refuse_regrouping(accelerator)
    Handle(loader).config.refuse_ramped_accumulation("Accelerate")
    prepared = Prepared(accelerator, loader)
    if is_drop_in:
        _act_as_accelerates_loader(prepared)
    else:
        prepared.after_batch = ScheduleCheck(accelerator, Handle(loader))
    if on_device is None:
        on_device = accelerator.device_placement
    if on_device:
        prepared.as_shard.device = accelerator.device
    _adopt(accelerator, Handle(loader), on_device)
    _all_prepared.add(prepared)
    return prepared


def _adopt(accelerator: Accelerator, handle: Handle, on_device: bool) -> None:
    """Give a loader the accelerator's device and ranks, and its meaning of a batch size."""
    config = handle.config
    backend = config.backend
    if on_device and accelerator.device.type != "cpu":
        backend = backend.on_device(accelerator.device)
    sizes: dict[str, Any] = {}
    if accelerator.split_batches and config.batch_size is not None and not config.unbatched:
        sizes = {"batch_size": None, "global_batch_size": config.batch_size * config.micro_batches}
    handle.configure(
        backend=backend,
        # Processes that were each told to read alone may have data of their own.
        peers_share_batches=config.ranks != ALONE,
        loss_divisor=parallelism.accumulation_steps(accelerator, config.micro_batches),
        # `gather_for_metrics` puts the ranks' rows end to end.
        sampler_rules=config.unstrided_rules,
        **sizes,
    )
    handle.split_among(parallelism.data_parallel_ranks(accelerator))
    parallelism.tell_deepspeed(accelerator, handle.current.feed.rows())


def _act_as_accelerates_loader(prepared: Prepared) -> None:
    """A loader that has only PyTorch's arguments gets Accelerate's last batch and its seed."""
    accelerator = prepared.accelerator
    handle = Handle(prepared.loader)
    config = handle.config
    prepared.is_drop_in = True
    is_split = parallelism.data_parallel_ranks(accelerator).world_size > 1
    if is_split and config.last_batch == "short":
        prepared.leaves_out_filler = not accelerator.even_batches
        handle.configure(last_batch="pad", trims_filler=prepared.leaves_out_filler)
    if is_split and config.unbatched and accelerator.even_batches:
        _fill_last_list_of_keys(prepared)
    if config.seed_from != "caller" and (seed := _shared_seed(accelerator, handle)) is not None:
        handle.configure(seed=seed, seed_from="run")


def _fill_last_list_of_keys(prepared: Prepared) -> None:
    batches = prepared.loader.sampler
    if type(batches) is not BatchSampler or not isinstance(batches.sampler, Sized):
        return
    # A sampler that is one rank's share already has batches as long as the others'.
    if not hasattr(batches.sampler, "num_replicas"):
        filled = EvenBatches(batches.sampler, batches.batch_size, batches.drop_last)
        prepared.progress.even_batches = filled
        # PyTorch refuses a plain assignment.
        vars(prepared.loader)["sampler"] = filled


def _shared_seed(accelerator: Accelerator, handle: Handle) -> int | None:
    """Accelerate shuffles with its `data_seed`, or with the first process's generator."""
    options = accelerator.dataloader_config
    if options.use_seedable_sampler and options.data_seed is not None:
        return int(options.data_seed)
    config = handle.config
    if accelerator.num_processes == 1 or not config.shuffle:
        return None
    peers = handle.position.supply.ledger.peers
    return int(peers.agree("order", config.drawn_seed, _SECONDS_TO_WAIT))


def _skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    prepared = attached_to(dataloader)
    if prepared is None:
        return skip_first_batches(dataloader, num_batches)
    return Skipping(dataloader, prepared.next_pass, num_batches)
