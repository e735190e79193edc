"""Tries whether a model keeps the documents of a packed row apart.

A tiny document is run between two neighbours, between two others, and alone. If it is kept apart,
every layer gives the same in the first two runs, and the model gives about that in the third.
There are only forward passes with no gradient, so any wrapper that can evaluate can run them.
"""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from evenfeed.batchings.padding import IGNORED_LABEL
from evenfeed.fetch.generators import keeping_global_generators
from evenfeed.util import tree

# Documents are written in two symbols, which stand for tokens that the model knows.
_WATCHED = (0, 1, 1, 0, 1)
_NEIGHBOUR = (0, 0, 0, 0)
_OTHER = (1, 1, 1, 1)
# By the fewest bytes in a number, these shares of a value may be rounding: in one layer, and in a
# whole model, where it adds up. Quantised layers also take their scale from all tokens.
_ROUNDING = {4: (1e-3, 0.1), 2: (0.03, 0.3), 1: (0.1, 0.5)}

# These go by a module's name and a count, since it may have several values or calls.
_Values = dict[tuple[str, int], torch.Tensor]


class _Finished(BaseException):
    """Ends `compute_loss` after the forward pass, before it can log or count anything."""


def _finish(*_: Any) -> None:
    raise _Finished


def try_model(
    trainer: Any,
    model: nn.Module,
    collate: Callable[[Any], Any],
    real: Mapping[str, Any],
    types: Sequence[str],
    arrange: Callable[[Any], Any],
) -> tuple[str | None, int]:
    """Run `arrange` of a batch like `real`. Return any fault, and how many values were compared.

    Under the keys in `types`, one symbol is marked as an image's, since attention may go by that.
    """
    # These wrappers would share buffers, or split the batch between devices.
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    known = real["input_ids"].unique().cpu().numpy()
    # Special tokens have the lowest or the highest ids.
    symbols = known[len(known) // 2 - 1 :][:2] if len(known) > 1 else np.arange(2)

    def tiny_batch(*documents: Sequence[int]) -> dict[str, Any]:
        row = _row([symbols[list(document)] for document in documents])
        batch = _like(real, [row, copy.deepcopy(row)][: len(real["input_ids"])], collate)
        return batch | {str(key): (batch["input_ids"] == int(symbols[1])).long() for key in types}

    def run(batch: dict[str, Any], expected: _Values, rounding: float = 0) -> _Watch:
        watch = _Watch(batch["input_ids"].cpu(), symbols[list(_WATCHED)], expected, rounding)
        with contextlib.ExitStack() as hooks, contextlib.suppress(_Finished):
            for name, module in model.named_modules(prefix=type(model).__name__):
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(partial(watch, name)))
            hooks.enter_context(model.register_forward_hook(_finish))
            trainer.compute_loss(model, trainer._prepare_inputs(batch), num_items_in_batch=None)
        return watch

    with _leaving_no_trace(trainer, model), trainer.compute_loss_context_manager():
        first = run(arrange(tiny_batch(_NEIGHBOUR, _WATCHED, _NEIGHBOUR)), {})
        values = [*model.parameters(), *first.values.values()]
        of_layer, of_model = _ROUNDING[min([4, *(value.itemsize for value in values)])]
        second = run(arrange(tiny_batch(_OTHER, _WATCHED, _OTHER)), first.values, of_layer)
        single = tiny_batch(_WATCHED)
        try:
            # Left to itself, a model such as RoBERTa numbers positions in another way.
            alone = run({key: value for key, value in single.items() if key != "position_ids"}, {})
        except Exception:
            alone = run(arrange(single), {})

    fault = None
    if first.result is None or second.result is None or alone.result is None:
        fault = "no layer gave a vector for each token"
    elif second.leak or _difference(first.result, second.result) > of_layer:
        fault = f"one document changed another, at {second.leak or 'the last layer'}"
    elif _difference(first.result, alone.result) > of_model:
        fault = "a document did not have the result that it has alone"
    return fault, len(first.values)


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
        self, tokens: torch.Tensor, document: Any, expected: _Values, rounding: float
    ) -> None:
        windows = tokens.unfold(1, len(document), 1)
        starts = (windows == torch.from_numpy(document)).all(-1).nonzero().tolist()
        if not starts:
            raise ValueError("the data_collator changes the tokens")
        row, start = starts[-1]
        self._place = (row, slice(start, start + len(document)))
        self._shape = tokens.shape
        self._expected = expected
        self._rounding = rounding
        self._counts: Counter[str] = Counter()
        self.values: _Values = {}
        self.leak: str | None = None  # This names the first module at which the runs differ.
        self.result: torch.Tensor | None = None

    def __call__(self, name: str, _: nn.Module, inputs: Any, outputs: Any) -> None:
        if (vectors := self._by_row_and_token(outputs)) is not None:
            # This is one vector, since a single token's may go through other experts.
            self.result = vectors[self._place].reshape(1, -1).clone()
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
        return _holds_vectors(value) and value.ndim > 2 and value.shape[:2] == self._shape

    def _by_row_and_token(self, value: Any) -> torch.Tensor | None:
        """A model may end with its rows joined, with time first, or with a prompt put before."""
        rows, length = self._shape
        match value.shape if _holds_vectors(value) else None:
            case (tokens, _) if tokens == rows * length:
                return torch.unflatten(value, 0, (rows, length))
            case (first, second, _) if (first, second) == (length, rows):
                return torch.transpose(value, 0, 1)
            case (first, second, _) if first == rows and second >= length:
                return torch.narrow(value, 1, -length, length)
        return None


def _holds_vectors(value: Any) -> bool:
    return type(value) is torch.Tensor and value.is_floating_point()


def _difference(one: torch.Tensor, other: torch.Tensor) -> float:
    """The greatest in any token's vector, as a share of that vector's length."""
    if one.shape != other.shape:
        return float("inf")
    one = one.flatten(1).float()
    other = other.flatten(1).float()
    shares = (one - other).norm(dim=1) / torch.maximum(one.norm(dim=1), other.norm(dim=1))
    return float(shares.nan_to_num(0).max())


@contextlib.contextmanager
def _leaving_no_trace(trainer: Any, model: nn.Module) -> Iterator[None]:
    device = trainer.args.device
    devices = [] if device.type == "cpu" else [device]
    with (
        keeping_global_generators(),
        torch.random.fork_rng(devices, device_type=device.type),
        torch.compiler.set_stance("force_eager"),
        torch.no_grad(),
        contextlib.ExitStack() as undo,
    ):
        for module in model.modules():
            # This turns dropout off. Calling `eval` would make some adapters merge their weights.
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        # A layer that starts at zero lets nothing through until it has been trained.
        for weight in _zero_weights(trainer, model):
            undo.callback(weight.zero_)
            weight.normal_(std=0.1)
        yield


def _zero_weights(trainer: Any, model: nn.Module) -> list[torch.Tensor]:
    weights = dict(model.named_parameters())
    # Sharded models keep gathered copies, in which noise would stay.
    if trainer.is_fsdp_enabled or any(type(each) is not nn.Parameter for each in weights.values()):
        return []
    # A bias holds nothing back, and noise in it would drown a weak signal.
    trained = (each for name, each in weights.items() if each.requires_grad and "bias" not in name)
    return [each.data for each in trained if not each.any()]
