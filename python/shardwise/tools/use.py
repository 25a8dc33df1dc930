"""The tools of a request, and which calls it wants."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shardwise.errors import InputError

NAME = re.compile(r"[\w.-]*", re.ASCII)
_LONGEST_NAME = 128


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    strict: bool = False

    def for_template(self) -> dict[str, Any]:
        """Some templates fail without a description or parameters."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolUse:
    """One call of a named tool is `choice="required", allowed=[name], parallel=False`."""

    tools: Sequence[Tool] = ()
    choice: Literal["auto", "none", "required"] = "auto"
    allowed: Collection[str] | None = None
    parallel: bool = True

    def __post_init__(self) -> None:
        names: set[str] = set()
        for tool in self.tools:
            if not 0 < len(tool.name) <= _LONGEST_NAME or not NAME.fullmatch(tool.name):
                raise InputError(
                    f"a tool is named {tool.name!r:.80}; use 1 to {_LONGEST_NAME} ASCII letters, digits, _, - and ."
                )
            if tool.name in names:
                raise InputError(f"two tools are named {tool.name}; rename one")
            names.add(tool.name)
        for name in self.allowed or ():
            if name not in names:
                raise InputError(f"tool_choice names {name!r:.80}, which is not in tools; add it, or name another")
        if self.choice == "required" and not self.callable:
            raise InputError("tool_choice asks for a call, and there is no tool to call; add one to tools")

    @functools.cached_property
    def callable(self) -> dict[str, Tool]:
        allowed = None if self.allowed is None else set(self.allowed)
        tools = () if self.choice == "none" else self.tools
        return {tool.name: tool for tool in tools if allowed is None or tool.name in allowed}

    def enforces(self, tool: Tool) -> bool:
        return tool.strict or self.choice == "required"

    @property
    def needs_grammar(self) -> bool:
        if len(self.callable) < len(self.tools):
            return True
        return any(self.enforces(tool) or not self.parallel for tool in self.tools)
