"""A replacement for `torch.utils.data.DataLoader`: change one import."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "evenfeed.torch needs PyTorch: pip install torch. evenfeed.Loader works without it.",
        name="torch",
    ) from error

from evenfeed.util import versions

versions.require("torch")

from evenfeed.torch.loader import DataLoader

__all__ = ["DataLoader"]
