"""Runs checks on JAX hosts with 8 CPU devices in all.

They have processes of their own, since a running JAX would change how other tests' workers start.
"""

import importlib
import os
import subprocess
import sys
import warnings

from evenfeed import EvenfeedWarning
from tests.distributed.launch import Results, free_port, run_scenarios
from tests.support import ROOT


def checks_in(module):
    return [check for name, check in vars(module).items() if name.startswith("check_")]


def launch(module, hosts, folder):
    command = [
        sys.executable,
        "-m",
        __name__,
        folder,
        module.__name__,
        str(hosts),
        str(free_port()),
    ]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    runs = [subprocess.Popen([*command, str(h)], cwd=ROOT, env=environment) for h in range(hosts)]
    try:
        assert [run.wait(400) for run in runs] == [0] * hosts
    finally:
        for run in runs:
            run.kill()
    return Results(folder, hosts)


if __name__ == "__main__":
    import jax

    name, hosts, port, host = sys.argv[2], *map(int, sys.argv[3:])
    jax.config.update("jax_num_cpu_devices", 8 // hosts)
    if hosts > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            hosts,
            host,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    warnings.simplefilter("error", EvenfeedWarning)
    run_scenarios(checks_in(importlib.import_module(name)), host)
