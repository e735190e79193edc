"""evenfeed under Hugging Face Accelerate."""

from evenfeed.accelerate.preparing import prepare

__all__ = ["prepare"]
