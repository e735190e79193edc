import os
import sys

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(
    JAX_PLATFORMS="cpu",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
)
for name in ("RANK", "WORLD_SIZE"):
    os.environ.pop(name, None)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=120,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def forget_accelerators():
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share launches of ranks stay in one of pytest's processes."""
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        if (folder := item.path.parent.name) in ("distributed", "frameworks", "jax"):
            item.add_marker(pytest.mark.xdist_group(folder))
