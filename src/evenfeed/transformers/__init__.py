"""evenfeed under Hugging Face's `Trainer`: change one import, or add one base class."""

from evenfeed.util import versions

versions.require("transformers")

from evenfeed.transformers.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
