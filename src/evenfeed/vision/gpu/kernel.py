"""One Triton kernel, which resizes a batch of images of any sizes along one axis.

It computes what `resizing.py` does. Two launches make a crop, and a third can mix the crops.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from evenfeed.vision.boxes import Box, Span

_BYTES_OF_A_BLOCK = 512
# The interpreter pays for each operation and not for each byte, so its blocks are large.
_MOST_INTERPRETED_BYTES = 1 << 14


class View(NamedTuple):
    """Where an image's bytes are on the device. Its maker keeps them alive until the launch."""

    address: int
    height: int
    width: int
    row_step: int
    column_step: int
    channel_step: int

    def part(self, box: Box) -> "View":
        address = self.address + box.top * self.row_step + box.left * self.column_step
        return View(address, box.height, box.width, *self[3:])

    def transposed(self) -> "View":
        address, height, width, row_step, column_step, channel_step = self
        return View(address, width, height, column_step, row_step, channel_step)


class Resize(NamedTuple):
    """`span` of the source fills the target along one axis. On the other, their sizes are equal."""

    source: View
    target: View
    span: Span
    radius: int
    kept: float = 0.0  # This share of the target's old values stays.


def launch(resizes: Sequence[Resize], channels: int, device: torch.device, *, across: bool) -> None:
    """Resize across the columns, or else down the rows, on the device's current stream."""
    integers = np.array([(*each.source, *each.target, each.radius) for each in resizes], np.int64)
    floats = np.array([(*each.span, each.kept) for each in resizes], np.float32)
    # CUDA has read pageable memory by the time that such a copy returns.
    tables = [torch.from_numpy(each).to(device, non_blocking=True) for each in (integers, floats)]
    most = channels * max(1, *(each.target.height * each.target.width for each in resizes))
    if device.type == "cuda":
        grid = (triton.cdiv(most, _BYTES_OF_A_BLOCK) * len(resizes),)
        _compiled[grid](*tables, len(resizes), channels, across, _BYTES_OF_A_BLOCK)
        return
    block = min(triton.next_power_of_2(most), _MOST_INTERPRETED_BYTES)
    grid = (triton.cdiv(most, block) * len(resizes),)
    with _interpreter_lock:
        _interpreted[grid](*tables, len(resizes), channels, across, block)


def _resize(  # type: ignore[no-untyped-def]
    integers, floats, count, channels: tl.constexpr, across: tl.constexpr, block: tl.constexpr
):
    """Each program makes one block of one target's bytes. Triton reads the annotations."""
    # The grid has one axis, because CUDA allows only 65,535 programs along the others.
    blocks = tl.num_programs(0) // count
    integers += 13 * (tl.program_id(0) // blocks)
    floats += 4 * (tl.program_id(0) // blocks)
    start = tl.program_id(0) % blocks * block
    height = tl.load(integers + 7).to(tl.int32)
    width = tl.load(integers + 8).to(tl.int32)
    if start >= height * width * channels:
        return

    at = start + tl.arange(0, block)
    exists = at < height * width * channels
    y = at // channels // width
    x = at // channels % width
    channel = at % channels

    source = tl.load(integers).to(tl.pointer_type(tl.uint8)) + channel * tl.load(integers + 5)
    if across:
        source += y * tl.load(integers + 3)
        source_length = tl.load(integers + 2)
        tap_step = tl.load(integers + 4)
        index = x
        length = width
    else:
        source += x * tl.load(integers + 4)
        source_length = tl.load(integers + 1)
        tap_step = tl.load(integers + 3)
        index = y
        length = height

    index = tl.where(tl.load(floats + 2) > 0, length - 1 - index, index)  # This is the flip.
    step = tl.load(floats + 1) / length
    centre = tl.load(floats) + (index + 0.5) * step
    # In shrinking, the filter widens, so that it takes in every pixel of the source.
    stretch = tl.maximum(step, 1.0)
    radius = tl.load(integers + 12).to(tl.float32)
    first = tl.floor(centre - radius * stretch + 0.5).to(tl.int32)
    total = tl.full([block], 0, tl.float32)
    weights = tl.full([block], 0, tl.float32)
    taps = tl.ceil(2 * radius * stretch).to(tl.int32)
    tap = 0
    # The interpreter of Triton 3.6 cannot make a `range` of a tensor under a recent NumPy.
    while tap < taps:
        place = first + tap
        distance = tl.abs(place + 0.5 - centre) / stretch
        # These two are the pieces of the Catmull-Rom spline.
        near = 1 - distance * distance * (2.5 - 1.5 * distance)
        far = -0.5 * (distance - 1) * (distance - 2) * (distance - 2)
        weight = tl.where(radius == 1, 1 - distance, tl.where(distance < 1, near, far))
        takes_part = exists & (place >= 0) & (place < source_length) & (distance < radius)
        weight = tl.where(takes_part, weight, 0.0)
        total += weight * tl.load(source + place * tap_step, takes_part, 0).to(tl.float32)
        weights += weight
        tap += 1
    value = tl.minimum(tl.maximum(total / tl.where(exists, weights, 1.0), 0.0), 255.0)

    target = tl.load(integers + 6).to(tl.pointer_type(tl.uint8)) + channel * tl.load(integers + 11)
    target += y * tl.load(integers + 9) + x * tl.load(integers + 10)
    kept = tl.load(floats + 3)
    if kept > 0:
        value = kept * tl.load(target, exists, 0).to(tl.float32) + (1 - kept) * value
    tl.store(target, (value + 0.5).to(tl.uint8), exists)


# Triton would compile it again for a count that is 1, or a multiple of 16.
_compiled: Any = triton.jit(_resize, do_not_specialize=["count"])
# TRITON_INTERPRET=1 would do this to all of the program's kernels.
_interpreted: Any = InterpretedFunction(_resize)
_interpreter_lock = threading.Lock()  # The interpreter keeps its state in globals.
