"""RoBERTa: BERT with positions that start after the padding token's id."""

import dataclasses

from shardwise.families import bert

FAMILY = dataclasses.replace(
    bert.FAMILY,
    model_type="roberta",
    prefix="roberta.",
    positions_follow_pad_id=True,
    classifier=(("classifier.dense", "Tanh"), ("classifier.out_proj", "Identity")),
)
