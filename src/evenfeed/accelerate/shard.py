"""What a program expects of Accelerate's own `DataLoaderShard`, beyond its batches."""

from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import BatchSampler

from evenfeed.errors import ConfigError
from evenfeed.handle import Handle
from evenfeed.sources.base import Source
from evenfeed.sources.stream import Stream
from evenfeed.streams.feed import StreamFeed


class AsShard:
    """A PyTorch loader that was prepared in place passes these attributes on."""

    ATTRIBUTES = (
        *("device", "rng_types", "synchronized_generator", "torch_device_mesh", "skip_batches"),
        *("_drop_last", "_non_blocking", "gradient_state", "iteration", "end_of_dataloader"),
        *("total_batch_size", "total_dataset_length", "base_dataloader", "get_sampler"),
    )
    rng_types = synchronized_generator = torch_device_mesh = None
    skip_batches = 0
    _drop_last = _non_blocking = False

    def __init__(self, accelerator: Accelerator, loader: Any, progress: Any) -> None:
        self.base_dataloader = loader
        self.gradient_state = accelerator.gradient_state
        self.device = None
        self._handle = Handle(loader)
        self._progress = progress

    @property
    def iteration(self) -> int:
        return self._handle.current.cursor.epoch

    @property
    def end_of_dataloader(self) -> bool:
        return bool(self._progress.end_of_dataloader)

    @property
    def total_batch_size(self) -> int:
        return self._handle.current.feed.rows() * self._handle.current.feed.split.world_size

    @property
    def total_dataset_length(self) -> int:
        return len(self.base_dataloader.dataset)

    def get_sampler(self) -> Any:
        return self.base_dataloader.sampler

    def class_to_rebuild(self) -> type:
        """The function `skip_first_batches` builds a loader of this class from the attributes."""
        feed = self._handle.current.feed
        config = feed.config
        has_own_reader = isinstance(self.base_dataloader.dataset, Source | Stream)
        is_made_stream = isinstance(feed, StreamFeed) and not feed.data.is_bare
        has_own_reader |= feed.is_endless
        transforms = (config.transform, config.batch_transform, config.device_transform)
        if has_own_reader or is_made_stream or (config.unbatched and feed.split.world_size > 1):
            harm = "not split and order this dataset as the loader does"
        elif any(transforms) or config.mask_key:
            harm = "leave out this loader's transforms and mask"
        else:
            return DataLoaderShard  # type: ignore[no-any-return]
        raise ConfigError(
            f"The function skip_first_batches would {harm}. Call the method instead: "
            "accelerator.skip_first_batches(loader, batches)."
        )


class EvenBatches(BatchSampler):
    """Fills a short last batch up from the first, as Accelerate does.

    It is for `sampler=BatchSampler(...)` with `batch_size=None`, where the loader sees a list of
    keys as one sample, and so cannot add filler to it.
    """

    def __iter__(self) -> Iterator[list[int]]:
        first: list[int] = []
        for keys in super().__iter__():
            first = first or keys * self.batch_size
            yield keys + first[: self.batch_size - len(keys)]

    def real_rows(self, number: int) -> int:
        """How many rows of that batch are not filler."""
        return min(len(self.sampler) - number * self.batch_size, self.batch_size)  # type: ignore[arg-type]
