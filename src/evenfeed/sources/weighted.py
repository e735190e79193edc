"""A dataset whose samples are drawn with given odds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenfeed import options
from evenfeed.errors import ConfigError


class Weighted:
    """What `WeightedRandomSampler` does, with the draws split among the ranks.

    Each epoch has new draws, whatever `shuffle` says. Ids are those of `dataset`.

    Args:
        dataset: Anything that `Loader` reads by index.
        weights: One number of at least 0 for each sample. They need not sum to 1.
        num_samples: Draws in an epoch, over all ranks.
        replacement: Whether a sample can be drawn more than once in an epoch.
    """

    _if_wrapped = "To select samples, wrap the dataset inside it, or give them a weight of 0."

    def __init__(
        self, dataset: Any, weights: Any, num_samples: int, *, replacement: bool = True
    ) -> None:
        self.dataset = dataset
        self.num_samples = options.integer("num_samples", num_samples, 1)
        self.replacement = options.flag("replacement", replacement)
        try:
            self._weights = np.asarray(weights, np.float64).copy()
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"weights must be numbers on the CPU, one a sample: {error}"
            ) from error
        if self.weights.ndim != 1:
            raise ConfigError(f"weights must be one number a sample, not {self.weights.shape}.")
        if (bad := np.flatnonzero(~(np.isfinite(self.weights) & (self.weights >= 0)))).size:
            raise ConfigError(
                f"weights[{bad[0]}] is {self.weights[bad[0]]}. It must be finite and at least 0."
            )
        self.weights.flags.writeable = False
        positive, needed = np.count_nonzero(self.weights), 1 if replacement else self.num_samples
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
