"""Puts a trainer's loader back where a checkpoint left it."""

from typing import Any

from evenfeed.checkpoint import find_state
from evenfeed.errors import StateError
from evenfeed.handle import Handle
from evenfeed.loader import Loader
from evenfeed.plan.batching import FIXED
from evenfeed.sources.mix import Mix

STATE_NAME = "evenfeed_state"


def resume(loader: Loader, folder: str, args: Any) -> None:
    state = find_state(loader, folder, STATE_NAME)
    if state is None:
        raise StateError(
            f"{folder} holds no evenfeed position, as when the stock Trainer has saved it, and "
            "evenfeed orders samples differently. Either set ignore_data_skip=True to keep the "
            "weights and start the interrupted epoch again, or finish this run with the stock "
            "Trainer, which keeps its order."
        )
    handle = Handle(loader)
    if handle.config.batching is None and isinstance(state, dict):
        _require_same_size(handle, state, args)
    if isinstance(loader.dataset, Mix) and isinstance(state, dict):
        _require_same_epochs(loader.dataset, state)
    loader.load_state_dict(state)


def _require_same_epochs(mix: Mix, state: dict[str, Any]) -> None:
    if state.get("length", mix.num_samples) != mix.num_samples:
        raise StateError(
            f"The checkpoint has epochs of {state['length']} samples, by which the Trainer counts. "
            "Give the Mix that num_samples, and to train for longer raise max_steps or "
            "num_train_epochs: its sources carry on from one epoch to the next."
        )


def _require_same_size(handle: Handle, state: dict[str, Any], args: Any) -> None:
    split = handle.split
    [size] = handle.config.step_sizes(split)
    saved = state.get("global_batch_size") if state.get("batching", FIXED) == FIXED else None
    if isinstance(saved, int) and saved > 0 and saved != size:
        raise StateError(
            f"The checkpoint was trained with {saved} samples an update, and these settings give "
            f"{size}, which would upset the step count and the learning rate. "
            + _settings_that_fit(saved, split.world_size, args.per_device_train_batch_size)
        )


def _settings_that_fit(size: int, world_size: int, most_rows: int) -> str:
    if size % world_size:
        divisors = [n for n in range(1, size + 1) if size % n == 0]
        nearest = sorted(sorted(divisors, key=lambda n: abs(n - world_size))[:3])
        return f"{world_size} ranks cannot share that; resume on {' or '.join(map(str, nearest))}."
    share = size // world_size
    rows = max(n for n in range(1, most_rows + 1) if share % n == 0)
    return (
        f"On {world_size} rank(s), set per_device_train_batch_size={rows} and "
        f"gradient_accumulation_steps={share // rows}."
    )
