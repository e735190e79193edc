"""Batches reach a busy accelerator intact. Without one, the same program runs on the CPU."""

import importlib.util
import pkgutil
import shutil

import pytest

from tests.support import run_script

PROGRAM = """
    import os, sys
    os.environ["JAX_PLATFORMS"] = sys.argv[1]
    import jax, jax.numpy as jnp, numpy as np
    from evenfeed.jax import DataLoader

    def image(id, _):
        return {"pixels": np.full((3, 224, 224), id, np.float32), "backend": jax.default_backend()}

    work = jnp.ones((4096, 4096) if sys.argv[1] == "cuda" else (64, 64))
    extremes = jax.jit(lambda x: jnp.stack([x.min((1, 2, 3)), x.max((1, 2, 3))]))
    found, rows = [], 8 * jax.device_count()
    for batch in DataLoader(range(40 * rows), rows, transform=image, num_workers=2):
        work @ work
        found.append(extremes(batch["pixels"]))
        assert set(batch["backend"]) == {"cpu"}
    assert jnp.concatenate(found, 1).tolist() == [list(range(40 * rows))] * 2
    print(found[0].devices().pop().platform)
"""


def has_cuda():
    plugins = importlib.util.find_spec("jax_plugins")
    names = (
        [m.name for m in pkgutil.iter_modules(plugins.submodule_search_locations)]
        if plugins
        else []
    )
    return any("cuda" in name for name in names) and shutil.which("nvidia-smi") is not None


@pytest.mark.parametrize(
    "platform",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not has_cuda(), reason="needs JAX for CUDA")),
    ],
)
@pytest.mark.slow
def test_batches_reach_a_busy_device_intact_and_workers_stay_off_it(tmp_path, platform):
    assert run_script(tmp_path, PROGRAM, platform) == {"cpu": "cpu\n", "cuda": "gpu\n"}[platform]
