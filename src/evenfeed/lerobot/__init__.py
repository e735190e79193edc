"""LeRobot datasets, read without the lerobot package, and on each rank only in part."""

from evenfeed.lerobot.dataset import Episodes, episodes

__all__ = ["Episodes", "episodes"]
