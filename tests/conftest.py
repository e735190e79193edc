import gc
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from evenfeed.engine.processes.startup import _jax_has_started

os.environ.update(
    JAX_PLATFORMS="cpu",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    NO_ALBUMENTATIONS_UPDATE="1",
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


@pytest.fixture(autouse=True)
def keep_jax_unstarted():
    """Once JAX runs in this process, later tests would spawn their workers, and fail far away."""
    had_started = _jax_has_started()
    yield
    if _jax_has_started() and not had_started:
        pytest.fail("This test has started JAX. Run that code in a process of its own.")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the frameworks makes millions of objects, which the collector can leave be."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def launch_of(item):
    """The module whose fixtures launch ranks for this test, if there is one."""
    for *_, fixture in item._fixtureinfo.name2fixturedefs.values():
        if {"launch", "launch_forked"} & set(fixture.func.__code__.co_names):
            return fixture.func.__module__
    return None


def starts_interpreters(item):
    """Workers that are not forked spend seconds on imports."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(value, str) and value in ("spawn", "forkserver") for value in values)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    is_parallel = hasattr(config, "workerinput")
    for item in items:
        launch = launch_of(item)
        if launch or starts_interpreters(item):
            item.add_marker(pytest.mark.slow)
        if launch and is_parallel:
            # Each of pytest's processes would otherwise make the launch again.
            item.add_marker(pytest.mark.xdist_group(launch))
    if is_parallel:
        # Slow tests go first, so that no process is left to finish one alone.
        items.sort(key=lambda item: item.get_closest_marker("slow") is None)
