"""A real Ray cluster of two nodes on loopback. The trainer's node has no room for actors."""

import pytest

from examples.local_ray import add_node, local_cluster
from tests.support import wait_until

CPUS = 6
# Ray would take 15 seconds to give a silent node up.
QUICK_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}


@pytest.fixture(scope="session")
def running_cluster():
    with local_cluster(num_cpus=0, _system_config=QUICK_CHECKS) as cluster:
        add_node(cluster, num_cpus=CPUS)
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    """Every test must leave the cluster without actors."""
    import ray

    yield running_cluster
    wait_until(lambda: ray.available_resources().get("CPU") == CPUS)
