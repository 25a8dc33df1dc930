"""JSON Schemas taken apart, for the notations that are not JSON."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

Branch = dict[str, Any]  # A schema with one "type", and either an "enum" or keywords of that type.

_NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_OTHER_ARRAY = ("prefixItems", "additionalItems", "unevaluatedItems", "uniqueItems", "contains")
_OTHER_OBJECT = ("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties")
_DEPENDENT = ("dependencies", "dependentRequired", "dependentSchemas")
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _NUMERIC,
    "integer": _NUMERIC,
    "boolean": (),
    "null": (),
    "array": ("items", "minItems", "maxItems", *_OTHER_ARRAY),
    "object": ("properties", "required", "additionalProperties", *_OTHER_OBJECT, *_DEPENDENT),
}
_GENERAL = ("$ref", "anyOf", "allOf", "enum", "const", "oneOf", "not", "if", "$dynamicRef")
_ASSERTIONS = (*_GENERAL, *dict.fromkeys(keyword for keywords in _KEYWORDS.values() for keyword in keywords))
_TYPE_NAMES = {str: "string", float: "number", int: "integer", bool: "boolean", list: "array", dict: "object"}
_MAPS = ("properties", "patternProperties", "dependentSchemas")  # Their keys are names, not keywords.
_MOST_STEPS = 128  # Through references and unions, which may form a cycle, or double at each level.

TYPES = frozenset(_KEYWORDS)


class OpaqueError(Exception):
    """Only llguidance's own compiler, which writes JSON, can enforce this keyword where it stands."""

    def __init__(self, keyword: str) -> None:
        super().__init__(keyword)
        self.keyword = keyword


class Member(NamedTuple):
    key: str
    schema: Any
    is_required: bool


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def own_types(node: Any) -> frozenset[str]:
    given = node.get("type") if isinstance(node, Mapping) else None
    names = {name for name in TYPES if name == given or (isinstance(given, list) and name in given)}
    return frozenset(names | {"integer"} if "number" in names else names) or TYPES


def only_keywords(branch: Branch, *keywords: str) -> None:
    for keyword in branch:
        if keyword != "type" and keyword not in keywords:
            raise OpaqueError(keyword)


def members(branch: Branch) -> tuple[list[Member], Any]:
    """An object's members, and the schema of any others. Those are offered only by an object that names none."""
    only_keywords(branch, "properties", "required", "additionalProperties")
    others, required = branch.get("additionalProperties", True), dict.fromkeys(branch.get("required", ()))
    named = branch.get("properties", {})
    schemas = {**named, **{key: others for key in required if key not in named}}
    found = [Member(key, schema, key in required) for key, schema in schemas.items() if schema is not False]
    is_map = not schemas and ("additionalProperties" in branch or "properties" not in branch)
    return found, others if is_map else False


class Schema:
    """It may be unchecked. A part that is not valid is opaque, or allows anything."""

    def __init__(self, root: Any) -> None:
        self.root = root

    def branches(self, node: Any, types: frozenset[str] = TYPES) -> list[Branch]:
        """Alternatives that together allow what `node` does."""
        return list(self._branches(node, types, iter(range(_MOST_STEPS))))

    def _branches(self, node: Any, types: frozenset[str], steps: Iterator[int]) -> Iterator[Branch]:
        if node is False:
            return
        node = node if isinstance(node, Mapping) else {}
        types &= own_types(node)
        keywords = [keyword for keyword in _ASSERTIONS if keyword in node]
        if not keywords or keywords[0] not in _GENERAL:
            for name in _KEYWORDS:
                if name in types and not (name == "integer" and "number" in types):
                    yield {"type": name} | {keyword: node[keyword] for keyword in _KEYWORDS[name] if keyword in node}
            return
        keyword, value = keywords[0], node[keywords[0]]
        values = [value] if keyword in ("const", "$ref") else value
        if len(keywords) > 1 or not isinstance(values, list):
            raise OpaqueError(keyword)
        if keyword in ("enum", "const"):
            for name in _KEYWORDS:
                if name in types and (typed := [each for each in values if type_of(each) == name]):
                    yield {"type": name, "enum": typed}
        elif keyword in ("$ref", "anyOf") or (keyword == "allOf" and len(values) == 1):
            for each in values:
                if next(steps, None) is None:
                    raise OpaqueError(keyword)
                yield from self._branches(self._target(each) if keyword == "$ref" else each, types, steps)
        else:
            raise OpaqueError(keyword)

    def _target(self, reference: Any) -> Any:
        start, *path = str(reference).split("/")
        if start != "#":
            raise OpaqueError("$ref")
        node = self.root
        try:
            for step in path:
                key = unquote(step).replace("~1", "/").replace("~0", "~")
                node = node[int(key) if isinstance(node, list) else key]
        except (LookupError, TypeError, ValueError):
            raise OpaqueError("$ref") from None
        return node

    def detached(self, node: Any) -> dict[str, Any]:
        """A part of a checked schema, with all that it refers to."""
        numbers: dict[str, int] = {}
        targets: list[Any] = []

        def moved(value: Any, *, is_map: bool = False) -> Any:
            if isinstance(value, list):
                return [moved(each) for each in value]
            if not isinstance(value, Mapping):
                return value
            if is_map:
                return {key: moved(each) for key, each in value.items()}
            copy = {key: value[key] for key in ("type", "enum", "const") if key in value}
            for key in _ASSERTIONS:
                if key == "$ref" and key in value:
                    if numbers.setdefault(value[key], len(numbers)) == len(targets):
                        targets.append(self._target(value[key]))
                    copy[key] = f"#/$defs/{numbers[value[key]]}"
                elif key in value and key not in copy:
                    copy[key] = moved(value[key], is_map=key in _MAPS)
            return copy

        schema: dict[str, Any] = moved(node if isinstance(node, Mapping) else {})
        definitions = {str(number): moved(target) for number, target in enumerate(targets)}  # The list grows meanwhile.
        return schema | {"$defs": definitions} if definitions else schema
