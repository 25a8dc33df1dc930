"""A model, with all that the server works out about it once."""

import copy
import re
import time
from collections.abc import Mapping
from typing import Any

from shardwise import _core
from shardwise.errors import ArgumentError, ConfigError, InputError, UnsupportedError
from shardwise.generation import Settings, overridden
from shardwise.model import Model
from shardwise.server import limits
from shardwise.server.errors import ApiError, quoted
from shardwise.tools import ReplyFormat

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
ROUTE_OF_TASK = {"generate": "/v1/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}


class ServedModel:
    """Text is spelled from a table of each token's bytes, so a new token costs no call to the tokenizer."""

    def __init__(
        self, model: Model, name: str, changes: Mapping[str, Any] | None = None, *, max_context: int | None = None
    ) -> None:
        """`changes` are to the model's generation settings."""
        if model._tokenizer is None:
            raise UnsupportedError(f"{name} has no tokenizer, and the server answers in text; add its files")
        self.name = name
        self.adapter: str | None = None
        self.names = [name, *model._spec.adapter_names]
        if name in self.names[1:]:
            raise ConfigError(f"the model and an adapter are both called {name}; give one of them another name")
        self.created = int(time.time())
        self.loaded = model
        self.engine = model._engine
        self.tokenizer = model._tokenizer
        self.vision = model._vision
        self.spec = model._spec
        self.vocabulary = model._spec.vocabulary
        self.task = model.task
        self.context, self.context_note = self._choose_context(max_context)
        if self.task == "generate":
            self._prepare_generation(changes)
        elif changes:
            raise ConfigError(f"--generation-config has no effect, since {name} generates no text; leave it out")

    def _prepare_generation(self, changes: Mapping[str, Any] | None) -> None:
        for setting in sorted(_LEFT_TO_REQUESTS.intersection(changes or {})):
            raise ConfigError(f"--generation-config sets {setting}, which each request's fields decide; leave it out")
        defaults = overridden(self.loaded._defaults, changes or {}, self.spec)
        self.defaults = {name: value for name, value in defaults.items() if name not in _LEFT_TO_REQUESTS}
        plain = self._try_defaults()
        stops = self.defaults.pop("stop_strings", [])
        self.default_stops: list[str] = [stops] if isinstance(stops, str) else list(stops)

        self.reply_format = ReplyFormat(self.tokenizer)
        self.turn_ends = [*self.tokenizer.chat_end_tokens, *self.reply_format.end_tokens]

        names = self.tokenizer.token_bytes()[: self.vocabulary]
        self.token_names = names + [b""] * (self.vocabulary - len(names))
        self.special_tokens = {name: i for name, i in self.tokenizer.special_tokens.items() if i < self.vocabulary}
        silent = {*self.special_tokens.values(), *plain.end_tokens, *self.turn_ends}
        self.token_texts = [b"" if token in silent else name for token, name in enumerate(self.token_names)]
        self.token_table = _core.TokenTable(self.token_texts)
        word = next((token for token, text in enumerate(self.token_texts) if re.fullmatch(rb" \w+", text)), None)
        self.drops_first_space = word is not None and not self.tokenizer.opening_bytes(word).startswith(b" ")

    def chosen_by(self, name: str | None) -> "ServedModel":
        """The model that a request names, under its adapter's name if that is one. Other names are refused."""
        if name is None or name == self.name:
            return self
        if name not in self.names:
            message = f"the model {quoted(name)} is not served here; ask for {' or '.join(self.names)}"
            raise ApiError(404, message, param="model", code="model_not_found")
        adapted = copy.copy(self)
        adapted.name = adapted.adapter = name
        return adapted

    def check_generates(self) -> None:
        if self.task != "generate":
            message = f"{self.name} {self.task}s text and generates none; use {ROUTE_OF_TASK[self.task]}"
            raise ApiError(400, message, param="model", code="unsupported_model")

    @property
    def longest_text(self) -> int:
        """In tokens, for the routes that only count or spell them: a client may ask to see if a text fits."""
        return max(self.context, limits.MAX_COUNTED_TOKENS)

    def _choose_context(self, wanted: int | None) -> tuple[int, str]:
        """The context, and for errors why it is less than the model's."""
        capacity = self.engine.stats().token_capacity
        is_capped = capacity < self.spec.context
        if self.loaded._task is not None:
            capacity, is_capped = self.loaded._task.reader.limit, False
        if wanted is None or wanted == capacity:
            return capacity, " (all that the server's KV cache holds)" * is_capped
        if wanted > capacity:
            holder, other = (
                ("the KV cache", ", or raise --kv-cache-bytes") if is_capped else ("the model's context", "")
            )
            raise ConfigError(
                f"--max-model-len {wanted} is more than the {capacity} tokens of {holder}; lower it{other}"
            )
        return wanted, " (the server's --max-model-len)"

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
