"""What a stream needs to know of a Hugging Face `IterableDataset`, private members included."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from evenfeed import private
from evenfeed.distributed.ranks import Ranks
from evenfeed.plan.seeds import derive_key


def is_hugging_face(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def split_by_node(dataset: Any) -> Ranks | None:
    """The share that `split_dataset_by_node` has given the dataset, if it has."""
    split = dataset._distributed if is_hugging_face(dataset) else None
    return None if split is None else Ranks(split.rank, split.world_size)


def has_shuffle_buffer(dataset: Any) -> bool:
    return bool(_stages(dataset, "BufferShuffled"))


def shuffle_seeds(dataset: Any) -> str:
    """Identifies the generators of its `.shuffle()`, which with no seed differ on each rank."""
    states = [stage.generator.bit_generator.state for stage in _stages(dataset, "BufferShuffled")]
    return f"{derive_key(ascii(states)):016x}"


def can_split(dataset: Any) -> bool:
    """A dataset would apply `take` and `skip` to each share, and so select other samples."""
    return is_hugging_face(dataset) and not _stages(dataset, "Take", "Skip")


def state_fault(dataset: Any) -> tuple[str, str] | None:
    """Why the dataset's state can lie past samples that it has not given, and the remedy."""
    if not is_hugging_face(dataset):
        return None
    if _version() < (3, 6):
        return "Before datasets 3.6, a stream's state is wrong", "Upgrade datasets"
    if _version() < (5, 1) and _stages(dataset, "Mapped", "Filtered"):
        return (
            "Before datasets 5.1, a stream's state is wrong after .map or .filter",
            "Upgrade datasets, or move that work to the loader's transform,",
        )
    return None


def _version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["datasets"].__version__.split(".")[:2]))


def _stages(dataset: Any, *kinds: str) -> list[Any]:
    if not is_hugging_face(dataset):
        return []
    module = sys.modules["datasets.iterable_dataset"]
    classes = tuple(_class_of_stage(module, kind) for kind in kinds)
    stages = [dataset._ex_iterable]
    for stage in stages:
        for member in vars(stage).values():
            parts = member if isinstance(member, list) else [member]
            stages += [part for part in parts if isinstance(part, module._BaseExamplesIterable)]
    return [stage for stage in stages if isinstance(stage, classes)]


def _class_of_stage(module: Any, kind: str) -> Any:
    name = f"{kind}ExamplesIterable"
    private.require(module, name, "datasets", "split and resume its streams")
    return getattr(module, name)


def share_of(dataset: Any, ranks: Ranks) -> Any:
    """A new dataset, with an epoch and a state of its own. An earlier split stays in force."""
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(dataset, ranks.rank, ranks.world_size)


@contextlib.contextmanager
def resuming(dataset: Any, workers: Ranks, *, has_state: bool) -> Iterator[None]:
    """For one iteration of any dataset. Hugging Face's would start every later one there too."""
    if not (has_state and is_hugging_face(dataset)):
        yield
        return
    private.require(dataset, "_starting_state_dict", "datasets", "begin the next epoch")
    share_of_worker(dataset, workers)
    try:
        yield
    finally:
        dataset._starting_state_dict = None
        vars(dataset).pop("_prepare_ex_iterable_for_iteration", None)


def share_of_worker(dataset: Any, workers: Ranks) -> Any:
    """A dataset from `share_of`, limited to the files that it would read in that PyTorch worker.

    It does this by itself in PyTorch's worker processes, but not in threads or without PyTorch.
    """
    if workers.world_size == 1:
        return dataset
    data = sys.modules.get("torch.utils.data")
    splits_itself = data is not None and data.get_worker_info() is not None
    if not splits_itself and workers.rank >= dataset.num_shards:
        return ()
    prepare = dataset._prepare_ex_iterable_for_iteration

    def prepare_whole() -> Any:
        # The state is that of one worker's share, and does not fit every kind of whole dataset.
        state = dataset._starting_state_dict
        dataset._starting_state_dict = None
        whole = prepare()
        dataset._starting_state_dict = state
        return whole

    def prepare_share() -> Any:
        share = prepare_whole().shard_data_sources(*reversed(workers), contiguous=False)
        if _version() >= (4, 4):
            from datasets.iterable_dataset import shift_ex_examples_rngs

            share = shift_ex_examples_rngs(share, workers.rank)
        share._init_state_dict()
        if dataset._starting_state_dict:
            share.load_state_dict(dataset._starting_state_dict["examples_iterable"])
        dataset._state_dict["examples_iterable"] = share._state_dict
        return share

    dataset._prepare_ex_iterable_for_iteration = prepare_whole if splits_itself else prepare_share
    return dataset
