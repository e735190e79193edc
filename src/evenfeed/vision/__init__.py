"""Tools for images. Each name imports the packages that it needs on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from evenfeed.util import versions
from evenfeed.vision.folder import ImageFolder

if TYPE_CHECKING:
    from evenfeed.vision.crop_flip import CropFlipNormalize
    from evenfeed.vision.cropping import ResizedCrop
    from evenfeed.vision.loader import image_loader
    from evenfeed.vision.naflex.loader import naflex_loader
    from evenfeed.vision.timm_loaders import create_loader, create_naflex_loader

__all__ = [
    "CropFlipNormalize",
    "ImageFolder",
    "ResizedCrop",
    "create_loader",
    "create_naflex_loader",
    "image_loader",
    "naflex_loader",
]

# Each name has its module, and the extras that install what it needs.
_LAZY = {
    "CropFlipNormalize": ("crop_flip", "vision extra"),
    "ResizedCrop": ("cropping", "vision extra"),
    "image_loader": ("loader", "vision and torch extras"),
    "naflex_loader": ("naflex.loader", "naflex extra"),
    "create_loader": ("timm_loaders", "naflex extra"),
    "create_naflex_loader": ("timm_loaders", "naflex extra"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'evenfeed.vision' has no attribute {name!r}")
    module, extras = _LAZY[name]
    versions.require("vision")
    if "naflex" in extras:
        versions.require("naflex")
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    except ImportError as error:
        raise ImportError(f"{name} needs evenfeed's {extras}. Install that: {error}.") from error
