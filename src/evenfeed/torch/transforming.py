"""Makes the caller's `device_transform` give the same result whenever it runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from evenfeed.fetch.reader import call_on_batch
from evenfeed.fetch.seeding import Seeding
from evenfeed.fetch.threads import is_background
from evenfeed.plan.seeds import Label, derive_key
from evenfeed.step import Step, record_of

DeviceTransform = Callable[[Any, Step], Any]


def chain(first: DeviceTransform, second: DeviceTransform | None) -> DeviceTransform:
    return first if second is None else partial(_run_both, first, second)


def _run_both(first: DeviceTransform, second: DeviceTransform, batch: Any, step: Step) -> Any:
    return second(first(batch, step), step)


class SeededTransform:
    """Seeds the generators for each batch, and then gives the model its own draws back."""

    def __init__(self, function: DeviceTransform) -> None:
        self._function = function
        self._seeding = Seeding(0, borrowed=True)
        self._seeding.find_owned({"device_transform": function})

    def __reduce__(self) -> tuple[Any, ...]:
        return SeededTransform, (self._function,)

    def __call__(self, batch: Any, step: Step) -> Any:
        record = record_of(step)
        place = (record.epoch, record.update, record.batch_index, record.split.rank)
        seed = derive_key(record.seed, Label.DEVICE_TRANSFORM, *place)
        call = partial(self._function, batch, step)
        work = partial(call_on_batch, "device_transform", call, lambda: record.ids_and_draws()[0])
        # In a background thread, seeding would race with the model's own draws.
        if torch.cuda.is_initialized() and not is_background():  # type: ignore[no-untyped-call]
            work = partial(_run_with_device_seed, work, seed)
        return self._seeding.run_seeded(work, seed, owned=True)


def _run_with_device_seed(work: Callable[[], Any], seed: int) -> Any:
    """This seeds every device, because the batch need not be on the current one."""
    states = [(generator, generator.get_state()) for generator in torch.cuda.default_generators]
    try:
        for generator, _ in states:
            generator.manual_seed(seed)
        return work()
    finally:
        for generator, state in states:
            generator.set_state(state)
