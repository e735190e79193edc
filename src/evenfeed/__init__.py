"""Feeds training data to many GPUs: split once, every sample once, resume anywhere."""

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
from evenfeed.plan.step import Step

__version__ = "0.1.0"

__all__ = [
    "ConfigError",
    "Context",
    "EvenfeedError",
    "EvenfeedWarning",
    "Loader",
    "SampleError",
    "StateError",
    "Step",
    "WorkerError",
]
