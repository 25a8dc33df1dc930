"""Which of transformers' generation settings shardwise has, which change no token, and which it lacks."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from shardwise._util import arguments
from shardwise._util.extras import from_transformers
from shardwise.errors import ArgumentError, InputError


class Options(TypedDict, total=False):
    """The keywords of `generate` and `stream`. None switches off what the model's defaults switch on."""

    max_new_tokens: int | None
    max_length: int | None
    min_new_tokens: int | None
    min_length: int | None
    eos_token_id: int | Sequence[int] | None
    pad_token_id: int | None
    stop_strings: str | Sequence[str] | None
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    sequence_bias: Sequence[Sequence[Any]] | Mapping[tuple[int, ...], float] | None
    bad_words_ids: Sequence[Sequence[int]] | None
    no_repeat_ngram_size: int | None
    suppress_tokens: Sequence[int] | None
    begin_suppress_tokens: Sequence[int] | None
    forced_bos_token_id: int | None
    forced_eos_token_id: int | Sequence[int] | None
    num_return_sequences: int | None
    seed: int | Sequence[int] | None
    logprobs: bool | None
    top_logprobs: int | None
    json_schema: Mapping[str, Any] | type | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    adapter: str | None


NAMES = tuple(Options.__annotations__)
CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")
OF_A_CALL = (*CONSTRAINTS, "adapter")  # Never from a model's files.

# Settings for speed, for the form of the result, for assisted decoding, or for a beam search alone.
_WITHOUT_EFFECT = frozenset(
    """assistant_confidence_threshold assistant_early_exit assistant_ensemble_weight assistant_lookbehind bos_token_id
    cache_config cache_implementation compile_config continuous_batching_config decoder_start_token_id disable_compile
    diversity_penalty early_stopping is_assistant length_penalty low_memory max_cache_len max_matching_ngram_size
    num_assistant_tokens num_assistant_tokens_schedule num_beam_groups output_attentions output_hidden_states
    output_logits output_scores prefill_chunk_size prompt_lookup_num_tokens remove_invalid_values renormalize_logits
    return_dict_in_generate return_legacy_cache speculation_type target_lookbehind transformers_version use_cache
    use_mtp""".split()  # noqa: SIM905 - a list would take a line for each name
)
_OF_DRAFTS = ("assistant_model", "prompt_lookup_num_tokens", "speculation_type", "use_mtp")
_NEUTRAL_AT_ONE = frozenset({"num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"})
_ONLY_IF_SAMPLING = {
    "typical_p": True,
    "top_h": True,
    "epsilon_cutoff": True,
    "eta_cutoff": True,
    "penalty_alpha": False,
}


def is_lacking(name: str) -> bool:
    """Whether transformers has this setting and shardwise does not. A setting of a later release counts as lacking."""
    if name in NAMES or name in _WITHOUT_EFFECT or name.startswith("_"):
        return False
    return name in _NEUTRAL_AT_ONE or name in vars(from_transformers("GenerationConfig")())


def is_switched_off(name: str, value: Any) -> bool:
    value = arguments.plain(value)
    return value in (None, 1) if name in _NEUTRAL_AT_ONE else not value


def require_known(name: str) -> None:
    if name in NAMES or is_lacking(name):
        return
    close = difflib.get_close_matches(name, NAMES, n=1, cutoff=0.75)
    advice = f"did you mean {close[0]}?" if close else f"the options are {', '.join(NAMES)}"
    if name in _WITHOUT_EFFECT:
        advice = "it changes no token, so leave it out"
    if name in _OF_DRAFTS:
        advice = "leave it out, and pass speculate to load"
    raise ArgumentError(f"{name} is not a generation option of shardwise; {advice}")


def refuse_if_in_effect(name: str, value: Any, *, samples: bool, given: bool) -> None:
    """For a setting that shardwise lacks. `given` tells the caller's from one of the model's."""
    if is_switched_off(name, value) or _ONLY_IF_SAMPLING.get(name, samples) != samples:
        return
    off = f"{name}={1 if name in _NEUTRAL_AT_ONE else None}"
    raise (ArgumentError if given else InputError)(
        f"{name}={value!r} is not a generation option of shardwise, and would change the tokens; "
        f"switch it off with {off}, or run the model through init_inference"
    )


def token_ids(name: str, value: Any) -> list[int]:
    """One id or several."""
    value = arguments.plain(value)
    return arguments.integers(name, value if isinstance(value, list | tuple | range) else [value])
