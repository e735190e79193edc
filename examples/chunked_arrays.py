"""Trains a small network on signals in a compressed HDF5 file, reading each chunk once an epoch.

    python examples/chunked_arrays.py

It needs h5py. With Zarr, only the lines that open the arrays differ.
"""

import tempfile

import h5py
import numpy as np
import torch
from torch import nn

import evenfeed
from evenfeed.torch import DataLoader

SAMPLES, LENGTH, CLASSES = 4096, 64, 4


def write_signals(path):
    """Each class is a noisy wave of its own frequency. The file is sorted by class."""
    rng = np.random.default_rng(0)
    labels = np.arange(SAMPLES) * CLASSES // SAMPLES
    angles = (1 + labels[:, None]) * np.arange(LENGTH) * 0.5 + rng.uniform(0, 7, (SAMPLES, 1))
    signals = np.sin(angles) + rng.normal(0, 0.3, angles.shape)
    with h5py.File(path, "w") as file:
        options = {"chunks": (32, LENGTH), "compression": "gzip", "dtype": "float32"}
        file.create_dataset("signal", data=signals, **options)
        file.create_dataset("label", data=labels)


def train(file):
    columns = {"signal": file["signal"], "label": file["label"]}
    data = evenfeed.Chunked(columns, chunk_size=file["signal"].chunks[0])
    loader = DataLoader(data, global_batch_size=64, shuffle=True, seed=0, num_workers=2)

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv1d(1, 8, 9), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, CLASSES)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for epoch in range(2):
        correct = 0
        for batch, step in loader.steps():
            scores = model(batch["signal"][:, None])
            losses = nn.functional.cross_entropy(scores, batch["label"], reduction="none")
            (losses * step.weights).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            correct += int((scores.argmax(1) == batch["label"])[step.mask].sum())
        print(f"epoch {epoch}: accuracy {correct / len(data):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_signals(f"{folder}/signals.h5")
        with h5py.File(f"{folder}/signals.h5", "r") as file:
            train(file)
