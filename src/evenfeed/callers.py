"""Who is calling evenfeed. No other file reads the stack.

Accelerate, Lightning, Ray Train and `torch.distributed.checkpoint` have no hook by which a loader
could learn that they have taken it. None of them is patched, so each is recognised by the name of
its function that is calling. Tests pin those names.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

LIGHTNING = frozenset({"lightning", "lightning_fabric", "pytorch_lightning"})
_FABRIC = ("lightning.fabric.", "lightning_fabric.")
_SAVER = "torch.distributed.checkpoint.state_dict_saver"


def outside_caller() -> tuple[FrameType | None, int]:
    """The nearest frame outside this package, and how far it is from this function's caller."""
    frame = inspect.currentframe()
    distance = -1
    while _package_of(frame) == "evenfeed":
        assert frame is not None
        frame = frame.f_back
        distance += 1
    return frame, distance


# Accelerate


class PrepareCall(NamedTuple):
    accelerator: Any
    device_placement: bool | None


def accelerators_prepare(loader: object) -> PrepareCall | None:
    """For a property of `loader`: the call of `accelerator.prepare` that is reading it, if any."""
    frame = _reader_of_property()
    if _is(frame, "accelerate", "Accelerator.prepare_data_loader"):
        return PrepareCall(frame.f_locals["self"], frame.f_locals["device_placement"])
    if _is(frame, "accelerate", "Accelerator.prepare"):
        given = zip(frame.f_locals["args"], frame.f_locals["device_placement"], strict=True)
        for each, placement in given:
            if each is loader:
                return PrepareCall(frame.f_locals["self"], placement)
    return None


def is_accelerate_splitting() -> bool:
    """For a property: whether Accelerate reads it to build and split a loader of its own."""
    return _is(_reader_of_property(), "accelerate", "prepare_data_loader")


def is_called_by_skip_first_batches() -> bool:
    return _is(_caller(), "accelerate", "skip_first_batches")


def batches_skipped_by_caller() -> int | None:
    """Accelerate's function `skip_first_batches` wraps the loader's batch sampler."""
    frame = _caller()
    if not _is(frame, "accelerate", "SkipBatchSampler.__iter__"):
        return None
    return int(frame.f_locals["self"].skip_batches)


def is_called_by_counting_loader() -> bool:
    """Fabric's loader counts its passes from 0, as does `skip_first_batches`'s before 1.15."""
    frame = _caller()
    outer = frame and frame.f_back
    loops = ("_FabricDataLoader.__iter__", "DataLoaderShard.__iter__")
    return outer is not None and outer.f_code.co_qualname in loops


# Lightning


def is_called_by_lightning() -> bool:
    return not sys.modules.keys().isdisjoint(LIGHTNING) and _package_of(_caller()) in LIGHTNING


def is_called_by_lightnings_trainer() -> bool:
    """Fabric, unlike the Trainer, saves only what the script has asked it to."""
    return is_called_by_lightning() and not _module_of(_caller()).startswith(_FABRIC)


def is_checked_by_fabric() -> bool:
    """For a property: whether Fabric reads it, as `setup_dataloaders` does under any options."""
    return _module_of(_reader_of_property()) in [f"{package}fabric" for package in _FABRIC]


def running_in_lightning(*classes: str) -> Any:
    """The innermost object of these classes of Lightning's that has a method running, or None."""
    if sys.modules.keys().isdisjoint(LIGHTNING):
        return None
    for frame in _stack():
        owner, _, _ = frame.f_code.co_qualname.partition(".")
        if owner in classes and _package_of(frame) in LIGHTNING and "self" in frame.f_locals:
            return frame.f_locals["self"]
    return None


# Ray Train


def is_adding_ray_trains_sampler() -> bool:
    """For a property: whether its reader is about to build a loader with a DistributedSampler."""
    frame = _reader_of_property()
    return _is_rays(frame, "prepare_data_loader") and bool(frame.f_locals["add_dist_sampler"])


def is_called_by_ray_trains_wrapper() -> bool:
    return "ray" in sys.modules and _is_rays(_caller(), "_WrappedDataLoader.__iter__")


def _is_rays(frame: Any, function: str) -> bool:
    return _package_of(frame) == "ray" and bool(frame.f_code.co_qualname.endswith(function))


# torch.distributed.checkpoint


def processes_in_joint_save() -> int | None:
    """How many processes are in the calling `save`. None if there is no such call."""
    if _SAVER not in sys.modules:
        return None
    for frame in _stack():
        if _module_of(frame) == _SAVER and "process_group" in frame.f_locals:
            if frame.f_locals.get("no_dist"):
                return 1
            group = frame.f_locals["process_group"]
            return int(sys.modules["torch.distributed"].get_world_size(group))
    return None


# Frames


def _caller() -> Any:
    return outside_caller()[0]


def _reader_of_property() -> Any:
    """Unlike `_caller`, this may be evenfeed's own code, which must get the plain answer."""
    # The frames between are this one's, the public function's and the property's.
    return sys._getframe(2).f_back  # noqa: SLF001


def _stack() -> Iterator[FrameType]:
    frame = _caller()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is(frame: Any, package: str, function: str) -> bool:
    return _package_of(frame) == package and frame.f_code.co_qualname == function


def _module_of(frame: FrameType | None) -> str:
    return "" if frame is None else str(frame.f_globals.get("__name__", ""))


def _package_of(frame: FrameType | None) -> str:
    return _module_of(frame).partition(".")[0]
