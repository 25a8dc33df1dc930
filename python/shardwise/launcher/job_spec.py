"""The job as one host's agent gets it."""

import importlib.util
import os
from dataclasses import dataclass
from typing import Any

from shardwise.errors import MissingExtraError, NotFoundError
from shardwise.launcher.hostfile import Host
from shardwise.launcher.limits import Limits
from shardwise.launcher.ranks import HostRanks, Script
from shardwise.launcher.slots import choose_slots

# An MPI's description of the agents, which libraries would take for the ranks'.
_NOT_INHERITED = ("OMPI_", "PMI_", "PMIX_", "MV2_COMM_WORLD_", "MPI_LOCAL")


@dataclass(frozen=True)
class JobSpec:
    host: Host
    node: int
    nodes: int
    script: Script
    folder: str
    variables: dict[str, str]
    limits: Limits
    port: int | None  # For the first host to listen on.
    is_port_agreed: bool  # With --no_ssh: the launchers already hold the port, and no other will do.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "JobSpec":
        parts = {"host": Host, "script": Script, "limits": Limits}
        return cls(**{**fields, **{name: part(**fields[name]) for name, part in parts.items()}})

    def adopt(self) -> HostRanks:
        """Gives this process the job's folder and variables, and checks that the host can run the job."""
        try:
            os.chdir(self.folder)
        except OSError as error:
            problem = f"the working folder {self.folder} cannot be entered ({error.strerror})"
            raise NotFoundError(f"{problem}; start the launcher in one that every host has") from error
        for name in [name for name in os.environ if name.startswith(_NOT_INHERITED)]:
            del os.environ[name]
        os.environ.update(self.variables, PWD=self.folder)
        if importlib.util.find_spec("torch") is None:
            raise MissingExtraError('several hosts need PyTorch; install it with pip install "shardwise[torch]"')
        return HostRanks(self.script, choose_slots(self.host), node=self.node, nodes=self.nodes)
