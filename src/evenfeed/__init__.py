"""Feeds training data to many GPUs: split once, every sample once, resume anywhere."""

import importlib
from typing import TYPE_CHECKING, Any

from evenfeed.batchings.buckets import Buckets
from evenfeed.batchings.flattening import Flatten
from evenfeed.batchings.padding import Pad
from evenfeed.batchings.schedule import Schedule
from evenfeed.batchings.token_budget import TokenBudget
from evenfeed.errors import (
    ConfigError,
    EvenfeedError,
    EvenfeedWarning,
    FileError,
    SampleError,
    StateError,
    WorkerError,
)
from evenfeed.fetch.context import Context
from evenfeed.loader import Loader
from evenfeed.sources.mix import Mix
from evenfeed.sources.partitioned import Partitioned
from evenfeed.sources.presplit import Presplit
from evenfeed.sources.ranges import Ranges
from evenfeed.sources.shared_list import SharedList
from evenfeed.sources.stream import Stream
from evenfeed.sources.weighted import Weighted
from evenfeed.stats import Stats
from evenfeed.step import Step

if TYPE_CHECKING:
    from evenfeed.sources.chunked import Chunked
    from evenfeed.sources.files.base import Files
    from evenfeed.sources.files.format import Format
    from evenfeed.sources.files.json_lines import JsonLines
    from evenfeed.sources.files.mds import Mds
    from evenfeed.sources.files.megatron import Megatron
    from evenfeed.sources.files.parquet import Parquet
    from evenfeed.sources.files.tar import Tar
    from evenfeed.sources.files.tokens import Tokens
    from evenfeed.sources.packed import Packed
    from evenfeed.sources.scan.source import Scan
    from evenfeed.tools.auditing.audit import audit

__version__ = "0.3.0"

__all__ = [
    "Buckets",
    "Chunked",
    "ConfigError",
    "Context",
    "EvenfeedError",
    "EvenfeedWarning",
    "FileError",
    "Files",
    "Flatten",
    "Format",
    "JsonLines",
    "Loader",
    "Mds",
    "Megatron",
    "Mix",
    "Packed",
    "Pad",
    "Parquet",
    "Partitioned",
    "Presplit",
    "Ranges",
    "SampleError",
    "Scan",
    "Schedule",
    "SharedList",
    "StateError",
    "Stats",
    "Step",
    "Stream",
    "Tar",
    "TokenBudget",
    "Tokens",
    "Weighted",
    "WorkerError",
    "audit",
]

# These are imported on first use, to keep `import evenfeed` quick.
_MODULES = {
    "Chunked": "sources.chunked",
    "Files": "sources.files.base",
    "Format": "sources.files.format",
    "JsonLines": "sources.files.json_lines",
    "Mds": "sources.files.mds",
    "Megatron": "sources.files.megatron",
    "Packed": "sources.packed",
    "Parquet": "sources.files.parquet",
    "Scan": "sources.scan.source",
    "Tar": "sources.files.tar",
    "Tokens": "sources.files.tokens",
    "audit": "tools.auditing.audit",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'evenfeed' has no attribute {name!r}")
    return getattr(importlib.import_module(f"evenfeed.{_MODULES[name]}"), name)
