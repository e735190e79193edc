"""How any loader notices Accelerate and Lightning, which have no hook for other libraries."""

import copy
import math
import sys
from typing import Any

from evenfeed import callers
from evenfeed.distributed.group import TorchGroup
from evenfeed.distributed.ranks import Ranks, process_ranks
from evenfeed.errors import ConfigError, StateError
from evenfeed.handle import Handle

# No run gets this far, and Lightning can still add up the lengths of all ranks.
_BATCHES_OF_A_SCAN = 10**12


class Preparable:
    """The base of all loaders. One that Accelerate asks about is prepared there, in place."""

    # After `accelerator.prepare`, this `Prepared` makes the loader's passes.
    _attached: Any = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`prepare` first asks whether each object is a model, and `isinstance` then reads this."""
        if call := callers.accelerators_prepare(self):
            self._attach(call)
        elif callers.is_checked_by_fabric():
            follow_lightning(Handle(self))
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


def follow_lightning(handle: Handle) -> None:
    """Take up the data-parallel ranks and the accumulation of a calling Trainer or Fabric."""
    if not callers.is_called_by_lightning():
        return
    runner = callers.running_in_lightning("Trainer", "Fabric")
    if runner is None:
        return
    config = handle.config
    if hasattr(runner, "accumulate_grad_batches"):
        config.refuse_ramped_accumulation("Lightning's Trainer")
        _check_epochs(handle, runner)
    elif getattr(runner.strategy, "config", None):
        config.refuse_ramped_accumulation("DeepSpeed")
    given = getattr(runner.strategy, "distributed_sampler_kwargs", None) or {}
    everyone = process_ranks()
    ranks = Ranks(given.get("rank", everyone.rank), given.get("num_replicas", everyone.world_size))
    if ranks != everyone and config.may_split and config.ranks is None:
        backend = copy.copy(config.backend)
        backend.group = TorchGroup(compares_all_processes=True)
        handle.configure(backend=backend, peers_share_batches=True)
        handle.split_among(ranks)

    # The Trainer's training steps end in a collective. Fabric does not say what a loader is for.
    if getattr(runner, "training", False) and not config.evens_ranks:
        handle.configure(evens_ranks=True)

    divisor = _loss_divisor(runner, config.micro_batches)
    if divisor not in (None, config.loss_divisor):
        handle.configure(loss_divisor=divisor)


def _calling_trainer() -> Any:
    return callers.running_in_lightning("Trainer") if callers.is_called_by_lightning() else None


def length_for_lightning(handle: Handle) -> int | None:
    """Return a length for a scan, if it is Lightning's Trainer that asks.

    Without one it would read a batch ahead, which would make `loader.step` and its states wrong.
    """
    trainer = _calling_trainer() if handle.position.supply.feed.is_endless else None
    if trainer is None:
        return None
    name = f"limit_{trainer.state.stage.dataloader_prefix}_batches"
    limit = getattr(trainer, name)
    is_open_ended = trainer.training and (trainer.max_steps >= 0 or trainer.max_epochs == -1)
    if not (isinstance(limit, int) or (limit == 1 and is_open_ended)):
        others = ", or else max_steps" if trainer.training else ", or bound the Scan with a Mix"
        raise ConfigError(f"A Scan never ends. Give the Trainer an integer for {name}{others}.")
    interval = trainer.val_check_interval
    if not isinstance(limit, int) and isinstance(interval, float) and interval < 1:
        raise ConfigError(
            f"A Scan never ends, so val_check_interval={interval} would never come. Pass a number "
            "of batches."
        )
    return _BATCHES_OF_A_SCAN


def refuse_scans_that_begin_again(handle: Handle) -> None:
    """For the start of a pass. Lightning tells a new loader only the number of the epoch."""
    trainer = _calling_trainer()
    if trainer is None or not (trainer.training and trainer.global_step):
        return
    feed, _, is_restored = handle.current.place
    has_begun = is_restored or feed.ledger.anchors or handle.position.steps[-1] is not None
    if feed.has_scans and not has_begun:
        raise StateError(
            f"The Trainer is at step {trainer.global_step}, but its loader is new and has no "
            "state, so it does not know how far its Scan was read. Keep one loader, without "
            "reload_dataloaders_every_n_epochs, and give the Trainer LoaderCheckpoint from the "
            'start. A checkpoint made without it has the state under ["loops"]["fit_loop"]'
            '["state_dict"]["combined_loader"], for loader.load_state_dict.'
        )


def _check_epochs(handle: Handle, trainer: Any) -> None:
    if trainer.state.fn != "fit" or not handle.position.supply.feed.epochs_differ:
        return
    kind = getattr(sys.modules.get("evenfeed.lightning"), "LoaderCheckpoint", ())
    is_told = any(isinstance(callback, kind) for callback in trainer.callbacks)
    # Under buckets even one epoch needs it, since a resume with new weights changes its length.
    if not is_told and not (handle.config.ramp and trainer.max_epochs == 1):
        raise ConfigError(
            "Under a ramp, or buckets over a mixture, each epoch has another length, but "
            "Lightning's Trainer takes the first epoch's for that of all. Give it the callback "
            "evenfeed.lightning.LoaderCheckpoint(), which tells it each epoch's."
        )


def _loss_divisor(runner: Any, micro_batches: int) -> int | None:
    """What a loss is divided by too often. The weights of micro-batches have divided it already."""
    is_fabric = not hasattr(runner, "accumulate_grad_batches")
    if is_fabric:
        # Fabric leaves accumulation to the script, or to DeepSpeed's configuration.
        deepspeed = getattr(runner.strategy, "config", None) or {}
        return math.gcd(deepspeed.get("gradient_accumulation_steps", 1), micro_batches)
    if runner.evaluating or runner.sanity_checking:
        return None
    accumulated: int = runner.accumulate_grad_batches
    divisor = math.gcd(accumulated, micro_batches)
    if runner.strategy.handles_gradient_accumulation:
        # The Trainer divides by its count of batches, and then DeepSpeed does so again.
        divisor *= accumulated
    return divisor
