"""What the caller is told about a batch."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from evenfeed.errors import ConfigError, warn
from evenfeed.plan.plan import BatchRecord
from evenfeed.util.arrays import Array


@dataclass
class MaskWatch:
    """Warns if a loader hands out filler while nobody asks its steps for a mask or weights."""

    seen: bool = False
    filler_is_out: bool = False

    def check(self) -> None:
        """Call this once the caller is done with a batch."""
        if self.filler_is_out and not self.seen:
            self.seen = True
            warn(
                "A batch held filler (repeated samples that keep the ranks in step), but nothing "
                "has read step.mask or step.weights, so losses and metrics count those samples "
                "again. Iterate over loader.steps() and weight the loss, or pass mask_key. A "
                "partial step of fixed batches can also be dropped."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """A batch's place in training, and which of its rows count.

    Its arrays are of the loader's kind: NumPy's, tensors on its device, or sharded JAX arrays.

    Examples:
        >>> import evenfeed
        >>> loader = evenfeed.Loader(range(3), batch_size=2, last_batch="pad")
        >>> [(step.index, step.mask.tolist()) for batch, step in loader.steps()]
        [(0, [True, True]), (1, [True, False])]
    """

    _record: BatchRecord
    _convert: Callable[[Array], Any]
    _loss_scale: int
    _watch: MaskWatch
    # These are the feed and the cursor after the batch. A worker's steps have none.
    _after: tuple[Any, Any] | None = None

    @property
    def epoch(self) -> int:
        """The batch's epoch, counted from 0."""
        return self._record.epoch

    @property
    def index(self) -> int:
        """The batch's index within its epoch."""
        return self._record.batch_index

    @property
    def update(self) -> int:
        """The step's number since the start of training. A skipped step keeps its number."""
        return self._record.update

    @property
    def ids(self) -> Any:
        """The sample id of each row, as int64. Filler repeats real ids.

        A row whose sample was replaced has the id of the replacement.
        """
        return self._convert(self._record.ids_and_draws()[0])

    @property
    def mask(self) -> Any:
        """True for real rows, False for filler."""
        return self._convert(self._read_mask())

    @property
    def global_size(self) -> int:
        """Real samples in the whole update, over all ranks and micro-batches."""
        return self._record.global_size

    @property
    def global_tokens(self) -> float | None:
        """The real tokens of the whole update: an integer, unless the lengths are floats.

        It is None except under a `TokenBudget`, or for `Packed`, `Tokens` or a `Mix` of those. It
        counts the samples that were planned, whatever `on_error` has done about them.
        """
        count = self._record.count_tokens
        return None if count is None else count()

    @property
    def global_labels(self) -> int | None:
        """The labels of the whole update that count in a loss, which are those that are not -100.

        It is known for `Packed` or a `Mix` of those, if no document can have a loss mask. It is
        None where only reading could tell. Like `global_size`, it leaves out filler, and includes
        a row that `on_error="skip"` loses.
        """
        count = self._record.count_labels
        return None if count is None else count()

    @property
    def weights(self) -> Any:
        """`mask / global_size`, so they sum to 1 over the update.

        NumPy's are float64. Tensors are float32, unless torch's default dtype is float64.
        """
        return self._convert(self._read_mask() / self.global_size)

    @property
    def loss_scale(self) -> int:
        """The factor that undoes the framework's own averaging of gradients.

        It is the world size, times whatever Accelerate, Lightning or the DeepSpeed under them
        divides an accumulated loss by. Under JAX it is 1.
        """
        return self._loss_scale

    @property
    def spec(self) -> Any:
        """What the batching chose for this step. Batches of a fixed size choose nothing."""
        return self._record.spec

    @property
    def ends_update(self) -> bool:
        """Whether this is the last micro-batch of its update."""
        return self._record.ends_update

    @property
    def is_last(self) -> bool:
        """Whether this is the last batch of its epoch."""
        return self._record.is_last

    def random(self, n: int, *, key: str | int) -> Any:
        """`[rows, n]` uniform numbers in [0, 1) that depend on (seed, epoch, id, key) alone."""
        if n < 0:
            raise ConfigError(f"step.random cannot draw n={n} numbers a row. Pass 0 or more.")
        plain_key = str(key) if isinstance(key, str) else operator.index(key)
        return self._convert(self._record.random(n, plain_key))

    def __repr__(self) -> str:
        return (
            f"Step(epoch={self.epoch}, index={self.index}, update={self.update}, "
            f"global_size={self.global_size})"
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy does not bring the dataset along."""
        return {**self.__dict__, "_after": None}

    def _read_mask(self) -> Array:
        self._watch.seen = True
        return self._record.mask()


def record_of(step: Step) -> BatchRecord:
    """For evenfeed's own code. Reading the record does not count as having masked the filler."""
    return step._record  # noqa: SLF001


def place_after(step: Step) -> tuple[Any, Any]:
    """Return the feed and the cursor that follow the step's batch."""
    place = step._after if isinstance(step, Step) else None  # noqa: SLF001
    if place is None:
        raise ConfigError(
            f"after must be a Step from loader.steps(), and not a copy of one. It is {step!r}."
        )
    return place
