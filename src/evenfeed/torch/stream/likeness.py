"""Checks that ranks and workers which each keep a part of a stream see the same stream."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from evenfeed.errors import warn
from evenfeed.plan.hashing import derive_key, digest


def fingerprint(sample: Any) -> int:
    """Positive, and equal for equal samples in any process, which a pickle is not."""
    return 1 + (derive_key(_describe(sample)) >> 2)


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return _describe(sorted((str(key), _describe(item)) for key, item in value.items()))
    if isinstance(value, list | tuple):
        return ascii([_describe(item) for item in value])
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return ascii(value.flatten()[:256].tolist())
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return digest(value.ravel())
    return ascii(value) if isinstance(value, str | bytes | int | float) else type(value).__name__


class Likeness:
    """Compares the fingerprints of an epoch's first sample. 0 stands for none."""

    def __init__(self) -> None:
        self._epoch, self._first, self._warned = -1, 0, False

    def compare(self, epoch: int, fingerprints: list[int]) -> None:
        if epoch != self._epoch:
            self._epoch, self._first = epoch, 0
        for other in filter(None, fingerprints):
            self._first = self._first or other
            if other != self._first and not self._warned:
                self._warned = True
                warn(
                    "The stream starts with different samples on different ranks or workers, and "
                    "each keeps only a part of what it sees. If it splits itself by rank, pass "
                    "presplit=True. If it shuffles itself, seed that alike everywhere, or samples "
                    "are lost and repeated. If only its augmentation differs, all is well."
                )
