"""Makes `Step` a pytree, so that a jitted function can take one and is compiled only once."""

from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from evenfeed.errors import ConfigError
from evenfeed.step import MaskWatch, Step, record_of


class _Leaves(NamedTuple):
    """All that may change from step to step. None stands for a value that the step lacks."""

    epoch: Any
    batch_index: Any
    update: Any
    global_size: Any
    ends_update: Any
    is_last: Any
    global_tokens: Any
    global_labels: Any
    ids: Any
    mask: Any


class _Constants(NamedTuple):
    """JAX compiles a function again when one of these changes."""

    spec: Any
    loss_scale: int


class _Record:
    """Stands in for the `BatchRecord` of a step that JAX has rebuilt, usually from tracers."""

    def __init__(self, leaves: _Leaves, constants: _Constants) -> None:
        self.leaves = leaves
        self.epoch = leaves.epoch
        self.batch_index = leaves.batch_index
        self.update = leaves.update
        self.global_size = leaves.global_size
        self.ends_update = leaves.ends_update
        self.is_last = leaves.is_last
        self.spec = constants.spec

    def count_tokens(self) -> Any:
        return self.leaves.global_tokens

    def count_labels(self) -> Any:
        return self.leaves.global_labels

    def mask(self) -> Any:
        return self.leaves.mask

    def ids_and_draws(self) -> tuple[Any, None]:
        if self.leaves.ids is None:
            raise ConfigError(
                "This step has ids that JAX's 32-bit integers cannot hold. Call "
                'jax.config.update("jax_enable_x64", True).'
            )
        return self.leaves.ids, None

    def random(self, n: int, key: str | int) -> NoReturn:
        raise ConfigError(
            "step.random works only on the step that the loader gave. Call it outside the jitted "
            "function and pass the result, or use jax.random.fold_in(key, step.update)."
        )


def _flatten(step: Step) -> tuple[_Leaves, _Constants]:
    record: Any = record_of(step)
    constants = _Constants(step.spec, step.loss_scale)
    if isinstance(record, _Record):
        return record.leaves, constants

    mask = step.mask
    largest_integer = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64)).max
    ids = step.ids if record.ids_and_draws()[0].max() <= largest_integer else None
    numbers = (step.epoch, step.index, step.update, step.global_size)
    flags = (step.ends_update, step.is_last)
    counts = (step.global_tokens, step.global_labels)
    # Under pmap the mask has an axis of devices, which every other leaf then needs too.
    arrays = jax.tree.map(partial(np.full, mask.shape[:-1]), [*numbers, *flags, *counts])
    return _Leaves._make([*arrays, ids, mask]), constants


def _unflatten(constants: _Constants, leaves: Any) -> Step:
    record: Any = _Record(_Leaves._make(leaves), constants)
    return Step(record, lambda array: array, constants.loss_scale, MaskWatch())


def _flatten_with_keys(step: Step) -> tuple[list[tuple[Any, Any]], _Constants]:
    """The keys name the leaves in JAX's errors."""
    leaves, constants = _flatten(step)
    keys = map(jax.tree_util.GetAttrKey, leaves._fields)
    return list(zip(keys, leaves, strict=True)), constants


jax.tree_util.register_pytree_with_keys(Step, _flatten_with_keys, _unflatten, _flatten)
