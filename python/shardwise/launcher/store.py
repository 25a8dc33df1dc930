"""The store of torch.distributed for a job on several hosts.

It is a process of its own on the first host, so that it stays up for the other hosts' ranks when rank 0 has ended.
"""

import subprocess
import sys
import threading

from shardwise.launcher import sockets, tree
from shardwise.launcher.connection import Inbox

# With these, rank 0 connects to the store as the other ranks do. Older releases of PyTorch read the count too.
CLIENT_VARIABLES = {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}


def start(address: str, port: int, inbox: Inbox) -> None:
    """The port accepts connections on return, so ranks can start while PyTorch is imported. Posts `store ended`."""
    with sockets.listen(port) as listener:
        command = [*tree.python_main(__name__), address, str(port), str(listener.fileno())]
        process = tree.start(command, stdin=subprocess.DEVNULL, pass_fds=[listener.fileno()])
    threading.Thread(target=lambda: inbox.post("store ended", code=process.wait()), daemon=True).start()


def main() -> None:
    tree.become_reaper(lambda _: None)  # Ranks that drain after a SIGTERM to every process still need the store.
    from torch.distributed import TCPStore

    address, port, listener = sys.argv[1:]
    _store = TCPStore(address, int(port), is_master=True, wait_for_workers=False, master_listen_fd=int(listener))
    threading.Event().wait()  # Until the agent kills this process.
