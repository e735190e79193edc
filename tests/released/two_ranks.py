"""The program of each of two ranks."""

import warnings
from datetime import timedelta

import torch.distributed as dist

from evenfeed import EvenfeedWarning
from tests.distributed.launch import run_scenarios
from tests.released import streams
from tests.released.golden import recorded


def runs():
    return {str(case): streams.run(case) for case in streams.CASES}


def resumes():
    saved = recorded("stream-states.json.gz")[f"rank {dist.get_rank()}"]
    return {str(case): streams.resume(case, saved[str(case)]["state"]) for case in streams.RESUMED}


if __name__ == "__main__":
    warnings.simplefilter("error", EvenfeedWarning)
    warnings.filterwarnings("ignore", "Before datasets 5.1")
    warnings.filterwarnings("ignore", "Some readers of the stream")
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    run_scenarios([runs, resumes])
    dist.destroy_process_group()
