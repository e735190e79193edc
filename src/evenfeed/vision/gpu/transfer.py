"""Decodes the next batch beside the model's work, on its way to the device."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from evenfeed.engine.transfer import Transfer
from evenfeed.errors import ConfigError
from evenfeed.torch.backend import Torch
from evenfeed.vision.gpu.crops import Crops


@dataclasses.dataclass(eq=False)
class DecodingTorch(Torch):
    """The backend of a loader whose batches are pairs that begin with `Crops`."""

    channels: int = 3

    def open_transfer(self) -> Transfer:
        device = self._gpu() or self.device
        if device is None or device.type not in ("cuda", "cpu"):
            raise ConfigError(
                f'decode="gpu" needs a CUDA device, and the loader has device={device}. Pass '
                'device="cuda", or device="cpu" to try the same steps slowly.'
            )
        others = super().open_transfer()
        assert others is not None
        return DecodingTransfer(others, self.channels, device)


def with_decoding(backend: Any, channels: int) -> DecodingTorch:
    fields = {field.name: getattr(backend, field.name) for field in dataclasses.fields(Torch)}
    return DecodingTorch(**fields, channels=channels)


class DecodingTransfer(Transfer):
    """It has a thread, because the decoder waits for the GPU and would hold up the trainer."""

    def __init__(self, others: Transfer, channels: int, device: torch.device) -> None:
        self._others = others
        self._channels = channels
        self._device = device
        self._thread: ThreadPoolExecutor | None = None

    def start(self, batch: Any) -> Any:
        crops, rest = batch
        if not isinstance(crops, Crops):
            raise ConfigError('With decode="gpu", the loader must keep its own collate_fn.')
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "evenfeed-decode")
        decoding = self._thread.submit(_make, crops, self._channels, self._device)
        return decoding, self._others.start(rest)

    def finish(self, started: Any) -> Any:
        decoding, rest = started
        pixels = decoding.result()
        if self._device.type == "cuda":
            # Without this, its memory could be reused while the trainer's stream still reads it.
            pixels.record_stream(torch.cuda.current_stream(self._device))
        return pixels, self._others.finish(rest)

    def can_repeat(self, batch: Any) -> bool:
        return self._others.can_repeat(batch[1])

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(cancel_futures=True)
            self._thread = None
        self._others.close()


def _make(crops: Crops, channels: int, device: torch.device) -> torch.Tensor:
    """Return the pixels once they are there. Until then, `crops` holds the worker's memory."""
    # A loader that decodes on the CPU needs neither TorchCodec nor Triton.
    from evenfeed.vision.gpu.decoder import make_pixels

    if device.type == "cpu":
        return make_pixels(crops, channels, device)
    # A new thread is on device 0, where every rank would otherwise get a CUDA context.
    torch.cuda.set_device(device)
    stream = _decoding_stream(device)
    with torch.cuda.stream(stream):
        pixels = make_pixels(crops, channels, device)
    # Without `blocking`, this thread would spin on a core while it waits.
    done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    done.record(stream)
    done.synchronize()
    return pixels


@cache
def _decoding_stream(device: torch.device) -> Any:
    """Its priority keeps the decoder's short kernels from waiting behind the model's."""
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
