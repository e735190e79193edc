"""The place in an epoch of filled buckets at which a mixture's weights changed."""

import base64
import zlib
from typing import NamedTuple

import numpy as np

from evenfeed.util.arrays import Ids


class Cut(NamedTuple):
    """Steps over lanes are dealt a stretch at a time, and the new weights change that stretch.

    So the steps before `step` can no longer be worked out, and a state lists what they left of the
    positions before `start`. The stretches begin anew there.
    """

    epoch: int
    step: int
    start: int
    waiting: str

    def waiting_positions(self) -> Ids:
        gaps = np.frombuffer(zlib.decompress(base64.b64decode(self.waiting)), "<i8")
        return gaps.cumsum()


def as_text(positions: Ids) -> str:
    gaps = np.diff(positions, prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(gaps.tobytes())).decode()
