"""XLM-RoBERTa: RoBERTa with a multilingual vocabulary."""

import dataclasses

from shardwise.families import roberta

FAMILY = dataclasses.replace(roberta.FAMILY, model_type="xlm-roberta")
