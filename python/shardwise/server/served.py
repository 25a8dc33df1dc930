"""A model, with all that the server works out about it once."""

import re
import time
from collections.abc import Mapping
from typing import Any

from shardwise import _core
from shardwise.errors import ArgumentError, ConfigError, InputError, UnsupportedError
from shardwise.generation import Settings, overridden
from shardwise.model import Model

# OpenAI's clients expect neither a model's own limits on length nor several answers that they did not ask for.
_LEFT_TO_REQUESTS = frozenset(
    {
        "max_length",
        "max_new_tokens",
        "min_length",
        "min_new_tokens",
        "num_return_sequences",
        "do_sample",
        "logprobs",
        "top_logprobs",
    }
)


class ServedModel:
    """Text is spelled from a table of each token's bytes, so a new token costs no call to the tokenizer."""

    def __init__(self, model: Model, name: str, changes: Mapping[str, Any] | None = None) -> None:
        """`changes` are to the model's generation settings."""
        if model._tokenizer is None:
            raise UnsupportedError(f"{name} has no tokenizer, and the server answers in text; add its files")
        self.name = name
        self.created = int(time.time())
        self.engine = model._engine
        self.tokenizer = model._tokenizer
        self.spec = model._spec
        self.vocabulary = model._spec.vocabulary

        for setting in sorted(_LEFT_TO_REQUESTS.intersection(changes or {})):
            raise ConfigError(f"--generation-config sets {setting}, which each request's fields decide; leave it out")
        defaults = overridden(model._defaults, changes or {}, self.spec)
        self.defaults = {name: value for name, value in defaults.items() if name not in _LEFT_TO_REQUESTS}
        plain = self._try_defaults()
        stops = self.defaults.pop("stop_strings", [])
        self.default_stops: list[str] = [stops] if isinstance(stops, str) else list(stops)

        self.model_context = model._spec.context
        self.context = self.engine.stats().token_capacity

        names = self.tokenizer.token_bytes()[: self.vocabulary]
        self.token_names = names + [b""] * (self.vocabulary - len(names))
        self.special_tokens = {name: i for name, i in self.tokenizer.special_tokens.items() if i < self.vocabulary}
        silent = {*self.special_tokens.values(), *plain.end_tokens, *self.tokenizer.chat_end_tokens}
        self.token_texts = [b"" if token in silent else name for token, name in enumerate(self.token_names)]
        self.token_table = _core.TokenTable(self.token_texts)
        word = next((token for token, text in enumerate(self.token_texts) if re.fullmatch(rb" \w+", text)), None)
        self.drops_first_space = word is not None and not self.tokenizer.opening_bytes(word).startswith(b" ")

    def _try_defaults(self) -> _core.RequestSpec:
        """Now, rather than at every request. A client may ask for sampled or greedy text, whatever they prefer."""
        sampled = {"do_sample": True} | ({"temperature": 1} if self.defaults.get("temperature") == 0 else {})
        try:
            Settings(self.defaults, sampled, self.spec).requests([[0]], self.tokenizer)
            return Settings(self.defaults, {"do_sample": False}, self.spec).requests([[0]], self.tokenizer)[0]
        except (ArgumentError, InputError) as error:
            raise ConfigError(
                f"cannot serve {self.name} with its generation settings: {error}. "
                """To change a setting, pass --generation-config '{"NAME": VALUE}', where null switches it off"""
            ) from None
