"""Puts the results of runs in their places in a batch.

`sources` names, for each place of a row, the position whose results it gets, or -1 for zeros.
"""

import numpy as np
import torch

from shardwise import _core
from shardwise.compat.masks import Mask, Numbers
from shardwise.compat.runs import Run

Results = list[tuple[Run, _core.Progress]]


def _spread(values: torch.Tensor, picks: Numbers, out: torch.Tensor) -> None:
    """out[i] = values[picks[i]], wherever that is not negative."""
    places = np.flatnonzero(picks >= 0)
    if np.array_equal(picks[places[0] : places[-1] + 1], np.arange(len(values))):
        out[places[0] : places[-1] + 1] = values
    else:
        out[torch.from_numpy(places)] = values.to(out.dtype)[torch.from_numpy(picks[places])]


def gather_logits(results: Results, scored: Mask, sources: Numbers, logits: torch.Tensor) -> None:
    """`scored` marks the positions that the runs have logits for, and has a spare last column."""
    for run, result in results:
        own = run.tokens[scored[run.row, run.tokens]]
        if own.size:
            values = torch.from_numpy(result.logits.reshape(len(own), -1)).to(logits.device)
            if own.size == sources.shape[1] and (own == sources[run.row]).all():
                logits[run.row] = values
                continue
            picks = np.full(scored.shape[1], -1)
            picks[own] = np.arange(len(own))
            _spread(values, picks[sources[run.row]], logits[run.row])


def gather_hidden_states(
    results: Results,
    sources: Numbers,
    spec: _core.ModelSpec,
    hidden: _core.HiddenStates,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, ...]:
    if hidden == _core.HiddenStates.NONE:
        return ()
    inner = len(spec.layers) if hidden == _core.HiddenStates.ALL else 0
    streams = spec.streams
    widths = [streams.count * spec.hidden] * inner + [spec.embedding]
    stride = max(streams.count * spec.hidden, spec.embedding)
    rows = [result.hidden.reshape(len(widths), -1, stride) for _, result in results]
    places, count = np.full((len(sources), sources.shape[1] + 1), -1), 0  # The last column is for the -1s.
    for run, _ in results:
        places[run.row, run.tokens] = np.arange(count, count := count + len(run.tokens))
    picks = places[np.arange(len(sources))[:, None], sources].ravel()
    is_in_order = np.array_equal(picks, np.arange(count))
    if not is_in_order:
        rows.append(np.zeros((len(widths), 1, stride), np.float32))  # For positions before any real token.
    packed = torch.from_numpy(rows[0] if len(rows) == 1 else np.concatenate(rows, axis=1))
    packed = packed.to(device).to(dtype)
    if not is_in_order:
        packed = packed[:, torch.from_numpy(picks)]
    states = packed.view(len(widths), *sources.shape, stride)
    each = [states[index, :, :, :width].contiguous() for index, width in enumerate(widths)]
    if streams.mixing == _core.StreamMixing.SINKHORN:  # transformers gives those streams an axis.
        each[:inner] = [state.unflatten(-1, (streams.count, -1)) for state in each[:inner]]
    return tuple(each)
