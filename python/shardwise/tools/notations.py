"""How a call writes its name and its arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from shardwise.errors import InputError
from shardwise.tools.json_text import dumped, parsed, read_object, read_value
from shardwise.tools.lark import Lark, either
from shardwise.tools.markup import CODE
from shardwise.tools.reader import MalformedError, Reader, Reading
from shardwise.tools.schemas import OpaqueError, Schema, own_types
from shardwise.tools.use import NAME, Tool, ToolUse

ANY_OBJECT = {"type": "object"}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Notation(Protocol):
    """Of arguments."""

    def read(self, reader: Reader, tool: Tool) -> Reading[str]:
        """Gives a JSON object."""

    def rule(self, lark: Lark, schema: Mapping[str, Any]) -> str: ...


class Call(Protocol):
    def read(self, reader: Reader, tools: Mapping[str, Tool]) -> Reading[tuple[str, str]]:
        """Gives the name, and a JSON object."""

    def rule(self, lark: Lark, name: str, schema: Mapping[str, Any]) -> str: ...


def any_call(lark: Lark, use: ToolUse, rule: Callable[[Lark, str, Mapping[str, Any]], str]) -> str:
    """The rule for a call of any tool that may be called."""
    rules = []
    for tool in use.callable.values():
        lark.subject = f"the schema of the tool {tool.name}"
        try:
            rules.append(rule(lark, tool.name, _checked(lark, tool) if use.enforces(tool) else ANY_OBJECT))
        except OpaqueError as error:
            raise InputError(
                f"{lark.subject} cannot be enforced: this model's calls cannot express its {error.keyword}; "
                "change or remove that part"
            ) from None
    return lark.rule(either(rules))


def _checked(lark: Lark, tool: Tool) -> Mapping[str, Any]:
    given = tool.parameters or _NO_PARAMETERS
    if "object" not in own_types(given):
        raise InputError(
            f'{lark.subject} has the type {given["type"]!s:.80}, and arguments are an object; use "object"'
        )
    schema = {**given, **ANY_OBJECT}
    lark.check(schema)
    return schema


@dataclass(frozen=True)
class Json:
    def read(self, reader: Reader, tool: Tool) -> Reading[str]:
        return read_object(reader)

    def rule(self, lark: Lark, schema: Mapping[str, Any]) -> str:
        return lark.json(schema)


@dataclass(frozen=True)
class Named:
    """The name, `middle`, and the arguments."""

    middle: str
    arguments: Notation
    id_marker: str = ""  # It and an id may follow the name.

    def read(self, reader: Reader, tools: Mapping[str, Tool]) -> Reading[tuple[str, str]]:
        yield from reader.space()
        if (name := (yield from reader.span(NAME))) not in tools:
            raise MalformedError
        if self.id_marker and (yield from reader.take(self.id_marker)):
            yield from reader.span(NAME)
        yield from reader.expect(self.middle)
        return name, (yield from self.arguments.read(reader, tools[name]))

    def rule(self, lark: Lark, name: str, schema: Mapping[str, Any]) -> str:
        head = lark.literal(name + self.middle)
        if CODE.match(self.id_marker):
            head = f"{dumped(name)} ({lark.literal(self.id_marker)} /[a-zA-Z0-9]{{9}}/)? {lark.literal(self.middle)}"
        return f"{head} {self.arguments.rule(lark, schema)}"


@dataclass(frozen=True)
class Envelope:
    """One JSON object holds the name, and the arguments under `key`."""

    key: str
    is_bare: bool = False  # No marker need come first, so only an object that looks just like a call is one.

    def read(self, reader: Reader, tools: Mapping[str, Tool]) -> Reading[tuple[str, str]]:
        fields: dict[str, str] = {}
        yield from reader.expect("{")
        while not fields or (yield from reader.take(",")):
            key = (yield from read_value(reader)).replace("parameters", "arguments")
            known = ('"name"', '"type"') if self.is_bare and not fields else ('"name"', '"type"', '"id"', '"arguments"')
            if key not in known or key in fields:
                raise MalformedError
            yield from reader.expect(":")
            fields[key] = yield from read_value(reader)
            yield from reader.space()
        yield from reader.expect("}")
        name, arguments = parsed(fields.get('"name"', "0")), fields.get('"arguments"', "0" if self.is_bare else "{}")
        if arguments.startswith('"'):  # As OpenAI's own replies have them.
            arguments = parsed(arguments).encode(errors="backslashreplace").decode()
        if not isinstance(name, str) or name not in tools or not isinstance(parsed(arguments), dict):
            raise MalformedError
        return name, arguments

    def rule(self, lark: Lark, name: str, schema: Mapping[str, Any]) -> str:
        head = f'{{"name": "{name}", "{self.key}": '
        return f'{dumped(head)} {lark.json(schema)} "}}"'


@dataclass(frozen=True)
class EnvelopeAsSchema(Envelope):
    """For a call that begins where a JSON answer may. The lexer can keep both open only if it cuts them alike."""

    def rule(self, lark: Lark, name: str, schema: Mapping[str, Any]) -> str:
        arguments = Schema(schema).detached(schema)
        definitions = arguments.pop("$defs", {})
        fields = {"name": {"const": name}, self.key: arguments}
        return lark.json(_NO_PARAMETERS | {"properties": fields, "required": list(fields), "$defs": definitions})
