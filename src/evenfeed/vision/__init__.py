"""Tools for images. Each name imports the packages that it needs on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from evenfeed.vision.folder import ImageFolder

if TYPE_CHECKING:
    from evenfeed.vision.crop_flip import CropFlipNormalize
    from evenfeed.vision.naflex.loader import naflex_loader

__all__ = ["CropFlipNormalize", "ImageFolder", "naflex_loader"]

_LAZY = {"CropFlipNormalize": ("crop_flip", "vision"), "naflex_loader": ("naflex.loader", "naflex")}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'evenfeed.vision' has no attribute {name!r}")
    module, extra = _LAZY[name]
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    except ImportError as error:
        raise ImportError(f"{name} needs evenfeed's {extra} extra. Install it: {error}.") from error
