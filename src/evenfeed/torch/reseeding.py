"""Warns a script that resumes by torch's global generator alone, as PyTorch's loader allows.

evenfeed's order follows from the epoch and one draw, so such a run would get its first epoch again.
"""

import numpy as np
import torch

from evenfeed.errors import warn
from evenfeed.position import Place

# After each epoch, the generator is moved on to a number that is as rare as one in this many.
_RARITY = 1 << 16

_latest_mark: torch.Tensor | None = None


def note_new_loader() -> None:
    """Its draw has moved the generator on, so only a restored state can lead back to a mark."""
    global _latest_mark
    _latest_mark = None


def watch(at: Place) -> None:
    """This runs when a pass begins and when it has ended."""
    if at.cursor.epoch and not at.cursor.index:
        _mark_end_of_epoch()
    elif not at.cursor.index and not at.is_restored:
        _warn_if_resumed()


def _mark_end_of_epoch() -> None:
    """Draw from the generator, as PyTorch's loader does. A second call draws nothing."""
    global _latest_mark
    # NumPy searches, since waking PyTorch's threads for that takes milliseconds.
    while not len(found := np.flatnonzero(_next_numbers(_RARITY).numpy() == 0)):
        _draw(_RARITY, torch.default_generator)
    _draw(int(found[0]), torch.default_generator)
    _latest_mark = torch.get_rng_state()


def _warn_if_resumed() -> None:
    state = torch.get_rng_state()
    is_reseeded = state.equal(torch.Generator().manual_seed(torch.initial_seed()).get_state())
    is_own_mark = _latest_mark is not None and state.equal(_latest_mark)
    is_restored = bool(_next_numbers(1) == 0) and not is_own_mark
    if is_reseeded or is_restored:
        warn(
            "torch's generator was seeded or restored after this loader had drawn its seed, which "
            "does not change the order: this pass is epoch 0. To resume, load loader.state_dict() "
            "or call loader.set_epoch(epoch). Pass seed= to silence this."
        )


def _next_numbers(count: int) -> torch.Tensor:
    return _draw(count, torch.Generator().set_state(torch.get_rng_state()))


def _draw(count: int, generator: torch.Generator) -> torch.Tensor:
    return torch.randint(_RARITY, (count,), generator=generator, device="cpu")
