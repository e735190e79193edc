"""What a stream needs to know of a Hugging Face `IterableDataset`."""

import sys
from typing import Any

from evenfeed.plan.hashing import derive_key
from evenfeed.ranks import Ranks


def is_hugging_face(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def split_by_node(dataset: Any) -> Ranks | None:
    """The share that `split_dataset_by_node` has given the dataset, if it has."""
    split = dataset._distributed if is_hugging_face(dataset) else None
    return None if split is None else Ranks(split.rank, split.world_size)


def has_shuffle_buffer(dataset: Any) -> bool:
    return bool(_stages(dataset, "BufferShuffled"))


def shuffle_seeds(dataset: Any) -> str:
    """Stands for the generators of its `.shuffle()`, which with no seed differ on each rank."""
    states = [stage.generator.bit_generator.state for stage in _stages(dataset, "BufferShuffled")]
    return f"{derive_key(ascii(states)):016x}"


def can_split(dataset: Any) -> bool:
    """It would apply `take` and `skip` to each share, and so select other samples."""
    return is_hugging_face(dataset) and not _stages(dataset, "Take", "Skip")


def _stages(dataset: Any, *kinds: str) -> list[Any]:
    stages = [dataset._ex_iterable] if is_hugging_face(dataset) else []
    for stage in stages:
        stages += getattr(stage, "ex_iterables", [])
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    return [s for s in stages if type(s).__name__.removesuffix("ExamplesIterable") in kinds]


def share_of(dataset: Any, ranks: Ranks) -> Any:
    """A new dataset, with an epoch and a state of its own. Splits compose, so (0, 1) keeps one."""
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(dataset, ranks.rank, ranks.world_size)
