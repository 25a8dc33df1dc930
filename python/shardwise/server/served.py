"""A model, with all that the server works out about it once."""

import time

from shardwise import _core
from shardwise.errors import UnsupportedError
from shardwise.generation import Settings, blaming_defaults
from shardwise.model import Model


class ServedModel:
    """Text is spelled from a table of each token's bytes, so a new token costs no call to the tokenizer."""

    def __init__(self, model: Model, name: str) -> None:
        if model._tokenizer is None:
            raise UnsupportedError(f"{name} has no tokenizer, and the server answers in text; add its files")
        self.name = name
        self.created = int(time.time())
        self.engine = model._engine
        self.tokenizer = model._tokenizer
        self.spec = model._spec
        self.vocabulary = model._spec.vocabulary

        # OpenAI's clients expect neither a model's own limits on length nor several answers that they did not ask for.
        unwanted = {"max_length", "max_new_tokens", "min_length", "min_new_tokens", "num_return_sequences"}
        self.defaults = {name: value for name, value in model._defaults.items() if name not in unwanted}
        with blaming_defaults(self.defaults, {}):  # Now, rather than at every request.
            settings = Settings(self.defaults, {"do_sample": self.defaults.get("temperature") != 0}, self.spec)
            (plain,) = settings.requests([[0]], self.tokenizer)
        stops = self.defaults.pop("stop_strings", [])
        self.default_stops: list[str] = [stops] if isinstance(stops, str) else list(stops)

        stats = self.engine.stats()
        self.model_context = model._spec.context
        self.context = min(self.model_context, stats.page_capacity * stats.page_tokens)

        names = self.tokenizer.token_bytes()[: self.vocabulary]
        self.token_names = names + [b""] * (self.vocabulary - len(names))
        self.special_tokens = {name: i for name, i in self.tokenizer.special_tokens.items() if i < self.vocabulary}
        silent = {*self.special_tokens.values(), *plain.end_tokens}
        self.token_texts = [b"" if token in silent else name for token, name in enumerate(self.token_names)]
        self.token_table = _core.TokenTable(self.token_texts)
