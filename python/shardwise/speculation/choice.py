"""From the `speculate` option to the engine's options and the drafter's tensors."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from shardwise import _core
from shardwise._util import arguments
from shardwise.checkpoints.folder import ModelFolder
from shardwise.checkpoints.repository import Token
from shardwise.checkpoints.views import Tensors
from shardwise.distributed.job import current_job
from shardwise.distributed.rendezvous import Rendezvous, members_of_group
from shardwise.errors import CheckpointError, ConfigError, Error, NotFoundError, OutOfMemoryError, UnsupportedError
from shardwise.speculation.drafter import PREFIX, Drafter, Target
from shardwise.speculation.heads import Heads, borrow_copies
from shardwise.speculation.mtp import prediction_heads
from shardwise.speculation.publishers import drafter_in

Speculate = str | os.PathLike[str] | bool | None

# The keywords that transformers, vLLM and SGLang have for it.
OTHER_KEYWORDS = (
    "assistant_model",
    "draft_model",
    "num_speculative_tokens",
    "prompt_lookup_num_tokens",
    "speculation_type",
    "speculative_algorithm",
    "speculative_config",
    "speculative_draft_model_path",
    "speculative_model",
    "use_mtp",
)
_VALUES = '"lookup", "mtp", or the hub name or folder of a drafter'
# What other engines call their methods, and what people write for a truth value. None is asked of the hub.
_OTHER_WORDS = (
    *("auto", "false", "no", "none", "off", "on", "true", "yes"),
    *("dflash", "draft_model", "dspark", "eagle", "eagle3", "medusa", "nextn", "ngram", "prompt_lookup", "suffix"),
)
_ROOM_BESIDE_HEADS = 4096  # Tokens of KV cache. Heads that nobody asked for must leave at least that.


def check_speculate(speculate: object) -> Speculate:
    """Returns None for any value that turns speculation off."""
    if speculate is None or isinstance(speculate, bool):
        return speculate or None
    if not isinstance(speculate, str | os.PathLike):
        raise arguments.wrong_type("speculate", speculate, _VALUES)
    if isinstance(speculate, str) and speculate not in ("lookup", "mtp"):
        is_word = speculate.lower() in ("", "lookup", "mtp", *_OTHER_WORDS)
        if is_word and not os.path.isdir(speculate):  # noqa: PTH112 - Path("") is the current folder
            raise ConfigError(f"speculate={speculate!r} names no drafter; use {_VALUES}")
    return speculate


class Speculator:
    """Takes a load's `speculate` through three stages, so that each refusal comes as early as it can.

    1. `configure` tells the engine's options what the configs say, for a check of the memory.
    2. `read` finds the drafter's tensors, before the model's are downloaded.
    3. `finish` settles the options, and returns the tensors to add to the model's. It is enough by itself.

    True takes the first that fits of the checkpoint's heads, lookup and nothing. `finish` makes that choice.
    With `config_only`, a drafter on the hub gives only its config, and so cannot be read.
    """

    def __init__(self, speculate: object, target: Target, token: Token = None, *, config_only: bool = False) -> None:
        self._speculate, self._target = check_speculate(speculate), target
        self._looks_up = self._speculate == "lookup"
        self._drafter: Drafter | None = None
        self._tensors: Tensors | None = None
        if self._speculate is None or isinstance(self._speculate, bool) or self._looks_up:
            return
        with self._naming_the_drafter():
            if self._speculate == "mtp":
                self._drafter = prediction_heads(target)
            else:
                self._drafter = drafter_in(ModelFolder(self._speculate, token=token, config_only=config_only), target)
            self._drafter.spec.validate(target.spec)

    @contextlib.contextmanager
    def _naming_the_drafter(self) -> Iterator[None]:
        try:
            yield
        except (CheckpointError, ConfigError, NotFoundError, UnsupportedError) as error:
            reason = str(error)
            if self._speculate != "mtp":  # The readers of configs take each for the model's.
                reason = reason.replace("the model's config", "its config")
            value = f"speculate={str(self._speculate)!r}"
            raise type(error)(f"{value} cannot draft for {self._target.name}: {reason}") from error

    @property
    def summary(self) -> str:
        """For the line that says what was loaded. Empty without speculation."""
        if self._drafter:
            return f"; drafts from {self._drafter.name}"
        return "; drafts from lookup" * self._looks_up

    def configure(self, options: _core.EngineOptions) -> None:
        if self._speculate is None:
            return
        options.speculation.lookup = self._looks_up
        options.speculation.drafter = self._drafter.spec if self._drafter else None
        if self._drafter:
            self._target.spec.check_ranks(options.devices.stage_ranks, options.devices.stages)
            with self._naming_the_drafter():
                self._drafter.spec.model.check_ranks(options.devices.stage_ranks)

    def read(self) -> None:
        if self._drafter and self._tensors is None:
            with self._naming_the_drafter():
                self._tensors = self._drafter.read()
                self._drafter.spec.validate(self._target.spec)

    @property
    def has_tables(self) -> bool:
        """Whether `read` found heads with a token table or a head, which `finish` will compare with the model's."""
        return isinstance(self._drafter, Heads) and (self._drafter.spec.own_tokens or self._drafter.spec.own_head)

    def finish(self, options: _core.EngineOptions, tensors: Tensors, members: Sequence[int] | None = None) -> Tensors:
        """`tensors` are the model's, and `options` has their type. `members` is as in `devices.engine_options`."""
        if self._speculate is True:
            self._choose(options, members)
        self.read()
        if self._drafter and self._tensors and self.has_tables:
            borrow_copies(self._drafter.spec, self._tensors, self._target.spec, tensors)
        self.configure(options)
        return {PREFIX + name: tensor for name, tensor in (self._tensors or {}).items()}

    def _choose(self, options: _core.EngineOptions, members: Sequence[int] | None) -> None:
        # This is also where a process learns that another has failed, which `_all_agree` would not notice.
        _core.require_fit(self._target.spec, options)
        try:
            self._drafter = prediction_heads(self._target)
            self.read()
            self.configure(options)
        except Error:
            self._drafter = None
        room = max(options.min_tokens, min(self._target.spec.context, _ROOM_BESIDE_HEADS))
        if not self._fits(options, room, members):
            self._drafter, self._tensors, self._looks_up = None, None, True
            self._looks_up = self._fits(options, options.min_tokens, members)

    def _fits(self, options: _core.EngineOptions, tokens: int, members: Sequence[int] | None) -> bool:
        """Whether the present choice leaves room for a sequence of `tokens`. All processes get the same answer."""
        self.configure(options)
        is_chosen, spec = self._drafter is not None or self._looks_up, self._target.spec
        if not _all_agree(is_chosen and _is_within_cache_cap(spec, options, tokens), options.devices, members):
            return False
        usual, options.min_tokens = options.min_tokens, tokens
        try:
            _core.require_fit(spec, options)
        except (ConfigError, OutOfMemoryError, UnsupportedError):
            return False
        finally:
            options.min_tokens = usual
        return True


def _is_within_cache_cap(spec: _core.ModelSpec, options: _core.EngineOptions, tokens: int) -> bool:
    if options.kv_cache_bytes is None:
        return True
    uses = _core.estimate_memory(spec, _core.setup_of(options, tokens))
    return all(use.kv_cache <= options.kv_cache_bytes for use in uses)


def _all_agree(mine: bool, devices: _core.DeviceOptions, members: Sequence[int] | None) -> bool:
    """Whether every process of the model says yes. Another host may have other files."""
    job = current_job()
    if job is None or len(devices.names) == devices.ranks:
        return mine
    rendezvous = Rendezvous(job, members or members_of_group(job, devices.ranks), devices.timeout)
    rendezvous.post("fits", mine)
    return all(rendezvous.collect("fits"))
