"""The members through which Accelerate, Lightning and Ray Train deal with a `DataLoader`."""

import importlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any, Self

from torch.utils.data import DistributedSampler

from evenfeed.errors import StateError
from evenfeed.handle import Handle
from evenfeed.loader import Loader
from evenfeed.state import SavedState
from evenfeed.step import Step
from evenfeed.torch import frameworks
from evenfeed.torch.arguments import is_iterable


class FrameworkHooks(Loader):
    """Accelerate would rebuild a loader as one of its own, and Lightning as one of its class."""

    _has_own_split: bool
    # After `accelerator.prepare`, this keeps the accelerator informed of each pass.
    _attached: Any = None
    # This is the position, while Ray Train's wrapper holds a batch that the script has not had.
    _ahead_at: tuple[int, int] | None = None
    dataset: Any

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        loader = super().__new__(cls)
        vars(loader)["_arguments"] = (arguments, options)
        return loader

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The default would ask `__class__`.
        return object.__new__, (type(self),), self.__getstate__()

    # Accelerate

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate takes a loader as it is if this is True, so it is prepared here, in place."""
        accelerator = frameworks.calling_accelerator()
        if accelerator is None:
            return self._attached is not None
        is_new = self._attached is None or self._attached.accelerator is not accelerator
        if is_new and not self._has_own_split and not Handle(self).splits_itself:
            attach = importlib.import_module("evenfeed.accelerate.stock").attach
            attach(accelerator, self, frameworks.calling_device_placement())
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        pass

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Accelerate's own functions treat only its own class as prepared."""
        if self._attached is None or not frameworks.is_called_by_accelerate():
            return type(self)
        self._attached.check_can_be_rebuilt()
        kind: type = self._attached.stands_in_for
        return kind

    def __getattr__(self, name: str) -> Any:
        if self._attached is not None and name in self._attached.ATTRIBUTES:
            return getattr(self._attached, name)
        # A framework that has renamed one of the members above asks for its new name here.
        frameworks.check_caller()
        # This raises the usual error, or that of a property which has failed.
        return object.__getattribute__(self, name)

    def _iterate(self, epochs: int | None, *, with_steps: bool, is_plain: bool) -> Iterator[Any]:
        iterate = super()._iterate if self._attached is None else self._attached.iterate
        iterator: Iterator[Any] = iterate(epochs, with_steps=with_steps, is_plain=is_plain)
        self._ahead_at = None
        is_wrapped = frameworks.is_called_by_ray_trains_wrapper()
        return self._read_ahead(iterator) if is_wrapped else iterator

    def __len__(self) -> int:
        frameworks.follow_lightning(Handle(self))
        return super().__len__() if self._attached is None else len(self._attached)

    # Ray Train

    @property
    def sampler(self) -> Any:
        """`prepare_data_loader` builds a plain loader unless it finds a DistributedSampler here."""
        sampler = vars(self).get("sampler")
        if not frameworks.is_adding_ray_trains_sampler(sys._getframe(1)):  # noqa: SLF001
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
        if frameworks.is_called_by_lightnings_trainer() and not Handle(self).has_shared_state:
            # It would save rank 0's state for all ranks, or one that it has read ahead of.
            return {}
        if after is None and self._ahead_at and self._ahead_at == (self.epoch, self.index):
            raise StateError(
                "Ray Train's prepare_data_loader has read a batch ahead, which a state from within "
                "this epoch would lose. Pass it move_to_device=False, and give the loader device=."
            )
        return super().state_dict(after)

    def load_state_dict(self, state: SavedState, resize: bool = False) -> None:
        """An empty state changes nothing, as in torchdata."""
        if state != {}:
            is_resized = frameworks.is_called_by_lightning() and not self._has_own_split
            super().load_state_dict(state, resize or is_resized)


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
