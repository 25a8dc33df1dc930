"""The engine's side: a prompt in one pass, and then a token at a time."""

import contextlib

import numpy as np

from shardwise import _core
from shardwise.errors import NonFiniteError
from shardwise.verify.trace import Trace, Values


def _submit(engine: _core.Engine, prompt: list[int], **fields: object) -> _core.Ticket:
    request = _core.RequestSpec()
    request.prompt = prompt
    for name, value in fields.items():
        setattr(request, name, value)
    return engine.submit([request])[0]


def _states(engine: _core.Engine, spec: _core.ModelSpec, prompt: list[int], later: list[int]) -> list[Values]:
    fields: dict[str, object] = {"hidden_states": _core.HiddenStates.ALL, "keeps_cache": True}
    widths = [spec.streams.count * spec.hidden] * len(spec.layers) + [spec.embedding]
    parts, tickets, length = [], [], 0
    for ids in [prompt, *([token] for token in later)]:
        tickets.append(_submit(engine, ids, **fields))
        parts.append(tickets[-1].result().hidden.reshape(len(widths), len(ids), -1))
        length += len(ids)
        fields |= {"past": tickets[-1].id, "past_length": length}
    return [state[:, :width] for state, width in zip(np.concatenate(parts, axis=1), widths, strict=True)]


def trace_engine(engine: _core.Engine, spec: _core.ModelSpec, prompt: list[int], steps: int) -> tuple[list[int], Trace]:
    """The prompt with the `steps` greedy tokens that were fed back, and their trace. Refused logits become NaN."""
    logits = np.full((len(prompt) + steps, spec.vocabulary), np.nan, np.float32)
    later = [prompt[step % len(prompt)] for step in range(steps)]
    with contextlib.suppress(NonFiniteError):
        scored = _submit(engine, prompt, scored_positions=list(range(len(prompt)))).result()
        logits[: len(prompt)] = scored.logits.reshape(len(prompt), -1)
        decoded = _submit(engine, prompt, max_new_tokens=steps + 1, keep_logits=True).result()
        logits[len(prompt) :], later = decoded.logits.reshape(steps + 1, -1)[1:], decoded.tokens[:-1]
    return prompt + later, Trace(logits, _states(engine, spec, prompt, later))
