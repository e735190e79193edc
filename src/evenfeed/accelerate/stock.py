"""What `accelerator.prepare(loader)` does to a loader that has only PyTorch's arguments.

The loader is prepared in place, and means what Accelerate's own `DataLoaderShard` would.
"""

import itertools
import operator
import sys
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from accelerate import Accelerator, skip_first_batches
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import IterableDataset

from evenfeed.accelerate import parallelism, private
from evenfeed.accelerate.checkpoint import find_state, save_state
from evenfeed.accelerate.prepared import Prepared
from evenfeed.accelerate.preparing import adopt
from evenfeed.distributed.exchange import Exchange
from evenfeed.errors import ConfigError, StateError, warn
from evenfeed.handle import Handle
from evenfeed.loader import Loader
from evenfeed.step import Step, record_of

_SECONDS_TO_WAIT = 1800

_hooked: weakref.WeakSet[Accelerator] = weakref.WeakSet()


def attach(accelerator: Accelerator, loader: Any, device_placement: bool | None) -> None:
    handle = Handle(loader)
    config = handle.config
    changes: dict[str, Any] = {}
    world_size = parallelism.data_parallel_ranks(accelerator).world_size
    if world_size > 1 and config.last_batch == "short":
        changes |= {"last_batch": "pad", "trims_filler": not accelerator.even_batches}
    if config.choose_seed is not None and (seed := _shared_seed(accelerator, handle)) is not None:
        changes["choose_seed"] = partial(_constant, seed)
    handle.configure(**changes)
    on_device = accelerator.device_placement if device_placement is None else device_placement
    vars(loader)["_attached"] = Attached(accelerator, loader, on_device)
    adopt(accelerator, handle, on_device)

    if accelerator not in _hooked:
        _hooked.add(accelerator)
        accelerator.register_save_state_pre_hook(partial(_save, accelerator))
        accelerator.register_load_state_pre_hook(partial(_load, accelerator))
        accelerator.skip_first_batches = _skip_first_batches


class Attached(Prepared):
    stands_in_for = DataLoaderShard
    # The loader passes these on, since Accelerate's own has them.
    ATTRIBUTES = (
        *("device", "rng_types", "synchronized_generator", "torch_device_mesh", "skip_batches"),
        *("_drop_last", "_non_blocking", "gradient_state", "iteration", "end_of_dataloader"),
        *("total_batch_size", "total_dataset_length", "base_dataloader", "get_sampler"),
    )
    rng_types = synchronized_generator = torch_device_mesh = None
    skip_batches = 0
    _drop_last = _non_blocking = False

    def __init__(self, accelerator: Accelerator, loader: Loader, on_device: bool) -> None:
        super().__init__(accelerator, loader)
        self.device = accelerator.device if on_device else None
        self.base_dataloader = loader
        # Accelerate goes on in mid-epoch only if it is configured to, or told what to skip.
        self.starts_epoch_again = False
        self._lent_epoch: int | None = None

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    @property
    def gradient_state(self) -> Any:
        return self.accelerator.gradient_state

    @property
    def iteration(self) -> int:
        return self._handle.position.epoch

    @property
    def end_of_dataloader(self) -> bool:
        return self._progress.end_of_dataloader

    @property
    def total_batch_size(self) -> int:
        return self._handle.rows() * self._handle.split.world_size

    @property
    def total_dataset_length(self) -> int:
        return len(self.loader.dataset)

    def get_sampler(self) -> Any:
        return vars(self.loader)["sampler"]

    def __len__(self) -> int:
        drops_filler = self._handle.config.trims_filler
        return super().__len__() - (drops_filler and self._handle.ends_with_filler_alone())

    def iterate(self, epochs: int | None, *, with_steps: bool, is_plain: bool) -> Iterator[Any]:
        self.end_lent_epoch()
        position = self._handle.position
        if self.starts_epoch_again and position.restored and position.index:
            self._handle.start_epoch(position.epoch)
        self.starts_epoch_again = False
        return super().iterate(epochs, with_steps=with_steps, is_plain=is_plain)

    def lend_epoch(self, skipped: int) -> None:
        """Accelerate's function `skip_first_batches` makes this pass, with a loader of its own."""
        self.end_lent_epoch()
        if not _is_past_last_batch(self.loader, skipped):
            self._lent_epoch = self._handle.position.epoch

    def end_lent_epoch(self) -> None:
        epoch = self._handle.position.epoch
        if self._lent_epoch == epoch:
            self._handle.start_epoch(epoch + 1)
        self._lent_epoch = None

    def check_can_be_rebuilt(self) -> None:
        is_iterable = isinstance(self.loader.dataset, IterableDataset)
        if is_iterable and self._handle.split.world_size > 1:
            raise ConfigError(
                "The function skip_first_batches would read this IterableDataset whole on every "
                "rank. Call the method instead: accelerator.skip_first_batches(loader, batches)."
            )

    def _next(self, steps: Iterator[tuple[Any, Step]], last: Step | None) -> tuple[Any, Step]:
        batch, step = super()._next(steps, last)
        # With even_batches=False, a rank that has run out of samples takes no more batches.
        while self._handle.config.trims_filler and record_of(step).real == 0:
            self._handle.note_filler_handled()
            batch, step = super()._next(steps, step)
        return batch, step


class _Skipping:
    """The result of `skip_first_batches`: the loader, whose passes begin at a later batch."""

    def __init__(self, loader: Any, batches: int) -> None:
        self._loader = loader
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        handle = Handle(self._loader)
        position = handle.position
        _attached(self._loader).starts_epoch_again = False
        if _length(self._loader) <= self._batches:
            if not _is_past_last_batch(self._loader, self._batches):
                handle.start_epoch(position.epoch + 1)
            return iter(())
        left_to_skip = 0 if handle.skip(self._batches) else self._batches
        return itertools.islice(self._loader, left_to_skip, None)

    def __len__(self) -> int:
        return max(len(self._loader) - self._batches, 0)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":
            raise AttributeError(name)
        return getattr(self._loader, name)


def _skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    if _attached(dataloader) is None:
        return skip_first_batches(dataloader, num_batches)
    return _Skipping(dataloader, num_batches)


def _attached(loader: Any) -> Any:
    return vars(loader).get("_attached") if isinstance(loader, Loader) else None


def _is_past_last_batch(loader: Loader, skipped: int) -> bool:
    """A state from an epoch's last batch is at the start of the next one already."""
    position = Handle(loader).position
    return position.restored and position.index == 0 and _length(loader) <= skipped


def _length(loader: Loader) -> int:
    return operator.length_hint(loader, sys.maxsize)


def _shared_seed(accelerator: Accelerator, handle: Handle) -> int | None:
    """Accelerate shuffles with its `data_seed`, or with the first process's generator."""
    options = accelerator.dataloader_config
    if options.use_seedable_sampler and options.data_seed is not None:
        return int(options.data_seed)
    config = handle.config
    if accelerator.num_processes == 1 or not config.shuffle:
        return None
    seeds = Exchange("order", config.description)
    seeds.offer("seed", config.drawn_seed)
    first = seeds.take("seed", [0], _SECONDS_TO_WAIT)
    return None if first is None else int(first[0])


def _constant(seed: int, is_shared: bool) -> int:
    return seed


def _named_loaders(accelerator: Accelerator) -> Iterator[tuple[str, Loader]]:
    for number, loader in enumerate(private.prepared_loaders(accelerator)):
        if _attached(loader) is not None:
            yield f"evenfeed_prepared_{number}", loader


def _save(accelerator: Accelerator, models: object, weights: object, folder: str) -> None:
    for name, loader in _named_loaders(accelerator):
        if not accelerator.gradient_state.in_dataloader:
            _attached(loader).end_lent_epoch()
        try:
            state = Handle(loader).state()
        except StateError as error:
            if accelerator.use_stateful_dataloader:
                raise
            # Unless it is asked to, Accelerate itself saves no position.
            warn(f"The checkpoint leaves out a loader's position. {error}")
        else:
            save_state(loader, state, folder, name, leads_node=accelerator.is_local_main_process)


def _load(accelerator: Accelerator, models: object, folder: str) -> None:
    is_asked_for = accelerator.use_stateful_dataloader
    for name, loader in _named_loaders(accelerator):
        try:
            if state := find_state(loader, folder, name):
                _attached(loader).end_lent_epoch()
                Handle(loader).load(state, resize=True)
                _attached(loader).starts_epoch_again = not is_asked_for
        except StateError as error:
            if is_asked_for:
                raise
            # Accelerate itself lets a checkpoint go on with other data.
            warn(f"A loader starts afresh, because its saved position does not fit. {error}")
