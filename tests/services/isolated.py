"""Runs a command where it can reach nothing but loopback, if the system allows a user that.

This is a second guard, behind the settings that keep each service from calling out.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

UNSHARE = ["unshare", "--map-root-user", "--net"]
SET_INTERFACE_FLAGS = 0x8914
UP = 1

if __name__ == "__main__":
    command = sys.argv[1:]
    if command[0] == "--inside":
        command = command[1:]
        with socket.socket() as control:
            fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    elif shutil.which("unshare") and subprocess.run([*UNSHARE, "true"]).returncode == 0:
        command = [*UNSHARE, sys.executable, __file__, "--inside", *command]
    os.execvp(command[0], command)
