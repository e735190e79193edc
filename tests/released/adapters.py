"""Checkpoints of `accelerator.prepare` and of torch.distributed.checkpoint, in the second epoch.

    python -m tests.released.adapters

Run with version 0.2.0, this adds new entries to the fixture. It never rewrites one that is there.
Only the loader's part is kept, as JSON, so the fixture fits any version of those libraries.
"""

import json
import tempfile
from pathlib import Path

import accelerate
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from evenfeed import Stream
from evenfeed.accelerate import prepare
from evenfeed.torch import DataLoader
from tests import streams
from tests.released.frameworks import read_files, replace_files
from tests.released.golden import FOLDER
from tests.released.sampling import GivesPlaces
from tests.support import lists, take, through_json
from tests.torch import samplers
from tests.torch.test_iterables import RewindsWithState

FIXTURE = FOLDER.parent / "adapter-states-v2.json"
TAKEN = 2
LOADERS = {
    "shuffled": lambda: DataLoader(range(9), 2, shuffle=True),
    "sampler": lambda: DataLoader(range(9), 2, sampler=samplers.FromGlobals(9, "numpy")),
    "sampler's state": lambda: DataLoader(range(9), 2, sampler=GivesPlaces(9)),
    "batch sampler": lambda: DataLoader(range(9), batch_sampler=samplers.Ragged(9)),
    "iterable": lambda: DataLoader(RewindsWithState(), 3),
    "stream": lambda: DataLoader(Stream(streams.Stateful(9), shuffle_buffer=4), 2, shuffle=True),
}


def rest_after(save, loader):
    list(loader)
    batches = iter(loader)
    take(batches, TAKEN)
    save()
    return lists(batches) + lists(loader)


class InPlace:
    """The script skips the batches that it had taken."""

    is_stateful = False

    def train(self, build, folder):
        accelerator, loader = self.prepared(build)
        rest = rest_after(lambda: accelerator.save_state(str(folder)), loader)
        return {"stored": read_files(folder), "rest": rest}

    def resume(self, build, folder, saved):
        replace_files(folder, saved["stored"])
        accelerator, loader = self.prepared(build)
        accelerator.load_state(str(folder))
        return lists(self.first_pass(accelerator, loader)) + lists(loader)

    def accelerator(self):
        options = accelerate.DataLoaderConfiguration(use_stateful_dataloader=self.is_stateful)
        return accelerate.Accelerator(cpu=True, dataloader_config=options)

    def prepared(self, build):
        accelerator = self.accelerator()
        return accelerator, accelerator.prepare(build())

    def first_pass(self, accelerator, loader):
        return accelerator.skip_first_batches(loader, TAKEN)


class InPlaceStateful(InPlace):
    is_stateful = True

    def first_pass(self, accelerator, loader):
        return loader


class OwnPrepare(InPlace):
    def prepared(self, build):
        accelerator = self.accelerator()
        return accelerator, prepare(accelerator, build())

    def first_pass(self, accelerator, loader):
        return loader


class DistributedCheckpoint:
    def train(self, build, folder):
        loader = build()
        rest = rest_after(lambda: dcp.save({"loader": loader}, checkpoint_id=folder), loader)
        dcp_to_torch_save(folder, folder / "whole.pt")
        return {"stored": torch.load(folder / "whole.pt"), "rest": rest}

    def resume(self, build, folder, saved):
        dcp.save(saved["stored"], checkpoint_id=folder / "released")
        loader = build()
        dcp.load({"loader": loader}, checkpoint_id=folder / "released")
        return lists(loader) + lists(loader)


ADAPTERS = {
    "accelerator.prepare": InPlace(),
    "use_stateful_dataloader": InPlaceStateful(),
    "evenfeed's prepare": OwnPrepare(),
    "torch.distributed.checkpoint": DistributedCheckpoint(),
}
CASES = {
    f"{adapter}: {loader}": (ADAPTERS[adapter], LOADERS[loader])
    for adapter in ADAPTERS
    for loader in LOADERS
}


def save(case):
    adapter, build = CASES[case]
    with tempfile.TemporaryDirectory() as folder:
        entry = adapter.train(build, Path(folder))
    assert through_json(entry) == entry, f"JSON cannot hold the checkpoint of {case}."
    return entry


if __name__ == "__main__":
    saved = json.loads(FIXTURE.read_text()) if FIXTURE.exists() else {}
    saved |= {case: save(case) for case in CASES if case not in saved}
    lines = [f"{json.dumps(case)}: {json.dumps(entry)}" for case, entry in saved.items()]
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
