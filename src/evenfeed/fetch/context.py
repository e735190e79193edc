"""What transforms and collate functions are told beyond their samples."""

from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from evenfeed.fetch.backend import Backend
from evenfeed.step import Step
from evenfeed.util.arrays import Allocate, Ids


class Context:
    """What a `transform` is told about its sample.

    Attributes:
        id: The sample's id.
        epoch: The loader's epoch.
        spec: What the batching chose for the step, or None.
        source: In a `Mix`, the name of the sample's source. Otherwise it is None.

    Examples:
        >>> import evenfeed
        >>> def label(sample, context):
        ...     return f"{sample} is sample {context.id}"
        >>> list(evenfeed.Loader(["a", "b"], batch_size=2, transform=label))
        [['a is sample 0', 'b is sample 1']]
    """

    __slots__ = ("_rng", "_seed", "epoch", "id", "source", "spec")

    def __init__(self, id: int, epoch: int, spec: Any, seed: int, source: Any = None) -> None:
        self.id = id
        self.epoch = epoch
        self.spec = spec
        self.source = source
        self._seed = seed
        self._rng: np.random.Generator | None = None

    @property
    def rng(self) -> "np.random.Generator":
        """A NumPy generator that depends on the seed, the epoch and the id alone."""
        # Building one costs more than a cheap read, so it waits for the first use.
        if self._rng is None:
            self._rng = np.random.default_rng(self._seed)
        return self._rng

    def __repr__(self) -> str:
        return f"Context(id={self.id}, epoch={self.epoch}, spec={self.spec!r})"


class BatchContext(NamedTuple):
    """For evenfeed's own collate functions and batch transforms.

    It is not an argument, because trainers wrap a `collate_fn` and pass on the samples alone.
    """

    step: Step | None = None  # A stream does not know the step yet when it collates.
    backend: Backend = Backend()
    allocate: Allocate = np.empty
    ids: Ids | None = None


batch_context = ContextVar("batch_context", default=BatchContext())  # noqa: B039
