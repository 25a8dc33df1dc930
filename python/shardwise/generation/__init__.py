"""Prompts and generation arguments as requests to the engine, and its progress as completions."""

from shardwise.generation.defaults import blaming_defaults, overridden, read_defaults
from shardwise.generation.options import Options
from shardwise.generation.settings import Settings

__all__ = ["Options", "Settings", "blaming_defaults", "overridden", "read_defaults"]
