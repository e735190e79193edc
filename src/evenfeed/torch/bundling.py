"""Takes a batch's small tensors to a device in one copy, since each call costs the trainer time."""

import ctypes

import torch

from evenfeed.util.arrays import ceil_div

# Gathering a larger tensor would take longer than the call that it saves.
_LARGEST = 64 << 10
# Kernels are fastest on addresses that are aligned like those from PyTorch's allocator.
_ALIGNMENT = 512


def copy_all(
    tensors: list[torch.Tensor], device: torch.device
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Queue copies on the current stream. Return them, and the tensors that own their memory."""
    offsets: dict[int, int] = {}
    size = 0
    for number, tensor in enumerate(tensors):
        if _fits_bundle(tensor):
            offsets[number] = size
            size += ceil_div(tensor.nbytes, _ALIGNMENT) * _ALIGNMENT
    if len(offsets) < 2:
        copies = [tensor.to(device, non_blocking=True) for tensor in tensors]
        return copies, copies

    # PyTorch does not reuse its own pinned memory until the copy has read it.
    gathered = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    for number, offset in offsets.items():
        tensor = tensors[number]
        ctypes.memmove(gathered.data_ptr() + offset, tensor.data_ptr(), tensor.nbytes)
    arrived = gathered.to(device, non_blocking=True)

    bundles: dict[torch.dtype, torch.Tensor] = {}
    copies = []
    alone = []
    for number, tensor in enumerate(tensors):
        if number not in offsets:
            alone.append(tensor.to(device, non_blocking=True))
            copies.append(alone[-1])
            continue
        if tensor.dtype not in bundles:
            # torch.save refuses tensors of several types that share their memory.
            bundles[tensor.dtype] = (arrived.clone() if bundles else arrived).view(tensor.dtype)
        start = offsets[number] // tensor.itemsize
        view = bundles[tensor.dtype].as_strided(tensor.shape, tensor.stride(), start)
        # Without `data`, autograd would take an edit of one tensor for an edit of them all.
        copies.append(view.data)
    return copies, [*bundles.values(), *alone]


def _fits_bundle(tensor: torch.Tensor) -> bool:
    has_plain_bytes = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return has_plain_bytes and 0 < tensor.nbytes <= _LARGEST
