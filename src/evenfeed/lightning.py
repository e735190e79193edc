"""evenfeed under PyTorch Lightning."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils._pytree import tree_leaves

from evenfeed.errors import ConfigError, StateError
from evenfeed.handle import Handle
from evenfeed.loader import Loader

__all__ = ["LoaderCheckpoint"]


class LoaderCheckpoint(Callback):  # type: ignore[misc]
    """Keeps the training loader's position in every checkpoint, and moves it from epoch to epoch.

    Lightning restores a loader's state from some checkpoints only, but a callback's from all.

    Args:
        loader: The training loader, which is then split among the ranks even if it has only a
            `batch_size`. The callback finds the trainer's evenfeed loaders without it.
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
        if loader is not None:
            _take_charge(loader)
            Handle(loader).split_among(None)

    def state_dict(self) -> dict[str, Any]:
        states = [{"state": each.state_dict(), "index": each.index} for each in self._loaders]
        return {"loaders": states if self._states is None else self._states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._states = state_dict["loaders"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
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
            loader.load_state_dict(state["state"])
            # A state points to the start of an update, but Lightning goes on from within one.
            handle = Handle(loader)
            if 0 < state["index"] - loader.index < handle.config.micro_batches:
                handle.position.move(loader.epoch, state["index"])

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # With reload_dataloaders_every_n_epochs, new loaders go on where the old ones were.
        old = self._loaders
        self._loaders = self._find(trainer)
        for before, loader in zip(old, self._loaders, strict=False):
            if loader is not before:
                loader.set_epoch(before.epoch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # A resume can reload the loaders and skip the epoch's hook.
        self._loaders = self._find(trainer)
        # Under limit_train_batches the epoch ends early, and a checkpoint may be saved next.
        if batch_idx + 1 >= trainer.num_training_batches:
            for loader in self._loaders:
                if loader.step is not None:
                    loader.set_epoch(loader.step.epoch + 1)

    def _find(self, trainer: Trainer) -> list[Loader]:
        found = [leaf for leaf in tree_leaves(trainer.train_dataloader) if isinstance(leaf, Loader)]
        if not found:
            raise ConfigError(
                "LoaderCheckpoint found no evenfeed loader among the training loaders. Build them "
                "with evenfeed.torch.DataLoader, or remove the callback."
            )
        for loader in found:
            _take_charge(loader)
        return found


def _take_charge(loader: Loader) -> None:
    handle = Handle(loader)
    if handle.has_state_per_rank:
        raise ConfigError(
            "Lightning reads ahead of a loader that has no length and saves only rank 0's state, "
            "so a Stream cannot resume under it. Use a dataset with a length."
        )
    # Lightning's own epoch count is off by one after some resumes.
    handle.position.follows_sampler = False
