"""Prints what the peers do at an epoch's end and on a resume: `python -m benchmarks.comparison`."""

import os
import tempfile
from typing import Any
from unittest import mock

import datasets
import grain
import webdataset
from absl import flags
from datasets.distributed import split_dataset_by_node
from spdl.source import DistributedRandomSampler
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler


def with_grain(samples: int, rank: int, ranks: int) -> Any:
    shards = grain.sharding.ShardOptions(rank, ranks)
    return grain.experimental.ElasticIterator(grain.MapDataset.range(samples), 4, shards)


def stateful(rank: int, ranks: int, workers: int = 0) -> Any:
    sampler = StatefulDistributedSampler(range(24), ranks, rank, shuffle=False)
    return StatefulDataLoader(range(24), 2, sampler=sampler, num_workers=workers)


def hugging_face(samples: int, rank: int, ranks: int) -> Any:
    rows = datasets.Dataset.from_dict({"id": range(samples)}).to_iterable_dataset(num_shards=4)
    return split_dataset_by_node(rows, rank, ranks)


def hugging_face_after_a_resume() -> list[list[int]]:
    """Both old ranks take four samples. Each new rank gets the state of one of them."""
    states = []
    for rank in range(2):
        old = hugging_face(24, rank, 2)
        rows = iter(old)
        print(f"  datasets, old rank {rank} took:", [next(rows)["id"] for _ in range(4)])
        states.append(old.state_dict())
    left = []
    for rank in range(4):
        new = hugging_face(24, rank, 4)
        new.load_state_dict(states[rank % 2])
        left.append([row["id"] for row in new])
    return left


def webdataset_shares() -> list[list[int]]:
    """There are 10 samples in 4 shards, and 4 ranks."""
    with tempfile.TemporaryDirectory() as folder:
        with webdataset.ShardWriter(f"{folder}/%d.tar", maxcount=3, verbose=0) as writer:
            for id in range(10):
                writer.write({"__key__": str(id), "cls": id})
        shards = webdataset.WebDataset(
            f"{folder}/{{0..3}}.tar", shardshuffle=False, nodesplitter=webdataset.split_by_node
        )
        print("  webdataset has a state_dict:", hasattr(shards, "state_dict"))
        shares = []
        for rank in range(4):
            with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE="4"):
                shares.append([int(sample["cls"]) for sample in shards])
        return shares


def ids(batches: Any) -> list[int]:
    return [id for batch in batches for id in batch.tolist()]


def state_after_two(loader: Any) -> Any:
    batches = iter(loader)
    next(batches), next(batches)
    return loader.state_dict() if hasattr(loader, "state_dict") else batches.get_state()


def resumed(loader: Any, state: Any) -> list[int]:
    (loader.load_state_dict if hasattr(loader, "state_dict") else loader.set_state)(state)
    return ids(loader)


def main() -> None:
    flags.FLAGS.mark_as_parsed()
    print("10 samples on 4 ranks")
    print("  PyTorch:", [list(DistributedSampler(range(10), 4, r, False)) for r in range(4)])
    print("  Grain:", [ids(with_grain(10, r, 4)) for r in range(4)])
    for drops in (True, False):
        options = {"world_size": 4, "ddp_drop_last_distributed_round": drops}
        shares = [list(map(int, DistributedRandomSampler(10, rank=r, **options))) for r in range(4)]
        print(f"  SPDL, dropping={drops}:", shares)
    print("  datasets:", [[row["id"] for row in hugging_face(10, r, 4)] for r in range(4)])
    print("  webdataset:", webdataset_shares())

    print("What is left of 24 samples on 4 ranks, after ids 0 to 7 on 2")
    state = state_after_two(stateful(0, 2))
    print("  StatefulDataLoader:", [resumed(stateful(r, 4), state) for r in range(4)])
    state = state_after_two(with_grain(24, 0, 2))
    print("  Grain:", [resumed(with_grain(24, r, 4), state) for r in range(4)])
    print("  datasets:", hugging_face_after_a_resume())

    try:
        outcome: object = resumed(stateful(0, 1, workers=2), state_after_two(stateful(0, 1, 1)))
    except AssertionError as error:
        outcome = repr(error)
    print("StatefulDataLoader from 1 worker to 2:", outcome)


if __name__ == "__main__":
    main()
