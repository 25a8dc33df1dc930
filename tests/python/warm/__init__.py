"""A `python` that has imported PyTorch and transformers already, which saves each process five seconds.

It is a small client that stands in for a fork of a server. The fork takes the client's arguments, variables, folder,
cores and standard streams. Signals go from the client to the fork, and the exit status comes back. It sees no GPU.

Forks share their addresses and hash seed, and have another process id than the caller sees. Tests of those things,
of imports, of a process's start and of PyTorch's own teardown take the real `python`.
"""

import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


@functools.cache
def python():
    """The client's path. The server ends with this process."""
    folder = Path(tempfile.mkdtemp(prefix="warm-"))
    atexit.register(shutil.rmtree, folder)
    client = folder / "python"
    client.write_text(f"#!{sys.executable} -IS\n{(HERE / 'client.py').read_text()}")
    client.chmod(0o700)
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, HERE / "server.py", folder / "socket"]
    server = subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"ready\n"
    return str(client)


def launch():
    """`shardwise launch`, whose ranks start warm."""
    script = f"import sys; sys.executable = {python()!r}; from shardwise.cli import main; main()"
    return [sys.executable, "-c", script, "launch"]
