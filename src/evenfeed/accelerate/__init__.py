"""evenfeed under Hugging Face Accelerate."""

from evenfeed.util import versions

versions.require("accelerate")

from evenfeed.accelerate.preparing import prepare

__all__ = ["prepare"]
