"""Picks the engine that the worker settings call for."""

from functools import partial

from evenfeed.engine.base import Engine, Workers
from evenfeed.engine.inline import Inline
from evenfeed.fetch.fetcher import Fetcher


def choose_engine(fetcher: Fetcher, workers: Workers) -> Engine:
    if workers.count == 0:
        return Inline(fetcher, workers.on_memory)

    # These bring in multiprocessing, which `import evenfeed` should not pay for.
    from evenfeed.engine.prefetcher import Prefetcher
    from evenfeed.engine.processes import ProcessPool
    from evenfeed.engine.threads import ThreadEngine

    if workers.type == "thread":
        return ThreadEngine(fetcher, workers)
    open_pool = partial(ProcessPool, fetcher, workers)
    return Prefetcher(fetcher.plan, workers, open_pool, crosses_epochs=workers.persistent)
