"""Runs a producer's jobs in the caller, in threads, processes or Ray actors, always in order.

The engine never looks inside a job or a batch. `base.py` has its contracts.
"""

from functools import partial

from evenfeed.engine.base import Engine, Producer, WorkerOptions
from evenfeed.engine.prefetch import Inline, Prefetcher
from evenfeed.engine.progress import Costs
from evenfeed.engine.threads import ThreadPool


def open_engine(producer: Producer, options: WorkerOptions, costs: Costs) -> Engine:
    """The engine that the options call for. Its workers start with its first job."""
    costs.workers = len(options.ids) * options.pools
    if not options.ids:
        return Inline(producer, options, costs)
    if options.type == "thread":
        return Prefetcher(producer, options, costs, lambda _: ThreadPool(producer, options))
    if options.type == "ray":
        from evenfeed.engine.ray.pool import RayPool

        return Prefetcher(producer, options, costs, lambda _: RayPool(producer, options, costs))

    # This brings in multiprocessing, which `import evenfeed` should not pay for.
    from evenfeed.engine.processes.pool import ProcessPool

    return Prefetcher(producer, options, costs, partial(ProcessPool, producer, options, costs))
