"""A loader that keeps an accelerator informed of where it is."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from accelerate import Accelerator

from evenfeed.accelerate import private
from evenfeed.accelerate.gathering import gather_for_metrics
from evenfeed.accelerate.shard import AsShard
from evenfeed.accelerate.skipping import NextPass
from evenfeed.errors import warn
from evenfeed.handle import Handle
from evenfeed.iterator import Request
from evenfeed.state import SavedState
from evenfeed.step import Step, record_of
from evenfeed.util import checks


class Prepared:
    """Has all of the loader's members. It reads nothing ahead, so the position stays true.

    evenfeed's `prepare` returns one. After `accelerator.prepare`, the loader holds one instead.
    """

    def __init__(self, accelerator: Accelerator, loader: Any) -> None:
        self.loader = loader
        self.accelerator = accelerator
        # This counts the real samples of all ranks.
        self.samples_in_pass = 0
        # Whether the loader means what Accelerate's own would.
        self.is_drop_in = False
        # Whether `accelerator.prepare` may keep its position in checkpoints.
        self.is_saved_unasked = True
        # With even_batches=False, a rank that has run out of samples takes no more batches.
        self.leaves_out_filler = False
        self.after_batch: Callable[[], None] | None = None
        self._handle = Handle(loader)
        self.progress = private.Progress(self._handle)
        self.next_pass = NextPass(loader)
        self.as_shard = AsShard(accelerator, loader, self.progress)
        self._was_synced = False
        self._warned = False
        private.replace_gather_for_metrics(accelerator, gather_for_metrics)

    def __iter__(self) -> Iterator[Any]:
        return self.iterate(Request())

    def steps(self, epochs: int | None = 1) -> Iterator[tuple[Any, Step]]:
        count = None if epochs is None else checks.integer("epochs", epochs, 0)
        return self.iterate(Request(count, with_steps=True))

    def forever(self) -> Iterator[Any]:
        return self.iterate(Request(None))

    def iterate(self, request: Request) -> Iterator[Any]:
        self.next_pass.begin()
        return _Iterator(self, self._handle.steps(request), with_steps=request.with_steps)

    def lend_epoch(self, skipped: int) -> None:
        self.next_pass.lend_epoch(skipped)

    # Checkpoint libraries look for these on the class, where `__getattr__` does not help.

    def state_dict(self, after: Step | None = None) -> dict[str, Any]:
        state: dict[str, Any] = self.loader.state_dict(after)
        return state

    def load_state_dict(self, state: SavedState, resize: bool = False, **options: bool) -> None:
        self.loader.load_state_dict(state, resize, **options)

    def __len__(self) -> int:
        lacks_last = self.leaves_out_filler and self._handle.current.feed.ends_with_filler_alone()
        return self._handle.count_batches() - lacks_last

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.loader.close()

    def __repr__(self) -> str:
        return f"<prepared {repr(self.loader)[1:]}"

    def __getattr__(self, name: str) -> Any:
        if name == "batch_sampler":
            # skip_first_batches would build another loader from it.
            raise AttributeError(
                "An evenfeed loader needs no skip_first_batches: accelerator.load_state has put it "
                "at its position already. To move it by hand, use loader.seek(update)."
            )
        if name == "loader":
            # Unpickling asks for attributes before there is a loader.
            raise AttributeError(name)
        return getattr(self.loader, name)

    def attend_to(self, step: Step) -> None:
        """Have `accumulate` and `gather_for_metrics` apply to this step's batch."""
        self.progress.step = step
        self.progress.end_of_dataloader = step.is_last
        private.activate(self.accelerator, self.progress)

    def take(self, steps: Iterator[tuple[Any, Step]], last: Step | None) -> tuple[Any, Step]:
        """The next batch of a pass whose latest step was `last`."""
        batch, step = self._next(steps, last)
        while self.leaves_out_filler and record_of(step).real == 0:
            self._handle.note_filler_handled()
            batch, step = self._next(steps, step)
        return batch, step

    def _next(self, steps: Iterator[tuple[Any, Step]], last: Step | None) -> tuple[Any, Step]:
        accelerator = self.accelerator
        if last is None:
            self.samples_in_pass = 0
        else:
            self._check_window()
            if self.after_batch is not None:
                self.after_batch()
        try:
            batch, step = next(steps)
        except BaseException:
            self.leave(last)
            raise
        self.attend_to(step)
        self._was_synced = accelerator.sync_gradients
        if step.ends_update:
            self.samples_in_pass += step.global_size

        # The counter is saved per rank, so after a resume new ranks would disagree with old ones.
        resumes = last is None and step.index > 0
        is_aligned = accelerator.gradient_state.sync_with_dataloader
        if (resumes and is_aligned) or self._handle.config.micro_batches > 1:
            window = accelerator.gradient_accumulation_steps
            private.set_batches_accumulated(accelerator, step.index % window)
        return batch, step

    def _check_window(self) -> None:
        """This runs when the caller is done with a batch."""
        config = self._handle.config
        began_window = self._was_synced and not self.accelerator.sync_gradients
        batch_is_update = config.batch_size is None and config.micro_batches == 1
        if began_window and batch_is_update and not self._warned:
            self._warned = True
            steps = self.accelerator.gradient_accumulation_steps
            warn(
                f"The accelerator accumulates {steps} of this loader's steps, so an update has "
                f"more samples than its global batch. Give the loader micro_batches={steps}."
            )

    def leave(self, last: Step | None) -> None:
        """An iterator has ended after `last`. A newer one may be in charge by now."""
        if last is not None and last is self.progress.step:
            self.progress.step = None
            private.deactivate(self.accelerator, self.progress)


class _Iterator:
    """The loader's iterator, with the calls that keep the accelerator informed."""

    def __init__(self, prepared: Prepared, steps: Any, *, with_steps: bool) -> None:
        self._prepared = prepared
        self._steps = steps
        self._with_steps = with_steps
        self._step: Step | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        batch, self._step = self._prepared.take(self._steps, self._step)
        return (batch, self._step) if self._with_steps else batch

    def __len__(self) -> int:
        return len(self._steps)

    def __bool__(self) -> bool:
        return True

    def __del__(self) -> None:
        self._prepared.leave(self._step)
