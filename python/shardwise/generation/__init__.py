"""Generation arguments, with transformers' names and meanings, as requests to the engine."""

from shardwise.generation.defaults import blaming_defaults, overridden, read_defaults
from shardwise.generation.options import Options
from shardwise.generation.settings import Settings

__all__ = ["Options", "Settings", "blaming_defaults", "overridden", "read_defaults"]
