"""The work on a batch: cut into uint8 patches in the worker, and normalised where it arrives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from evenfeed.engine.buffers import Buffers
from evenfeed.errors import ConfigError
from evenfeed.fetch.collating import collating
from evenfeed.plan.hashing import Ids
from evenfeed.plan.step import Step
from evenfeed.vision.naflex.decoding import Pixels
from evenfeed.vision.naflex.erasing import Erasing
from evenfeed.vision.naflex.fitting import Fitted
from evenfeed.vision.naflex.mixing import Mixing

Batch = tuple[dict[str, Any], Any]

_HOLES = "holes_to_erase"
_CACHED = 1 << 17  # floats for each thread that stay in its cache between two operations


@dataclass(frozen=True)
class Patchify:
    """The loader's `collate_fn`."""

    flat: bool
    mixing: Mixing | None

    def __call__(self, samples: list[Fitted]) -> Batch:
        now = collating.get()
        if now is None or now.step is None:
            raise ConfigError("This collate_fn works only inside the loader that made it.")
        step, framework, allocate = now.step, now.framework, now.allocate
        (seq_len, side), count = step.spec, len(samples)
        images = [sample.pixels for sample in samples]
        targets = framework.collate([sample.target for sample in samples], allocate)
        if self.mixing is not None:
            images, targets = self.mixing.apply(images, targets.long(), step._rows[1], step.epoch)

        patches = allocate((count, seq_len, side * side * 3), np.dtype(np.uint8))
        coords = allocate((count, seq_len, 2), np.dtype(np.int64))
        valid = np.zeros((count, seq_len), np.bool_)
        for row, image in enumerate(images):
            rows, columns = image.shape[0] // side, image.shape[1] // side
            used = rows * columns
            _cut(image, patches[row, :used], rows, columns, side)
            coords[row, :used], valid[row, :used] = _coords(rows, columns), True
            patches[row, used:], coords[row, used:] = 0, 0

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


def _cut(image: Pixels, out: Pixels, rows: int, columns: int, side: int) -> None:
    line = np.dtype((np.void, side * 3))  # a patch's row of pixels moves as one item
    lines = image.reshape(rows, side, -1).view(line)
    out.view(line).reshape(rows, columns, side)[...] = lines.swapaxes(1, 2)


@lru_cache(maxsize=1024)
def _coords(rows: int, columns: int) -> Ids:
    return np.stack(np.divmod(np.arange(rows * columns), columns), axis=1)


def transform_batch(transform: Callable[[Any, Step], Any], batch: Batch, step: Step) -> Any:
    """Run the caller's `batch_transform`, which knows nothing of what is yet to be erased."""
    holes, shape = batch[0].pop(_HOLES, None), batch[0]["patches"].shape
    result = transform(batch, step)
    inputs = result[0] if isinstance(result, tuple | list) and result else None
    patches = inputs.get("patches") if isinstance(inputs, dict) else None
    if (
        inputs is None
        or not isinstance(patches, torch.Tensor)
        or (holes and patches.shape != shape)
    ):
        raise ConfigError(
            "batch_transform must return a tuple that begins with the inputs, whose patches are "
            "still to be normalised, and with re_prob must keep their shape. Do more in your loop."
        )
    return {**inputs, _HOLES: holes}, *result[1:]


class Finish:
    """Runs in the caller, on the batch's device."""

    def __init__(
        self, mean: list[float], std: list[float], erasing: Erasing | None, mask_key: str | None
    ) -> None:
        self._arguments = mean, std, erasing, mask_key
        self._erasing, self._mask_key = erasing, mask_key
        means, stds = np.array(mean), np.array(std)
        self._line = np.stack([1 / (255 * stds), -means / stds]).astype(np.float32)
        self._lines: dict[tuple[torch.device, int], torch.Tensor] = {}
        self._buffers = Buffers(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Finish, self._arguments  # without what it keeps on devices

    def __call__(self, batch: Batch, step: Step) -> tuple[Any, ...]:
        inputs = dict(batch[0])  # a peek must leave the batch as it is
        inputs["patches"] = self._normalised(inputs["patches"])
        if (holes := inputs.pop(_HOLES, None)) and self._erasing is not None:
            self._erasing.fill(inputs["patches"], holes)
        if self._mask_key is not None:
            inputs[self._mask_key] = step.mask
        return inputs, *batch[1:]

    def _normalised(self, patches: torch.Tensor) -> torch.Tensor:
        flat = patches.flatten(2).flatten(0, 1)
        key = device, width = flat.device, flat.shape[1]
        if key not in self._lines:  # as wide as a patch: broadcasting over 3 is not vectorised
            self._lines[key] = torch.from_numpy(np.tile(self._line, width // 3)).to(device)
        slope, offset = self._lines[key]
        if device.type != "cpu":
            return torch.addcmul(offset, flat, slope).view(patches.shape)
        # Fresh pages would cost more than the arithmetic.
        out = torch.from_numpy(self._buffers.allocate(tuple(flat.shape), np.dtype(np.float32)))
        size = max(_CACHED * torch.get_num_threads() // width, 1)
        for source, part in zip(torch.split(flat, size), torch.split(out, size), strict=True):
            torch.addcmul(offset, part.copy_(source), slope, out=part)
        return out.view(patches.shape)
