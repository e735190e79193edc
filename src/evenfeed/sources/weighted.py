"""A dataset whose samples are drawn with given odds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenfeed.errors import ConfigError
from evenfeed.fetch.backend import Backend
from evenfeed.fetch.reader import Reader
from evenfeed.plan.order import Order, WeightedOrder
from evenfeed.plan.plan import Layout
from evenfeed.sources.base import LayoutRequest, Source, Wrapper, as_source
from evenfeed.util import checks
from evenfeed.util.arrays import Array


class Weighted(Source, Wrapper):
    """What `WeightedRandomSampler` does, with the draws split among the ranks.

    Each epoch has new draws, whatever `shuffle` says. Ids are those of `dataset`.

    Args:
        dataset: A dataset, a `Ranges`, or with replacement a `Partitioned`.
        weights: One number of at least 0 for each sample. They need not sum to 1.
        num_samples: Draws in an epoch, over all ranks.
        replacement: Whether a sample can be drawn more than once in an epoch.

    Examples:
        >>> import evenfeed
        >>> draws = evenfeed.Weighted(["never", "always"], weights=[0, 1], num_samples=3)
        >>> list(evenfeed.Loader(draws, batch_size=3))
        [['always', 'always', 'always']]
    """

    wrapping_advice = "To select samples, put Ranges inside it, or give them a weight of 0."

    def __init__(
        self, dataset: Any, weights: Any, num_samples: int, *, replacement: bool = True
    ) -> None:
        self.dataset = dataset
        self.num_samples = checks.integer("num_samples", num_samples, 1)
        self.replacement = checks.flag("replacement", replacement)
        try:
            self._weights = np.asarray(weights).astype(np.float64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"weights must be numbers on the CPU, one a sample: {error}"
            ) from error
        if self.weights.ndim != 1:
            raise ConfigError(f"weights must be one number a sample, not {self.weights.shape}.")
        if not 0 <= self.weights.min(initial=0) <= self.weights.max(initial=0) < np.inf:
            bad = np.flatnonzero(~(np.isfinite(self.weights) & (self.weights >= 0)))
            raise ConfigError(
                f"weights[{bad[0]}] is {self.weights[bad[0]]}. It must be finite and at least 0."
            )
        self.weights.flags.writeable = False
        positive = np.count_nonzero(self.weights)
        needed = 1 if replacement else self.num_samples
        if positive < needed:
            raise ConfigError(
                f"Only {positive} weight(s) are above 0, and these draws need {needed}. Give more "
                "samples a weight, or draw fewer."
            )

    @property
    def weights(self) -> NDArray[np.float64]:
        """A read-only copy: they are part of what a saved state identifies."""
        return self._weights

    def __len__(self) -> int:
        return self.num_samples

    def __repr__(self) -> str:
        return f"<Weighted: {self.num_samples:,} draws from {len(self.weights):,} samples>"

    @property
    def splits_ranks(self) -> bool:  # type: ignore[override]
        return as_source(self.dataset).splits_ranks

    def data_length(self) -> int:
        return len(as_source(self.dataset))

    def column(self, name: str) -> Array:
        return as_source(self.dataset).column(name)

    def layout(self, request: LayoutRequest) -> Layout:
        length = self.data_length()
        draws = WeightedOrder(
            length, request.seed, True, self.weights, self.num_samples, self.replacement
        )
        layout = as_source(self.dataset).weighted_layout(draws, request)
        if len(self.weights) != length:
            raise ConfigError(
                f"There are {len(self.weights)} weights for {length} samples. Give one for each "
                "sample, not for each class: class_weights[labels]."
            )
        return layout

    def open(self, order: Order, backend: Backend) -> Reader:
        if isinstance(order, WeightedOrder) and order.replacement:
            # The first draw builds a table. Workers start after this, and so share it.
            order.ids(0, np.zeros(1, np.int64))
        return as_source(self.dataset).open(order, backend)
