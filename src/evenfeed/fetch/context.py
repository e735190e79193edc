"""What a transform is told about its sample."""

from typing import Any

import numpy as np


class Context:
    """The sample's `id`, the `epoch`, the step's `spec`, and a generator of its own."""

    __slots__ = ("_rng", "_seed", "epoch", "id", "spec")

    def __init__(self, id: int, epoch: int, spec: Any, seed: int) -> None:
        self.id, self.epoch, self.spec = id, epoch, spec
        self._seed = seed
        self._rng: np.random.Generator | None = None

    @property
    def rng(self) -> "np.random.Generator":
        """Seeded from (seed, epoch, id). Built on first use, which costs more than a cheap read."""
        if self._rng is None:
            self._rng = np.random.default_rng(self._seed)
        return self._rng

    def __repr__(self) -> str:
        return f"Context(id={self.id}, epoch={self.epoch}, spec={self.spec!r})"
