"""A dataset that can only be iterated."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from evenfeed.errors import ConfigError
from evenfeed.sources.base import Source, Wrapper
from evenfeed.util import checks
from evenfeed.util.encoding import has_state


class Stream(Wrapper):
    """An iterable dataset of unknown length.

    Args:
        dataset: A Hugging Face `IterableDataset`, or any iterable. With `state_dict` and
            `load_state_dict` it resumes at once; without, it is read again up to the position.
        presplit: Whether it yields only this rank's samples already. That is detected for
            `split_dataset_by_node` and WebDataset; anything else must be the same on all ranks.
        splits_workers: Whether it shares its samples out by `get_worker_info()`. If not, every
            worker reads all of them and keeps its part. Hugging Face's and WebDataset's are known.
        shuffle_buffer: With `shuffle=True`, how many samples each worker shuffles at a time.
        compare: Whether it is an error if a resume, or another reader of the same samples, finds
            other ones. Turn it off for a dataset that augments with unseeded generators of its own.

    Examples:
        >>> import evenfeed
        >>> loader = evenfeed.Loader(evenfeed.Stream(range(5)), batch_size=2)
        >>> [batch.tolist() for batch in loader]
        [[0, 1], [2, 3], [4]]
    """

    # Predictions are matched to samples by position, so evaluation must not split by files.
    keeps_order = False
    # A trainer that counts its steps itself has no use for the dataset's length.
    uses_length = True
    # A trainer whose dataset has a state that loses samples has it replayed.
    is_replayed = False
    # Pickles from before there was such an argument lack the attribute.
    compare = True

    def __init__(
        self,
        dataset: Iterable[Any],
        *,
        presplit: bool = False,
        splits_workers: bool = False,
        shuffle_buffer: int = 1000,
        compare: bool = True,
    ) -> None:
        if not isinstance(dataset, Iterable) or isinstance(dataset, str | bytes | dict):
            raise ConfigError(
                f"Stream needs an iterable of samples, not a {type(dataset).__name__}. Pass one "
                "split of a dataset, or give a dataset with a length to the loader as it is."
            )
        # A class that is written in Python may well rewind in its __iter__.
        may_rewind = inspect.isfunction(type(dataset).__iter__) or has_state(dataset)
        if isinstance(dataset, Iterator) and not may_rewind:
            raise ConfigError(
                f"A {type(dataset).__name__} can be read only once, so it can give no second epoch "
                "and no resume. Pass an object whose __iter__ starts from the beginning."
            )
        self.dataset = dataset
        self.presplit = checks.flag("presplit", presplit)
        self.splits_workers = checks.flag("splits_workers", splits_workers)
        self.shuffle_buffer = checks.integer("shuffle_buffer", shuffle_buffer, 1)
        self.compare = checks.flag("compare", compare)

    @staticmethod
    def unsplit(dataset: Iterable[Any], *, compare: bool = True) -> "Stream":
        """An `IterableDataset` that is read as PyTorch reads it: whole, by each worker and rank."""
        if not is_torch_iterable(dataset):
            raise ConfigError(
                f"Stream.unsplit needs a torch IterableDataset, not a {type(dataset).__name__}. "
                "Use Stream(dataset)."
            )
        return BareStream(dataset, checks.flag("compare", compare))

    def __repr__(self) -> str:
        return f"Stream({self.dataset!r})"


class BareStream(Stream):
    """What `Stream.unsplit` gives."""

    def __init__(self, dataset: Iterable[Any], compare: bool) -> None:
        self.dataset = dataset
        self.presplit = False
        self.splits_workers = True
        self.shuffle_buffer = 1
        self.compare = compare


def as_stream(dataset: Any, *, wraps_iterables: bool = False) -> Stream | None:
    """`dataset` if it is a stream. With `wraps_iterables`, so is whatever cannot be read by id."""
    if isinstance(dataset, Stream):
        return dataset
    if not wraps_iterables or isinstance(dataset, Source):
        return None
    if is_torch_iterable(dataset) or not hasattr(dataset, "__getitem__"):
        return Stream(dataset)
    return None


def is_torch_iterable(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ()))
