"""Feeds training data to many GPUs: split once, every sample once, resume anywhere."""

from typing import TYPE_CHECKING, Any

from evenfeed.batchings.buckets import Buckets
from evenfeed.batchings.padding import Pad
from evenfeed.batchings.schedule import Schedule
from evenfeed.batchings.token_budget import TokenBudget
from evenfeed.errors import (
    ConfigError,
    EvenfeedError,
    EvenfeedWarning,
    SampleError,
    StateError,
    WorkerError,
)
from evenfeed.fetch.context import Context
from evenfeed.loader import Loader
from evenfeed.sources.partitioned import Partitioned
from evenfeed.sources.presplit import Presplit
from evenfeed.sources.ranges import Ranges
from evenfeed.sources.shared_list import SharedList
from evenfeed.sources.stream import Stream
from evenfeed.sources.weighted import Weighted
from evenfeed.stats import Stats
from evenfeed.step import Step

if TYPE_CHECKING:
    from evenfeed.auditing.audit import audit

__version__ = "0.1.0"

__all__ = [
    "Buckets",
    "ConfigError",
    "Context",
    "EvenfeedError",
    "EvenfeedWarning",
    "Loader",
    "Pad",
    "Partitioned",
    "Presplit",
    "Ranges",
    "SampleError",
    "Schedule",
    "SharedList",
    "StateError",
    "Stats",
    "Step",
    "Stream",
    "TokenBudget",
    "Weighted",
    "WorkerError",
    "audit",
]


def __getattr__(name: str) -> Any:
    # The audit is imported on first use, to keep `import evenfeed` quick.
    if name == "audit":
        from evenfeed.auditing.audit import audit

        return audit
    raise AttributeError(f"module 'evenfeed' has no attribute {name!r}")
