import gc

import pytest


@pytest.fixture
def cuda(monkeypatch):
    from tests.torch.simulated_cuda import SimulatedCuda

    simulation = SimulatedCuda(monkeypatch)
    yield simulation
    # Memory must be unlocked by the runtime that locked it.
    gc.collect()
    simulation.forget_devices()
