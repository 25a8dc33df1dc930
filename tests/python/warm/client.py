import json
import os
import signal
import socket
import sys
from pathlib import Path

server = socket.socket(socket.AF_UNIX)
server.connect(str(Path(__file__).with_name("socket")))
socket.send_fds(server, [b"."], [0, 1, 2])
start = [sys.argv[1:], dict(os.environ), str(Path.cwd()), sorted(os.sched_getaffinity(0))]
server.sendall(json.dumps(start).encode() + b"\n")
answers = server.makefile()
fork = int(answers.readline())
for passed_on in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGABRT):
    signal.signal(passed_on, lambda number, _: os.kill(fork, number))

status = int(answers.readline())
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
sys.exit(status)
