"""Picks the engine that the worker settings call for."""

import math
from dataclasses import replace
from functools import partial

from evenfeed.engine.auto import Auto, Tuner
from evenfeed.engine.base import Engine, Workers
from evenfeed.engine.inline import Inline
from evenfeed.fetch.fetcher import Fetcher
from evenfeed.fetch.tracker import Costs

_TRIAL_SECONDS, _SPAWNED_TRIAL_SECONDS = 0.25, 5.0


def choose_engine(
    fetcher: Fetcher, workers: Workers, costs: Costs, tuner: Tuner | None = None
) -> Engine:
    costs.workers = workers.count
    if workers.count == 0:
        return Inline(fetcher, workers.on_memory, costs)

    # These bring in multiprocessing, which `import evenfeed` should not pay for.
    from evenfeed.engine.prefetcher import Prefetcher
    from evenfeed.engine.processes import ProcessPool
    from evenfeed.engine.starting import choose_start
    from evenfeed.engine.threads import ThreadEngine

    if tuner is not None:
        quick = workers.type == "thread" or choose_start(workers.context).method == "fork"
        return Auto(
            tuner,
            lambda count: choose_engine(fetcher, replace(workers, count=count), costs),
            _TRIAL_SECONDS if quick else _SPAWNED_TRIAL_SECONDS,
            math.inf if workers.persistent else fetcher.plan.batches,
        )
    if workers.type == "thread":
        return ThreadEngine(fetcher, workers, costs)
    open_pool = partial(ProcessPool, fetcher, workers, costs)
    return Prefetcher(fetcher.plan, workers, costs, open_pool, crosses_epochs=workers.persistent)
