"""evenfeed under Lightning, as either the `lightning` or the `pytorch_lightning` package."""

from importlib.util import find_spec
from typing import Any

import torch.distributed
from torch.utils._pytree import tree_leaves

from evenfeed.distributed.ranks import group_ranks
from evenfeed.errors import ConfigError, StateError
from evenfeed.handle import Handle
from evenfeed.loader import Loader
from evenfeed.util import versions

__all__ = ["LoaderCheckpoint"]

versions.require("lightning")

# Each package's Trainer accepts only callbacks that derive from its own class.
_CALLBACKS: list[type] = []
if find_spec("lightning") or not find_spec("pytorch_lightning"):
    import lightning.pytorch

    _CALLBACKS.append(lightning.pytorch.Callback)
if find_spec("pytorch_lightning"):
    import pytorch_lightning

    _CALLBACKS.append(pytorch_lightning.Callback)


class LoaderCheckpoint(*_CALLBACKS):  # type: ignore[misc]
    """Keeps the training loader's position in every checkpoint, and moves it from epoch to epoch.

    Lightning restores a loader's state from some checkpoints only, but a callback's from all.

    Args:
        loader: The training loader, which is then split among the ranks even if it has only a
            `batch_size`. The callback finds the trainer's evenfeed loaders without it.

    Examples:
        >>> import lightning
        >>> from evenfeed.lightning import LoaderCheckpoint
        >>> trainer = lightning.Trainer(accelerator="cpu", callbacks=[LoaderCheckpoint()])
    """

    def __init__(self, loader: Loader | None = None) -> None:
        if loader is not None and not isinstance(loader, Loader):
            raise ConfigError(
                f"LoaderCheckpoint takes an evenfeed loader, not a {type(loader).__name__}. Build "
                "it with evenfeed.torch.DataLoader."
            )
        self._loaders: list[Loader] = []
        # Lightning loads these before the loaders exist.
        self._states: list[dict[str, Any]] | None = None
        self._batch_index = -1
        if loader is not None:
            Handle(loader).position.follows_sampler = False
            Handle(loader).split_among(None)

    def state_dict(self) -> dict[str, Any]:
        if self._states is not None:
            return {"loaders": self._states}
        return {"loaders": [self._state_of(Handle(loader)) for loader in self._loaders]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._states = state_dict["loaders"]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._loaders = self._find(trainer)
        states = self._states
        self._states = None
        if trainer.ckpt_path is None or trainer.global_step == 0:
            return
        if states is None or len(states) != len(self._loaders):
            raise StateError(
                f"The checkpoint has {len(states or ())} positions from LoaderCheckpoint, for "
                f"{len(self._loaders)} loader(s). To go on from a checkpoint made without it, "
                "load the weights alone, or resume once without this callback."
            )
        for loader, state in zip(self._loaders, states, strict=True):
            _load(Handle(loader), state)
        # The loaders may be in their next epoch, while Lightning has yet to end the last one.
        progress = trainer.fit_loop.epoch_loop.batch_progress
        self._tell_lengths(trainer, progress.current.ready if progress.is_last_batch else 0)
        fetcher = trainer.fit_loop._data_fetcher  # noqa: SLF001
        if fetcher.length is None:
            # Lightning has read a batch ahead already, from before the state was loaded.
            iter(fetcher)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        # With reload_dataloaders_every_n_epochs, new loaders go on where the old ones were.
        old = self._loaders
        self._loaders = self._find(trainer)
        for before, loader in zip(old, self._loaders, strict=False):
            if loader is not before:
                Handle(loader).set_epoch(Handle(before).current.cursor.epoch)
        self._tell_lengths(trainer)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batch_index = batch_idx
        if batch_idx == 0:
            # A resume can skip the epoch's hook.
            self._tell_lengths(trainer)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # A resume can reload the loaders and skip the epoch's hook.
        self._loaders = self._find(trainer)
        # Under limit_train_batches the epoch ends early, and a checkpoint may be saved next.
        if batch_idx + 1 >= trainer.num_training_batches:
            for handle in map(Handle, self._loaders):
                _, last = handle.position.steps
                if last is not None:
                    handle.move_to(last.epoch + 1)

    def _tell_lengths(self, trainer: Any, ended_after: int = 0) -> None:
        """Lightning counts the batches once, though epochs may differ under a ramp or buckets."""
        differing = [each for each in self._loaders if Handle(each).current.feed.epochs_differ]
        if not differing or trainer.num_training_batches == float("inf"):
            return
        loop = trainer.fit_loop
        combined = loop._combined_loader  # noqa: SLF001
        limit = trainer.limit_train_batches
        for place, loader in enumerate(combined.flattened):
            if any(loader is each for each in differing):
                most = limit if isinstance(limit, int) else int(len(loader) * limit)
                combined.limits[place] = min(len(loader), most)
        loop._data_fetcher.length = len(combined)  # noqa: SLF001
        loop.max_batches = ended_after or len(combined)
        interval = trainer.val_check_interval
        if isinstance(interval, float):
            trainer.val_check_batch = max(int(loop.max_batches * interval), 1)

    def _state_of(self, handle: Handle) -> dict[str, Any]:
        state = {"state": handle.state(), "index": handle.current.cursor.index}
        # Lightning reads one batch ahead of a loader that has no length.
        trained, last = handle.position.steps
        if trained is not None and last is not None and trained.index == self._batch_index:
            is_ahead = (last.epoch, last.index) == (trained.epoch, trained.index + 1)
            if is_ahead and not handle.current.feed.has_shared_state:
                state = {"state": handle.state(after=trained), "index": last.index}
        ranks = group_ranks()
        if ranks is None or ranks.world_size == 1 or not handle.current.feed.has_state_per_rank:
            return state
        # Every rank builds the checkpoint, but only the first one's is written.
        states: list[Any] = [None] * ranks.world_size
        torch.distributed.all_gather_object(states, state)
        return {"ranks": states}

    def _find(self, trainer: Any) -> list[Loader]:
        found = [leaf for leaf in tree_leaves(trainer.train_dataloader) if isinstance(leaf, Loader)]
        if not found:
            raise ConfigError(
                "LoaderCheckpoint found no evenfeed loader among the training loaders. Build them "
                "with evenfeed.torch.DataLoader, or remove the callback."
            )
        for loader in found:
            # Lightning's own epoch count is off by one after some resumes.
            Handle(loader).position.follows_sampler = False
        return found


def _load(handle: Handle, saved: dict[str, Any]) -> None:
    if "ranks" in saved:
        handle.load([each["state"] for each in saved["ranks"]])
        saved = saved["ranks"][0]
    else:
        handle.load(saved["state"])
    # A state points to the start of an update, but Lightning goes on from within one.
    position = handle.current.cursor
    if 0 < saved["index"] - position.index < handle.config.micro_batches:
        handle.move_to(position.epoch, saved["index"])
