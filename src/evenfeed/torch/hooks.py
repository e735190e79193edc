"""The members through which Accelerate, Lightning and Ray Train deal with a `DataLoader`."""

import inspect
from collections.abc import Iterator
from typing import Any, Self

from torch.utils.data import DistributedSampler

from evenfeed import callers
from evenfeed.errors import ConfigError, StateError
from evenfeed.handle import Handle
from evenfeed.iterator import Request
from evenfeed.loader import Loader
from evenfeed.preparable import follow_lightning
from evenfeed.state import SavedState
from evenfeed.step import Step
from evenfeed.torch import frameworks
from evenfeed.torch.arguments import is_iterable


class FrameworkHooks(Loader):
    """Accelerate would rebuild a loader as one of its own, and Lightning as one of its class."""

    _has_own_split: bool
    _is_split: bool
    # This is the position, while Ray Train's wrapper holds a batch that the script has not had.
    _ahead_at: tuple[int, int] | None = None
    dataset: Any

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        loader = super().__new__(cls)
        vars(loader)["_arguments"] = (arguments, options)
        return loader

    def _attach(self, call: callers.PrepareCall) -> None:
        super()._attach(call)
        # Accelerate's function `skip_first_batches` takes the batches from these views.
        self._show_views()

    def _show_views(self) -> None:
        raise NotImplementedError

    def _is_drop_in(self) -> bool:
        config = Handle(self).config
        # Some kinds of data ask for the split themselves, as a Presplit does.
        splits_itself = config.may_split and not config.may_read_all
        return not self._has_own_split and not splits_itself

    def __getattr__(self, name: str) -> Any:
        if self._attached is not None and name in self._attached.as_shard.ATTRIBUTES:
            return getattr(self._attached.as_shard, name)
        # This raises the usual error, or that of a property which has failed.
        return object.__getattribute__(self, name)

    def _iterate(self, request: Request) -> Iterator[Any]:
        frameworks.follow_lightnings_device(Handle(self))
        iterator = super()._iterate(request)
        self._ahead_at = None
        if callers.is_called_by_ray_trains_wrapper():
            return self._read_ahead(iterator)
        return iterator

    def __len__(self) -> int:
        follow_lightning(Handle(self))
        return super().__len__() if self._attached is None else len(self._attached)

    @property
    def sampler(self) -> Any:
        """Ray Train builds a plain loader unless it finds a DistributedSampler here."""
        sampler = vars(self).get("sampler")
        if callers.is_accelerate_splitting() and (self._is_split or self._attached is not None):
            raise ConfigError(
                "Accelerate's function prepare_data_loader would split this loader a second time. "
                "Use evenfeed.accelerate.prepare(accelerator, loader)."
            )
        if not callers.is_adding_ray_trains_sampler():
            return sampler
        # Ray Train takes either of these to split itself.
        if not (isinstance(sampler, DistributedSampler) or is_iterable(self.dataset)):
            Handle(self).split_among(None)
        return DistributedSampler.__new__(DistributedSampler)

    @sampler.setter
    def sampler(self, value: Any) -> None:
        vars(self)["sampler"] = value

    def _read_ahead(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._ahead_at = (self.epoch, self.index)
            yield batch
        self._ahead_at = None

    # Lightning's Trainer saves and loads the state of any loader that has one, unasked.

    def state_dict(self, after: Step | None = None) -> dict[str, Any]:
        is_for_lightning = callers.is_called_by_lightnings_trainer()
        if is_for_lightning and not Handle(self).current.feed.has_shared_state:
            # It would save rank 0's state for all ranks, or one that it has read ahead of.
            return {}
        if after is None and self._ahead_at and self._ahead_at == (self.epoch, self.index):
            raise StateError(
                "Ray Train's prepare_data_loader has read a batch ahead, which a state from within "
                "this epoch would lose. Pass it move_to_device=False, and give the loader device=."
            )
        return super().state_dict(after)

    def load_state_dict(
        self, state: SavedState, resize: bool = False, *, compare: bool = True
    ) -> None:
        """An empty state changes nothing, as in torchdata."""
        if state != {}:
            is_resized = callers.is_called_by_lightning() and not self._has_own_split
            super().load_state_dict(state, resize or is_resized, compare=compare)
            if self._attached is not None:
                self._attached.next_pass.note_loaded(starts_epoch_again=False)


def _arguments_by_name(loader: Any) -> dict[str, Any]:
    """Those that the loader was built with. Lightning replaces some by name, so all have one."""
    arguments, options = loader._arguments  # noqa: SLF001
    own = _positional_names(type(loader))
    if len(own) < len(arguments):
        # A subclass passes *args on to the next constructor that names any.
        names = [name for kind in type(loader).__mro__ for name in _positional_names(kind)]
        own = list(dict.fromkeys(names))
    return {**dict(zip(own, arguments, strict=False)), **options}


def _positional_names(kind: Any) -> list[str]:
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def _attribute_changes(loader: Any) -> list[Any]:
    """Lightning repeats these on its copy."""
    changed = loader._assigned_attributes()  # noqa: SLF001
    return [((name, value), setattr) for name, value in changed.items()]


# Lightning records these only for loaders that are built inside its hooks. Without them, it would
# take the arguments from attributes, and lose those that evenfeed adds.
for _name, _getter in {
    "__pl_saved_args": lambda loader: (),
    "__pl_saved_arg_names": lambda loader: (),
    "__pl_saved_kwargs": _arguments_by_name,
    "__pl_attrs_record": _attribute_changes,
    "__dataset": lambda loader: loader.dataset,
}.items():
    setattr(FrameworkHooks, _name, property(_getter, lambda loader, value: None))
