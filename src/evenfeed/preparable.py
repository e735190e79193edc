"""How any loader notices `accelerator.prepare`, which has no hook for other libraries' objects."""

from typing import Any

from evenfeed import callers


class Preparable:
    """The base of all loaders. One that Accelerate asks about is prepared there, in place."""

    # After `accelerator.prepare`, this `Prepared` makes the loader's passes.
    _attached: Any = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`prepare` first asks whether each object is a model, and `isinstance` then reads this."""
        if call := callers.accelerators_prepare(self):
            self._attach(call)
        # Accelerate's own functions treat only its own class as prepared.
        if self._attached is not None and callers.is_called_by_skip_first_batches():
            kind: type = self._attached.as_shard.class_to_rebuild()
            return kind
        return type(self)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate takes a loader as it is if this is True."""
        if call := callers.accelerators_prepare(self):
            self._attach(call)
        return self._attached is not None

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        pass

    def _attach(self, call: callers.PrepareCall) -> None:
        # Accelerate is optional, and is known to be there only now.
        from evenfeed.accelerate.preparing import prepare_in_place

        if self._attached is None or self._attached.accelerator is not call.accelerator:
            self._attached = prepare_in_place(self, *call, is_drop_in=self._is_drop_in())

    def _is_drop_in(self) -> bool:
        """Whether it was built as PyTorch's would be, and so must mean what Accelerate's own do."""
        return False
