"""Train with Ray Train, stop within an epoch, and go on with another number of workers.

    python examples/with_ray_train.py                  # starts a cluster on this machine
    python examples/with_ray_train.py --address auto --storage /shared/runs

Each training worker has a loader, which finds its rank and makes its batches in Ray actors.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from local_ray import local_cluster
from torch import nn

from evenfeed.torch import DataLoader

SAMPLES = 997
FEATURES = 16
CLASSES = 4
GLOBAL_BATCH_SIZE = 24
STEPS_IN_AN_EPOCH = 42


class Points:
    """Made-up points, with fresh noise at each reading."""

    def __init__(self) -> None:
        self.points = torch.randn(SAMPLES, FEATURES, generator=torch.Generator().manual_seed(0))
        self.labels = self.points[:, :CLASSES].argmax(1)

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> dict:
        point = self.points[index] + 0.3 * torch.randn(FEATURES)
        return {"point": point, "label": self.labels[index], "index": index}


def train(config: dict) -> None:
    import ray.train.torch

    loader = DataLoader(
        Points(),
        # A global size gives the same steps on any number of workers.
        global_batch_size=GLOBAL_BATCH_SIZE,
        shuffle=True,
        seed=0,
        num_workers=1,
        worker_type="ray",
        persistent_workers=True,
        device=ray.train.torch.get_device(),
    )
    torch.manual_seed(0)
    model = nn.Linear(FEATURES, CLASSES)
    parallel = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    uses = torch.zeros(SAMPLES, dtype=torch.int64)

    # After a failure, Ray Train gives the run's own latest checkpoint.
    if checkpoint := ray.train.get_checkpoint() or config["resume_from"]:
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"), map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        uses = saved["uses"]

    for batch, step in loader.steps(epochs=None):
        logits = parallel(batch["point"])
        losses = nn.functional.cross_entropy(logits, batch["label"], reduction="none")
        loss = (losses * step.weights).sum()
        (loss * step.loss_scale).backward()
        optimizer.step()
        optimizer.zero_grad()

        loss = loss.detach()
        used = torch.bincount(batch["index"][step.mask], minlength=SAMPLES)
        dist.all_reduce(loss)
        dist.all_reduce(used)
        uses += used.cpu()
        if step.update + 1 >= config["updates"]:
            break

    states = {name: part.state_dict() for name, part in parts.items()}
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        # The loader's state is the same on every rank, so one copy is enough.
        if dist.get_rank() == 0:
            torch.save({**states, "uses": uses}, Path(folder, "state.pt"))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report({"loss": loss.item(), "uses": uses.bincount().tolist()}, checkpoint)
    loader.close()


def fit(workers: int, updates: int, storage: str, resume_from: object = None) -> object:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    result = TorchTrainer(
        train,
        train_loop_config={"updates": updates, "resume_from": resume_from},
        scaling_config=ScalingConfig(num_workers=workers),
        run_config=RunConfig(storage_path=storage),
    ).fit()
    print(f"{workers} worker(s), after update {updates}: loss {result.metrics['loss']:.4f}")
    for times, samples in enumerate(result.metrics["uses"]):
        if samples:
            print(f"  Trained on {times} times: {samples} of {SAMPLES} samples")
    return result.checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description="Resume Ray Train on another number of workers.")
    parser.add_argument("--address", help="of a running cluster that has four free CPUs")
    parser.add_argument("--storage", help="a folder or URL that every node can reach")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        storage = args.storage or stack.enter_context(tempfile.TemporaryDirectory())
        if args.address:
            import ray

            ray.init(args.address)
        else:
            stack.enter_context(local_cluster(num_cpus=4))
        checkpoint = fit(2, STEPS_IN_AN_EPOCH + 10, storage)
        fit(1, 3 * STEPS_IN_AN_EPOCH, storage, resume_from=checkpoint)


if __name__ == "__main__":
    main()
