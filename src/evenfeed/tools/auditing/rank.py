"""One rank of an audit. It uses the loader as a training loop would, and logs each batch.

The log is written at once, so it shows how far a rank got before it hung or crashed.
"""

import copy
import importlib.machinery
import importlib.util
import inspect
import json
import os
import pickle
import sys
import traceback
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from evenfeed.errors import ConfigError, EvenfeedWarning
from evenfeed.sources.base import is_endless
from evenfeed.step import Step
from evenfeed.tools.auditing.batches import Numbers, real_samples

_MAX_ROWS_PER_SAMPLE = (
    20  # An epoch that is this many times longer than the dataset counts as endless.
)


class _WrongUse(Exception):
    """The audit cannot use the caller's function. This is not a fault of the loader."""


class Auditor:
    """Runs two epochs, saves a state in the middle of the second, and resumes a new loader."""

    def __init__(self, build: Callable[[Any], Any], samples: int, log: Callable[..., None]) -> None:
        self._build = build
        self._samples = samples
        self._log = log

    def run(self) -> None:
        try:
            inspect.signature(self._build).bind(None)
        except TypeError:
            raise _WrongUse("The function must take one argument: the dataset.") from None
        loader = self._build_loader("building the loader")
        try:
            self._log(length=len(loader))
        except (TypeError, NotImplementedError):
            self._log(length=None)
        steps = sum(1 for _ in self._run_epoch(loader, 0, "epoch 0"))

        state = None
        for done, step in enumerate(self._run_epoch(loader, 1, "epoch 1"), 1):
            can_save = step is None or step.ends_update
            if state is None and can_save and steps // 2 <= done < steps:
                state = _save_state(loader)
                self._log(saved_after=None if state is None else done)
        if state is not None:
            resumed = self._build_loader("resuming")
            resumed.load_state_dict(state)
            for _ in self._run_epoch(resumed, 1, "resuming"):
                pass

    def _build_loader(self, phase: str) -> Any:
        self._log(phase=phase)
        loader = self._build(Numbers(self._samples))
        if not hasattr(loader, "__iter__") or isinstance(loader, tuple):
            raise _WrongUse(f"The function must return one loader, not a {type(loader).__name__}.")
        if isinstance(loader, Iterator):
            raise _WrongUse(
                "The function must return a loader, not an iterator that ends for good."
            )
        if is_endless(getattr(loader, "dataset", None)):
            raise _WrongUse("A Scan has no epochs, and the audit counts the samples of each epoch.")
        return loader

    def _run_epoch(self, loader: Any, epoch: int, phase: str) -> Iterator[Step | None]:
        self._log(phase=phase)
        _set_epoch(loader, epoch)
        rows = 0
        for batch in loader:
            step = getattr(loader, "step", None)
            step = step if isinstance(step, Step) else None
            try:
                samples = real_samples(batch, step, self._samples)
            except ConfigError as error:
                raise _WrongUse(str(error)) from None
            self._log(batch=samples)
            rows += max(len(samples), 1)
            if rows > _MAX_ROWS_PER_SAMPLE * self._samples:
                raise _WrongUse(
                    "The loader's epoch does not end. Return one that stops after each."
                )
            yield step


def _set_epoch(loader: Any, epoch: int) -> None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    holders: list[Any] = [loader, getattr(loader, "sampler", None), batch_sampler]
    # Accelerate wraps the batch sampler that holds the sampler.
    for inner in (batch_sampler, getattr(batch_sampler, "batch_sampler", None)):
        holders.append(getattr(inner, "sampler", None))
    if not hasattr(loader, "steps"):  # An evenfeed loader sets its dataset's epoch itself.
        holders.append(getattr(loader, "dataset", None))
    for holder in holders:
        if callable(getattr(holder, "set_epoch", None)):
            holder.set_epoch(epoch)


def _save_state(loader: Any) -> Any:
    try:
        return copy.deepcopy(loader.state_dict()) if hasattr(loader, "load_state_dict") else None
    except (AttributeError, NotImplementedError):  # A wrapped loader may have no state.
        return None


def _load_function(target: bytes | tuple[str, str]) -> Any:
    if isinstance(target, bytes):
        return pickle.loads(target)
    path, name = target
    sys.path.insert(0, str(Path(path).parent))
    sys.argv = [path]
    try:
        # The module keeps its own name if that is free, so that spawned workers can import it.
        stem = Path(path).stem
        module_name = "audited" if stem in sys.modules else stem
        module = sys.modules[module_name] = types.ModuleType(module_name)
        module.__file__ = path
        importlib.machinery.SourceFileLoader(module_name, path).exec_module(module)
        function = getattr(module, name, None)
    except Exception:
        raise _WrongUse(f"{path} could not be imported:\n{traceback.format_exc()}") from None
    if not callable(function):
        raise _WrongUse(
            f"{path} has no function {name}. Define {name}(dataset) to return a loader."
        )
    return function


def _join_process_group() -> None:
    """Create the group that samplers and Accelerate need. Later attempts to do so are ignored."""
    if importlib.util.find_spec("torch") is not None:
        distributed: Any = importlib.import_module("torch.distributed")
        distributed.init_process_group("gloo")
        distributed.init_process_group = lambda *args, **kwargs: None


def main(folder: Path) -> None:
    sys.path[:], target, samples = pickle.loads((folder / "job").read_bytes())
    with open(folder / f"{os.environ['RANK']}.jsonl", "w", buffering=1) as file:

        def log(**event: object) -> None:
            file.write(json.dumps(event) + "\n")

        try:
            _join_process_group()
            warnings.simplefilter("ignore", EvenfeedWarning)
            Auditor(_load_function(target), samples, log).run()
            log(end="finished")
        except _WrongUse as error:
            log(end="wrong use", detail=str(error))
        except BaseException:
            log(end="crashed", detail=traceback.format_exc())
    sys.stdin.read()  # Other ranks may still need this rank's sockets, so it waits to be killed.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
