"""The sizes that the caller asked for, and whether the ranks can share them."""

from dataclasses import dataclass

from evenfeed.errors import ConfigError
from evenfeed.plan.batching import LastBatch
from evenfeed.plan.buckets import VariableBatching
from evenfeed.plan.split import Split


@dataclass(frozen=True)
class Sizes:
    batch_size: int | None
    global_batch_size: int | None
    batching: VariableBatching | None
    micro_batches: int
    last_batch: LastBatch
    uneven: bool

    def global_size(self, split: Split, *, evenly_for: str | None = None) -> int:
        """Of fixed batches. `evenly_for` names a source that cannot have an uneven step."""
        size = self.global_batch_size
        if size is None:
            rows, held = self.batch_size or 1, len(split.held)
            if evenly_for or not self.uneven:
                require_divisible("batch_size", rows, Split(0, 1, 1, shards=held), evenly_for)
            return rows * split.pieces // held
        if evenly_for or not self.uneven:
            require_divisible("global_batch_size", size, split, evenly_for)
        return size

    def require_fixed(self, source: str, reason: str) -> None:
        if self.batching is not None:
            raise ConfigError(
                f"A {source} {reason}, so its steps cannot vary in size. Give every rank the "
                "whole dataset, to read by id, or use a loader with a fixed global_batch_size."
            )


def require_divisible(name: str, size: int, split: Split, evenly_for: str | None = None) -> None:
    if size % split.pieces:
        below = size - size % split.pieces
        sizes = " or ".join(str(n) for n in (below, below + split.pieces) if n)
        otherwise = (
            f": a {evenly_for} cannot be uneven"
            if evenly_for
            else ", or pass uneven=True and weight the loss with step.weights"
        )
        raise ConfigError(
            f"{name}={size} does not divide among {split.describe()}, so every step would carry "
            f"filler. Use {sizes}{otherwise}."
        )
