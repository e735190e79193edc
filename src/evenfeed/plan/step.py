"""What the caller is told about a batch."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from evenfeed.errors import ConfigError
from evenfeed.plan.hashing import Ids, derive_key, hash_counters, to_uniform
from evenfeed.plan.split import Split

# The largest float32 below 1, so that a narrowed draw stays inside [0, 1).
_BELOW_ONE = 1 - 2.0**-24


class StepPlan(Protocol):
    """What a step asks of its plan. A stream answers for one update at a time."""

    @property
    def seed(self) -> int: ...
    @property
    def split(self) -> Split: ...
    @property
    def full_rows(self) -> int: ...
    def update(self, epoch: int, step: int) -> int: ...
    def size(self, epoch: int, step: int) -> int: ...
    def spec(self, epoch: int, step: int) -> Any: ...
    def tokens(self, epoch: int, step: int) -> int | None: ...
    def ids(self, epoch: int, index: int) -> Ids: ...
    def draws(self, epoch: int, index: int) -> Ids: ...
    def rows(self, epoch: int, index: int) -> tuple[int, int]: ...
    def is_last(self, epoch: int, index: int) -> bool: ...


@dataclass
class MaskWatch:
    """Whether anyone has asked a loader's steps for their mask or weights."""

    seen: bool = False


@dataclass(frozen=True)
class StepStyle:
    """What the steps of one loader share, beyond their plan."""

    convert: Callable[[NDArray[Any]], Any]  # into the caller's kind of array
    loss_scale: int
    watch: MaskWatch
    peers_share_batches: bool  # processes of one rank hold the same rows, not their own
    skips: bool  # samples that fail become filler


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Step:
    """A batch's place in training, and which of its rows count.

    Arrays are of the loader's kind (NumPy, or tensors on its device) and made on demand.
    """

    epoch: int
    index: int
    _plan: StepPlan
    _style: StepStyle

    @property
    def update(self) -> int:
        """Global steps since the start of training. A skipped step keeps its number."""
        return self._plan.update(self.epoch, self._step)

    @property
    def ids(self) -> Any:
        """The sample id of each row, as int64. Filler repeats real ids."""
        return self._style.convert(self._plan.ids(self.epoch, self.index))

    @property
    def mask(self) -> Any:
        """True for real rows, False for filler."""
        return self._style.convert(self._read_mask())

    @property
    def global_size(self) -> int:
        """Real samples in the whole update, over all ranks and micro-batches."""
        return self._plan.size(self.epoch, self._step)

    @property
    def global_tokens(self) -> int | None:
        """Under a `TokenBudget`, the sum of the lengths of the update's real samples."""
        return self._plan.tokens(self.epoch, self._step)

    @property
    def weights(self) -> Any:
        """`mask / global_size`: they sum to 1 over the update."""
        return self._style.convert(self._read_mask() / self.global_size)

    @property
    def loss_scale(self) -> int:
        """The factor that undoes the framework's own averaging of gradients."""
        return self._style.loss_scale

    @property
    def spec(self) -> Any:
        """What the batching chose for this step. Batches of a fixed size choose nothing."""
        return self._plan.spec(self.epoch, self._step)

    @property
    def ends_update(self) -> bool:
        """Whether this is the last micro-batch of its update."""
        return (self.index + 1) % self._plan.split.micro_batches == 0

    @property
    def is_last(self) -> bool:
        """Whether this is the last batch of its epoch."""
        return self._plan.is_last(self.epoch, self.index)

    def random(self, n: int, *, key: str | int) -> Any:
        """`[rows, n]` uniform numbers in [0, 1) that depend on (seed, epoch, id, key) alone."""
        if n < 0:
            raise ConfigError(f"step.random cannot draw n={n} numbers a row. Pass 0 or more.")
        return self._style.convert(self._random(n, key))

    def _random(self, n: int, key: str | int) -> NDArray[np.float64]:
        name = str(key) if isinstance(key, str) else operator.index(key)
        step_key = derive_key(self._plan.seed, self.epoch, "step.random", name)
        row_keys = hash_counters(step_key, self._plan.draws(self.epoch, self.index))
        words = hash_counters(row_keys[:, None], np.arange(n, dtype=np.int64))
        return np.minimum(to_uniform(words), _BELOW_ONE)

    def __repr__(self) -> str:
        return (
            f"Step(epoch={self.epoch}, index={self.index}, update={self.update}, "
            f"global_size={self.global_size})"
        )

    @property
    def _step(self) -> int:
        return self.index // self._plan.split.micro_batches

    @property
    def _rows(self) -> tuple[int, int]:
        """How many rows the batch has, and how many of them are real."""
        return self._plan.rows(self.epoch, self.index)

    def _read_mask(self) -> NDArray[np.bool_]:
        self._style.watch.seen = True
        rows, real = self._rows
        return np.arange(rows) < real
