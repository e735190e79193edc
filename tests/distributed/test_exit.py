"""A gloo thread that is left at Python's exit can abort the process, or hang it."""

import sys

from tests.support import run_command

PROGRAM = """
import sys

import psutil
import torch.distributed as dist

from evenfeed.distributed.group import TorchGroup
from evenfeed.distributed.ranks import ALONE

dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=0, world_size=1)
# Parts of PyTorch hold on to the default group like this.
default_group = dist.group.WORLD
print(psutil.Process().num_threads())
for _ in range(2):
    assert TorchGroup().gather(ALONE, [3]) == [[3]]
    print(psutil.Process().num_threads())
dist.destroy_process_group()
print(psutil.Process().num_threads())
"""


def test_the_group_for_counting_is_made_once_and_ends_with_destroy_process_group(tmp_path):
    output = run_command(sys.executable, "-c", PROGRAM, tmp_path / "store")
    before, first, second, after = map(int, output.split())
    assert first == second > before
    assert after <= before


COUNTS_AND_ENDS = """
import faulthandler
import sys

import torch.distributed as dist

from evenfeed.distributed.group import TorchGroup
from evenfeed.distributed.ranks import ALONE

for number in range(150):
    faulthandler.dump_traceback_later(30, exit=True)
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/{number}", rank=0, world_size=1)
    TorchGroup().gather(ALONE, [number])
    dist.destroy_process_group()
print("ended")
"""


def test_a_group_ends_right_after_counting(tmp_path):
    """The race is in the older versions of PyTorch, which `test-compat` has."""
    assert run_command(sys.executable, "-c", COUNTS_AND_ENDS, tmp_path).split() == ["ended"]
