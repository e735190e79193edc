"""Reads LeRobot datasets without the lerobot package. Each rank loads only its own part."""

from evenfeed.util import versions

versions.require("lerobot")

from evenfeed.lerobot.dataset import Episodes, episodes

__all__ = ["Episodes", "episodes"]
