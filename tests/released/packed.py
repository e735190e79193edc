"""States of packed rows that version 0.2.0 saved.

PYTHONPATH=THAT_CHECKOUT/src python -m tests.released.packed
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

from evenfeed import JsonLines, Loader, Mix, Packed
from tests.released.golden import FOLDER

FIXTURE = FOLDER.parent / "packed-v1"
FAILED = (12, 13, 30)


def loaders(folder, failing=(), **options):
    """`options` are for the conversations, which that version split without being told to."""

    def tokens(id):
        if id in failing:
            raise ValueError
        return [id] * (1 + id % 7)

    def chat(id):
        return {"input_ids": [id] * id, "assistant_masks": [0] + [1] * (id - 1)}

    path = Path(folder, "a.jsonl")
    if not path.exists():
        path.write_text("".join(f"{id}\n" for id in range(1, 41)))

    def text():
        return Packed(JsonLines(path, cache_dir=folder), 8, tokens=tokens)

    chats = Packed(range(1, 15), 8, tokens=chat, **options)
    sources = {"text": text(), "mix": Mix({"text": text()}, [1], 24), "chats": chats}
    return {
        name: Loader(rows, 4, shuffle=True, seed=1, on_error="skip")
        for name, rows in sources.items()
    }


def rest_of(loader):
    return [batch["input_ids"][step.mask].tolist() for batch, step in loader.steps()]


def write(folder):
    saved = {}
    # That version cached the failures, and gave each a row, which it filled once they had passed.
    loaders(folder, failing=FAILED)
    for name, loader in loaders(folder).items():
        list(itertools.islice(loader, 2))
        state = loader.state_dict()
        loader.load_state_dict(state)
        saved[name] = {"state": state, "rest": rest_of(loader)}
    FIXTURE.mkdir()
    (FIXTURE / "states.json").write_text(json.dumps(saved) + "\n")


if __name__ == "__main__":
    if FIXTURE.exists():
        sys.exit(f"{FIXTURE} is there.")
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
