"""A loader that keeps an accelerator informed of where it is."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from accelerate import Accelerator

from evenfeed.accelerate import private
from evenfeed.accelerate.gathering import gather_for_metrics
from evenfeed.errors import warn
from evenfeed.loader import Loader
from evenfeed.plan.step import Step


class Prepared:
    """Has all of the loader's members. It reads nothing ahead, so the position stays true."""

    def __init__(self, accelerator: Accelerator, loader: Loader) -> None:
        self.loader, self._accelerator = loader, accelerator
        self._progress = private.Progress()
        self.samples_in_pass = 0  # real ones, of all ranks
        self._warned = self._was_synced = False
        private.replace_gather_for_metrics(accelerator, gather_for_metrics)

    def __iter__(self) -> Iterator[Any]:
        return _Tracked(self, self.loader.steps(), with_steps=False)

    def steps(self, epochs: int | None = 1) -> Iterator[tuple[Any, Step]]:
        return _Tracked(self, self.loader.steps(epochs), with_steps=True)

    def forever(self) -> Iterator[Any]:
        return _Tracked(self, self.loader.steps(None), with_steps=False)

    # Spelled out, since checkpoint libraries look for these on the class.

    def state_dict(self, after: Step | None = None) -> dict[str, Any]:
        return self.loader.state_dict(after)

    def load_state_dict(self, state: Mapping[str, Any], resize: bool = False) -> None:
        self.loader.load_state_dict(state, resize)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.loader.close()

    def __repr__(self) -> str:
        return f"<prepared {repr(self.loader)[1:]}"

    def __getattr__(self, name: str) -> Any:
        if name == "batch_sampler":  # from which skip_first_batches would rebuild another loader
            raise AttributeError(
                "An evenfeed loader needs no skip_first_batches: accelerator.load_state has put it "
                "at its position already. To move it by hand, use loader.seek(update)."
            )
        if name == "loader":  # asked for while unpickling
            raise AttributeError(name)
        return getattr(self.loader, name)

    def attend_to(self, step: Step) -> None:
        """Have `accumulate` and `gather_for_metrics` apply to this step's batch."""
        self._progress.step, self._progress.end_of_dataloader = step, step.is_last
        private.activate(self._accelerator, self._progress)

    def _hand_out(self, step: Step, *, restored: bool) -> None:
        self.attend_to(step)
        self._was_synced = self._accelerator.sync_gradients
        if step.ends_update:
            self.samples_in_pass += step.global_size
        # The counter is saved per rank, so after a resume new ranks would disagree with old ones.
        window = self._accelerator.gradient_accumulation_steps
        follows_epochs = self._accelerator.gradient_state.sync_with_dataloader
        if step._plan.split.micro_batches > 1 or (restored and follows_epochs and step.index > 0):
            private.set_batches_accumulated(self._accelerator, step.index % window)

    def _check_window(self) -> None:
        """Called when the caller is done with a batch."""
        sizes = self.loader._feed.settings.intent.sizes
        began_window = self._was_synced and not self._accelerator.sync_gradients
        if (
            began_window
            and sizes.batch_size is None
            and sizes.micro_batches == 1
            and not self._warned
        ):
            self._warned = True
            steps = self._accelerator.gradient_accumulation_steps
            warn(
                f"The accelerator accumulates {steps} of this loader's steps, so an update has "
                f"more samples than its global batch. Give the loader micro_batches={steps}."
            )

    def _finish(self) -> None:
        self._progress.step = None
        private.deactivate(self._accelerator, self._progress)


class _Tracked:
    def __init__(self, prepared: Prepared, steps: Any, *, with_steps: bool) -> None:
        self._prepared, self._steps, self._with_steps = prepared, steps, with_steps
        self._step: Step | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        prepared = self._prepared
        if self._step is None:
            prepared.samples_in_pass = 0
        else:
            prepared._check_window()
        restored = prepared.loader._position.restored
        try:
            batch, self._step = next(self._steps)
        except BaseException:
            self._finish()
            raise
        prepared._hand_out(self._step, restored=restored)
        return (batch, self._step) if self._with_steps else batch

    def __len__(self) -> int:
        return len(self._steps)

    def __bool__(self) -> bool:
        return True

    def _finish(self) -> None:
        if self._step is not None and self._step is self._prepared.loader.step:
            self._prepared._finish()

    __del__ = _finish
