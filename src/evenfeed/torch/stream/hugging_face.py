"""What a stream needs to know of a Hugging Face `IterableDataset`."""

import sys
from typing import Any

from evenfeed.ranks import Ranks


def is_hugging_face(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def split_by_node(dataset: Any) -> Ranks | None:
    """The share that `split_dataset_by_node` has given the dataset, if it has."""
    split = dataset._distributed if is_hugging_face(dataset) else None
    return None if split is None else Ranks(split.rank, split.world_size)


def has_shuffle_buffer(dataset: Any) -> bool:
    stages = [dataset._ex_iterable] if is_hugging_face(dataset) else []
    while stages:
        stage = stages.pop()
        if type(stage).__name__ == "BufferShuffledExamplesIterable":
            return True
        stages += getattr(stage, "ex_iterables", [])
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    return False


def share_of(dataset: Any, ranks: Ranks) -> Any:
    """A new dataset, with an epoch and a state of its own. Splits compose, so (0, 1) keeps one."""
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(dataset, ranks.rank, ranks.world_size)
