"""Speculative decoding: finds what drafts for a model, and describes it to the engine."""

from shardwise.speculation.choice import OTHER_KEYWORDS, Speculate, Speculator, check_speculate
from shardwise.speculation.drafter import PREFIX, Target
from shardwise.speculation.mtp import mtp_spec

__all__ = ["OTHER_KEYWORDS", "PREFIX", "Speculate", "Speculator", "Target", "check_speculate", "mtp_spec"]
