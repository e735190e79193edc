"""Batches reach JAX's default device, which is the CPU except under `make test-gpu`."""

import importlib.util
import os
import subprocess
import sys
import unittest

# JAX takes most of a GPU's memory and makes forks unsafe, so it gets a process of its own.
PROGRAM = """
import jax, jax.numpy as jnp, numpy as np
from evenfeed.jax import DataLoader

def image(id, _):
    return {"pixels": np.full((3, 224, 224), id, np.float32), "backend": jax.default_backend()}

work = jnp.ones((64, 64) if jax.default_backend() == "cpu" else (4096, 4096))
extremes = jax.jit(lambda x: jnp.stack([x.min((1, 2, 3)), x.max((1, 2, 3))]))
found, rows = [], 8 * jax.device_count()
for batch in DataLoader(range(40 * rows), rows, transform=image, num_workers=2):
    work @ work
    found.append(extremes(batch["pixels"]))
    assert set(batch["backend"]) == {"cpu"}
assert jnp.concatenate(found, 1).tolist() == [list(range(40 * rows))] * 2
print(found[0].devices().pop().platform)
"""


ON_CPU = os.environ["JAX_PLATFORMS"] == "cpu"


@unittest.skipUnless(importlib.util.find_spec("jax"), "needs JAX")
@unittest.skipUnless(ON_CPU or importlib.util.find_spec("jax_plugins"), "needs JAX's CUDA plugin")
class Delivery(unittest.TestCase):
    def test_batches_reach_a_busy_device_intact_and_workers_stay_off_it(self):
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        command = [sys.executable, "-c", PROGRAM]
        run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
        assert run.returncode == 0, run.stderr
        assert run.stdout == ("cpu\n" if ON_CPU else "gpu\n")
