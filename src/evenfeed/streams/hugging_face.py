"""What a stream needs to know of a Hugging Face `IterableDataset`, private members included."""

import copy
import dataclasses
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from evenfeed.distributed.ranks import ALONE, Ranks
from evenfeed.fetch.fingerprints import add_to_checksum, fingerprint
from evenfeed.plan.seeds import derive_key
from evenfeed.streams.traces import Reading
from evenfeed.util import private

_MOST_SAMPLES_OF_A_CALL = 1 << 40


def is_hugging_face(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def split_by_node(dataset: Any) -> Ranks | None:
    """The share that `split_dataset_by_node` has given the dataset, if it has."""
    split = dataset._distributed if is_hugging_face(dataset) else None
    return None if split is None else Ranks(split.rank, split.world_size)


def has_shuffle_buffer(dataset: Any) -> bool:
    return bool(_stages(dataset, "BufferShuffled"))


def seeds_of(dataset: Any, kind: str) -> str:
    """Identifies the generators of such stages, which with no seed differ on each rank."""
    states = [stage.generator.bit_generator.state for stage in _stages(dataset, kind)]
    return f"{derive_key(ascii(states)):016x}"


def shuffled_order(dataset: Any) -> int | None:
    """Identifies the order that its own `.shuffle()` gives now, if it has one."""
    if not has_shuffle_buffer(dataset):
        return None
    return derive_key(seeds_of(dataset, "BufferShuffled"), int(dataset.epoch))


def shards(dataset: Any) -> list[Any]:
    """Its files, or whatever else the lists hold that it splits among readers."""
    sources = _stages(dataset, "", "Arrow")
    lists = [each for stage in sources for each in stage.kwargs.values() if isinstance(each, list)]
    return [name for each in lists for name in _names_in(each)]


def _names_in(value: Any) -> Iterator[Any]:
    if isinstance(value, str | int | os.PathLike):
        yield value
    elif isinstance(value, sys.modules["datasets"].Dataset):
        yield len(value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _names_in(item)
    elif isinstance(getattr(value, "args", None), tuple):
        # An object that lists files lazily was given their paths first.
        yield from _names_in(value.args[:1])


def skips_other_ranks(dataset: Any, ranks: Ranks) -> bool:
    """Whether, split among these, it reads all samples and skips those of the others."""
    if not is_hugging_face(dataset) or ranks.world_size == 1:
        return False
    strategy = getattr(dataset._distributed, "strategy", "auto")
    are_uneven = dataset._ex_iterable.num_shards % ranks.world_size > 0
    return strategy == "examples" or (strategy == "auto" and are_uneven)


def watch_generators(share: Any) -> Callable[[], Reading | None]:
    """Has a dataset from `share_of` tell what its Python generators have yielded, skipped or not.

    Files need no watching, since they give the same samples to every reader.
    """
    latest: list[Reading] = []
    calls = itertools.count()

    def watched(generate: Any, /, **options: Any) -> Iterator[Any]:
        call = next(calls)
        checksum = 0
        for count, (key, sample) in enumerate(generate(**options)):
            checksum = add_to_checksum(checksum, fingerprint(sample))
            latest[:] = [Reading(call * _MOST_SAMPLES_OF_A_CALL + count, checksum)]
            yield key, sample

    for stage in _stages(share, ""):
        stage.generate_examples_fn = partial(watched, stage.generate_examples_fn)
    return lambda: latest[0] if latest else None


def without_split(dataset: Any) -> Any:
    """A new dataset, which `share_of` splits among other ranks in the way that this one was."""
    whole = share_of(dataset, ALONE)
    whole._distributed = dataclasses.replace(whole._distributed, rank=0, world_size=1)
    return whole


def can_split(dataset: Any) -> bool:
    """A dataset would apply `take` and `skip` to each share, and so select other samples."""
    return is_hugging_face(dataset) and not _stages(dataset, "Take", "Skip")


def state_fault(dataset: Any) -> tuple[str, str] | None:
    """Why the dataset's state can lie past samples that it has not given, and the remedy."""
    if not is_hugging_face(dataset):
        return None
    if has_shuffle_buffer(dataset):
        return (
            "The dataset's state forgets the buffer of its own .shuffle()",
            "Use the loader's shuffle=True in its place",
        )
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

    share = split_dataset_by_node(dataset, ranks.rank, ranks.world_size)
    share._ex_iterable = _copy_of_stage(share._ex_iterable)
    return share


def _copy_of_stage(value: Any) -> Any:
    """Each stage keeps its place in itself. Their data and functions are not copied."""
    stage_class = sys.modules["datasets.iterable_dataset"]._BaseExamplesIterable
    if isinstance(value, list) and value and isinstance(value[0], stage_class):
        return list(map(_copy_of_stage, value))
    if not isinstance(value, stage_class):
        return value
    stage = copy.copy(value)
    vars(stage).update({name: _copy_of_stage(member) for name, member in vars(stage).items()})
    return stage


def is_read_as_given(dataset: Any) -> bool:
    """Whether PyTorch would read it as a `Stream` of one rank does."""
    is_plain = can_split(dataset) and not has_shuffle_buffer(dataset)
    return is_plain and dataset._distributed is None and not dataset.epoch


def copy_of(dataset: Any) -> Any:
    """A new dataset that gives the same samples, with an epoch and a state of its own."""
    # copy.copy would share the dict of attributes, which __setstate__ takes as it is.
    twin = object.__new__(type(dataset))
    vars(twin).update(vars(dataset))
    twin._ex_iterable = _copy_of_stage(dataset._ex_iterable)
    twin._epoch = dataset.epoch
    return twin


def return_to_epoch(dataset: Any, state: Any) -> None:
    """For a dataset of the loader's own. It would ignore a state of another epoch than its own."""
    if state is not None and is_hugging_face(dataset):
        dataset._epoch = state[0]["epoch"]


def share_of_worker(dataset: Any, workers: Ranks, *, as_worker: bool = False) -> Any:
    """A dataset of the loader's own, limited to the files of that PyTorch worker.

    It does this by itself in PyTorch's worker processes, but not in threads or without PyTorch.
    Even a lone worker gives its generators other seeds, which `as_worker` repeats.
    """
    if workers.world_size == 1 and not as_worker:
        return dataset
    data = sys.modules.get("torch.utils.data")
    splits_itself = data is not None and data.get_worker_info() is not None
    if not splits_itself and workers.rank >= dataset.num_shards:
        return ()
    private.require(dataset, "_starting_state_dict", "datasets", "resume a worker's share")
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
