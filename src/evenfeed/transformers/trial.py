"""Tries whether a model keeps the documents of a packed row apart.

A tiny document is run between two neighbours, between two others, and alone. If it is kept apart,
every layer gives the same in the first two runs, and the model gives about that in the third.
There are only forward passes with no gradient, so any wrapper that can evaluate can run them.
"""

import contextlib
import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import nn
from torch.distributed.tensor import DTensor

from evenfeed import tree
from evenfeed.batchings.padding import IGNORED_LABEL
from evenfeed.fetch.generators import keeping_global_generators

# Documents are written in four symbols, which stand for tokens that the model knows.
_WATCHED = (2, 3, 3, 2, 2)
_NEIGHBOUR = (1, 1, 0, 1)
_OTHER = (0, 0, 1, 0)
# By the fewest bytes in a number, these shares of a value may be rounding: in one layer, and in a
# whole model, where it adds up. Quantised layers also take their scale from all tokens.
_ROUNDING = {4: (1e-3, 0.1), 2: (0.03, 0.3), 1: (0.1, 0.5)}
# A larger buffer holds quantised weights or a table, which a forward pass leaves alone.
_LARGEST_BUFFER_KEPT = 1 << 20


class Outcome(NamedTuple):
    fault: str | None
    values_seen: int = 0


class _Finished(BaseException):
    """Ends `compute_loss` after the forward pass, before it can log or count anything."""


def try_model(
    trainer: Any,
    model: nn.Module,
    collate: Callable[[Any], Any],
    real: Mapping[str, Any],
    arrange: Callable[[Any], Any],
) -> Outcome:
    """Run `arrange` of a batch that has the form of `real`. The model is left as it was."""
    # These wrappers would share buffers, or split the batch between devices.
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    known = real["input_ids"].unique().cpu().numpy()
    # Special tokens have the lowest or the highest ids.
    symbols = known[len(known) // 2 - 2 :][:4] if len(known) >= 4 else np.arange(4)

    def tiny_batch(*documents: Sequence[int]) -> dict[str, Any]:
        row = _row([symbols[list(document)] for document in documents])
        return _like(real, [row, copy.deepcopy(row)][: len(real["input_ids"])], collate)

    def run(batch: dict[str, Any], expected: _Watch | None = None, rounding: float = 0) -> _Watch:
        document = torch.from_numpy(symbols[list(_WATCHED)])
        watch = _Watch(batch["input_ids"].cpu(), document, expected, rounding)
        with (
            _watching(model, watch),
            trainer.compute_loss_context_manager(),
            contextlib.suppress(_Finished),
        ):
            trainer.compute_loss(model, trainer._prepare_inputs(batch), num_items_in_batch=None)
        return watch

    with _leaving_no_trace(trainer, model):
        first = run(arrange(tiny_batch(_NEIGHBOUR, _WATCHED, _NEIGHBOUR)))
        values = [*model.parameters(), *first.values.values()]
        of_layer, of_model = _ROUNDING[min([4, *(value.itemsize for value in values)])]
        second = run(arrange(tiny_batch(_OTHER, _WATCHED, _OTHER)), first, of_layer)
        single = tiny_batch(_WATCHED)
        try:
            # Left to itself, a model such as RoBERTa numbers positions in another way.
            alone = run({key: value for key, value in single.items() if key != "position_ids"})
        except Exception:
            alone = run(arrange(single))

    fault = None
    if not (first.values and alone.values):
        fault = "no layer gave a vector for each token"
    elif second.leak is not None:
        fault = f"one document changed another, first at {second.leak}"
    elif _difference(first.result, alone.result) > of_model:
        fault = "a document did not have the result that it has alone"
    return Outcome(fault, len(first.values))


# The batch


def _like(
    real: Mapping[str, Any], rows: list[dict[str, Any]], collate: Callable[[Any], Any]
) -> dict[str, Any]:
    """A batch of `rows` with the keys of `real`."""
    tokens = torch.from_numpy(np.concatenate([row["input_ids"] for row in rows]))
    try:
        made = dict(collate(rows))
    except Exception:
        # The collator may need more than `Packed` gives. What it adds is taken from `real`.
        made = transformers.default_data_collator(rows)
    if made["input_ids"].numel() == len(tokens):
        # A collator that masks tokens at random would make the runs differ.
        made["input_ids"] = tokens.view(made["input_ids"].shape)

    shape = made["input_ids"].shape
    return {key: made[key] if key in made else _resized(real, key, shape) for key in real}


def _row(documents: list[Any]) -> dict[str, Any]:
    """As `Packed` makes it."""
    lengths = list(map(len, documents))
    tokens = np.concatenate(documents).astype(np.int64)
    positions = np.concatenate([np.arange(length) for length in lengths])
    return {
        "input_ids": tokens,
        "labels": np.where(positions == 0, IGNORED_LABEL, tokens),
        "position_ids": positions,
        "segment_ids": np.repeat(np.arange(len(lengths)) + 1, lengths),
    }


def _resized(real: Mapping[str, Any], key: str, shape: torch.Size) -> Any:
    """A value of the real batch, for tokens of this shape if it has one for each row or token."""
    value = real[key]
    if not isinstance(value, torch.Tensor):
        return value
    for axis, (size, real_size) in enumerate(zip(shape, real["input_ids"].shape, strict=True)):
        if value.ndim <= axis or value.shape[axis] != real_size:
            break
        value = value.index_select(axis, torch.arange(size, device=value.device) % real_size)
    return value


# Watching


class _Watch:
    """Notes a document's values in what each module takes and gives, and compares two runs.

    What a layer lets through can be lost in rounding by the model's end, but not at that layer.
    """

    def __init__(
        self,
        tokens: torch.Tensor,
        document: torch.Tensor,
        expected: "_Watch | None",
        rounding: float,
    ) -> None:
        starts = (tokens.unfold(1, len(document), 1) == document).all(-1).nonzero().tolist()
        if not starts:
            raise ValueError("the data_collator changes the tokens")
        row, start = starts[-1]
        self._place = (row, slice(start, start + len(document)))
        self._shape = tokens.shape
        self._expected = {} if expected is None else expected.values
        self._rounding = rounding
        self._counts: Counter[str] = Counter()
        self.values: dict[tuple[str, int], torch.Tensor] = {}
        self.leak: str | None = None  # This names the first module at which the runs differ.

    @property
    def result(self) -> torch.Tensor:
        """The last value as one vector, since one token's may go through other experts."""
        return next(reversed(self.values.values())).reshape(1, -1)

    def __call__(self, name: str, _: nn.Module, inputs: Any, outputs: Any) -> None:
        for value in filter(self._has_vector_for_each_token, tree.leaves((inputs, outputs))):
            self._counts[name] += 1
            key = (name, self._counts[name])
            own = value[self._place]
            self.values[key] = own.clone()
            expected = self._expected.get(key, own)
            difference = _difference(own, expected)
            if difference > self._rounding:
                self.leak = self.leak or name
            elif difference > 0:
                # Rounding must not add up, or send a token to another expert in a later layer.
                own.copy_(expected)

    def _has_vector_for_each_token(self, value: Any) -> bool:
        if not isinstance(value, torch.Tensor) or isinstance(value, DTensor):
            return False
        return value.is_floating_point() and value.ndim > 2 and value.shape[:2] == self._shape


def _difference(one: torch.Tensor, other: torch.Tensor) -> float:
    """The greatest in any token's vector, as a share of that vector's length."""
    if one.shape != other.shape:
        return math.inf
    one = one.flatten(1).float()
    other = other.flatten(1).float()
    shares = (one - other).norm(dim=1) / torch.maximum(one.norm(dim=1), other.norm(dim=1))
    return float(shares.nan_to_num(0).max())


@contextlib.contextmanager
def _watching(model: nn.Module, watch: _Watch) -> Iterator[None]:
    def finish(*_: Any) -> None:
        raise _Finished

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules(prefix=type(model).__name__):
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(watch, name)))
        hooks.enter_context(model.register_forward_hook(finish))
        yield


# The model's state


@contextlib.contextmanager
def _leaving_no_trace(trainer: Any, model: nn.Module) -> Iterator[None]:
    device = trainer.args.device
    devices = [] if device.type == "cpu" else [device]
    with (
        keeping_global_generators(),
        torch.random.fork_rng(devices, device_type=device.type),
        torch.compiler.set_stance("force_eager"),
        torch.no_grad(),
        _evaluating(model),
        _keeping_buffers(model),
        _without_zero_weights(model, is_sharded=trainer.is_fsdp_enabled),
    ):
        yield


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Turns dropout off. Calling `eval` would make some adapters merge their weights."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextlib.contextmanager
def _keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Some modules count or measure their input even in evaluation."""
    saved = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.numel() <= _LARGEST_BUFFER_KEPT and not buffer.is_meta
    ]
    try:
        yield
    finally:
        for module, name, buffer, values in saved:
            now = dict(module.named_buffers(recurse=False)).get(name)
            # A buffer that has another size or type now is a cache that has been made ready.
            if now is not None and (now.shape, now.dtype) == (values.shape, values.dtype):
                buffer.data.copy_(values)
                setattr(module, name, buffer)


@contextlib.contextmanager
def _without_zero_weights(model: nn.Module, *, is_sharded: bool) -> Iterator[None]:
    """A layer that starts at zero lets nothing through until it has been trained."""
    # A bias holds nothing back, and noise in it would drown a weak signal.
    weights = [each.data for name, each in model.named_parameters() if not name.endswith("bias")]
    # FSDP keeps gathered copies, in which the noise would stay.
    if is_sharded or any(isinstance(weight, DTensor) for weight in weights):
        weights = []
    zeros = [weight for weight in weights if _is_plain_float(weight) and not weight.any()]
    try:
        for weight in zeros:
            weight.normal_(std=0.1)
        yield
    finally:
        for weight in zeros:
            weight.zero_()


def _is_plain_float(weight: torch.Tensor) -> bool:
    is_quantised = type(weight) is not torch.Tensor or weight.itemsize == 1
    return weight.is_floating_point() and not (is_quantised or weight.is_meta)
