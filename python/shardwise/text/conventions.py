"""How one chat template wants its messages, found by rendering small chats with it."""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, get_args

from shardwise.errors import InputError

Message = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

EFFORTS: tuple[str, ...] = get_args(Effort)
THINKING_PART = "part"  # Reasoning goes in the content, as a part of type "thinking".

_MARK = "Zq7"  # Text that no template writes by itself.
_DESCRIPTION = "Yk3"
_USER = {"role": "user", "content": "x"}
_SYSTEM = {"role": "system", "content": "x"}
_REPLY = {"role": "assistant", "content": "x"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "x"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": _DESCRIPTION, "parameters": _PARAMETERS}}]


class Conventions:
    """Each is found when a chat first needs it. Where a template shows nothing either way, messages stay as given."""

    def __init__(self, render: Callable[..., Any], literals: Collection[str]) -> None:
        """`render` is `apply_chat_template`, and `literals` are the strings in the template."""
        self._apply = render
        self._literals = literals
        self.knows_developer = "developer" in literals

    def _render(self, messages: list[Any], **variables: Any) -> str:
        with contextlib.suppress(Exception):  # A template can raise anything.
            return str(self._apply(messages, tokenize=False, add_generation_prompt=True, **variables))
        return ""

    def _exchange(self, *values: Any, call_id: str = "abcdefgh", opening: Sequence[Message] = (), **fields: Any) -> str:
        """A turn with a call for each of `values`, which are arguments, and the results."""
        calls = [
            {"id": f"{call_id}{index}", "type": "function", "function": {"name": "probe", "arguments": value}}
            for index, value in enumerate(values)
        ]
        results = [{"role": "tool", "tool_call_id": call["id"], "name": "probe", "content": "x"} for call in calls]
        turn = {"role": "assistant", "content": "", "tool_calls": calls} | fields
        return self._render([*opening, _USER, turn, *results], tools=_TOOLS)

    def _calls(self, *values: str, **fields: Any) -> str:
        arguments = [{"key": value} for value in values]
        return self._exchange(*(map(json.dumps, arguments) if self.wants_json_text else arguments), **fields)

    @functools.cached_property
    def wants_json_text(self) -> bool:
        """For a call's arguments, in place of a dict."""
        text = self._exchange(arguments := {"key": _MARK})
        return _MARK not in text or str(arguments) in text

    @functools.cached_property
    def shows_calls(self) -> bool:
        return _MARK in self._calls(_MARK)

    @functools.cached_property
    def sample(self) -> str:
        """A chat with a tool and a call, in which to recognise the syntax of calls."""
        return self._calls("x") or self._render([_USER], tools=_TOOLS)

    @functools.cached_property
    def shows_tools(self) -> bool:
        return _DESCRIPTION in self._render([_USER], tools=_TOOLS)

    @functools.cached_property
    def shows_parallel_calls(self) -> bool:
        return _MARK in self._calls("x", _MARK)

    @functools.cached_property
    def wants_short_ids(self) -> bool:
        """Mistral's templates take only nine letters and digits."""
        return not self._calls("x", call_id="call_" * 5)

    @functools.cached_property
    def reasoning_field(self) -> str | None:
        for name in ("reasoning_content", "thinking", "reasoning"):
            if _MARK in self._calls("x", **{name: _MARK}):
                return name
        text = self._calls("x", content=[{"type": "thinking", "thinking": _MARK}])
        return THINKING_PART if _MARK in text and repr(_MARK) not in text else None

    @functools.cached_property
    def takes_reasoning_with_content(self) -> bool:
        """In a turn that calls, gpt-oss takes only one of the two."""
        return bool(self._calls("x", content="x", **{self.reasoning_field or "reasoning_content": "x"}))

    @functools.cached_property
    def roles_with_parts(self) -> frozenset[str]:
        """The roles whose content may be a list of text parts."""
        parts = {"content": [{"type": "text", "text": _MARK}]}
        chats: dict[str, list[Any]] = {
            "system": [_SYSTEM | parts, _USER],
            "user": [_USER | parts],
            "assistant": [_USER, _REPLY | parts, _USER],
        }
        texts = {role: self._render(chat) for role, chat in chats.items()}
        return frozenset(
            role for role, text in texts.items() if _MARK in text and repr(_MARK) not in text and '"text"' not in text
        )

    @functools.cached_property
    def shows_images_in_results(self) -> bool:
        """Others leave an image out of a tool's result, or write the list of parts as it is."""

        def result(*parts: Message) -> str:
            function = {"name": "probe", "arguments": "{}" if self.wants_json_text else {}}
            call = {"id": "abcdefgh0", "type": "function", "function": function}
            answer = {"role": "tool", "tool_call_id": call["id"], "name": "probe", "content": list(parts)}
            return self._render([_USER, _REPLY | {"tool_calls": [call]}, answer], tools=_TOOLS)

        part = {"type": "text", "text": _MARK}
        plain, shown = result(part), result(part, {"type": "image", "probe": _DESCRIPTION * 2})
        return _MARK in shown and shown != plain and _DESCRIPTION * 2 not in shown

    @functools.cached_property
    def takes_one_system_message(self) -> bool:
        """Whether the template shows a system message that is first, and refuses or drops any other."""
        marked = _SYSTEM | {"content": _MARK}
        return _MARK in self._render([marked, _USER]) and _MARK not in self._render([_USER, _REPLY, marked, _USER])

    @functools.cached_property
    def drops_system_before_results(self) -> bool:
        """Mistral's older templates write the system message into the last turn, but only if that is the user's."""
        marked = _SYSTEM | {"content": _MARK}
        return _MARK in self._render([marked, _USER]) and _MARK not in self._calls("x", opening=[marked])

    @functools.cached_property
    def _switches(self) -> list[str]:
        names = ("enable_thinking", "thinking")
        return [n for n in names if self._render([_USER], **{n: True}) != self._render([_USER], **{n: False})]

    @functools.cached_property
    def _efforts(self) -> list[str]:
        """A template that names fewer than two levels writes whichever it is given, as gpt-oss does."""
        texts = {level: text for level in EFFORTS if (text := self._render([_USER], reasoning_effort=level))}
        if len(set(texts.values())) < 2:
            return []
        named = [level for level in texts if level in self._literals]
        return named if len(named) > 1 else [level for level in ("low", "medium", "high") if level in texts]

    def effort_variables(self, effort: Any) -> Mapping[str, Any]:
        """The template's own switches, at the nearest level that it has."""
        if effort not in EFFORTS:
            raise InputError(f"reasoning_effort is {effort!r:.40}; use one of {', '.join(EFFORTS)}")
        variables: dict[str, Any] = dict.fromkeys(self._switches, effort != "none")
        if levels := [level for level in reversed(self._efforts) if level != "none" or effort == "none"]:
            variables["reasoning_effort"] = min(levels, key=lambda at: abs(EFFORTS.index(at) - EFFORTS.index(effort)))
        return variables
