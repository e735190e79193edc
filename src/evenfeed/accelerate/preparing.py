"""`prepare`: gives a loader the accelerator's ranks, device and checkpoints."""

import itertools
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from accelerate import Accelerator

from evenfeed.accelerate import parallelism
from evenfeed.accelerate.checkpoint import find_state, first_of, save_state
from evenfeed.accelerate.prepared import Prepared
from evenfeed.accelerate.schedules import ScheduleCheck
from evenfeed.distributed.ranks import ALONE
from evenfeed.errors import ConfigError, StateError
from evenfeed.handle import Handle
from evenfeed.loader import Loader

_numbers: weakref.WeakKeyDictionary[Accelerator, Iterator[int]] = weakref.WeakKeyDictionary()


def prepare(accelerator: Accelerator, loader: Loader | Prepared, *, checkpoint: bool = True) -> Any:
    """Make an evenfeed loader work with `accelerator`. Use the result in place of the loader.

    The data is split once, among the data-parallel ranks. Batches arrive on the accelerator's
    device, `accumulate` syncs at the end of an epoch, and `gather_for_metrics` drops filler.

    Args:
        accelerator: The run's `Accelerator`.
        loader: Any of evenfeed's loaders.
        checkpoint: Keep the position in `save_state` and `load_state`. Loaders are told apart
            by the order in which they were prepared.
    """
    if isinstance(loader, Prepared):
        return loader
    if not isinstance(loader, Loader):
        raise ConfigError(
            f"prepare takes an evenfeed loader, not a {type(loader).__name__}. Build it with "
            "evenfeed.torch.DataLoader, which takes the arguments of PyTorch's."
        )
    handle = Handle(loader)
    adopt(accelerator, handle, accelerator.device_placement)
    if checkpoint:
        _keep_position(accelerator, loader)
    prepared = Prepared(accelerator, loader)
    prepared.after_batch = ScheduleCheck(accelerator, handle)
    return prepared


def adopt(accelerator: Accelerator, handle: Handle, places_on_device: bool) -> None:
    """Give a loader the accelerator's device and ranks, and its meaning of a batch size."""
    config = handle.config
    backend = config.backend
    if places_on_device and accelerator.device.type != "cpu":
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
        strided=False,
        **sizes,
    )
    handle.split_among(parallelism.data_parallel_ranks(accelerator))
    parallelism.tell_deepspeed(accelerator, handle.rows())


def _keep_position(accelerator: Accelerator, loader: Loader) -> None:
    # register_for_checkpointing would keep only rank 0's state, and a stream's differs by rank.
    name = f"evenfeed_{next(_numbers.setdefault(accelerator, itertools.count()))}"
    leads_node = accelerator.is_local_main_process
    # Unlike closures, these can be pickled with the accelerator.
    accelerator.register_save_state_pre_hook(partial(_save, loader, name, leads_node))
    accelerator.register_load_state_pre_hook(partial(_load, loader, name))


def _save(
    loader: Loader, name: str, leads_node: bool, models: object, weights: object, folder: str
) -> None:
    save_state(loader, loader.state_dict(), folder, name, leads_node=leads_node)


def _load(loader: Loader, name: str, models: object, folder: str) -> None:
    state = find_state(loader, folder, name)
    if state is None:
        raise StateError(
            f"{folder} has no {name}.json, so it holds no position for {loader!r}. Prepare the "
            "loaders that were saved, in the same order, and any other with checkpoint=False. "
            "For a checkpoint made without evenfeed, do that and call set_epoch or seek."
        )
    # Between its passes, an evaluation loader has nothing that another size would disturb.
    first = first_of(state)
    idle = first.get("offset", first.get("step")) == 0
    loader.load_state_dict(state, resize=idle and not first.get("shuffle"))
