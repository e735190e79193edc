"""Sets a loader up for its argument `decode`, and says when "gpu" is worth trying."""

import importlib
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from evenfeed.config import Config
from evenfeed.errors import ConfigError
from evenfeed.stats import Stats
from evenfeed.torch import DataLoader
from evenfeed.util import checks, versions
from evenfeed.vision.gpu.transfer import with_decoding

Decode = Literal["cpu", "gpu"]

_NEED_PIXELS = {
    "augment": "It needs PIL images. In timm's functions, color_jitter, auto_augment, "
    "grayscale_prob and gaussian_blur_prob make one, and color_jitter is on unless you pass 0",
    "batch_transform": "It runs in the workers, which then have no pixels",
}


class Decoding(NamedTuple):
    channels: int
    on_gpu: bool
    suggests_gpu: bool


def choose_decoding(decode: Decode, channels: int, **hooks: Any) -> Decoding:
    given = [name for name, hook in hooks.items() if hook is not None]
    if checks.one_of("decode", decode, ("cpu", "gpu")) == "cpu":
        return Decoding(channels, on_gpu=False, suggests_gpu=not given)
    if given:
        raise ConfigError(
            f'decode="gpu" takes no {given[0]}. {_NEED_PIXELS[given[0]]}. Do that work in a '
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
    return Decoding(channels, on_gpu=True, suggests_gpu=False)


class DecodingLoader(DataLoader[Any]):
    """What the loaders of images share. Lightning builds a copy from these same arguments."""

    def __init__(self, dataset: Any, decoding: Decoding, **rest: Any) -> None:
        self._decoding = decoding
        super().__init__(dataset, **rest)

    def _set_up(self, dataset: Any, config: Config, data: Any) -> None:
        if self._decoding.on_gpu:
            config = replace(config, backend=with_decoding(config.backend, self._decoding.channels))
        super()._set_up(dataset, config, data)

    def stats(self) -> Stats:
        stats = super().stats()
        if not self._decoding.suggests_gpu:
            return stats
        return replace(stats, transform_advice='with a CUDA device, decode there with decode="gpu"')
