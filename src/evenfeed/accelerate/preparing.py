"""`prepare`: gives a loader the accelerator's ranks, device and checkpoints."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator

from evenfeed.accelerate import parallelism
from evenfeed.accelerate.prepared import Prepared
from evenfeed.checkpoint import find_state, save_state
from evenfeed.errors import ConfigError, StateError
from evenfeed.loader import Loader
from evenfeed.ranks import ALONE
from evenfeed.torch import DataLoader
from evenfeed.torch.device import Device

_numbers: weakref.WeakKeyDictionary[Accelerator, Iterator[int]] = weakref.WeakKeyDictionary()


def prepare(accelerator: Accelerator, loader: Loader | Prepared, *, checkpoint: bool = True) -> Any:
    """Make an evenfeed loader work with `accelerator`. Use the result in place of the loader.

    The data is split once, among the data-parallel ranks. Batches arrive on the accelerator's
    device, `accumulate` syncs at the end of an epoch, and `gather_for_metrics` drops filler.

    Args:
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
    settings = loader._feed.settings
    sizes, destination = settings.intent.sizes, settings.destination
    places = accelerator.device_placement and accelerator.device.type != "cpu"
    if places and isinstance(loader, DataLoader) and not isinstance(destination, Device):
        destination = Device(accelerator.device)
    loader._amend(
        parallelism.data_parallel_ranks(accelerator),
        destination=destination,
        peers_share_batches=settings.intent.ranks != ALONE,  # else each may have its own data
        loss_divisor=parallelism.accumulation_steps(accelerator, sizes.micro_batches),
    )
    parallelism.tell_deepspeed(accelerator, loader._current().rows())
    if checkpoint:
        _keep_position(accelerator, loader)
    return Prepared(accelerator, loader)


def _keep_position(accelerator: Accelerator, loader: Loader) -> None:
    # Not register_for_checkpointing, which keeps rank 0's state only: a stream's differs by rank.
    name = f"evenfeed_{next(_numbers.setdefault(accelerator, itertools.count()))}"
    leads_node = accelerator.is_local_main_process

    def save(models: object, weights: object, folder: str) -> None:
        save_state(loader, loader.state_dict(), folder, name, leads_node=leads_node)

    def load(models: object, folder: str) -> None:
        state = find_state(loader, folder, name)
        if state is None:
            raise StateError(
                f"{folder} has no {name}.json, so it holds no position for {loader!r}. Prepare the "
                "loaders that were saved, in the same order, and any other with checkpoint=False. "
                "For a checkpoint made without evenfeed, do that and call set_epoch or seek."
            )
        # Between its passes, an evaluation loader has nothing that another size would disturb.
        idle = isinstance(state, dict) and state.get("offset", state.get("step")) == 0
        loader.load_state_dict(state, resize=idle and not state.get("shuffle"))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
