"""Train a small policy on a LeRobot dataset of which each rank opens only its own episodes.

    torchrun --standalone --nproc-per-node 2 examples/robot_policy.py RUN --cpu --stop-after 100
    torchrun --standalone --nproc-per-node 3 examples/robot_policy.py RUN --cpu

The second run goes on from the first one's checkpoint. Without --root, the data is simulated.
"""

import argparse
import json
import resource
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import nn

import evenfeed.lerobot
from evenfeed.accelerate import prepare
from evenfeed.torch import DataLoader

STATE, ACTION = "observation.state", "action"
EPOCHS, HORIZON = 3, 4


def simulate(root: Path) -> None:
    """Write 24 uneven episodes of an arm that reaches for a goal, in LeRobot's format v2.1."""
    (root / "meta").mkdir(parents=True)
    (root / "data").mkdir()
    rng, first, episodes, stats = np.random.default_rng(0), 0, [], []
    for episode, length in enumerate(rng.integers(40, 200, 24).tolist()):
        start, goal = rng.normal(size=(2, 2))
        frames = np.arange(length)
        arm = goal + (start - goal) * 0.97 ** frames[:, None]
        vectors = {STATE: np.hstack([arm, [goal] * length]), ACTION: 0.03 * (goal - arm)}
        numbers = {"timestamp": frames / 10, "frame_index": frames, "index": first + frames}
        numbers |= {"episode_index": 0 * frames + episode, "task_index": 0 * frames}
        table = pa.table(numbers | {key: list(rows) for key, rows in vectors.items()})
        pq.write_table(table, root / f"data/{episode}.parquet")
        episodes.append({"episode_index": episode, "length": length})
        summary = {
            key: {name: getattr(rows, name)(0).tolist() for name in ("min", "max", "mean", "std")}
            | {"count": [length]}
            for key, rows in vectors.items()
        }
        stats.append({"episode_index": episode, "stats": summary})
        first += length

    features = {
        key: {"dtype": str(rows.dtype), "shape": rows.shape[1:] or [1]}
        for key, rows in (numbers | vectors).items()
    }
    info = {"codebase_version": "v2.1", "fps": 10, "chunks_size": 1000, "features": features}
    files = {"info.json": [info | {"data_path": "data/{episode_index}.parquet"}]}
    files |= {"episodes.jsonl": episodes, "episodes_stats.jsonl": stats}
    for name, lines in (files | {"tasks.jsonl": [{"task_index": 0, "task": "reach"}]}).items():
        (root / "meta" / name).write_text("".join(json.dumps(line) + "\n" for line in lines))


def train(
    accelerator: Accelerator, folder: Path, root: Path | None, stop_after: int | None
) -> None:
    if root is None:
        root = folder / "simulated"
        if accelerator.is_main_process and not root.exists():
            simulate(root)
        accelerator.wait_for_everyone()
    fps = evenfeed.lerobot.episodes(root, columns=[]).fps
    dataset = evenfeed.lerobot.episodes(
        root, columns=[STATE, ACTION], delta_timestamps={ACTION: [n / fps for n in range(HORIZON)]}
    )
    loader = prepare(accelerator, DataLoader(dataset, global_batch_size=48, shuffle=True, seed=0))

    def normalised(batch: dict, key: str) -> torch.Tensor:
        # With the statistics of the whole dataset, so that all ranks agree.
        mean, std = (batch[key].new_tensor(dataset.stats[key][name]) for name in ("mean", "std"))
        return (batch[key] - mean) / (std + 1e-8)

    torch.manual_seed(0)
    [inputs], [outputs] = (dataset.features[key]["shape"] for key in (STATE, ACTION))
    policy = nn.Sequential(nn.Linear(inputs, 64), nn.GELU(), nn.Linear(64, HORIZON * outputs))
    policy, optimizer = accelerator.prepare(policy, torch.optim.Adam(policy.parameters(), 3e-3))
    if (checkpoint := folder / "checkpoint").exists():
        accelerator.load_state(checkpoint)
        accelerator.print(f"Resumed at epoch {loader.epoch}, batch {loader.index}")

    for batch, step in loader.steps(EPOCHS - loader.epoch):
        actions = policy(normalised(batch, STATE)).unflatten(1, (HORIZON, outputs))
        errors = (actions - normalised(batch, ACTION)).square().mean(2)
        losses = (errors * ~batch[f"{ACTION}_is_pad"]).mean(1)
        loss = (losses * step.weights).sum()
        accelerator.backward(loss * step.loss_scale)
        optimizer.step()
        optimizer.zero_grad()
        if step.update % 50 == 0:
            accelerator.print(f"update {step.update}: loss {accelerator.reduce(loss.detach()):.4f}")
        if step.update + 1 == stop_after:
            accelerator.save_state(checkpoint)
            break

    share = dataset.group_sizes[dataset.groups].sum() / len(dataset)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (
        20 if sys.platform == "darwin" else 10
    )
    opened = [dataset.episode_indices[group] for group in dataset.groups]
    mine = f"episodes {opened}, {share:.0%} of the frames, {peak} MiB at most in all"
    for rank, line in enumerate(gather_object([mine])):
        accelerator.print(f"rank {rank}: {line}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
    parser.add_argument("--root", type=Path, help=f"a LeRobot folder with {STATE} and {ACTION}")
    parser.add_argument("--stop-after", type=int, help="save and stop after this many updates")
    parser.add_argument("--cpu", action="store_true")
    args = parser.parse_args()
    accelerator = Accelerator(cpu=args.cpu)
    train(accelerator, args.folder, args.root, args.stop_after)
    accelerator.end_training()


if __name__ == "__main__":
    main()
