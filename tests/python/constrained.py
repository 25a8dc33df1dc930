"""A tiny model whose tokens straddle JSON's punctuation, and random schemas for it."""

import json

import tokenizers
import transformers

from drafters import DEEP, build_variant
from reference import Reference

VOCABULARY = 480  # The last ids have no token.
_WORDS = ["name", "age", "items", "née", "值", "a b", 'q"uote', "x/y", "😀", ""]
_FORMATS = ["date", "time", "date-time", "uuid", "ipv4", "ipv6", "email"]
_PATTERNS = [r"^[A-Z]{2}-\d{3}$", r"^(red|green|blue)$", r"^\w{1,6}@\w{1,4}$", r"ab", r'^["\\\n]{1,3}$']


def tokenizer():
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    values = [{a: [b, i * 37, {b: None, "ok": i % 2 == 0}], "z": i / 8} for i, a in enumerate(_WORDS) for b in _WORDS]
    texts = [json.dumps(value, ensure_ascii=False, indent=i % 3 or None) for i, value in enumerate(values)]
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    options = {"vocab_size": 450, "max_token_length": 6, "special_tokens": ["<|end|>", "<|turn|>"]}
    inner.train_from_iterator(
        texts, tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False, **options)
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|end|>")


def save_model(folder, case="llama", **changes):
    tokenizer().save_pretrained(folder)
    fields = {"vocab_size": VOCABULARY, "max_position_embeddings": 4096, "eos_token_id": 0}
    return Reference.saved(build_variant(case, **fields | changes), folder)


def save_deep_model(folder):
    """For draft heads, which read several layers."""
    return save_model(folder, **DEEP)


def _scalar(chance):
    low = chance.randint(-1000, 1000)
    return chance.choice(
        [
            {"type": "string"},
            {"type": "string", "minLength": low % 4, "maxLength": 3 + low % 9},
            {"type": "string", "pattern": chance.choice(_PATTERNS), "maxLength": 12},
            {"type": "string", "format": chance.choice(_FORMATS)},
            {"type": "integer"},
            {"type": "integer", "minimum": low, "exclusiveMaximum": low + chance.randint(1, 300)},
            {"type": "integer", "multipleOf": chance.randint(2, 9), "minimum": low, "maximum": low + 50},
            {"type": "number", "minimum": low / 4, "maximum": low / 4 + 2.5},
            {"type": ["boolean", "null"]},
            {"enum": [*chance.sample(_WORDS, 3), low, None]},
            {"const": {"k": [low, chance.choice(_WORDS)]}},
        ]
    )


def _object(chance, depth):
    names = chance.sample(_WORDS, chance.randint(1, 4))
    return {
        "type": "object",
        "properties": {name: _value(chance, depth) for name in names},
        "required": [name for name in names if chance.random() < 0.7],
        "additionalProperties": chance.random() < 0.15 and {"type": "boolean"},
    }


def _tagged(chance, tag):
    """As pydantic writes a member of a discriminated union."""
    properties = {"kind": {"const": tag}, "value": _scalar(chance)}
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def _value(chance, depth):
    if depth == 0:
        return _scalar(chance)
    kinds = [
        lambda: _scalar(chance),
        lambda: _object(chance, depth - 1),
        lambda: {"type": "array", "items": _value(chance, depth - 1), "minItems": chance.randint(0, 2), "maxItems": 3},
        lambda: {"type": "array", "prefixItems": [_scalar(chance), _scalar(chance)], "items": False},
        lambda: {"anyOf": [_value(chance, depth - 1), {"type": "null"}]},
        lambda: {"oneOf": [_tagged(chance, "cat"), _tagged(chance, "dog")]},
        lambda: {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": chance.randint(3, 99)}]},
        lambda: {"type": "object", "patternProperties": {"^k[0-9]$": _scalar(chance)}, "additionalProperties": False},
        lambda: {"$ref": "#/$defs/node"},
    ]
    return chance.choice(kinds)()


def random_schema(chance):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}, "additionalProperties": False}
    return (_object(chance, 2) if chance.random() < 0.7 else _value(chance, 2)) | {"$defs": {"node": node}}
