"""What each rank does with streams, shares and torch.distributed.checkpoint."""

import random
import warnings

import datasets
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, DataLoaderConfiguration
from datasets.distributed import split_dataset_by_node

from evenfeed import JsonLines, Presplit, Stream
from evenfeed.accelerate import prepare
from evenfeed.torch import DataLoader
from tests import streams
from tests.distributed.launch import error_of, shared_folder
from tests.frameworks.accelerate_scenarios import fresh
from tests.support import Counter, flat, lists, take, updates, with_masks
from tests.torch.test_stream import make, number


@streams.uneven()
def streams_end_together():
    rank = dist.get_rank()
    unequal = streams.Stateful([23, 4][rank], start=23 * rank)
    results = {}
    for name, (stream, options) in {
        "plain": (Stream(streams.Plain(27)), {"distributed": True}),
        "workers": (Stream(streams.ShufflesItself(27)), {"distributed": True, "num_workers": 2}),
        "shards": (Stream(streams.hugging_face(27, 4)), {"distributed": True, "num_workers": 2}),
        "one shard": (Stream(streams.hugging_face(27, 1)), {"distributed": True, "shuffle": True}),
        "unequal": (Stream(unequal, presplit=True), {"micro_batches": 2}),
    }.items():
        results[name] = [
            {
                "real": batch[step.mask].tolist(),
                "rows": len(batch),
                "weight": step.weights.sum().item(),
            }
            for batch, step in make(stream, 2, **options).steps()
        ]
    results["drop"] = updates([make(Stream(unequal, presplit=True), 2, drop_last=True)])
    return results


def stream_split_by_node_is_read_once():
    reads = Counter()
    share = split_dataset_by_node(streams.hugging_face(64, 4, reads), dist.get_rank(), 2)
    return updates([prepare(Accelerator(cpu=True), make(Stream(share)))]), reads.value


@streams.uneven()
def streams_resume_after_a_rank_has_run_out():
    def build():
        rank = dist.get_rank()
        share = streams.Stateful([23, 4][rank], start=23 * rank)
        return make(Stream(share, presplit=True, shuffle_buffer=4), 2, shuffle=True, num_workers=2)

    loader, resumed = build(), build()
    run = [(batch[step.mask].tolist(), loader.state_dict()) for batch, step in loader.steps()]
    states = [None, None]
    dist.all_gather_object(states, run[6][1])
    refusal = error_of(lambda: resumed.load_state_dict(states[1 - dist.get_rank()]))
    resumed.load_state_dict(run[6][1])
    return updates([resumed]), [rows for rows, _ in run[7:]], refusal


def ranks_see_different_streams():
    with warnings.catch_warnings(action="ignore"):
        unseeded = make(Stream(streams.hugging_face(40, 4).shuffle()), distributed=True)
    undeclared = make(Stream(streams.Plain(9, start=9 * dist.get_rank())), distributed=True)
    dist.barrier()
    return error_of(lambda: list(unseeded)), error_of(lambda: list(undeclared))


def shuffled_late():
    yield from ({"x": x} for x in range(20))
    yield from ({"x": x} for x in random.Random(dist.get_rank()).sample(range(20, 40), 20))


def finds_ranks_that_would_lose_samples():
    def interleaved(seed, shards):
        parts = [streams.hugging_face(8, shards), streams.hugging_face(8, shards)]
        return datasets.interleave_datasets(parts, [0.5, 0.5], seed)

    def error_in(dataset, **options):
        loader = make(Stream(dataset, **options), 2, distributed=True)
        with streams.uneven():
            return error_of(lambda: with_masks(loader))

    rank = dist.get_rank()
    late = datasets.IterableDataset.from_generator(shuffled_late)
    by_hand = datasets.Dataset.from_dict({"x": range(9)}).to_iterable_dataset(2).shard(2, rank)
    return {
        "unseeded": error_in(interleaved(None, 1)),
        "seeded": error_in(interleaved(0, 1)),
        "unseeded over shards of its own": error_in(interleaved(None, 2)),
        "late": error_in(list(shuffled_late())),
        "late and skipped by the dataset": error_in(late),
        "longer": error_in(streams.Plain(8 + rank)),
        "sharded by hand": error_in(by_hand),
        "not compared": error_in(late, compare=False),
    }


class OwnGenerator:
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return iter(self.generator.sample(range(9), 9))


def reads_right_programs_once():
    def epochs(dataset):
        loader = make(Stream(dataset), 2, distributed=True)
        with streams.uneven():
            return [flat(updates([loader])) for _ in range(2)]

    def drawing():
        yield from ({"x": x, "draw": random.random()} for x in range(30))

    def shuffled(batch):
        return {"x": random.sample(batch["x"], len(batch["x"]))}

    three_shards = streams.hugging_face(30, 3)
    return {
        "generator draws": epochs(datasets.IterableDataset.from_generator(drawing)),
        "map shuffles": epochs(three_shards.map(shuffled, batched=True, batch_size=5)),
        "own generator": epochs(OwnGenerator()),
    }


def takes_over_from_one_rank():
    """Each rank first plays the one process that saves, of whose workers one has no shard."""

    def build(**options):
        stream = Stream(streams.hugging_face(60, 1))
        return make(stream, None, global_batch_size=6, drop_last=True, **options)

    old = build(distributed=False, num_workers=2, worker_type="thread")
    seen = flat(lists(take(old, 3)))
    new = build()
    new.load_state_dict(old.state_dict())
    return seen, flat(updates([new]))


def prepared_stream(accelerator):
    def numbers(rows):
        return [row["x"] for row in rows]

    return accelerator.prepare(DataLoader(streams.hugging_face(40, 4), 4, collate_fn=numbers))


def stateful_accelerator():
    return fresh(dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))


def saves_a_prepared_stream():
    accelerator = stateful_accelerator()
    loader = prepared_stream(accelerator)
    seen = flat(take(loader, 2))
    accelerator.save_state(shared_folder() / "prepared stream")
    return seen


def warns_of_uneven_shares():
    def warning_of(sizes, **options):
        share = Stream(streams.Plain(sizes[dist.get_rank()]), presplit=True)
        with warnings.catch_warnings(record=True, action="always") as caught:
            with_masks(make(share, 2, **options))
        return [str(each.message) for each in caught]

    return warning_of([24, 8]), warning_of([24, 8], drop_last=True), warning_of([8, 7])


def resumable_stream(**options):
    rows = split_dataset_by_node(streams.hugging_face(60, 4), *ranks())
    return DataLoader(
        Stream(rows, shuffle_buffer=8), global_batch_size=6, shuffle=True, seed=0, **options
    )


def ranks():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def saves_a_stream_for_other_ranks():
    accelerator = Accelerator(cpu=True)
    loader = prepare(accelerator, resumable_stream(transform=number))
    seen = flat(lists(take(loader, 3)))
    accelerator.save_state(shared_folder() / "stream")
    # Programs that were written for one key a rank go on working.
    by_rank = {f"loader{dist.get_rank()}": loader}
    dcp.save(by_rank, checkpoint_id=shared_folder() / "stream by rank")
    expected = loader.peek().tolist()
    resumed = {f"loader{dist.get_rank()}": resumable_stream(transform=number)}
    dcp.load(resumed, checkpoint_id=shared_folder() / "stream by rank")
    return seen, next(iter(*resumed.values())).tolist() == expected


def shares_tell_each_other_their_sizes():
    loader = DataLoader(Presplit(range([9, 4][dist.get_rank()])), 2)
    if dist.get_rank() == 0:
        loader.peek()
    dist.barrier()
    return len(loader)


def shares_notice_other_contents_on_any_rank():
    def build(first):
        path = shared_folder() / f"share{dist.get_rank()}.jsonl"
        path.write_text("".join(f"{first + number}\n" for number in range(8)))
        return DataLoader(Presplit(JsonLines(path, cache_dir=shared_folder() / "cache")), 2)

    loader = build(10)
    take(loader, 1)
    state = loader.state_dict()
    build(10).load_state_dict(state)
    changed = build([10, 20][dist.get_rank()])
    return state, error_of(lambda: changed.load_state_dict(state))


def saves_a_distributed_checkpoint():
    loader = DataLoader(range(50), global_batch_size=4, shuffle=True, seed=3)
    take(loader, 5)
    dcp.save(
        {"loader": prepare(Accelerator(cpu=True), loader)}, checkpoint_id=shared_folder() / "dcp"
    )
