"""Messages in OpenAI's shape, as one chat template wants them."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwise._util import arguments
from shardwise.errors import InputError
from shardwise.text.conventions import THINKING_PART, Conventions, Message
from shardwise.text.media import images_of, is_image


def adapted(given: Sequence[Mapping[str, Any]], wants: Conventions) -> list[Message]:
    messages = [dict(message) for message in given]
    names: dict[str, str] = {}  # Of the latest call with each id.
    for index, message in enumerate(messages):
        if message["role"] == "developer" and not wants.knows_developer:
            message["role"] = "system"
        if _is_text_parts(message.get("content")) and str(message["role"]) not in wants.roles_with_parts:
            message["content"] = _text(message)
        if message.get("tool_calls"):
            _adapt_calls(message, f"messages[{index}].tool_calls", wants)
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        elif "tool_calls" in message:  # Templates ask whether the field is there.
            del message["tool_calls"]
        if message.get("tool_call_id") is not None:
            message["tool_call_id"] = _call_id(message["tool_call_id"], f"messages[{index}].tool_call_id", wants)
            if message["tool_call_id"] in names:
                message.setdefault("name", names[message["tool_call_id"]])
        if message.get("reasoning_content"):
            arguments.text(f"messages[{index}].reasoning_content", message["reasoning_content"])
            _move_reasoning(message, wants)
    if any(len(message.get("tool_calls", ())) > 1 for message in messages) and not wants.shows_parallel_calls:
        messages = list(_one_call_a_turn(messages))
    if any(message["role"] == "tool" and images_of(message) for message in messages):
        messages = messages if wants.shows_images_in_results else list(_images_after_results(messages))
    if any(message["role"] == "system" for message in messages[1:]) and wants.takes_one_system_message:
        messages = _one_system_message(messages)
    if messages[0]["role"] == "system" and messages[-1]["role"] == "tool" and wants.drops_system_before_results:
        last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
        if last:
            messages[last] = _joined("user", [messages[0], messages[last]])
            del messages[0]
    return messages


def _is_text_parts(content: Any) -> bool:
    return isinstance(content, list | tuple) and all(
        isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    )


def _text(message: Message) -> str:
    content = message.get("content") or ""
    if _is_text_parts(content):
        return "\n".join(part["text"] for part in message["content"])
    return arguments.text("a message's content", content)


def _call_id(given: Any, name: str, wants: Conventions) -> str:
    text = arguments.text(name, given)
    fits = len(text) == 9 and text.isascii() and text.isalnum()
    return text if fits or not wants.wants_short_ids else hashlib.sha256(text.encode()).hexdigest()[:9]


def _adapt_calls(message: Message, name: str, wants: Conventions) -> None:
    calls = message["tool_calls"]
    if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
        raise arguments.wrong_type(name, calls, 'a list of calls, each with a "function"')
    if not wants.shows_calls:
        raise InputError(f"the model's chat template cannot show {name}; use a model that was tuned for tools")
    message["content"] = message.get("content") or ""
    message["tool_calls"] = [_call(call, f"{name}[{index}]", wants) for index, call in enumerate(calls)]


def _call(call: Mapping[str, Any], name: str, wants: Conventions) -> Message:
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise arguments.wrong_type(f"{name}.function", function, 'a dict with a "name" and "arguments"')
    given = function.get("arguments") or {}
    try:
        values = json.loads(given) if isinstance(given, str) else given
        text = json.dumps(values, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name}.function.arguments is not JSON: {error}; give the call's arguments") from None
    if not isinstance(values, Mapping):
        raise InputError(f"{name}.function.arguments is not a JSON object; give one such as {{}}")
    function = {"name": function["name"], "arguments": text if wants.wants_json_text else values}
    return {**call, "id": _call_id(call.get("id") or "", f"{name}.id", wants), "type": "function", "function": function}


def _move_reasoning(message: Message, wants: Conventions) -> None:
    if (field := wants.reasoning_field) is None:
        return
    reasoning = message.pop("reasoning_content")
    if field == THINKING_PART:
        message["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": _text(message)}]
    elif "tool_calls" in message and message["content"] and not wants.takes_reasoning_with_content:
        message |= {field: f"{reasoning}\n\n{_text(message)}", "content": ""}
    else:
        message[field] = reasoning


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call is followed by its result. A result that names no call goes to the next call that has none."""
    place = 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[str, list[Message]] = {call["id"]: [] for call in calls}
        others: list[Message] = []
        while place < len(messages) and messages[place]["role"] == "tool":
            results.get(messages[place].get("tool_call_id", ""), others).append(messages[place])
            place += 1
        for waiting in (*results.values(), others):
            waiting.reverse()
        for call in calls:
            yield message | {"tool_calls": [call]}
            if waiting := results[call["id"]] or others:
                yield waiting.pop()
            message = {"role": message["role"], "content": ""}
        for waiting in (*results.values(), others):
            yield from reversed(waiting)


def _images_after_results(messages: list[Message]) -> Iterator[Message]:
    """The images of a run of results open the user's next message, or make one."""
    moved: list[Any] = []
    for message in messages:
        if message["role"] == "tool" and (images := images_of(message)):
            moved += images
            rest = [part for part in message["content"] if not is_image(part)]
            message = message | {"content": _text({"content": rest})}
        elif message["role"] != "tool" and moved:
            if message["role"] == "user":
                message = message | {"content": [*moved, *_as_parts(message)]}
            else:
                yield {"role": "user", "content": moved}
            moved = []
        yield message
    if moved:
        yield {"role": "user", "content": moved}


def _as_parts(message: Message) -> list[Any]:
    return list(message["content"]) if images_of(message) else [{"type": "text", "text": _text(message)}]


def _one_system_message(messages: list[Message]) -> list[Message]:
    """Those that open the chat are joined. A later one joins the user's text, where it stands."""
    joined: list[Message] = []
    for is_prompt, group in itertools.groupby(messages, lambda message: message["role"] in ("system", "user")):
        run = list(group)
        if is_prompt and not joined:
            count = sum(1 for _ in itertools.takewhile(lambda message: message["role"] == "system", run))
            joined += [_joined("system", run[:count])] if count else []
            run = run[count:]
        joined += [_joined("user", run)] if any(message["role"] == "system" for message in run) else run
    return joined


def _joined(role: str, messages: list[Message]) -> Message:
    if any(map(images_of, messages)):
        gap = {"type": "text", "text": "\n\n"}
        return {"role": role, "content": [part for message in messages for part in (gap, *_as_parts(message))][1:]}
    return {"role": role, "content": "\n\n".join(map(_text, messages))}
