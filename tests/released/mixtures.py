"""Mixtures whose states were saved by version 0.2.0, in which sources took turns by another rule.

    python -m tests.released.mixtures

Run with that version, this writes the fixture. It refuses to rewrite one that is there.
"""

import json
import sys

from evenfeed import Loader, Mix
from tests.released.golden import FOLDER
from tests.support import flat, lists, take

FIXTURE = FOLDER.parent / "mixtures-v2.json"
STAGES = [(0, [5, 1, 1, 1]), (17, [1, 0, 3, 3]), (40, [2, 2, 2, 7])]


def sources(names):
    """A sample's thousands tell its source, and none is gone through twice."""
    return {name: range(1000 * name, 1000 * name + 900) for name in names}


def nested():
    innermost = Mix(sources(range(4)), STAGES, 25)
    inner = Mix({"innermost": innermost, **sources(range(4, 9))}, [5, 1, 1, 1, 1, 1], 33)
    return Mix({"inner": inner, **sources([9])}, [4, 1], 70)


# Each run loads the state of the one before. The last is repeated by the tests.
RUNS = {
    "two sources": lambda: [Mix(list(sources(range(2)).values()), [3, 1], 70)],
    "many sources": lambda: [Mix(sources(range(41)), [40] + [1] * 40, 70)],
    "stages": lambda: [Mix(sources(range(4)), STAGES, 70)],
    "a source that left": lambda: [
        Mix(sources(range(9)), [8] + [1] * 8, 70),
        Mix(sources(range(1, 9)), [7] + [1] * 7, 70),
    ],
    "nested": lambda: [nested()],
}


def loader_of(mix):
    return Loader(mix, 7, shuffle=True, seed=3)


def samples_of(loader, steps):
    return flat(lists(take(loader.forever(), steps)))


def save(name):
    seen, state = [], None
    for mix in RUNS[name]():
        loader = loader_of(mix)
        if state:
            loader.load_state_dict(state)
        seen += samples_of(loader, 13)
        state = loader.state_dict()
    return {"state": state, "seen": seen}


if __name__ == "__main__":
    if FIXTURE.exists():
        sys.exit(f"{FIXTURE} is there.")
    lines = [f"{json.dumps(name)}: {json.dumps(save(name))}" for name in RUNS]
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
