"""Train with DDP, get killed in mid-epoch, resume on another number of ranks, and prove it.

    python examples/resume_on_other_ranks.py                 # scikit-learn's digits
    python examples/resume_on_other_ranks.py --images FOLDER # one subfolder per class

The script launches itself three times under torchrun. `train` is the part to copy.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the process group from ending.
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, Subset, TensorDataset

from evenfeed.torch import DataLoader

GLOBAL_BATCH_SIZE = 48
SIDE = 8  # pixels


class Samples(Dataset):
    """An ordinary dataset. Its noise comes from torch's global generator."""

    def __init__(self, pairs: Dataset, noise: float) -> None:
        self.pairs, self.noise = pairs, noise

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> dict:
        image, label = self.pairs[index]
        image = image + self.noise * torch.randn_like(image)
        return {"image": image, "label": label, "index": index}


def load_data(folder: Path | None) -> tuple[Samples, Samples, int]:
    """The training set, the test set, and the number of classes."""
    if folder is None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
        pairs, classes = TensorDataset(images, torch.tensor(digits.target)), 10
    else:
        from torchvision import datasets, transforms

        shrink = transforms.Compose([transforms.Resize((SIDE, SIDE)), transforms.ToTensor()])
        pairs = datasets.ImageFolder(folder, shrink)
        classes = len(pairs.classes)
    training = Subset(pairs, [i for i in range(len(pairs)) if i % 5])
    return Samples(training, 0.05), Samples(Subset(pairs, range(0, len(pairs), 5)), 0), classes


def train(args: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    training, test, classes = load_data(args.images)
    loader = DataLoader(
        training, global_batch_size=GLOBAL_BATCH_SIZE, shuffle=True, seed=0, num_workers=1
    )

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1 if args.images is None else 3, 16, 3, padding=1),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(16 * SIDE * SIDE, classes),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    seen = torch.zeros(len(training), dtype=torch.int64)  # for the proof: uses of each sample

    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])  # one state, whatever the number of ranks
        seen = saved["seen"]
        say(f"resumed at epoch {loader.epoch}, batch {loader.index} of {len(loader)}")

    def save(**more: object) -> None:
        if dist.get_rank() == 0:
            parts = {"model": model, "optimizer": optimizer, "loader": loader}
            states = {name: part.state_dict() for name, part in parts.items()}
            unfinished = args.checkpoint.with_suffix(".tmp")
            torch.save({**states, "seen": seen, **more}, unfinished)
            unfinished.replace(args.checkpoint)  # a kill never leaves half a file

    parallel = DistributedDataParallel(model)
    last_update = args.epochs * len(loader) - 1
    for batch, step in loader.steps(epochs=args.epochs - loader.epoch):
        losses = nn.functional.cross_entropy(
            parallel(batch["image"]), batch["label"], reduction="none"
        )
        # The exact mean over the update's real samples, however they are split or padded.
        ((losses * step.weights).sum() * step.loss_scale).backward()
        optimizer.step()
        optimizer.zero_grad()

        uses = torch.bincount(batch["index"][step.mask], minlength=len(seen))
        dist.all_reduce(uses)
        seen += uses
        if args.die and step.update == last_update // 2:
            say(f"SIGKILL in epoch {step.epoch}, after batch {step.index}")
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        if step.update % 5 == 0:
            save()

    save(score=evaluate(model, test))
    del parallel  # It holds on to the process group.
    dist.barrier()  # PyTorch 2.5 and 2.6 can hang if the group ends right after a reduction.
    dist.destroy_process_group()


@torch.no_grad()
def evaluate(model: nn.Module, test: Samples) -> list[int]:
    """How many samples are classified correctly, and how many there are."""
    score = torch.zeros(2, dtype=torch.int64)
    for batch, step in DataLoader(test, 32, distributed=True).steps():
        correct = (model(batch["image"]).argmax(1) == batch["label"])[step.mask]
        score += torch.tensor([correct.sum(), len(correct)])
    dist.all_reduce(score)
    return score.tolist()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(f"   {text}", flush=True)


def launch(ranks: int, checkpoint: Path, *, die: bool = False) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", __file__, *sys.argv[1:]]
    command += [f"--checkpoint={checkpoint}", *(["--die"] if die else [])]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
    if run.returncode and not (die and "SIGKILL" in run.stderr):
        sys.exit(run.stderr)


def demonstrate(args: argparse.Namespace) -> None:
    try:
        training, test, _ = load_data(args.images)
    except OSError as error:
        sys.exit(f"{error}\n--images takes a folder with one subfolder of images per class.")
    with tempfile.TemporaryDirectory() as folder:
        whole, broken = Path(folder, "whole.pt"), Path(folder, "broken.pt")
        print(f"1. Train {args.epochs} epochs on {args.ranks} ranks, undisturbed", flush=True)
        launch(args.ranks, whole)
        print("2. Train again, and die half way", flush=True)
        launch(args.ranks, broken, die=True)
        print(f"3. Resume on {args.resume_ranks} ranks", flush=True)
        launch(args.resume_ranks, broken)
        reference, resumed = torch.load(whole), torch.load(broken)

    weights, expected = (
        nn.utils.parameters_to_vector(run["model"].values()) for run in (resumed, reference)
    )
    distance = float((weights - expected).norm() / expected.norm())
    times, samples = resumed["seen"].unique(return_counts=True)
    correct, tested = resumed["score"]
    print()
    for count, how_many in zip(times.tolist(), samples.tolist(), strict=True):
        print(f"Trained on {count} times: {how_many} of {len(training)} samples")
    print(f"Tested on {tested} of {len(test)} samples: {correct / tested:.1%} correct")
    print(f"Relative distance from the undisturbed run's weights: {distance:.1e}")
    if times.tolist() != [args.epochs] or tested != len(test) or not distance < 1e-4:
        sys.exit("The resumed run differs from the undisturbed one.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=Path, help="a folder with one subfolder per class")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=2, choices=(1, 2, 3, 4, 6, 8))
    parser.add_argument("--resume-ranks", type=int, default=3, choices=(1, 2, 3, 4, 6, 8))
    parser.add_argument("--checkpoint", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--die", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    (train if args.checkpoint else demonstrate)(args)


if __name__ == "__main__":
    main()
