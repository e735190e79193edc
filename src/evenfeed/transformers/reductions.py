"""Watches one forward pass of the training, to learn how a model reduces its loss to one number.

Nothing is run twice and no value is changed, so generators, buffers and wrappers see no difference.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from evenfeed.util import tree

_READS = ("item", "tolist", "numpy", "data_ptr", "__int__", "__float__", "__index__")
_DIVISIONS = ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__")
_PRODUCTS = ("mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__")
_OVER_LABELS = (functional.cross_entropy, functional.nll_loss)


class Reductions(TorchFunctionMode):
    """Notes the sums and means that a gradient goes through, and whether `count` is used."""

    def __init__(self, count: Any) -> None:
        super().__init__()
        self._count = count
        # Wrappers move and cast the count before the model gets it.
        self._counts = [count]
        # The use of a plain number cannot be seen.
        self.uses_count = not (count is None or isinstance(count, torch.Tensor))
        self._undivided_sums: list[torch.Tensor] = []
        self._summed_losses: list[torch.Tensor] = []
        self._has_mean = False
        self._divisors: list[Any] = []

    @property
    def has_only_means(self) -> bool:
        return self._has_mean and not self._undivided_sums

    def has_mean_of(self, items: float) -> bool:
        return any(bool(divisor == items) for divisor in self._divisors)

    def is_sum(self, loss: torch.Tensor) -> bool:
        """Only a loss function's own sum is sure to be one, since others may have weights."""
        is_equal = any(torch.equal(each.float(), loss.float()) for each in self._summed_losses)
        # A mean of one item equals its sum.
        return is_equal and bool(self._undivided_sums)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            # A part of the model that is compiled by itself may hide the rest of what it does.
            if _is_among(self._count, _tensors_in(args)):
                self.uses_count = True
            return result
        given = _tensors_in(tree.leaves((args, kwargs), 3))
        self._follow_count(func, given, result)
        if isinstance(result, torch.Tensor) and result.requires_grad:
            self._follow_loss(func, args, kwargs, given, result)
        return result

    def _follow_count(self, func: Callable[..., Any], given: list[Any], result: Any) -> None:
        are_counts = [_is_among(each, self._counts) for each in given]
        if not any(are_counts):
            return
        if not all(are_counts) or func.__name__ in _READS:
            self.uses_count = True
        else:
            self._counts += tree.leaves(result)

    def _follow_loss(
        self, func: Callable[..., Any], args: Any, kwargs: Any, given: list[Any], result: Any
    ) -> None:
        sums = self._undivided_sums
        self._undivided_sums = [each for each in sums if not _is_among(each, given)]
        if len(self._undivided_sums) < len(sums):
            if func.__name__ in _PRODUCTS:
                # A factor that is 1 for this batch may be another for the next.
                self._summed_losses.clear()
            if func.__name__ in _DIVISIONS and result.ndim == 0:
                self._has_mean = True
                self._divisors += args[1:2]
            else:
                self._undivided_sums.append(result)
            return

        reduction = kwargs.get("reduction", func.__name__) if result.ndim == 0 else None
        if reduction == "sum":
            self._undivided_sums.append(result)
            if "reduction" in kwargs:
                # The model may go on to change it in place.
                self._summed_losses.append(result.detach().clone())
        elif reduction in ("mean", "batchmean"):
            self._has_mean = True
            if func in _OVER_LABELS:
                self._divisors.append((args[1] != kwargs["ignore_index"]).sum())
            else:
                self._divisors.append(given[0].numel())


def _tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    return [each for each in values if isinstance(each, torch.Tensor)]


def _is_among(value: Any, others: list[Any]) -> bool:
    return any(value is other for other in others)
