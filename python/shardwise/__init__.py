"""Run Hugging Face transformers split across GPUs or CPU sockets."""

from shardwise.errors import Error
from shardwise.loading import load
from shardwise.model import Model
from shardwise.results import Completion, RankMemory

__all__ = ["Completion", "Error", "Model", "RankMemory", "load"]
