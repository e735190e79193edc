import sys

from tests.support import run_command

PROGRAM = """
import multiprocessing, pathlib, sys, threading
import evenfeed
print("tqdm" in sys.modules)
pathlib.Path("rows.jsonl").write_text("1")
evenfeed.JsonLines("rows.jsonl", cache_dir="cache")
print("tqdm" in sys.modules, threading.active_count(), multiprocessing.get_start_method(True))
"""


def test_a_bar_is_imported_late_and_leaves_no_thread_and_no_start_method(tmp_path):
    assert run_command(sys.executable, "-c", PROGRAM, cwd=tmp_path) == "False\nTrue 1 None\n"
