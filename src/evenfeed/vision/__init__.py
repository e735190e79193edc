"""Images. Each name imports the packages that it needs on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from evenfeed.vision.folder import ImageFolder

if TYPE_CHECKING:
    from evenfeed.vision.naflex import naflex_loader

__all__ = ["ImageFolder", "naflex_loader"]

_NAFLEX_NEEDS = ("cv2", "PIL", "torch", "timm")


def __getattr__(name: str) -> Any:
    if name != "naflex_loader":
        raise AttributeError(f"module 'evenfeed.vision' has no attribute {name!r}")
    for package in _NAFLEX_NEEDS:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise ImportError(
                f"naflex_loader could not import {package} ({error}). Install the naflex extra: "
                'pip install "evenfeed[naflex]".'
            ) from error
    from evenfeed.vision.naflex import naflex_loader

    return naflex_loader
