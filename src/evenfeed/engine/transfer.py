"""The contract for taking batches to the caller's device."""

from collections.abc import Callable
from typing import Any


class Transfer:
    """Moves batches in two phases, so that one can travel while the last is in use."""

    def start(self, batch: Any) -> Any:
        return batch

    def start_transformed(self, batch: Any, transform: Callable[[Any], Any]) -> Any:
        """Start to move the batch and then to transform it, if `can_transform` allows that."""
        raise NotImplementedError

    def finish(self, started: Any) -> Any:
        return started

    def can_transform(self, batch: Any) -> bool:
        """Whether a transform of this batch can run beside the model's work."""
        return False

    def can_repeat(self, batch: Any) -> bool:
        """Whether the batch is sure to keep its values when it is started, with any transform."""
        return False

    def close(self) -> None:
        pass
