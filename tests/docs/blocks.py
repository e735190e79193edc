"""Runs the code blocks of a page from top to bottom, as a reader would.

Python blocks share their variables. One with a title is saved under that name. A console block's
commands must print its other lines, where `...` stands for any text. A comment above a block says
why it does not run here.
"""

import importlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

_BLOCK = re.compile(
    r'^(?:<!-- ([^\n]*) -->\n)?```(\w*)(?: title="(\S+)")?\n(.*?)^```', re.DOTALL | re.MULTILINE
)


class Block(NamedTuple):
    excuse: str
    language: str
    title: str
    code: str


def blocks_of(page):
    return [Block(*parts) for parts in _BLOCK.findall(Path(page).read_text())]


def run_console(code):
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code, re.MULTILINE):
        if command.startswith("torchrun"):
            # An environment without PyTorch skips the tests that fail to import it.
            importlib.import_module("torch")
        # Another test's torchrun may have the default port.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        environment = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PET_MASTER_ADDR": "127.0.0.1",
            "PET_MASTER_PORT": str(port),
        }
        done = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
        report = f"{command}\n{done.stdout}{done.stderr}"
        pattern = ".*".join(map(re.escape, shown.split("...")))
        assert re.fullmatch(pattern, done.stdout, re.DOTALL), report
        audit_finds_fault = "FAULT" in shown
        assert done.returncode == (1 if audit_finds_fault else 0), report
        assert "EvenfeedWarning" not in done.stderr, report


def run_page(page):
    names = {"__name__": "example"}
    for excuse, language, title, code in blocks_of(page):
        if excuse or language == "text":
            continue
        if title:
            Path(title).write_text(code)
        elif language == "console":
            run_console(code)
        else:
            assert language == "python", f"Nothing runs a block of {language!r}."
            exec(compile(code, f"a block of {page}", "exec"), names)


if __name__ == "__main__":
    run_page(sys.argv[1])
