"""What evenfeed's own collate functions and batch transforms know beyond their arguments.

It is not an argument, since trainers wrap a `collate_fn` and pass on the samples alone.
"""

from contextvars import ContextVar
from typing import NamedTuple

from evenfeed.fetch.collate import Allocate
from evenfeed.fetch.framework import Framework
from evenfeed.plan.step import Step


class Collating(NamedTuple):
    step: Step | None  # None in a stream
    framework: Framework
    allocate: Allocate  # memory that reaches the caller without a copy


collating: ContextVar[Collating | None] = ContextVar("collating", default=None)
