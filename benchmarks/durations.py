"""Batches of speech by duration: what four ranks read, and padding and planning beside Lhotse."""

import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import print_header, print_row
from evenfeed import Loader, Mix, Parquet, TokenBudget
from evenfeed.handle import Handle

RANKS = 4
SECONDS_OF_A_RANK = 600
BUCKETS = 30
GROUP_ROWS = 500
CLIPS = 1_000_000
FEW_CLIPS = 20_000
CLIPS_BESIDE_LHOTSE = 100_000
# These are each language's share of the clips, and their median seconds.
LANGUAGES = {"en": (0.6, 8.0), "de": (0.3, 6.0), "sw": (0.1, 4.0)}


def draw_seconds(count: int, median: float, seed: int) -> np.ndarray:
    """They are log-normal, and clips of more than 30 seconds are left out."""
    seconds = np.random.default_rng(seed).lognormal(np.log(median), 0.6, 2 * count)
    return seconds[seconds <= 30][:count]


def write_corpus(folder: Path, clips: int) -> dict[str, Any]:
    """Return the same clips as one source, and as a mixture that has each of them once."""
    sources = {}
    for seed, (name, (share, median)) in enumerate(LANGUAGES.items()):
        table = pa.table({"seconds": draw_seconds(int(clips * share), median, seed)})
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=GROUP_ROWS)
        sources[name] = Parquet(folder / f"{name}.parquet", cache_dir=folder / "cache")
    weights = [share for share, _ in LANGUAGES.values()]
    return {
        "Parquet": Parquet(folder / "*.parquet", cache_dir=folder / "cache"),
        "A Mix of 3 languages": Mix(sources, weights, clips),
    }


def plan_batches(data: Any, rank: int) -> list[np.ndarray]:
    """Return the ids of one rank's batches, with their filler."""
    budget = TokenBudget("seconds", RANKS * SECONDS_OF_A_RANK, num_buckets=BUCKETS)
    loader = Loader(data, batching=budget, shuffle=True, rank=rank, world_size=RANKS)
    plan = Handle(loader).plan()
    return [plan.ids_and_draws(0, index)[0] for index in range(len(loader))]


def plan_with_lhotse(cuts: Any) -> list[np.ndarray]:
    """One sampler's batches are those of all ranks, each of which would plan them all."""
    from lhotse.dataset import DynamicBucketingSampler

    with warnings.catch_warnings(action="ignore"):  # It advises against cuts that are in memory.
        sampler = DynamicBucketingSampler(
            cuts, max_duration=SECONDS_OF_A_RANK, num_buckets=BUCKETS, shuffle=True
        )
    return [np.array([int(cut.id) for cut in batch]) for batch in sampler]


def padding(batches: list[np.ndarray], seconds: np.ndarray) -> float:
    """Each batch is padded to its longest clip, and filler counts as padding."""
    return 1 - seconds.sum() / sum(len(ids) * seconds[ids].max() for ids in batches)


def reads() -> None:
    print_header("Source", "Clips", f"Read by {RANKS} ranks, in times the data")
    for clips in (FEW_CLIPS, CLIPS_BESIDE_LHOTSE, CLIPS):
        with tempfile.TemporaryDirectory() as folder:
            for name, data in write_corpus(Path(folder), clips).items():
                sizes = data.column("seconds").reshape(-1, GROUP_ROWS).sum(axis=1)
                ids = [np.concatenate(plan_batches(data, rank)) for rank in range(RANKS)]
                read = sum(sizes[np.unique(own // GROUP_ROWS)].sum() for own in ids)
                print_row(name, f"{clips:,}", f"{read / sizes.sum():.2f}")


def beside_lhotse() -> None:
    from lhotse import CutSet, MonoCut

    print_header("Batches from", "Batches", "Padding", "CPU seconds to plan", "Times as fast")
    with tempfile.TemporaryDirectory() as folder:
        corpus = write_corpus(Path(folder), CLIPS_BESIDE_LHOTSE)
        seconds = corpus["Parquet"].column("seconds")
        # Lhotse gets its cuts in memory and shuffled, so its estimate of the buckets is good.
        ids = np.random.default_rng(0).permutation(len(seconds)).tolist()
        cuts = CutSet.from_cuts(MonoCut(str(id), 0, float(seconds[id]), 0) for id in ids)
        plan_with_lhotse(cuts.subset(first=1000))  # Its imports are not timed.
        start = time.process_time()
        batches = plan_with_lhotse(cuts)
        theirs = time.process_time() - start
        wasted = f"{padding(batches, seconds):.2%}"
        print_row("DynamicBucketingSampler", f"{len(batches):,}", wasted, f"{theirs:.2f}", "")

        for name, data in corpus.items():
            seconds = data.column("seconds")
            start = time.process_time()
            batches = [ids for rank in range(RANKS) for ids in plan_batches(data, rank)]
            ours = (time.process_time() - start) / RANKS
            cells = f"{len(batches):,}", f"{padding(batches, seconds):.2%}", f"{ours:.2f}"
            print_row(f"evenfeed: {name}", *cells, f"**{theirs / ours:.1f}x**")
