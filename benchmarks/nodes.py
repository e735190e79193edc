"""What the nodes of a job read and tokenize, in a mixture of many scans."""

import itertools
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed

import evenfeed.torch
from benchmarks import corpora
from benchmarks.corpus import finish_reading_ahead
from benchmarks.harness import isolated, print_header, print_row
from benchmarks.scans import FILE_BYTES, LENGTH, STRATEGIES, Counting, Words, link, write_original
from benchmarks.usage import cpu_seconds
from evenfeed import Mix, Packed, Parquet, Scan

SOURCES = 40
NODES = 8
ROWS = 1024
STEPS = 200


def run_node(root: Path, strategy: Any, rank: int) -> tuple[list[Any], list[float]]:
    """Return its counts after each half of the run, and the costs of its start and its state."""
    torch.distributed.init_process_group(
        "gloo", f"file://{root}/group", rank=rank, world_size=NODES
    )
    store = Counting()
    begin = cpu_seconds()
    sources = {}
    for number in range(1, SOURCES + 1):
        files = Parquet(root / str(number), cache_dir=root / f"cache/{rank}", filesystem=store)
        sources[str(number)] = Packed(Scan(files), LENGTH, tokens=Words(), strategy=strategy)
    mix = Mix(sources, {name: 1 / int(name) for name in sources}, 10**9)
    loader = evenfeed.torch.DataLoader(mix, global_batch_size=ROWS, shuffle=True, seed=0)

    trained = 0
    counts = []
    for step, batch in enumerate(itertools.islice(loader, STEPS), 1):
        if step == 1:
            first = cpu_seconds() - begin, Words.count
        trained += int(batch["segment_ids"].count_nonzero())
        if step in (STEPS // 2, STEPS):
            finish_reading_ahead()
            counts.append((trained, Words.count, store.bytes_read))
        # A model's gradients would keep the ranks in step too.
        torch.distributed.barrier()
    saving = 0.0, 0
    if rank == 0:
        begin = time.perf_counter()
        state = loader.state_dict()
        saving = time.perf_counter() - begin, len(json.dumps(state))
    torch.distributed.barrier()
    return counts, [*first, *saving]


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ratios = "Tokenized", "Read", "Tokenized, second half", "Read, second half"
    costs = "First batch, CPU", "Tokens made for it", "`state_dict()`", "Its JSON"
    print_header("Strategy", *ratios, *costs)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        original = root / "original.parquet"
        isolated(write_original, original, 200)
        tokens_in_a_file = sum(
            len(text.encode()) // 4 for text in corpora.real_documents(FILE_BYTES)
        )
        for number in range(1, SOURCES + 1):
            link(original, root / str(number), 32)
        for strategy in STRATEGIES:
            with ProcessPoolExecutor(NODES, multiprocessing.get_context("fork")) as nodes:
                found = list(nodes.map(partial(run_node, root, strategy), range(NODES)))
            shutil.rmtree(root / "cache")
            (root / "group").unlink(missing_ok=True)
            half, whole = np.sum([counts for counts, _ in found], axis=0)
            cells = []
            for trained, tokenized, size in (whole, whole - half):
                read = size / original.stat().st_size * tokens_in_a_file
                cells += [f"{tokenized / trained:.2f}x", f"{read / trained:.2f}x"]
            seconds, tokens, saving, size = np.max([costs for _, costs in found], axis=0)
            cells += [f"{seconds:.1f} s", f"{tokens:,.0f}"]
            print_row(f"`{strategy}`", *cells, f"{saving * 1000:.0f} ms", f"{size / 1000:.0f} kB")
