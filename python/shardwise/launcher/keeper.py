"""What torch.distributed.run starts in each rank's place. It runs the rank as its child, and tells the agent.

torch.distributed.run would rewrite `$$` and `${local_rank}` in the script's arguments, report a failure only once the
other ranks are gone, and leave the ranks' own children behind. So it never sees the script or its end. A keeper stays
until the agent ends it, which keeps the job's store up for the other hosts. If the agent dies first, it cleans up.
"""

import contextlib
import json
import os
import shutil
import socket
import threading
from pathlib import Path
from typing import Any

from shardwise.launcher import tree
from shardwise.launcher.ranks import Rank

SOCKET_NAME = "agent"  # In the working folder, which is private to the job.


def _tell(agent: socket.socket, kind: str, **body: Any) -> None:
    with contextlib.suppress(OSError):
        agent.sendall(json.dumps([kind, body]).encode() + b"\n")


def _report_end(agent: socket.socket, rank: int) -> None:
    with contextlib.suppress(ChildProcessError):
        while True:  # The rank's orphans come here too.
            process, status = os.wait()
            if process == rank:
                _tell(agent, "rank ended", code=os.waitstatus_to_exitcode(status))


def main() -> None:
    tree.take_charge(lambda _: None)
    folder = Path.cwd()
    with socket.socket(socket.AF_UNIX) as agent, agent.makefile("rb") as answers:
        agent.connect(SOCKET_NAME)
        _tell(agent, "keeper", process=os.getpid(), variables=dict(os.environ))
        if not (answer := answers.readline()):
            return
        try:
            process = Rank(**json.loads(answer)).start()
        except (OSError, ValueError) as error:
            _tell(agent, "rank refused", reason=str(error))
        else:
            _tell(agent, "rank started", process=process.pid)
            threading.Thread(target=_report_end, args=(agent, process.pid), daemon=True).start()
        with contextlib.suppress(OSError):
            answers.read()
    tree.end_descendants(0)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
