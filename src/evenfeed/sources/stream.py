"""A dataset that can only be iterated."""

from collections.abc import Iterable, Iterator
from typing import Any

from evenfeed import options
from evenfeed.errors import ConfigError


class Stream:
    """An iterable dataset of unknown length, for `evenfeed.torch.DataLoader` and the Trainer.

    Args:
        dataset: A Hugging Face `IterableDataset`, or any iterable. With `state_dict` and
            `load_state_dict` it resumes at once; without, it is read again up to the position.
        presplit: Whether it yields only this rank's samples already. That is detected for
            `split_dataset_by_node`; anything else is taken to be the same on all ranks.
        splits_workers: Whether it shares its samples out by `get_worker_info()`. If not, every
            worker reads all of them and keeps its part. Hugging Face datasets always do.
        shuffle_buffer: With `shuffle=True`, how many samples each worker shuffles at a time.
    """

    def __init__(
        self,
        dataset: Iterable[Any],
        *,
        presplit: bool = False,
        splits_workers: bool = False,
        shuffle_buffer: int = 1000,
    ) -> None:
        if not isinstance(dataset, Iterable) or isinstance(dataset, str | bytes | dict):
            raise ConfigError(
                f"Stream needs an iterable of samples, not a {type(dataset).__name__}. Pass one "
                "split of a dataset, or give a dataset with a length to the loader as it is."
            )
        if isinstance(dataset, Iterator) and not has_state(dataset):
            raise ConfigError(
                f"A {type(dataset).__name__} can be read only once, so it can give no second epoch "
                "and no resume. Pass an object whose __iter__ starts from the beginning."
            )
        self.dataset: Any = dataset
        self.presplit = options.flag("presplit", presplit)
        self.splits_workers = options.flag("splits_workers", splits_workers)
        self.shuffle_buffer = options.integer("shuffle_buffer", shuffle_buffer, 1)
        self._keeps_order = False  # split by batches even where shards would save reading

    def __repr__(self) -> str:
        return f"Stream({self.dataset!r})"


def has_state(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
