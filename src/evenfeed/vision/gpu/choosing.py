"""Checks the argument `decode`, and says when "gpu" is worth trying."""

import importlib
from dataclasses import replace
from typing import Any, Literal

from evenfeed.errors import ConfigError
from evenfeed.stats import Stats
from evenfeed.torch import DataLoader
from evenfeed.util import checks, versions

Decode = Literal["cpu", "gpu"]

_NEED_PIXELS = {
    "augment": "It needs PIL images. In timm's functions, color_jitter, auto_augment, "
    "grayscale_prob and gaussian_blur_prob make one, and color_jitter is on unless you pass 0",
    "batch_transform": "It runs in the workers, which then have no pixels",
}


def is_on_gpu(decode: Decode, **hooks: Any) -> bool:
    if checks.one_of("decode", decode, ("cpu", "gpu")) == "cpu":
        return False
    for name, hook in hooks.items():
        if hook is not None:
            raise ConfigError(
                f'decode="gpu" takes no {name}. {_NEED_PIXELS[name]}. Do that work in a '
                'device_transform, or pass decode="cpu".'
            )
    versions.require("gpu-decode")
    try:
        importlib.import_module("evenfeed.vision.gpu.decoder")
    # TorchCodec raises the other two if it was built for another PyTorch or CUDA.
    except (ImportError, OSError, RuntimeError) as error:
        raise ImportError(
            f'decode="gpu" needs evenfeed\'s gpu-decode extra. Install that: {error}.'
        ) from error
    return True


class SuggestsGpu(DataLoader[Any]):
    """A loader of images, whose `transform` spends its time on decoding."""

    suggests_gpu = False  # It is True if the loader decodes on the CPU, and does not have to.

    def stats(self) -> Stats:
        stats = super().stats()
        if not self.suggests_gpu:
            return stats
        return replace(stats, transform_advice='with a CUDA device, decode there with decode="gpu"')
