"""Cuts a batch into uint8 patches in the worker, and normalises them on the batch's device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from evenfeed.arrays import Ids
from evenfeed.engine.buffers import Buffers
from evenfeed.errors import ConfigError
from evenfeed.fetch.context import batch_context
from evenfeed.step import Step, record_of
from evenfeed.vision.naflex.decoding import Pixels
from evenfeed.vision.naflex.erasing import Erasing
from evenfeed.vision.naflex.fitting import Fitted
from evenfeed.vision.naflex.mixing import Mixing

Batch = tuple[dict[str, Any], Any]

_HOLES = "holes_to_erase"
_CACHE_FLOATS = 1 << 17  # This many floats per thread stay in the CPU cache between two operations.


@dataclass(frozen=True)
class Patchify:
    """The loader's `collate_fn`. With `flat`, each patch is one vector, not side x side x RGB."""

    flat: bool
    mixing: Mixing | None

    def __call__(self, samples: list[Fitted]) -> Batch:
        context = batch_context.get()
        if context.step is None:
            raise ConfigError("This collate_fn works only inside the loader that made it.")
        step = context.step
        allocate = context.allocate
        seq_len, side = step.spec
        count = len(samples)
        images = [sample.pixels for sample in samples]
        targets = context.backend.collate([sample.target for sample in samples], allocate)
        if self.mixing is not None:
            images, targets = self.mixing.apply(
                images, targets.long(), record_of(step).real, step.epoch
            )

        patches = allocate((count, seq_len, side * side * 3), np.dtype(np.uint8))
        coords = allocate((count, seq_len, 2), np.dtype(np.int64))
        valid = np.zeros((count, seq_len), np.bool_)
        for row, image in enumerate(images):
            rows, columns = (size // side for size in image.shape[:2])
            used = rows * columns
            _cut_patches(image, patches[row, :used], rows, columns, side)
            coords[row, :used] = _coords(rows, columns)
            valid[row, :used] = True
            patches[row, used:] = coords[row, used:] = 0

        shaped = patches if self.flat else patches.reshape(count, seq_len, side, side, 3)
        inputs = {
            "patches": torch.from_numpy(shaped),
            "patch_coord": torch.from_numpy(coords),
            "patch_valid": torch.from_numpy(valid),
            "seq_len": seq_len,
        }
        if any(sample.holes for sample in samples):
            inputs[_HOLES] = [sample.holes for sample in samples]
        return inputs, targets


def _cut_patches(image: Pixels, out: Pixels, rows: int, columns: int, side: int) -> None:
    line = np.dtype((np.void, side * 3))  # NumPy is faster when a row of pixels is one item.
    lines = image.reshape(rows, side, -1).view(line)
    out.view(line).reshape(rows, columns, side)[...] = lines.swapaxes(1, 2)


@lru_cache(maxsize=1024)
def _coords(rows: int, columns: int) -> Ids:
    return np.stack(np.divmod(np.arange(rows * columns), columns), axis=1)


def transform_batch(transform: Callable[[Any, Step], Any], batch: Batch, step: Step) -> Any:
    """Run the caller's `batch_transform`, and hide the pending erasing from it."""
    holes = batch[0].pop(_HOLES, None)
    shape = batch[0]["patches"].shape
    result = transform(batch, step)
    inputs = result[0] if isinstance(result, tuple | list) and result else None
    patches = inputs.get("patches") if isinstance(inputs, dict) else None
    is_valid = isinstance(patches, torch.Tensor) and (not holes or patches.shape == shape)
    if inputs is None or not is_valid:
        raise ConfigError(
            "batch_transform must return a tuple that begins with the inputs, whose patches are "
            "still to be normalised, and with re_prob must keep their shape. Do more in your loop."
        )
    return {**inputs, _HOLES: holes}, *result[1:]


class Finish:
    """Normalises, erases and adds the mask. It runs in the caller, on the batch's device."""

    def __init__(
        self, mean: list[float], std: list[float], erasing: Erasing | None, mask_key: str | None
    ) -> None:
        self._arguments = mean, std, erasing, mask_key
        self._erasing = erasing
        self._mask_key = mask_key
        stds = np.array(std)
        self._scale_shift = np.stack([1 / (255 * stds), -np.array(mean) / stds]).astype(np.float32)
        self._tiled: dict[tuple[torch.device, int], torch.Tensor] = {}
        self._buffers = Buffers(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Finish, self._arguments  # The cached device tensors must not be pickled.

    def __call__(self, batch: Batch, step: Step) -> tuple[Any, ...]:
        inputs = dict(batch[0])  # A peek must not change the batch.
        inputs["patches"] = self._normalised(inputs["patches"])
        holes = inputs.pop(_HOLES, None)
        if holes and self._erasing is not None:
            self._erasing.fill(inputs["patches"], holes)
        if self._mask_key is not None:
            inputs[self._mask_key] = step.mask
        return inputs, *batch[1:]

    def _normalised(self, patches: torch.Tensor) -> torch.Tensor:
        flat = patches.flatten(2).flatten(0, 1)
        width = flat.shape[1]
        key = (flat.device, width)
        if key not in self._tiled:
            # The constants are as wide as a patch, because broadcasting over 3 is not vectorised.
            tiled = np.tile(self._scale_shift, width // 3)
            self._tiled[key] = torch.from_numpy(tiled).to(flat.device)
        scale, shift = self._tiled[key]
        if flat.device.type != "cpu":
            return torch.addcmul(shift, flat, scale).view(patches.shape)
        # Buffers are reused, because page faults would cost more than the arithmetic.
        out = torch.from_numpy(self._buffers.allocate(tuple(flat.shape), np.dtype(np.float32)))
        size = max(_CACHE_FLOATS * torch.get_num_threads() // width, 1)
        for source, part in zip(torch.split(flat, size), torch.split(out, size), strict=True):
            torch.addcmul(shift, part.copy_(source), scale, out=part)
        return out.view(patches.shape)
