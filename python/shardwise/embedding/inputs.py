"""Texts, pairs and ids, as the tokens that sentence-transformers would give the model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from shardwise._util import arguments
from shardwise.embedding.frames import ChatFrame, SpecialTokenFrame, Splitter, Tokens
from shardwise.embedding.recipe import TextRules
from shardwise.errors import ArgumentError, ConfigError, InputError
from shardwise.generation import columns
from shardwise.text import Tokenizer, require_tokenizer

_BATCH = 64  # Texts that the tokenizer's threads share.


def listed(name: str, values: Any) -> list[Any]:
    if not columns.is_column(values):
        raise arguments.wrong_type(name, values, "a list of texts")
    return list(arguments.plain(values))


def _lower_case(backend: Any) -> None:
    """Inside the tokenizer, so that special tokens are found first."""
    from tokenizers import normalizers

    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])


class InputReader:
    """Any number of threads may use it at once. `texts` is 1 for an embedding, and 2 for a query and a document."""

    def __init__(self, pretrained: Any, rules: TextRules, texts: int, context: int, *, has_types: bool) -> None:
        self._rules = rules
        self.limit = min(rules.max_seq_length or getattr(pretrained, "model_max_length", context), context)
        self.tokenizer: Tokenizer | None = None
        self.frame: SpecialTokenFrame | ChatFrame | None = None
        if pretrained is None:
            return
        if not pretrained.is_fast:
            raise ConfigError(
                f"the model's {type(pretrained).__name__} does not use the tokenizers library; add a tokenizer.json"
            )
        if rules.do_lower_case:
            _lower_case(pretrained.backend_tokenizer)
        if rules.template:
            pretrained.chat_template = pretrained.get_chat_template(rules.template)
        self.tokenizer, self._splitter = Tokenizer(pretrained), Splitter(pretrained)
        if rules.message_format and (pretrained.chat_template or rules.message_format != "auto"):
            self.frame = ChatFrame(self.tokenizer, self._splitter, texts, rules)
        else:
            has_types = has_types and "token_type_ids" in pretrained.model_input_names
            self.frame = SpecialTokenFrame(pretrained, self._splitter, texts, has_types=has_types)

    def prompt(self, prompt: Any, prompt_name: Any) -> str:
        if prompt is not None:
            if prompt_name is not None:
                raise ArgumentError("give either prompt or prompt_name")
            return arguments.text("prompt", prompt)
        name = self._rules.default_prompt_name if prompt_name is None else arguments.text("prompt_name", prompt_name)
        if name not in (None, *self._rules.prompts):
            raise InputError(f"prompt_name={name!r:.80} is unknown; the model has {', '.join(self._rules.prompts)}")
        return "" if name is None else self._rules.prompts[name]

    def texts(self, texts: Sequence[str], prompt: str, limit: int, query: str | None = None) -> Iterator[Tokens]:
        """Each text, or the query with each, cut to `limit`. They are read as they are asked for."""
        require_tokenizer(self.tokenizer, "text", "token ids")
        frame = self.frame
        assert frame is not None
        if limit <= frame.size:
            raise InputError(f"a limit of {limit} tokens leaves no room beside the {frame.size} special ones; raise it")
        prefix, prompt_length = frame.prefix(prompt), frame.prompt_length(prompt, limit)
        first = [] if query is None else self._splitter.parts([prefix + query], limit)
        for start in range(0, len(texts), _BATCH):
            batch = [text if first else prefix + text for text in texts[start : start + _BATCH]]
            for part in self._splitter.parts(batch, limit):
                tokens = frame.tokens([*first, part], prompt, limit)
                yield replace(tokens, prompt_length=prompt_length) if prompt_length else tokens

    def ids(self, rows: Iterable[list[int]], limit: int) -> Iterator[Tokens]:
        """Ids are read as they are. A cut keeps the special tokens that close them, where pooling may look."""
        closing = self.frame.closing[-limit:] if self.frame else []
        for ids in rows:
            kept = closing if len(ids) > limit and ids[len(ids) - len(closing) :] == closing else []
            yield Tokens(ids[: limit - len(kept)] + kept, is_cut=len(ids) > limit)
