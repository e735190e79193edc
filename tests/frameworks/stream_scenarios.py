"""What each rank does with streams, shares and torch.distributed.checkpoint."""

import warnings

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from datasets.distributed import split_dataset_by_node

from evenfeed import Presplit, Stream
from evenfeed.accelerate import prepare
from evenfeed.torch import DataLoader
from tests import streams
from tests.distributed.launch import error_of, shared_folder
from tests.support import Counter, take, updates
from tests.torch.test_stream import make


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


def shares_tell_each_other_their_sizes():
    loader = DataLoader(Presplit(range([9, 4][dist.get_rank()])), 2)
    if dist.get_rank() == 0:
        loader.peek()
    dist.barrier()
    return len(loader)


def saves_a_distributed_checkpoint():
    loader = DataLoader(range(50), global_batch_size=4, shuffle=True, seed=3)
    take(loader, 5)
    dcp.save(
        {"loader": prepare(Accelerator(cpu=True), loader)}, checkpoint_id=shared_folder() / "dcp"
    )
