"""Runs both sides, one after the other, and judges the difference."""

from dataclasses import dataclass

import numpy as np

from shardwise import _core, devices
from shardwise.checkpoints.folder import ModelFolder
from shardwise.errors import CheckpointError, ConfigError, InputError
from shardwise.loading import check_before_reading, require_decoder, start_engine
from shardwise.model import summarize
from shardwise.text import Tokenizer, require_tokenizer
from shardwise.verify.reference import require_room, trace_reference
from shardwise.verify.rounded_inputs import input_rounding
from shardwise.verify.subject import trace_engine
from shardwise.verify.trace import Distance, Trace, distance, state_error

_ATTENDING = _core.AttentionSpec | _core.ParallelSpec | _core.LatentAttentionSpec | _core.CompressedAttentionSpec
_FLOAT32_BOUND = 1e-4
_PROMPT_TOKENS = 128  # Enough for the prefill kernels and a second page.
_PASSAGE = (
    "The ferry left the harbour at six, before the bakeries had opened, and the few passengers stood at the rail with "
    "their collars up. Among them was a surveyor who had been sent to measure the island for the third time in twenty "
    "years. Each measurement had given a different answer. The first blamed the tide, the second blamed the first, and "
    "nobody in the capital believed either. She carried two notebooks, a steel tape of 50 metres, and a letter for the "
    "keeper of the lighthouse, who was said to know every rock by name. When the fog lifted, she saw at once what had "
    "gone wrong: there were two islands, joined at low water by a long bank of sand, and a road ran across it."
)


@dataclass(frozen=True)
class Phase:
    name: str  # "prefill" or "decode"
    tokens: int
    engine: Distance | None  # None stands for NaN or infinity.
    transformers: Distance | None  # In a 16-bit type, or with an fp8 cache.
    bound: float  # On the engine's logit error.
    departs_in: str | None  # None if it passes.


@dataclass(frozen=True)
class Verdict:
    model: str
    placement: str
    dtype: str
    quantize: str | None
    kv_cache_dtype: str | None
    transformers_dtype: str  # That sets the bound. It is bfloat16 where float16 overflows in transformers.
    layers: int
    phases: list[Phase]
    passed: bool


def _prompt(folder: ModelFolder, spec: _core.ModelSpec, text: str | None, steps: int) -> list[int]:
    tokenizer, room = Tokenizer.from_folder(folder.companions), spec.context - steps - 1
    if room < 1:
        raise InputError(f"--new-tokens {steps} leaves no room in a context of {spec.context}; ask for fewer")
    if text is not None:
        ids = require_tokenizer(tokenizer, "--prompt", "no prompt").encode(text)
        if not 1 <= len(ids) <= room:
            raise InputError(f"--prompt has {len(ids)} tokens; give from 1 to {room}")
        return ids
    length = min(_PROMPT_TOKENS, room)
    if tokenizer:
        return tokenizer.encode(_PASSAGE)[:length]
    return [int(token) for token in np.random.default_rng(0).integers(spec.vocabulary, size=length)]


def _first_departure(rows: slice, ours: Trace, exact: Trace, narrow: Trace | None, typical: bool) -> str:
    layers = len(ours.states) - 1
    places = ["the embeddings", *(f"layer {index}" for index in range(layers))]
    places[-1] += " or the final norm"
    for index, place in enumerate(places):
        theirs = state_error(narrow.states[index][rows], exact.states[index][rows], typical) if narrow else 0
        if state_error(ours.states[index][rows], exact.states[index][rows], typical) > max(2 * theirs, _FLOAT32_BOUND):
            return place
    return "the output head"


def _judge(name: str, rows: slice, ours: Trace, exact: Trace, narrow: Trace | None, typical: bool) -> Phase:
    engine = distance(ours.logits[rows], exact.logits[rows], typical)
    theirs = distance(narrow.logits[rows], exact.logits[rows], typical) if narrow else None
    bound = 2 * theirs.logit_error if theirs else _FLOAT32_BOUND
    passes = engine is not None and engine.logit_error <= bound
    departure = None if passes else _first_departure(rows, ours, exact, narrow, typical)
    return Phase(name, len(ours.logits[rows]), engine, theirs, bound, departure)


def verify(
    folder: ModelFolder,
    options: _core.EngineOptions,
    *,
    dtype: str | None = None,
    quantize: str | None = None,
    layers: int | None = None,
    text: str | None = None,
    steps: int = 32,
) -> Verdict:
    wanted = devices.wanted_dtype(dtype)
    family, whole = folder.describe(devices.parse_quantization(quantize))
    require_decoder(folder.name, whole)
    spec = whole.copy()
    if layers is not None and not 1 <= layers <= len(spec.layers):
        raise ConfigError(f"--layers {layers} is out of range; the model has {len(spec.layers)}")
    spec.layers = spec.layers[:layers]
    least = 1 + [any(isinstance(block, _ATTENDING) for block in layer) for layer in whole.layers].index(True)
    if len(spec.layers) < least:
        raise ConfigError(f"--layers {layers} leaves the model no attention; use {least} or more")
    prompt = _prompt(folder, spec, text, steps)
    require_room(spec)
    check_before_reading(spec, options, wanted)
    tensors = folder.tensors(family, whole)
    spec.tied_head, spec.formats = whole.tied_head, whole.formats  # The files have the last word on both.

    engine = start_engine(spec, tensors, options, wanted)
    try:
        placement, (ids, ours) = summarize(engine), trace_engine(engine, spec, prompt, steps)
    finally:
        engine.close()

    tensors = _core.prepare_sources(spec, tensors)
    exact = trace_reference(folder, spec, tensors, "float32", ids)
    if not np.isfinite(exact.logits).all():
        raise CheckpointError(f"{folder.name} gives NaN or infinity even in transformers' float32; restore its weights")
    narrow, yardstick = None, options.devices.dtype.name
    # The least difference moves some key to another code, so an fp8 cache is judged as a 16-bit type is.
    fp8_cache = options.cache_format == _core.CacheFormat.fp8
    if yardstick != "float32" or fp8_cache:
        inputs = input_rounding(options.devices)
        narrow = trace_reference(folder, spec, tensors, yardstick, ids, inputs=inputs, fp8_cache=fp8_cache)
        if yardstick == "float16" and not np.isfinite(narrow.logits).all():
            yardstick = "bfloat16"
            narrow = trace_reference(folder, spec, tensors, yardstick, ids, inputs=inputs, fp8_cache=fp8_cache)

    spans = {"prefill": slice(len(prompt)), "decode": slice(len(prompt), None)}
    # In 16 bits a near tie picks another expert or key now and then, on either side, and the worst error is luck.
    typical = narrow is not None and bool(spec.moes or any(own.top_k for own in spec.indexers))
    phases = [_judge(name, rows, ours, exact, narrow, typical) for name, rows in spans.items()]
    passed = not any(phase.departs_in for phase in phases)
    types = options.devices.dtype.name, devices.quantization_name(spec.quantization)
    cache = devices.cache_format_name(options.cache_format)
    return Verdict(folder.name, placement, *types, cache, yardstick, len(spec.layers), phases, passed)
