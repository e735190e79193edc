"""Sleeps give lower bounds on times, which hold on any machine."""

import time
from dataclasses import replace

import numpy as np
import pytest

from evenfeed import Loader, Stats
from evenfeed.engine.resources import cores_of_rank
from tests.engine.engines import every_engine
from tests.support import Calls


@every_engine
def test_time_goes_to_its_stage_and_the_slowest_sample_is_named(engine):
    loader = Loader(
        Calls(12, lambda id: time.sleep(1 if id == 7 else 0.002) or id),
        2,
        transform=lambda id, _: time.sleep(0.005) or id,
        collate_fn=lambda ids: time.sleep(0.02) or np.array(ids),
        persistent_workers=False,
        **engine,
    )
    for _ in loader:
        time.sleep(0.01)
    stats = loader.stats()
    assert (stats.batches, stats.workers) == (6, engine.get("num_workers", 0))
    assert stats.read > 1 > 0.06 < stats.transform
    assert stats.collate > 0.12
    assert stats.seconds - stats.waited > 0.05
    assert (stats.transfer > 0) == (engine == {"num_workers": 2})
    assert next(iter(stats.slowest)) == 7
    assert not stats.persistent_workers
    assert "Slowest samples: 7 (1," in str(stats)


def test_time_between_passes_is_not_counted():
    loader = Loader(range(4), 2)
    assert loader.stats().persistent_workers
    assert "nothing has been measured" in str(loader.stats())
    start = time.perf_counter()
    list(loader), time.sleep(0.2), list(loader)
    assert 0 < loader.stats().seconds < time.perf_counter() - start - 0.2


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"waited": 1}, "keeps up"),
        ({"workers": 0}, f"more workers: there are 0, and this rank has {cores_of_rank()}"),
        ({"startup": 200}, "persistent_workers"),
        ({"startup": 200, "waited": 1, "persistent_workers": True}, "keeps up"),
        ({"collate": 70}, "uint8"),
        ({"batches": 10**6}, "larger ones"),
        ({"slowest": {17: 20, 3: 20}}, "read stage"),
        ({"slowest": {17: 40, 3: 1}}, "look at sample 17"),
        ({}, "read stage"),
        ({"transform": 70}, "batch_transform"),
        ({"transfer": 70, "workers": 0}, "uint8"),
    ],
)
def test_the_advice_follows_the_figures(change, advice):
    stats = Stats(100, 100, 50, 1, 60, 5, 1, 1, {3: 0.1}, {}, 999, 0)
    assert advice in replace(stats, **change).advice
