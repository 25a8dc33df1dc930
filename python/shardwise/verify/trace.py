"""What one implementation computes for a sequence, and how far that is from the reference."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

Values = npt.NDArray[np.float32]


@dataclass(frozen=True)
class Trace:
    logits: Values  # [tokens, vocabulary]
    states: list[Values]  # [tokens, width] before each layer, and after the final norm.


@dataclass(frozen=True)
class Distance:
    logit_error: float  # Of the worst position, or of the typical one, as a share of the largest logit.
    top_1_agreement: float
    kl_divergence: float  # The mean over positions, in nats.


def _log_softmax(logits: Values) -> npt.NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    result: npt.NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result


def _over_positions(errors: Values, typical: bool) -> float:
    return float(np.median(errors) if typical else errors.max())


def distance(logits: Values, exact: Values, typical: bool) -> Distance | None:
    """None if the logits hold NaN or infinity."""
    if not np.isfinite(logits).all():
        return None
    ours, theirs = _log_softmax(logits), _log_softmax(exact)
    return Distance(
        _over_positions(
            np.abs(logits - exact).max(axis=1) / max(np.abs(exact).max(), np.finfo(np.float32).tiny), typical
        ),
        float(np.mean(logits.argmax(axis=1) == exact.argmax(axis=1))),
        max(float((np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()), 0),
    )


def state_error(state: Values, exact: Values, typical: bool) -> float:
    """Token by token, because trained models give a few tokens values large enough to hide all others."""
    if not np.isfinite(state).all():
        return np.inf
    scales = np.abs(exact).max(axis=1).clip(np.finfo(np.float32).tiny)
    return _over_positions(np.abs(state - exact).max(axis=1) / scales, typical)
