"""What one host is told to do."""

from dataclasses import dataclass
from typing import Any

from shardwise.launcher.hostfile import Host
from shardwise.launcher.limits import Limits
from shardwise.launcher.ranks import Script


@dataclass(frozen=True)
class Orders:
    host: Host
    node: int
    nodes: int
    script: Script
    folder: str
    variables: dict[str, str]
    limits: Limits
    port: int | None  # For the first host to listen on.
    is_port_agreed: bool  # The launchers have met on it, so it is theirs, and no other will do.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Orders":
        parts = {"host": Host, "script": Script, "limits": Limits}
        return cls(**{**fields, **{name: part(**fields[name]) for name, part in parts.items()}})
