"""A style of reply with its tokenizer and the format found for it, and the ways in which tests parse and constrain."""

import dataclasses
import functools
import itertools
import json

import llguidance
import numpy as np

from reply_styles import STYLES
from shardwise.text import Tokenizer
from shardwise.tools import Content, Reasoning, ReplyFormat, ToolCall

USER = [{"role": "user", "content": "Hi"}]
# Older tokenizers have no tokens for these markers. A name with "/text" is such a variant of its style.
VARIANTS = [*STYLES, *(f"{name}/text" for name in ("hermes", "qwen-xml", "glm-4.5", "deepseek-v3"))]

# Tokens that reach across the edges of markers, and that let a random walk finish a marker or a word.
_PIECES = ["\n</parameter>", "</parameter>\n<", ">\n", "\n\n", '"}', '"}}', '{"', '": "', "null", "true", "None", "12"]
_PIECES += ['{"name"', "é€", " [", "<tool_call>\n", "\n</tool_call>", "</think>\n", "</arg_value>\n", "</arg_key>\n"]


@dataclasses.dataclass
class Parsed:
    content: str = ""
    calls: list = dataclasses.field(default_factory=list)
    reasoning: str = ""


class Speaker:
    def __init__(self, pretrained):
        self.pretrained = pretrained
        self.tokenizer = Tokenizer(pretrained)
        self.format = ReplyFormat(self.tokenizer)
        self.prompt = self.tokenizer.encode_chat(USER)
        self.end = pretrained.eos_token_id

    def ids(self, text):
        return self.pretrained.encode(text, add_special_tokens=False)

    def parse(self, reply, use, cuts=(), prompt=None, **options):
        """`reply` is text or ids, and is pushed in pieces that end at `cuts`."""
        ids = self.ids(reply) if isinstance(reply, str) else reply
        parser = self.format.parser(prompt or self.prompt, use, **options)
        if parser is None:
            return Parsed(self.tokenizer.decode(ids))
        parsed, edges = Parsed(), [0, *cuts, None]
        for start, end in itertools.pairwise(edges):
            for delta in parser.push(ids[start:end], last=end is None):
                match delta:
                    case Reasoning(text) if text:
                        parsed.reasoning += text
                    case Content(text) if text:
                        parsed.content += text
                    case ToolCall(index, _, name, arguments) if index == len(parsed.calls):
                        parsed.calls.append((name, json.loads(arguments)))
                    case _:
                        raise AssertionError(delta)
        assert parser.calls == len(parsed.calls)
        return parsed

    @functools.cached_property
    def _guide(self):
        """The vocabulary as the engine gives it to llguidance."""
        control, texts = self.tokenizer.control_tokens, self.tokenizer.token_bytes()
        of_byte = {text[0]: token for token, text in enumerate(texts[:256])}

        class Vocabulary:
            eos_token_id, bos_token_id = self.end, None
            tokens = tuple(b"\xff" * (i in control) + text for i, text in enumerate(texts))

            def __call__(self, text):
                return [of_byte[byte] for byte in text]

        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(Vocabulary()))

    def matcher(self, use, content=None, prompt=None, **options):
        lark = self.format.grammar(prompt or self.prompt, use, content, **options)
        matcher = llguidance.LLMatcher(self._guide, lark, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, reply, use, content=None, **options):
        matcher = self.matcher(use, content, **options)
        ids = [token for token in self.ids(reply) if token not in self.format.end_tokens]
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    @functools.cached_property
    def _weights(self):
        """A walk favours markers and punctuation, so that it soon ends, and often tries to cheat."""
        weights = [
            12
            if len(text) > 1
            else 8
            if text in b'"}],'
            else 3
            if text in b"{[\n\\ -1"
            else 0.02 + 0.3 * text.isascii()
            for text in self.tokenizer.token_bytes()
        ]
        return np.array(weights)

    def walk(self, matcher, random):
        """A reply that the grammar allows, or None if it grows too long."""
        matcher, ids = matcher.deep_copy(), []
        for _ in range(1500):
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(self._weights)] > 0
            assert not matcher.is_error(), (self.tokenizer.decode(ids, special=True), matcher.get_error())
            sums = np.cumsum(self._weights * allowed)
            token = int(np.searchsorted(sums, random.random() * sums[-1], "right"))
            if token == self.end:
                return ids
            assert matcher.consume_token(token), matcher.get_error()
            ids.append(token)
        return None


@functools.cache
def speaker(variant):
    style = STYLES[variant.removesuffix("/text")]
    tags = style.tags.split()
    if variant.endswith("/text"):
        return Speaker(dataclasses.replace(style, tags="").tokenizer(pieces=_PIECES + tags))
    return Speaker(style.tokenizer(pieces=_PIECES))
