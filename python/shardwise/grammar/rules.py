"""Each kind of constraint as the right side of a rule in llguidance's Lark, so that a reply's format can embed it.

Every function checks its constraint, and names it by `name` in the InputError.
"""

import json
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from shardwise._util import arguments
from shardwise.errors import InputError
from shardwise.grammar.checks import Checker, require_enforceable, unenforceable

MAX_CHARACTERS = 2**18
MAX_GRAMMAR_CHARACTERS = 2**16  # GBNF is converted in Python, which holds the GIL.
MAX_DEPTH = 64  # Of objects and arrays in a schema's own JSON.

# One space, or a new line with its indentation. Unbounded white space lets a model idle until its tokens run out.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,40}"}
# They need a sampler that backtracks or changes its temperature, or keep a rejected draft from being taken back.
_UNUSABLE_OPTION = re.compile(r"^[ \t]*[?!]?[\w-]+[ \t]*\[[^\]\n]*\b(stop|max_tokens|temperature)[ \t]*=", re.MULTILINE)
_LONG_NUMBER = re.compile(r"\d{16}")  # float64 holds every shorter integer.
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_EXACT_KEYWORDS = ("const", "enum", *_LOWER, *_UPPER)


def json_rule(schema: Any, name: str, checker: Checker | None = None) -> str:
    """`schema` is a JSON Schema as `json.loads` gives it."""
    if not isinstance(schema, dict):
        raise arguments.wrong_type(name, schema, 'a JSON Schema, such as {"type": "object"}')
    _check_shape(schema, name)
    try:
        text = json.dumps(schema | {"x-guidance": _JSON_OPTIONS}, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None
    if _LONG_NUMBER.search(_limited(text, name)):
        _check_integers(schema, name)
    return _checked(f"%json {text}", name, checker, has_patterns='"pattern' in text)


def regex_rule(pattern: Any, name: str, checker: Checker | None = None) -> str:
    """`\\d` and `\\w` are ASCII, as in a schema's `pattern`."""
    from llguidance import regex_to_lark

    text = _limited(pattern, name)
    if (len(text) - len(text.rstrip("\\"))) % 2:  # The converter would drop it.
        raise unenforceable(name, "the pattern ends with a backslash that escapes nothing")
    escaped = regex_to_lark(text, "dw")
    return _checked(f"/{escaped}/" if escaped else '""', name, checker)


def choice_rule(choices: Any, name: str) -> str:
    choices = arguments.plain(choices)
    if not isinstance(choices, list | tuple) or not choices:
        raise arguments.wrong_type(name, choices, "a list of one or more strings")
    texts = [arguments.text(f"{name}[{index}]", choice) for index, choice in enumerate(choices)]
    _limited("|".join(texts), name)
    # One regular expression is one lexeme. Thousands of alternatives in a rule would be too many for the parser.
    literals = ("".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text) for text in texts)
    return _checked(f"/({'|'.join(literals)})/", name, has_patterns=False)


def grammar_rule(grammar: Any, name: str) -> str:
    """Lark, or llama.cpp's GBNF."""
    from llguidance import gbnf_to_lark

    text = _limited(grammar, name, MAX_GRAMMAR_CHARACTERS)
    try:
        lark = gbnf_to_lark.any_to_lark(text)
    except Exception as error:  # The converter has no error class of its own.
        raise unenforceable(name, f"it is neither Lark with a rule `start` nor GBNF ({error})") from None
    if option := _UNUSABLE_OPTION.search(lark):
        raise unenforceable(name, f"a rule has the option {option[1]}")
    require_enforceable(lark, name)
    return f"%lark {{\n{lark}\n}}"


def _check_shape(schema: dict[str, Any], name: str) -> None:
    """Level by level, so that a schema that holds itself ends here too."""
    level: list[Any] = [schema]
    values = 0
    for _ in range(MAX_DEPTH):
        values += sum(map(len, level))
        if values > MAX_CHARACTERS:
            raise InputError(f"{name} has more than {MAX_CHARACTERS} characters; make it smaller")
        for each in level:
            _check_distinct_keys(each, name)
            _check_multiples(each, name)
        inner = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        level = [value for value in inner if isinstance(value, dict | list | tuple)]
        if not level:
            return
    raise InputError(f"{name} is nested more than {MAX_DEPTH} deep; move inner parts to $defs")


def _check_distinct_keys(schema: Any, name: str) -> None:
    """A grammar cannot keep the keys that it leaves free from repeating, so only one of them can be counted on."""
    least, required = (schema.get("minProperties"), schema.get("required")) if isinstance(schema, dict) else (0, None)
    if isinstance(least, int | float) and least > 1 + (len(required) if isinstance(required, list) else 0):
        raise unenforceable(name, f"minProperties={least} is more than one above the number of required properties")


def _check_multiples(schema: Any, name: str) -> None:
    """If a range holds at most one multiple of a fraction, llguidance may find none, and only once a reply is there."""
    step = schema.get("multipleOf") if isinstance(schema, dict) else None
    if not isinstance(step, float) or not 0 < step < 2**53 or step.is_integer():
        return
    lower, upper = (
        [schema[key] for key in keys if isinstance(schema.get(key), int | float) and abs(schema[key]) < 2**53]
        for keys in (_LOWER, _UPPER)
    )
    spacing = Fraction(repr(step)).numerator if schema.get("type") == "integer" else step
    if lower and upper and min(upper) - max(lower) < 2 * spacing:
        raise unenforceable(name, f"multipleOf={step} leaves too few numbers in its range, so list them in an enum")


def _check_integers(value: Any, name: str, keyword: str | None = None) -> None:
    """llguidance reads every number as a float64, and would enforce the rounded one."""
    if isinstance(value, dict):
        for key, inner in value.items():
            _check_integers(inner, name, keyword or (key if key in _EXACT_KEYWORDS else None))
    elif isinstance(value, list | tuple):
        for inner in value:
            _check_integers(inner, name, keyword)
    elif keyword and isinstance(value, int) and not _survives_float64(value):
        raise unenforceable(name, f"{keyword} has the integer {value}, which would be rounded to a float64")


def _survives_float64(number: int) -> bool:
    """From 2**63 on, llguidance writes the shortest digits that give the same float."""
    rounded = float(Decimal(number))  # Infinity where `float` alone would raise.
    return rounded == number and (abs(number) < 2**63 or Decimal(repr(rounded)) == number)


def _limited(value: Any, name: str, limit: int = MAX_CHARACTERS) -> str:
    text = arguments.text(name, value)
    if len(text) > limit:
        raise InputError(f"{name} has {len(text)} characters, and the limit is {limit}; make it smaller")
    return text


def _checked(rule: str, name: str, checker: Checker | None = None, *, has_patterns: bool = True) -> str:
    require_enforceable(f"start: {rule}", name, has_patterns=has_patterns, checker=checker)
    return rule
