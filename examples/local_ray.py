"""Starts a Ray cluster on this machine that talks to no other. The tests and benchmarks use it too.

By default, Ray asks a public resolver for its own address, asks cloud metadata addresses where it
runs, and reports to its makers, even if only to say that reporting is off.
"""

import contextlib
import os
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def local_cluster(**head_options):
    """Connects this process to a head node with these options. `add_node` starts another."""
    assert "ray" not in sys.modules or os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0"
    # Ray reads this once, when it is imported.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with tempfile.TemporaryDirectory() as home, socket.socket() as nowhere:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        nowhere.bind(("127.0.0.1", 0))
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://{}:{}".format(*nowhere.getsockname()),
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        }
        with mock.patch.dict(os.environ, settings):
            import ray
            from ray.cluster_utils import Cluster

            cluster = Cluster()
            try:
                add_node(cluster, include_dashboard=False, **head_options)
                ray.init(cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
                yield cluster
            finally:
                ray.shutdown()
                cluster.shutdown()


def add_node(cluster, **options):
    return cluster.add_node(node_ip_address="127.0.0.1", **options)
