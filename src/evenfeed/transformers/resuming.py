"""Saves a trainer's position in a checkpoint, and puts its loader back there."""

from pathlib import Path
from typing import Any

from evenfeed.accelerate.checkpoint import find_state, first_of, read_json, save_state, write_json
from evenfeed.errors import StateError
from evenfeed.handle import Handle
from evenfeed.loader import Loader
from evenfeed.plan.batching import FIXED
from evenfeed.sources.mix import Mix
from evenfeed.step import Step
from evenfeed.transformers import loaders, stock
from evenfeed.transformers.stock_order import StockOrder

STATE_NAME = "evenfeed_state"
# A run that needs more than the loader's state to go on has this file too.
_SETTINGS_NAME = "evenfeed_trainer.json"
_OF_GENERATION = ("seed", "generation_batch_size", "num_generations", "num_iterations")


class Checkpoint:
    """The folder that a run goes on from."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        path = Path(folder, _SETTINGS_NAME)
        self._settings = read_json(path) if path.exists() else {}
        self.loss = self._settings.get("loss")
        self._states = sorted(Path(folder).glob(f"{STATE_NAME}.*json"))

    def stock_order(self, trainer: Any) -> StockOrder | None:
        """A run that has had the stock Trainer's batches keeps them for good."""
        if not self._states:
            return stock.order_of(trainer, self._folder)
        saved = self._settings.get("stock_order")
        return saved and StockOrder(**saved)

    def resume(self, trainer: Any, loader: Loader) -> None:
        if not self._states:
            stock.resume(trainer, loader, self._folder)
        elif "generation" in self._settings:
            self._resume_generation(trainer, loader)
        else:
            state = find_state(loader, self._folder, STATE_NAME)
            self._require_same_size(Handle(loader), first_of(state), trainer.args)
            if isinstance(loader.dataset, Mix):
                _require_same_epochs(loader.dataset, first_of(state))
            loader.load_state_dict(state)

    def _resume_generation(self, trainer: Any, loader: Loader) -> None:
        """Its sampler repeats prompts by the micro-batches, so only the updates are comparable."""
        saved = self._settings["generation"]
        now = _generation_settings(trainer)
        changes = [f"{n} was {saved[n]} and is now {now[n]}" for n in now if saved[n] != now[n]]
        if changes:
            raise StateError(
                f"The checkpoint was trained on other batches: {'; '.join(changes)}. Resume with "
                "the same, changing per_device_train_batch_size or gradient_accumulation_steps to "
                "make up for the number of ranks."
            )
        epoch, update = self._settings["position"]
        stock.replay_to(Handle(loader), epoch, update * trainer.args.gradient_accumulation_steps)

    def _require_same_size(self, handle: Handle, state: dict[str, Any], args: Any) -> None:
        split = handle.current.feed.split
        if "batches" in self._settings:
            saved = self._settings["batches"]
            if saved != split.batches:
                raise StateError(
                    f"The checkpoint was trained with {saved} batches an update, and these "
                    f"settings give {split.batches}, which would upset the step count and the "
                    "learning rate. Keep per_device_train_batch_size, and have the ranks times "
                    f"gradient_accumulation_steps be {saved}."
                )
        elif handle.config.batching is None and state.get("batching", FIXED) == FIXED:
            size = handle.config.step_sizes(split)[0]
            saved = state.get("global_batch_size")
            # The loader itself compares a ramp with the stages in the state.
            if isinstance(saved, int) and saved > 0 and saved != size and not handle.config.ramp:
                raise StateError(
                    f"The checkpoint was trained with {saved} samples an update, and these "
                    f"settings give {size}, which would upset the step count and the learning "
                    "rate. "
                    + _settings_that_fit(saved, split.world_size, args.per_device_train_batch_size)
                )


class Position:
    """Where a loader is after each update. It may be one update ahead of the model."""

    def __init__(self, loader: Loader, order: StockOrder | None) -> None:
        self._loader = loader
        self._order = order
        self._first_state = loader.state_dict()
        self._first_place = (loader.epoch, loader.index)
        # The key is the Trainer's global step that the step completes.
        self._last_steps: dict[int, Step] = {}

    def note_fetched(self, done: int, last: Step) -> None:
        kept = {done: self._last_steps[done]} if done in self._last_steps else {}
        self._last_steps = {**kept, done + 1: last}

    def save(self, trainer: Any, folder: str, loss: dict[str, Any] | None) -> None:
        args = trainer.args
        # A just-in-time save comes when the next update has been fetched but not applied.
        last = self._last_steps.get(trainer.state.global_step)
        state = self._first_state if last is None else self._loader.state_dict(after=last)
        if args.should_save or Handle(self._loader).current.feed.has_state_per_rank:
            save_state(self._loader, state, folder, STATE_NAME)

        settings: dict[str, Any] = {"stock_order": self._order._asdict()} if self._order else {}
        if loss is not None:
            settings["loss"] = loss
        if state["source"].startswith("batch sampler"):
            settings["batches"] = Handle(self._loader).current.feed.split.batches
        if loaders.generates(args):
            epoch, index = self._first_place
            if last is not None:
                epoch, index = (last.epoch + 1, 0) if last.is_last else (last.epoch, last.index + 1)
            settings["position"] = [epoch, index // args.gradient_accumulation_steps]
            settings["generation"] = _generation_settings(trainer)
        if settings and args.should_save:
            write_json(Path(folder, _SETTINGS_NAME), settings)


def _generation_settings(trainer: Any) -> dict[str, Any]:
    args = trainer.args
    dataset = trainer.train_dataset
    return {
        **{name: getattr(args, name) for name in _OF_GENERATION},
        "shuffle_dataset": getattr(args, "shuffle_dataset", None),
        "the number of prompts": len(dataset) if hasattr(dataset, "__len__") else None,
        "the completions of an update": trainer.get_total_train_batch_size(args),
    }


def _require_same_epochs(mix: Mix, state: dict[str, Any]) -> None:
    if state.get("length", mix.num_samples) != mix.num_samples:
        raise StateError(
            f"The checkpoint has epochs of {state['length']} samples, by which the Trainer counts. "
            "Give the Mix that num_samples, and to train for longer raise max_steps or "
            "num_train_epochs: its sources carry on from one epoch to the next."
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
