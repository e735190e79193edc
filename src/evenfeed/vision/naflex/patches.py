"""Cuts a batch into uint8 patches in the worker, and normalises them on the batch's device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from timm.data.naflex_mixup import NaFlexMixup

from evenfeed.errors import ConfigError
from evenfeed.fetch.context import batch_context
from evenfeed.step import Step, record_of
from evenfeed.util.arrays import Allocate, Ids
from evenfeed.vision.boxes import Size
from evenfeed.vision.erasing import Erasing, Hole
from evenfeed.vision.gpu.crops import Crop, Crops
from evenfeed.vision.naflex.budget import Shape
from evenfeed.vision.naflex.fitting import Fitted
from evenfeed.vision.naflex.mixing import mix
from evenfeed.vision.normalizing import Normalizer
from evenfeed.vision.resizing import Pixels, to_planes

Batch = tuple[dict[str, Any], Any]

_HOLES = "holes_to_erase"


@dataclass(frozen=True)
class Patchify:
    """The loader's `collate_fn`. With `flat`, each patch is one vector, not three axes."""

    flat: bool
    channels_last: bool
    mixup: NaFlexMixup | None
    is_mixing: bool = True

    def __call__(self, samples: list[Fitted]) -> Any:
        context = batch_context.get()
        if context.step is None:
            raise ConfigError("This collate_fn works only inside the loader that made it.")
        step = context.step
        allocate = context.allocate
        seq_len = step.spec.seq_len
        images: Any = [sample.image for sample in samples]
        if isinstance(images[0], Crop):
            images = Crops(images)
        targets = context.backend.collate([sample.target for sample in samples], allocate)
        if self.mixup is not None:
            # Filler that was mixed into a real row would affect the loss.
            mixed = record_of(step).real if self.is_mixing else 0
            images, targets = mix(self.mixup, images, targets, mixed, step.epoch)

        coords = allocate((len(samples), seq_len, 2), np.dtype(np.int64))
        valid = np.zeros((len(samples), seq_len), np.bool_)
        for row, sample in enumerate(samples):
            used = math.prod(sample.grid)
            coords[row, :used] = _coords(*sample.grid)
            coords[row, used:] = 0
            valid[row, :used] = True
        inputs = {
            "patch_coord": torch.from_numpy(coords),
            "patch_valid": torch.from_numpy(valid),
            "seq_len": seq_len,
        }
        if any(sample.holes for sample in samples):
            inputs[_HOLES] = [sample.holes for sample in samples]
        if isinstance(images, Crops):
            return images, (inputs, targets)
        grids = [sample.grid for sample in samples]
        return {"patches": self._patches(images, grids, step.spec, allocate), **inputs}, targets

    def _patches(
        self, images: list[Pixels], grids: list[Size], spec: Shape, allocate: Allocate
    ) -> torch.Tensor:
        channels = images[0].shape[2]
        shape = (*spec.sides, channels) if self.channels_last else (channels, *spec.sides)
        patches = allocate((len(images), spec.seq_len, *shape), np.dtype(np.uint8))
        for row, (image, grid) in enumerate(zip(images, grids, strict=True)):
            used = math.prod(grid)
            planes = image[None] if self.channels_last else to_planes(image)
            _cut_patches(planes, patches[row, :used], grid)
            patches[row, used:] = 0
        tensor = torch.from_numpy(patches)
        return tensor.flatten(2) if self.flat else tensor


def _cut_patches(planes: Pixels, out: Pixels, grid: Size) -> None:
    """`planes` has one image for each channel, or a single one with all channels."""
    rows, columns = grid
    # NumPy is faster when a patch's row of pixels is one item.
    line = np.dtype((np.void, planes[0, 0].size // columns))
    lines = planes.reshape(-1).view(line).reshape(len(planes), rows, -1, columns)
    target = out.reshape(-1).view(line).reshape(rows, columns, len(planes), -1)
    target[...] = lines.transpose(1, 3, 0, 2)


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


@dataclass(frozen=True)
class FinishPatches:
    """Normalises, erases and adds the mask. It runs in the caller, on the batch's device."""

    normalizer: Normalizer
    channels_last: bool
    erasing: Erasing
    mask_key: str | None
    flat: bool
    is_decoded_here: bool  # The batch then comes as `(pixels, (inputs, targets))`.

    def __call__(self, batch: Any, step: Step) -> tuple[Any, ...]:
        if self.is_decoded_here:
            pixels, (others, targets) = batch
            batch = {"patches": self._cut(pixels, others, step.spec.sides), **others}, targets
        inputs = dict(batch[0])  # A peek must not change the batch.
        patches = inputs["patches"]
        flat = patches.flatten(2).flatten(0, 1)
        if self.channels_last:
            flat = self.normalizer.interleaved(flat)
        else:
            flat = self.normalizer.planar(flat.unflatten(1, (self.normalizer.channels, -1)))
        inputs["patches"] = flat.view(patches.shape)
        for row, holes in enumerate(inputs.pop(_HOLES, None) or ()):
            for hole in holes:
                self._erase(inputs["patches"][row], hole)
        if self.mask_key is not None:
            inputs[self.mask_key] = step.mask
        return inputs, *batch[1:]

    def _cut(self, pixels: torch.Tensor, inputs: dict[str, Any], sides: Size) -> torch.Tensor:
        """Gather the patches of all images at once. A line is one row of pixels of one patch."""
        height, width = sides
        lines = pixels.view(len(pixels), -1, width, self.normalizer.channels)
        row, column = inputs["patch_coord"].unsqueeze(2).unbind(3)
        columns = column.amax(1, keepdim=True) + 1
        y = row * height + torch.arange(height, device=pixels.device)
        image = torch.arange(len(pixels), device=pixels.device).view(-1, 1, 1)
        patches = lines[image, y * columns + column]
        patches *= inputs["patch_valid"][:, :, None, None, None]
        if not self.channels_last:
            patches = patches.permute(0, 1, 4, 2, 3).contiguous()
        return patches.flatten(2) if self.flat else patches

    def _erase(self, patches: torch.Tensor, hole: Hole) -> None:
        rows, columns = hole.grid
        channels = self.normalizer.channels
        used = patches[: rows * columns]
        if self.channels_last:
            self.erasing.fill(used.view(rows, columns, -1, channels), hole)
        else:
            self.erasing.fill(used.view(rows, columns, channels, -1).transpose(2, 3), hole)
